"""`dot_product_attention` against float64 NumPy. On an NVIDIA GPU, "auto" runs it on cuDNN."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from tests.support import attention, oracles
from tests.support.accuracy import assert_accurate, normal
from tests.support.backends import BF16, F16, F32, Backend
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
    dy, *args = attention.operands(F32)
    expected = jax.jit(functools.partial(jax.nn.dot_product_attention, **attention.OPTIONS[name]))(*args)
    assert_accurate(expected, attention.oracle(dy, *args, **attention.OPTIONS[name])[0])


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
