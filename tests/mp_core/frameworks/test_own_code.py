"""Under `with_policy`, a module's own arithmetic gives f32's results, in every framework."""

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
from tests.support.accuracy import assert_accurate
from tests.support.backends import needs_nnx
from tests.support.frameworks import KEY


# Each builds a model whose only child computes `fn(w, x)`, and returns its parameters and its function.
def in_linen(fn, w, x, policy):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return fn(self.param("w", lambda _: w), x)

    model = mp_core.flax.with_policy(nn.Sequential([Layer()]), policy)
    return jax.jit(model.init)(KEY, x), model.apply


def in_nnx(fn, w, x, policy):
    from flax import nnx

    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(w)

        def __call__(self, x):
            return fn(self.w[...], x)

    graph, params = nnx.split(mp_core.flax.with_policy(nnx.Sequential(Layer()), policy))
    return params, lambda params, x: nnx.merge(graph, params)(x)


def in_haiku(fn, w, x, policy):
    layer = hk.to_module(lambda x: fn(hk.get_parameter("w", w.shape, init=lambda *_: w), x))
    model = hk.without_apply_rng(
        hk.transform(mp_core.haiku.with_policy(lambda x: layer(name="a")(x), policy))
    )
    return jax.jit(model.init)(KEY, x), model.apply


def in_equinox(fn, w, x, policy):
    class Layer(eqx.Module):
        w: jax.Array

        def __call__(self, x, key=None):
            return fn(self.w, x)

    return mp_core.equinox.with_policy(eqx.nn.Sequential([Layer(w)]), policy), lambda model, x: model(x)


pytestmark = [
    pytest.mark.parametrize("build", [in_linen, pytest.param(in_nnx, marks=needs_nnx), in_haiku, in_equinox]),
    pytest.mark.parametrize("stored", ["c", "p"], ids=["f32 weights", "half weights"]),
]


def test_a_timestep_is_not_rounded(build, stored):
    t = np.float32([999])
    params, apply = build(lambda w, t: jnp.sin(t * w), jnp.ones(4), t, f"{stored}=bf16,o=f32")
    np.testing.assert_allclose(jax.jit(apply)(params, t), np.sin(999), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_square_does_not_overflow(build, stored, dtype):
    def fn(w, x):
        h = x @ w
        return h * jax.lax.rsqrt((h * h).mean())

    w, x = 30 * jnp.eye(8), np.arange(1, 17).reshape(2, 8).astype(dtype)
    params, apply = build(fn, w, x, f"{stored}=f16")
    assert_accurate(jax.jit(apply)(params, x), fn(w, np.float32(x)))


def test_a_tables_gradient_is_summed_in_f32(build, stored):
    rows = np.zeros(4096, np.int32)
    params, apply = build(lambda w, rows: w[rows], jnp.ones((2, 4)), rows, f"{stored}=bf16")
    gradient = jax.jit(jax.grad(lambda params: apply(params, rows).astype(jnp.float32).sum()))(params)
    np.testing.assert_array_equal(np.float32(*jax.tree.leaves(gradient)), [[4096] * 4, [0] * 4])
