"""The spellings of attention that autocast replaces, and the near misses that it must not."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.runtime.primitive import is_op
from tests.support.accuracy import assert_accurate
from tests.support.backends import needs_mosaic_gpu
from tests.support.fusion import (
    F16_ROUNDINGS,
    arrays,
    assert_fused,
    assert_left_alone,
    assert_matches_f32,
    fused_ops,
    near_misses,
)
from tests.support.meshes import AUTO, make_mesh
from tests.support.programs import equations
from tests.support.slow import slow_except
from tests.support.spellings import (
    ATTENTIONS,
    BIAS,
    CAUSAL,
    LOWEST,
    MASK,
    MASKINGS,
    QKV,
    SEGMENTS,
    attention,
    own_softmax,
    soft_cap,
    with_scores,
)


@pytest.mark.parametrize(
    "name",
    slow_except(
        ATTENTIONS,
        *("boolean mask", "repeated key heads", "scan", "dropout in linen", "a sink as the last column"),
        *("softmax with where, and a learned bias", "merged heads", "packed", "one additive array"),
    ),
)
def test_a_spelling(name):
    assert_fused("dot_product_attention", ATTENTIONS[name], *QKV, bound=F16_ROUNDINGS)


def fused_op(name):
    eqns = equations(mp.autocast(ATTENTIONS[name], "c=bf16"), *QKV)
    (eqn,) = (eqn for eqn in eqns if is_op(eqn) and eqn.params["op"].name == "dot_product_attention")
    return eqn.params["op"], dict(zip(dict(eqn.params["op"].operands), eqn.invars, strict=True))


@pytest.mark.parametrize("name", ["causal", "additive causal", "equinox"])
def test_a_constant_causal_mask_needs_no_array(name):
    op, operands = fused_op(name)
    assert op.is_causal and list(operands) == ["query", "key", "value"]


@pytest.mark.parametrize(
    ("name", "window", "shapes"),
    [
        ("window", (1, 0), {}),
        ("packed", None, {"mask": (4, 4), "query_segments": (4, 4), "key_segments": (4, 4)}),
        ("one additive array", None, {"bias": (4, 4, 4), "mask": (4, 4)}),
    ],
)
def test_the_parts_of_a_mask_reach_the_op_as_such(name, window, shapes):
    op, operands = fused_op(name)
    assert (op.is_causal, op.window) == (True, window)
    assert {name: x.aval.shape for name, x in list(operands.items())[3:]} == shapes


def test_the_norms_of_the_queries_and_the_keys_are_both_fused():
    layer, x = nn.MultiHeadDotProductAttention(2, normalize_qk=True), QKV[0].reshape(4, 4, 16)
    params = jax.eval_shape(layer.init, jax.random.key(0), x)
    assert fused_ops(mp.autocast(layer.apply, "c=bf16"), params, x) == [
        "layer_norm",
        "layer_norm",
        "dot_product_attention",
    ]


def test_dropout_keeps_its_shape_and_its_rate():
    op, operands = fused_op("dropout in linen")
    assert operands["dropout_mask"].aval.shape == (4, 4) and op.dropout_rate == pytest.approx(0.2)


@pytest.mark.parametrize("name", ["repeated key heads", "jax.nn", "merged heads"])
def test_key_heads_are_not_repeated(name):
    assert fused_op(name)[1]["key"].aval.shape == (4, 4, 2, 4)


@pytest.mark.parametrize("change", MASKINGS)
def test_a_fully_masked_row_gives_what_the_traced_code_gave(change):
    def fn(mask):
        return attention(*QKV, scores=lambda s: change(s, mask))

    fast = mp.autocast(fn, "c=f16")
    assert fused_ops(fast, MASK) == ["dot_product_attention"]
    np.testing.assert_allclose(jax.jit(fast)(MASK).astype(np.float32), jax.jit(fn)(MASK), atol=5e-3)


def returns_weights(q, k, v):
    kept = []
    return attention(q, k, v, weights=lambda w: kept.append(w) or w), kept[0]


def softmax_with_epsilon(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / (e.sum(-1, keepdims=True) + 0.1)


def sink_for_each_key(s):
    e = jnp.exp(s)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(jnp.arange(4.0)))


def dropout_before_the_sink_is_dropped(s):
    joined = jnp.concatenate([s, jnp.zeros_like(s[..., :1])], -1)
    return (jax.nn.softmax(joined) * np.float32([1, 0, 1, 1, 1]))[..., :-1]


NEAR_MISSES = {
    "a sink for each key": ("between the keys", functools.partial(attention, softmax=sink_for_each_key)),
    "dropout on the sink": (
        "pass through mul",
        functools.partial(attention, softmax=dropout_before_the_sink_is_dropped),
    ),
    "a mixture of experts": (
        "no axis of queries",
        lambda q, k, v: jnp.einsum("te,ted->td", jax.nn.softmax(q[0, 0] @ k[0, 0]), v[0]),
    ),
    "returned weights": ("used elsewhere", returns_weights),
    "a gate": ("pass through mul", functools.partial(attention, weights=lambda w: w * BIAS)),
    "a bias inside the cap": ("before the soft cap", with_scores(lambda s: soft_cap(s + BIAS))),
    "a constant in the sum": ("not a sink's", functools.partial(attention, softmax=softmax_with_epsilon)),
    "a dropped key": (
        "not a sink's",
        lambda q, k, v: attention(q, k, v[:, 1:], weights=lambda w: w[..., 1:]),
    ),
    "a log-softmax": (
        "not divided by their sum",
        functools.partial(attention, softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))),
    ),
    "a softmax of its own": (
        "inside remat2",
        functools.partial(attention, softmax=jax.checkpoint(own_softmax)),
    ),
    "pruned weights": (
        "computed from its scores",
        functools.partial(attention, weights=lambda w: w * (w > 1e-9)),
    ),
    "another axis": ("just the keys", functools.partial(attention, softmax=lambda s: jax.nn.softmax(s, -2))),
    "a mild fill": ("large negative", with_scores(lambda s: jnp.where(MASK, s, -2.0))),
    "a bias after the mask": ("changed again", with_scores(lambda s: jnp.where(MASK, s, -1e9) + BIAS)),
    "two mild masks": ("outweigh", with_scores(lambda s: jnp.where(CAUSAL, s - 1e4 * ~MASK[1], -1e4))),
}


@pytest.mark.parametrize("name", slow_except(NEAR_MISSES, "a gate", "a constant in the sum"))
def test_a_near_miss_is_reported_and_stays_right(name):
    assert_left_alone(*NEAR_MISSES[name], *QKV, bound=F16_ROUNDINGS)


@pytest.mark.parametrize("mask", [MASK, CAUSAL], ids=["given", "causal"])
def test_scores_below_the_fill_lose_to_the_masked_keys_as_they_do_in_the_source(mask):
    fn = with_scores(lambda s: jnp.where(mask, s, -1e4))
    query, key, value = QKV
    args = 256 * jnp.ones_like(query), -256 * jnp.ones_like(key), value
    fast = mp.autocast(fn, "c=f16")
    assert fused_ops(fast, *args)
    assert_accurate(fast(*args), fn(*args), bound=F16_ROUNDINGS)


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
    assert row.operands.startswith("bfloat16") and row.source.startswith("spellings.py")


def test_a_near_miss_is_reported_for_a_function_that_was_traced_before():
    fast = jax.jit(mp.autocast(NEAR_MISSES["a gate"][1], "c=f16"))
    fast.trace(*QKV)
    assert len(near_misses(fast, *QKV)) == 1


def test_forward_mode_and_second_derivatives():
    def curvature(fn):
        gradient = jax.grad(lambda qkv: jnp.sin(fn(*qkv)).sum())
        return jax.jit(lambda: jax.jvp(gradient, (QKV,), (QKV[::-1],))[1])()

    fn = ATTENTIONS["boolean mask"]
    for actual, expected in zip(curvature(mp.autocast(fn, "c=f16,o=f32")), curvature(fn), strict=True):
        assert_accurate(actual, expected, bound=2 * F16_ROUNDINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["boolean mask", "repeated key heads", "scaled queries, heads first", "window"]
)
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_sharded(name, mode):
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    spec = jax.P("data") if name == "repeated key heads" else jax.P(None, None, "model")
    fn = ATTENTIONS[name]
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


LEFT_PADDING = np.where(np.arange(4) < np.arange(4).reshape(4, 1, 1, 1), np.float32(-1e9), 0)


@pytest.mark.parametrize("fill", [-1e9, LOWEST])
def test_left_padding_that_ties_with_the_causal_mask(fill):
    def fn(q, k, v):
        return attention(q, k, v, lambda s: jnp.where(CAUSAL, s + LEFT_PADDING / -1e9 * fill, fill))

    assert_fused("dot_product_attention", fn, *QKV, bound=F16_ROUNDINGS)


def test_cudnn_does_not_get_a_mask_that_the_bias_may_tie_with():
    def backend(fill):
        fast = mp.autocast(lambda x, b: attention(x, x, x, lambda s: jnp.where(MASK, s + b, fill)), "c=bf16")
        with mp.use_backend("cudnn"):
            return mp.explain(fast, np.ones((4, 4, 4, 8), np.float32), BIAS, target="h100").rows[0].backend

    assert (backend(-1e9), backend(LOWEST)) == ("jnp", "cudnn")


@needs_mosaic_gpu
@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e4, LOWEST])
def test_the_kernel_adds_a_mask_that_the_code_adds(fill):
    """The left padding spans a whole block, whose rows attend to every key and have a gradient."""
    is_real = np.arange(260) >= 140

    def fn(q, k, v):
        return attention(q, k, v, lambda s: s + jnp.where(jnp.tri(260, dtype=bool) & is_real, 0, fill))

    args = arrays(*[(1, 260, 1, 16)] * 3)
    with mp.use_backend("mosaic_gpu", interpret=True):
        assert mp.explain(mp.autocast(fn, "c=f16"), *args).rows[0].backend == "mosaic_gpu"
        assert_matches_f32(fn, *args, bound=F16_ROUNDINGS)


@pytest.mark.parametrize("garbage", [1e10, np.nan])
def test_a_masked_key_has_no_effect_beside_a_bias(garbage):
    def fn(q, k, v, bias):
        return attention(q, k, v, lambda s: jnp.where(np.arange(4) < 3, s + bias, -1e9))

    q, k, v = QKV
    args = q, np.where(np.arange(4)[:, None, None] < 3, k, np.float32(garbage)), v, BIAS
    fast = mp.autocast(fn, "c=bf16")
    assert fused_ops(fast, *args) == ["dot_product_attention"]
    assert_accurate(jax.jit(fast)(*args), fn(*args), bound=1e-2)


@pytest.mark.parametrize("traced_twice", [False, True])
def test_a_bias_that_is_computed_from_the_scores(traced_twice):
    def fn(q, k, v):
        other = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2

        def clipped(s):
            read = other if traced_twice else s
            return s + jax.lax.stop_gradient(jnp.clip(read, -5, 5) - read)

        return attention(q, k, v, clipped)

    args = np.round(QKV[0] * 16), np.round(QKV[1] * 16), QKV[2]
    fast = mp.autocast(fn, "c=bf16")
    assert "computed from its scores" in near_misses(fast, *args)[0].reason
    assert_accurate(jax.jit(fast)(*args), fn(*args), bound=1e-2)


@pytest.mark.parametrize(("policy", "factor"), [("c=f16", 1e8), ("c=f16", 1e-5), ("c=bf16", 1e-30)])
def test_a_factor_that_brings_the_queries_and_the_keys_into_range(policy, factor):
    def fn(q, k, v):
        return attention(q * factor, k * factor, v)

    args = QKV[0] / np.float32(factor), QKV[1] / np.float32(factor), QKV[2]
    assert fused_ops(mp.autocast(fn, policy), *args) == ["dot_product_attention"]
    assert_accurate(mp.autocast(fn, policy)(*args), attention(*QKV), bound=1e-2)


@pytest.mark.parametrize("name", slow_except(["packed", "one additive array", "dropout in linen"], "packed"))
def test_a_batch_that_is_placed_on_a_mesh_is_fused_too(name):
    def fn(q, k, v, tokens):
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(tokens > 0, tokens > 0))
        return ATTENTIONS[name](nn.dot_product_attention(q, k, v, mask=mask), k, v)

    tokens = jax.device_put(SEGMENTS, jax.NamedSharding(make_mesh(AUTO), jax.P("data")))
    fast = mp.autocast(fn, "c=f16")
    assert fused_ops(fast, *QKV, tokens) == ["dot_product_attention"] * 2
    actual, expected = (
        jax.jit(jax.grad(lambda *args, f=f: (f(*args) ** 2).sum()))(*QKV, tokens) for f in (fast, fn)
    )
    assert_accurate(actual, expected, bound=2 * F16_ROUNDINGS)
