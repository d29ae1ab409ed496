"""The gradient of a bias or slope is a sum over every position, which must not be accumulated in bf16."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core.equinox
import mp_core.flax
import mp_core.haiku
from tests.support.backends import needs_nnx
from tests.support.frameworks import KEY
from tests.support.programs import operand_dtypes, product_dtypes

X = np.ones((2, 4, 2), np.float32)


def with_linen(make):
    model = mp_core.flax.with_policy(make(), "c=bf16")
    return lambda params: model.apply(params, X), jax.eval_shape(model.init, KEY, X)


def with_nnx(make):
    from flax import nnx

    layer = nnx.eval_shape(lambda: make(nnx, nnx.Rngs(0)))
    graph, state = nnx.split(mp_core.flax.with_policy(layer, "c=bf16"))
    return lambda params: nnx.merge(graph, params)(X), state


def with_haiku(make):
    model = hk.transform(mp_core.haiku.with_policy(lambda x: make()(x), "c=bf16"))
    return lambda params: model.apply(params, None, X), jax.eval_shape(model.init, KEY, X)


def with_equinox(make):
    return lambda model: jax.vmap(model)(X), mp_core.equinox.with_policy(jax.eval_shape(make), "c=bf16")


LAYERS = {
    "linen conv": (with_linen, lambda: nn.Conv(2, (1,))),
    "linen transposed": (with_linen, lambda: nn.ConvTranspose(2, (1,))),
    "linen einsum": (with_linen, lambda: nn.Einsum((2, 2), "abc,cd->abd")),
    "linen prelu": (with_linen, nn.PReLU),
    "nnx conv": (with_nnx, lambda nnx, rngs: nnx.Conv(2, 2, (1,), rngs=rngs)),
    "nnx transposed": (with_nnx, lambda nnx, rngs: nnx.ConvTranspose(2, 2, (1,), rngs=rngs)),
    "nnx einsum": (with_nnx, lambda nnx, rngs: nnx.Einsum("abc,cd->abd", (2, 2), (2,), rngs=rngs)),
    "nnx prelu": (with_nnx, lambda nnx, rngs: nnx.PReLU()),
    "haiku conv": (with_haiku, lambda: hk.Conv1D(2, 1)),
    "haiku masked conv": (with_haiku, lambda: hk.Conv1D(2, 1, mask=np.ones((1, 2, 2), np.float32))),
    "haiku transposed": (with_haiku, lambda: hk.Conv1DTranspose(2, 1)),
    "haiku depthwise": (with_haiku, lambda: hk.DepthwiseConv1D(1, 1)),
    "haiku bias": (with_haiku, hk.Bias),
    "equinox conv": (with_equinox, lambda: eqx.nn.Conv1d(4, 2, 1, key=KEY)),
    "equinox transposed": (with_equinox, lambda: eqx.nn.ConvTranspose1d(4, 2, 1, key=KEY)),
    "equinox prelu": (with_equinox, eqx.nn.PReLU),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_nnx] * name.startswith("nnx")) for name in LAYERS]
)
def test_the_gradient_is_summed_in_f32(name):
    wrap, make = LAYERS[name]
    forward, params = wrap(make)
    gradient = jax.grad(lambda params: forward(params).astype(jnp.float32).sum())
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(forward, params).dtype == jnp.bfloat16
        assert set(operand_dtypes("reduce_sum", gradient, params)) == {"float32"}
        has_product = not name.endswith(("prelu", "bias"))
        assert set(product_dtypes(gradient, params)) == ({"bfloat16"} if has_product else set())
