"""The spellings of attention that autocast replaces, and the near misses that it must not."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core as mp
from mp_kernels.runtime.primitive import is_op
from tests.support.accuracy import assert_accurate
from tests.support.fusion import (
    F16_ROUNDINGS,
    arrays,
    assert_fused,
    assert_left_alone,
    fused_ops,
    near_misses,
)
from tests.support.programs import equations
from tests.support.slow import slow_except

# Query, key and value are [batch, length, heads, features], all of one size, so that a mix-up changes values
# only.
QKV = arrays(*[(4, 4, 4, 4)] * 3)
(BIAS,) = arrays((4, 1, 4, 4))
# The first batch row has a fully masked query.
MASK = (BIAS > -0.5) & (np.arange(16).reshape(4, 1, 4, 1) != 0)
CAUSAL = np.tri(4, dtype=bool)
LOWEST = np.finfo(np.float32).min


def attention(q, k, v, scores=lambda s: s, weights=lambda w: w, softmax=jax.nn.softmax):
    s = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("bhqk,bkhd->bqhd", weights(softmax(scores(s))), v)


def with_scores(change):
    return functools.partial(attention, scores=change)


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax((0.3 * q) @ k.swapaxes(-1, -2)) @ v


def own_softmax(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def equinox(q, k, v):
    layer = eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    return jax.vmap(functools.partial(layer, mask=CAUSAL))(*(x.reshape(4, 4, 16) for x in (q, k, v)))


def grouped(q, k, v):
    return q, k[:, :, :2], v[:, :, :2]


SPELLINGS = {
    "scaled scores": attention,
    "scaled queries, heads first": heads_first,
    "one head and no batch": lambda q, k, v: jax.nn.softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
    "keys along the rows": lambda q, k, v: v[0, 0].T @ jax.nn.softmax(k[0, 0] @ q[0, 0].T, axis=0),
    "one query": lambda q, k, v: attention(q[:, :1], k, v),
    "own softmax": functools.partial(attention, softmax=own_softmax),
    "a head mask of ones": functools.partial(
        attention, weights=lambda w: jnp.einsum("bhqk,h->bhqk", w, jnp.ones((2, 4), int)[1])
    ),
    "bias, then a scale": with_scores(lambda s: (BIAS + s) * 0.5 - BIAS[0].T),
    "boolean mask": with_scores(lambda s: jnp.where(MASK, s + BIAS, -1e9)),
    "inverted mask": with_scores(lambda s: jnp.where(~MASK, LOWEST, s)),
    "additive mask": with_scores(lambda s: s + jnp.where(MASK, 0, LOWEST)),
    "causal": with_scores(lambda s: jnp.where(jnp.tril(jnp.ones((4, 4), bool)), s, -jnp.inf)),
    "additive causal": with_scores(lambda s: s + jnp.triu(jnp.full((4, 4), -1e4), 1)),
    "the transpose of causal": with_scores(lambda s: jnp.where(CAUSAL.T, s, -1e9)),
    "repeated key heads": lambda q, k, v: attention(q, *(jnp.repeat(x, 2, 2) for x in grouped(q, k, v)[1:])),
    "tiled key heads": lambda q, k, v: attention(
        q, *(jnp.tile(x, (1, 1, 2, 1)) for x in grouped(q, k, v)[1:])
    ),
    "keys shared by the batch": lambda q, k, v: jax.vmap(attention, (0, None, None))(
        q[:, None], k[:1], v[:1]
    ),
    "two batch axes": lambda *qkv: jax.vmap(attention, 1)(*(x.reshape(2, 2, 4, 4, 4) for x in qkv)),
    "jax.nn": lambda *qkv: jax.nn.dot_product_attention(*grouped(*qkv), BIAS, MASK, is_causal=True),
    "jax.nn with lengths": functools.partial(
        jax.nn.dot_product_attention, key_value_seq_lengths=np.int32([4, 1, 0, 3])
    ),
    "linen": functools.partial(nn.dot_product_attention, bias=BIAS, mask=MASK),
    "equinox": equinox,
    "jit and checkpoint": jax.jit(jax.checkpoint(attention)),
    "scan": lambda q, k, v: jax.lax.scan(lambda q, _: (attention(q, k, v), None), q, length=2)[0],
}


@pytest.mark.parametrize(
    "name", slow_except(SPELLINGS, "boolean mask", "causal", "repeated key heads", "jax.nn", "scan")
)
def test_a_spelling(name):
    assert_fused("dot_product_attention", SPELLINGS[name], *QKV, bound=F16_ROUNDINGS)


def fused_op(name):
    eqns = equations(mp.autocast(SPELLINGS[name], "c=bf16"), *QKV)
    (eqn,) = (eqn for eqn in eqns if is_op(eqn) and eqn.params["op"].name == "dot_product_attention")
    return eqn.params["op"], dict(zip(dict(eqn.params["op"].operands), eqn.invars, strict=True))


@pytest.mark.parametrize("name", ["causal", "additive causal", "equinox"])
def test_a_constant_causal_mask_needs_no_array(name):
    op, operands = fused_op(name)
    assert op.is_causal and list(operands) == ["query", "key", "value"]


@pytest.mark.parametrize("name", ["repeated key heads", "jax.nn"])
def test_key_heads_are_not_repeated(name):
    assert fused_op(name)[1]["key"].aval.shape == (4, 4, 2, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda s, mask: jnp.where(mask, s, -jnp.inf),
        lambda s, mask: s + jnp.where(mask, 0, -jnp.inf),
        lambda s, mask: s + jnp.log(mask * 1.0),
        lambda s, mask: s + (1.0 - mask) * -1e4,
        lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, -jnp.inf), -1e9),
        lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, LOWEST), LOWEST),
        lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, LOWEST), -jnp.inf),
        lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, -1e4), -1e9),
    ],
)
def test_a_fully_masked_row_gives_what_the_traced_code_gave(change):
    def fn(mask):
        return attention(*QKV, scores=lambda s: change(s, mask))

    fast = mp.autocast(fn, "c=f16")
    assert fused_ops(fast, MASK) == ["dot_product_attention"]
    np.testing.assert_allclose(jax.jit(fast)(MASK).astype(np.float32), jax.jit(fn)(MASK), atol=5e-3)


def returns_weights(q, k, v):
    kept = []
    return attention(q, k, v, weights=lambda w: kept.append(w) or w), kept[0]


def dropout(w):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, w.shape), w / 0.8, 0)


NEAR_MISSES = {
    "returned weights": ("used elsewhere", returns_weights),
    "dropout": ("dropout", functools.partial(attention, weights=dropout)),
    "soft cap": ("tanh", with_scores(lambda s: 2 * jnp.tanh(s / 2))),
    "learned bias": ("needs a gradient", lambda q, k, v: attention(q, k, v, lambda s: s + v[0])),
    "another axis": ("just the keys", functools.partial(attention, softmax=lambda s: jax.nn.softmax(s, -2))),
    "a mild fill": ("large negative", with_scores(lambda s: jnp.where(MASK, s, -2.0))),
    "a bias after the mask": ("changed again", with_scores(lambda s: jnp.where(MASK, s, -1e9) + BIAS)),
    "two mild masks": ("outweigh", with_scores(lambda s: jnp.where(CAUSAL, s - 1e4 * ~MASK[1], -1e4))),
    "another head size": ("head size", lambda q, k, v: attention(q, k, v[..., :2])),
}


@pytest.mark.parametrize("name", slow_except(NEAR_MISSES, "soft cap", "learned bias"))
def test_a_near_miss_is_reported_and_stays_right(name):
    assert_left_alone(*NEAR_MISSES[name], *QKV, bound=F16_ROUNDINGS)


def test_a_learned_bias_behind_a_jit_still_gets_its_gradient():
    def fn(bias):
        return jnp.sin(attention(*QKV, scores=lambda s: s + bias)).sum()

    fast = jax.jit(mp.autocast(fn, "c=f16"))
    assert_accurate(jax.grad(fast)(BIAS), jax.grad(fn)(BIAS), bound=F16_ROUNDINGS)


def test_a_rule_for_its_products_is_followed():
    fn = jax.named_scope("attention")(attention)
    exempt = mp.autocast(fn, "c=f16", {"attention": "f32"})
    assert fused_ops(exempt, *QKV) == [] and len(near_misses(exempt, *QKV)) == 1
    (row,) = mp.explain(mp.autocast(fn, "c=f16", {"attention": "bf16"}), *QKV).rows
    assert row.operands.startswith("bfloat16") and row.source.startswith("test_fused_attention.py")


def test_a_near_miss_is_reported_for_a_function_that_was_traced_before():
    fast = jax.jit(mp.autocast(NEAR_MISSES["soft cap"][1], "c=f16"))
    fast.trace(*QKV)
    assert len(near_misses(fast, *QKV)) == 1


def test_forward_mode_and_second_derivatives():
    def curvature(fn):
        gradient = jax.grad(lambda qkv: jnp.sin(fn(*qkv)).sum())
        return jax.jit(lambda: jax.jvp(gradient, (QKV,), (QKV[::-1],))[1])()

    fn = SPELLINGS["boolean mask"]
    for actual, expected in zip(curvature(mp.autocast(fn, "c=f16,o=f32")), curvature(fn), strict=True):
        assert_accurate(actual, expected, bound=2 * F16_ROUNDINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["boolean mask", "repeated key heads", "scaled queries, heads first"])
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_sharded(name, mode):
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    spec = jax.P("data") if name == "repeated key heads" else jax.P(None, None, "model")
    fn = SPELLINGS[name]
    if mode == "manual":
        out = jax.P(None, "model") if "heads first" in name else spec
        fn = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=out)
    with jax.set_mesh(mesh):
        args = jax.device_put(QKV, spec)
        gradient = lambda fn: jax.jit(jax.grad(lambda qkv: jnp.sin(fn(*qkv)).sum()))  # noqa: E731
        fast = gradient(mp.autocast(fn, "c=f16,o=f32"))
        assert fused_ops(fast, args) == ["dot_product_attention"]
        for actual, expected in zip(fast(args), gradient(fn)(args), strict=True):
            assert_accurate(actual, expected, bound=F16_ROUNDINGS)
