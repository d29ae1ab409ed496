"""`with_policy` runs each framework's own LayerNorm and attention through our ops, with the same results."""

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import pytest
from flax import linen as nn

import mp_core.equinox
import mp_core.flax
import mp_core.haiku
from tests.support.accuracy import assert_accurate, normal
from tests.support.backends import needs_nnx
from tests.support.frameworks import KEY
from tests.support.fusion import fused_ops

X = normal(0, (2, 6, 8), np.float32) + 1
# The first query of each sequence has no key.
MASK = np.broadcast_to(np.tri(6, k=-1, dtype=bool), (2, 1, 6, 6))
POLICY = "c=f16"


def shifted(tree):
    """Moves every weight away from its initial value, which for a norm would hide a missing scale or bias."""
    return jax.tree.map(
        lambda x: x + normal(1, x.shape, x.dtype, 0.2) if eqx.is_inexact_array(x) else x, tree
    )


def in_linen(**norm):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.MultiHeadDotProductAttention(2)(nn.LayerNorm(**norm)(x), mask=MASK)

    params = shifted(jax.jit(Block().init)(KEY, X))
    return [
        lambda x, m=model: m.apply(params, x)
        for model in (Block(), mp_core.flax.with_policy(Block(), POLICY))
    ]


def in_nnx(**norm):
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(8, **norm, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

        def __call__(self, x):
            return self.attention(self.norm(x), mask=MASK)

    model = shifted(Block(nnx.Rngs(0)))
    return [lambda x, m=m: m(x) for m in (model, mp_core.flax.with_policy(model, POLICY))]


def in_haiku(axis=-1):
    def block(x):
        h = hk.LayerNorm(axis, True, True, param_axis=-1)(x)
        return hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(h, h, h, MASK)

    params = shifted(jax.jit(hk.transform(block).init)(KEY, X))
    return [
        lambda x, f=f: hk.transform(f).apply(params, None, x)
        for f in (block, mp_core.haiku.with_policy(block, POLICY))
    ]


def in_equinox():
    class Block(eqx.Module):
        norm: eqx.Module
        attention: eqx.Module

        def __call__(self, x):
            h = jax.vmap(self.norm)(x)
            return self.attention(h, h, h, MASK[0, 0])

    model = shifted(Block(eqx.nn.LayerNorm(8), eqx.nn.MultiheadAttention(2, 8, key=KEY)))
    return [lambda x, m=m: jax.vmap(m)(x) for m in (model, mp_core.equinox.with_policy(model, POLICY))]


@pytest.mark.parametrize("build", [in_linen, pytest.param(in_nnx, marks=needs_nnx), in_haiku, in_equinox])
def test_layer_norm_and_attention(build):
    plain, wrapped = build()
    assert fused_ops(wrapped, X) == ["layer_norm", "dot_product_attention"]
    assert_accurate(jax.jit(wrapped)(X), jax.jit(plain)(X), bound=2e-3)


@pytest.mark.parametrize(
    ("build", "options"), [(in_linen, {"reduction_axes": (1, 2)}), (in_haiku, {"axis": 1})]
)
def test_a_layer_norm_over_other_axes_keeps_its_own_code(build, options):
    plain, wrapped = build(**options)
    assert fused_ops(wrapped, X) == ["dot_product_attention"]
    assert_accurate(jax.jit(wrapped)(X), jax.jit(plain)(X), bound=2e-3)
