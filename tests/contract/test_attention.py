"""`dot_product_attention` against float64 NumPy. On an NVIDIA GPU, "auto" runs it on fused kernels."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from tests.support import attention, oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, Backend
from tests.support.slow import slow_except
from tests.support.tracing import saved_bytes, with_gradients

on_default_device = pytest.mark.parametrize("backend", [Backend("auto", False)], ids=str)


def check(args, **options):
    y, gradients = jax.jit(with_gradients(functools.partial(mp.dot_product_attention, **options)))(*args)
    wanted_y, wanted, _ = attention.oracle(*args, **options)
    assert {x.dtype for x in (y, *gradients)} == {args[0].dtype}
    for actual, expected in zip((y, *gradients), (wanted_y, *wanted), strict=True):
        assert_accurate(actual, expected)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("mp_kernels.ops.attention.reference._BLOCK_QUERIES", 4)


@on_default_device
@pytest.mark.parametrize("name", attention.OPTIONS)
def test_each_option(backend, name):
    check(attention.operands(BF16), **attention.OPTIONS[name])


@pytest.mark.parametrize("name", attention.OPTIONS)
def test_the_oracle_has_the_meanings_of_jax_nn(name):
    (_, *args), options = attention.operands(F32), attention.OPTIONS[name]
    theirs = jax.jit(functools.partial(jax.nn.dot_product_attention, **options))
    expected = np.asarray(theirs(*args))
    # In a fully masked row, `jax.nn` also averages the values beyond the length, and we leave them out.
    compared = np.ones((attention.BATCH, attention.QUERIES), bool)
    if "key_value_seq_lengths" in options:
        lengths = options["key_value_seq_lengths"][:, None, None, None]
        args[2] = np.where(np.arange(attention.KEYS)[:, None, None] < lengths, 0, np.ones_like(args[2]))
        compared = ~np.asarray(theirs(*args)).any((2, 3))
    assert_accurate(expected[compared], attention.oracle(*attention.operands(F32), **options)[0][compared])


@on_default_device
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", attention.FURTHER_OPTIONS)
def test_each_further_option(backend, name):
    args, options = attention.operands(F32, value_dim=24), attention.FURTHER_OPTIONS[name]
    attention.assert_right(
        jax.jit(attention.both_passes(mp.dot_product_attention, options))(*args), args, options
    )


def test_the_oracle_s_gradients_are_the_derivatives_of_its_result():
    dy, *args = map(f64, attention.operands(F32, value_dim=24))
    options = attention.FURTHER_OPTIONS["all together"] | dict(
        zip(("query", "key", "value"), args, strict=True)
    )
    exact = attention.all_results(dy, **options)
    for name in ("query", "key", "value", "bias", "sinks"):
        step = normal(9, options[name].shape, np.float64, 1e-6)
        after, before = (
            attention.all_results(dy, **options | {name: options[name] + sign * step})["y"]
            for sign in (1, -1)
        )
        np.testing.assert_allclose(np.vdot(dy, after - before) / 2, np.vdot(exact[name], step), rtol=1e-6)


def test_what_the_further_options_mean():
    ones, value = np.ones((3, 1, 1), F32), np.float32([2, 4, 12]).reshape(3, 1, 1)

    def attend(key=0 * ones, **options):
        return mp.dot_product_attention(ones, key, value, **options).ravel()

    np.testing.assert_allclose(attend(segment_ids=np.int8([5, 1, 5])), [7, 4, 7], rtol=1e-6)
    np.testing.assert_allclose(attend(sinks=np.log(np.float32([6]))), [2] * 3, rtol=1e-6)
    np.testing.assert_allclose(attend(dropout_mask=np.arange(3) < 2, dropout_rate=0.5), [4] * 3, rtol=1e-6)
    # The cap levels the three scores, and the bias is added after it.
    capped = attend(1e3 * value, softcap=2, bias=np.log(np.float32([1, 1, 3])))
    np.testing.assert_allclose(capped, [8.4] * 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_ids": np.zeros((2, 10))}, TypeError, r"segment_ids must have an integer dtype.*\[2, 10\]"),
        ({"segment_ids": np.zeros((2, 10), int)}, ValueError, r"\[2, 12\], but .*\[2, 10\]. Pass a pair"),
        ({"segment_ids": (np.zeros(10, int),) * 2}, ValueError, r"segment_ids must be \[batch, queries\]"),
        ({"segment_ids": (np.zeros(10, int),) * 3}, ValueError, "segment_ids .* pair .* tuple of length 3"),
        ({"softcap": 0}, ValueError, "softcap must be positive .*, or None for no cap, not 0"),
        ({"softcap": 1e39}, ValueError, "softcap must be positive"),
        ({"softcap": np.ones(2)}, TypeError, "softcap must be a Python number"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks .* each query head, \(4,\), but it is float32\[2\]"),
        ({"sinks": np.ones(4, int)}, TypeError, "sinks must have a real floating dtype"),
        ({"dropout_rate": 0.1}, ValueError, r"bernoulli\(rng, 1 - 0.1, \(2, 4, 10, 12\)\)"),
        ({"dropout_rate": 1, "dropout_mask": True}, ValueError, "dropout_rate .* less than 1, not 1"),
        ({"dropout_mask": np.ones(12)}, TypeError, r"dropout_mask must be boolean, but it is float32\[12\]"),
        ({"dropout_mask": np.ones(10, bool)}, ValueError, r"dropout_mask must broadcast .*\[2, 4, 10, 12\]"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mp.dot_product_attention(*attention.operands(F32)[1:], **options)


@on_default_device
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", slow_except(attention.PADDED, "bias"))
def test_what_lies_beyond_the_lengths_has_no_effect(backend, name):
    attention.assert_padding_has_no_effect(BF16, attention.PADDED[name])


def test_padding_does_not_reach_the_gradient_of_a_scale_or_a_bias():
    options, args = attention.PADDED["lengths"], attention.operands(F32, batch=3)

    @jax.jit
    def gradients(dy, *args):
        def attend(scale, bias):
            return mp.dot_product_attention(*args, bias, scale=scale, **options)

        return with_gradients(attend)(dy, 0.3, normal(5, (10, 12), F32))[1]

    expected = gradients(*args)
    assert all(np.isfinite(x).all() and x.any() for x in expected)
    jax.tree.map(
        np.testing.assert_array_equal, gradients(*attention.with_padding(args, options, np.nan)), expected
    )


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"mask": np.tri(10, 12, dtype=bool)}], ids=["causal", "mask"]
)
def test_a_masked_score_is_replaced(options):
    _, query, key, value = attention.operands(BF16)
    attend = jax.jit(functools.partial(mp.dot_product_attention, backend="jnp", **options))
    expected = attend(query, key, value)[:, :6]
    for fill in (1e10, np.nan, np.inf):
        key[:, 6:] = fill
        np.testing.assert_array_equal(attend(query, key, value)[:, :6], expected)


@on_default_device
@pytest.mark.parametrize("size", [3 * 2.0**18, pytest.param(2.0**14, marks=pytest.mark.slow)])
def test_equal_scores_of_any_size_get_equal_weights(backend, size):
    dy, query, key, value = attention.operands(BF16)
    query[:], key[:] = 0, 0
    query[..., 0] = key[..., 0] = size
    y, (_, _, dvalue) = jax.jit(with_gradients(functools.partial(mp.dot_product_attention, scale=0.3)))(
        dy, query, key, value
    )
    wanted_y, (_, _, wanted_dvalue), _ = attention.oracle(dy, query, key, value, scale=0.3)
    # Every weight is 1/12, so all of them are rounded in the same direction.
    assert_accurate(y, wanted_y, bound=2 * BOUNDS["bfloat16"])
    assert_accurate(dvalue, wanted_dvalue, bound=2 * BOUNDS["bfloat16"])


@pytest.mark.usefixtures("small_blocks")
def test_every_option_in_ragged_blocks():
    check(attention.operands(F32), **attention.OPTIONS["everything"])


@on_default_device
@pytest.mark.parametrize("dtype", [F16, pytest.param(F32, marks=pytest.mark.slow)])
@oracles.seeded(3)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(17, 300), st.integers(17, 90)),
    key_heads=st.integers(1, 3),
    repeats=st.integers(1, 3),
    head_dim=st.integers(16, 40),
    is_causal=st.booleans(),
)
def test_any_shape(backend, dtype, sizes, key_heads, repeats, head_dim, is_causal):
    check(attention.operands(dtype, *sizes, key_heads * repeats, key_heads, head_dim), is_causal=is_causal)


@on_default_device
def test_length_77_with_8_query_heads_on_2_key_heads(backend):
    check(attention.operands(BF16, 1, 77, 77, 8, 2, 64), is_causal=True)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(2, 4, 10, 12), (4, 1, 12), (2, 1, 10, 12)], ids=str)
def test_the_gradient_of_a_bias(shape):
    (dy, *args), bias = attention.operands(F32), normal(5, shape, F32)
    _, (dbias,) = jax.jit(with_gradients(lambda bias: mp.dot_product_attention(*args, bias)))(dy, bias)
    assert_accurate(dbias, oracles.sum_to(attention.oracle(dy, *args, bias)[2], shape))


def test_a_row_whose_bias_is_minus_infinity_is_finite():
    dy, *args = attention.operands(F16)
    bias = np.where(np.tri(10, 12, -1), 0, -np.inf).astype(F16)
    assert mp.all_finite(with_gradients(lambda *args: mp.dot_product_attention(*args, bias))(dy, *args))


def test_scores_beyond_the_range_of_f16():
    x = np.full((3, 1, 64), 40, F32)
    y = mp.dot_product_attention(x, x, x, policy="c=f16,o=f32")
    np.testing.assert_allclose(y, x, rtol=1e-3, strict=True)


def test_a_traced_scale():
    dy, *args = attention.operands(F32)
    y = jax.jit(lambda scale: mp.dot_product_attention(*args, scale=scale))(0.3)
    assert_accurate(y, attention.oracle(dy, *args, scale=0.3)[0])


@pytest.mark.parametrize("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)], ids=str)
def test_empty_input(sizes):
    args = attention.operands(F32, *sizes)
    y, gradients = with_gradients(mp.dot_product_attention)(*args)
    assert [(x.shape, np.abs(x).sum()) for x in (y, *gradients)] == [(x.shape, 0) for x in args]


def test_the_backward_pass_keeps_no_scores():
    x = jax.ShapeDtypeStruct((2, 4096, 4, 64), BF16)
    assert saved_bytes(mp.dot_product_attention, x, x, x) == 4 * 2 * x.size + 4 * (2 * 4096 * 4)
