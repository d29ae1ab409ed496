"""`layer_norm` on every backend, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from tests.support import oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, over
from tests.support.tracing import saved_bytes, with_gradients

BOTH = "layer_norm layer_norm_bwd"


def check(backend, x, parameter_dtype=F32):
    dy = normal(1, x.shape, x.dtype)
    scale, bias = (normal(seed, x.shape[-1:], parameter_dtype) for seed in (2, 3))
    fn = with_gradients(functools.partial(mp.layer_norm, **backend.options))
    y, gradients = backend.run(BOTH, fn, dy, x, scale, bias)
    assert [y.dtype, *(g.dtype for g in gradients)] == [x.dtype, x.dtype, parameter_dtype, parameter_dtype]
    assert_accurate(y, oracles.layer_norm(x, scale, bias))
    for actual, (wanted, terms) in zip(gradients, oracles.layer_norm_gradients(x, scale, dy), strict=True):
        assert_accurate(actual, wanted, terms=terms)
    return y, bias


def rows_with_mean(mean, shape, dtype):
    return (normal(0, shape, np.float64) + mean).astype(dtype)


@over(dtypes=(BF16, F16, F32), slow=("float16", "float32", "mosaic_gpu"))
@oracles.seeded(2)
@given(outer=st.lists(st.integers(1, 3), max_size=2), rows=st.integers(3, 70), width=st.integers(2, 700))
def test_values_and_gradients(backend, dtype, outer, rows, width):
    check(backend, rows_with_mean(3, (*outer, rows, width), dtype))


@over(slow=("mosaic_gpu",))
def test_a_large_mean_an_outlier_and_constant_rows(backend):
    x = rows_with_mean(1e4, (9, 203), F32)
    x[0, 0] = -1e6
    x[-4:] = np.float32([[0], [0.1], [12345.678], [-3e12]])
    y, bias = check(backend, x)
    np.testing.assert_array_equal(y[-4:], np.broadcast_to(bias, (4, 203)))


@over(slow=("triton", "mosaic_gpu", "mosaic_tpu"))
@pytest.mark.parametrize("shape", [(7, 1), (7, 5), (3, 2520), (70001,)], ids=str)
def test_odd_widths_with_a_large_mean(backend, shape):
    check(backend, rows_with_mean(1e4, shape, F32))


@over("jnp", dtypes=(BF16, F16, F32))
def test_cpu_row_blocks_with_leftover_rows(backend, dtype, monkeypatch):
    monkeypatch.setattr("mp_kernels.ops.norm.cpu.block_rows", lambda x: 8)
    check(backend, rows_with_mean(1e4 if dtype == F32 else 30, (3, 15, 77), dtype), dtype)


def test_many_constant_and_offset_rows_in_jnp():
    """There are enough bf16 rows here to reach the CPU's fastest code path."""
    x = rows_with_mean(np.linspace(-3000, 3000, 4096)[:, None], (4096, 77), BF16)
    constant = (x == x[:, :1]).all(-1)
    assert 100 < constant.sum() < 4000
    y = mp.layer_norm(x, backend="jnp")
    np.testing.assert_array_equal(f64(y)[constant], 0)
    assert_accurate(y, oracles.layer_norm(x))


@over(slow=("mosaic_gpu", "mosaic_tpu"))
@pytest.mark.parametrize("name", [None, "scale", "bias"])
def test_with_one_parameter_or_none_and_no_eps(backend, name):
    x, dy = rows_with_mean(3, (5, 100), F32), normal(1, (5, 100), F32)
    given = {name: normal(2, (100,), F32)} if name else {}
    fn = with_gradients(lambda x, given: mp.layer_norm(x, **given, eps=0, **backend.options))
    y, (dx, gradients) = backend.run(BOTH, fn, dy, x, given)
    assert_accurate(y, oracles.layer_norm(x, **given, eps=0))
    wanted = oracles.layer_norm_gradients(x, given.get("scale", 1.0), dy, eps=0)
    assert_accurate(dx, wanted[0][0])
    if name:
        assert_accurate(gradients[name], wanted[1 if name == "scale" else 2][0])


@pytest.mark.parametrize("argument", [0, 1, 2])
def test_gradient_for_one_argument(argument):
    x, dy, scale, bias = (normal(seed, shape, F32) for seed, shape in enumerate([(3, 8), (3, 8), 8, 8]))
    actual = jax.jit(jax.grad(lambda *xs: (mp.layer_norm(*xs) * dy).sum(), argument))(x, scale, bias)
    assert_accurate(actual, oracles.layer_norm_gradients(x, scale, dy)[argument][0])


@over(slow=("mosaic_gpu", "mosaic_tpu"))
def test_a_row_that_overflows_is_nan_and_changes_no_other(backend):
    x = np.tile(np.array([3, 1], BF16), (5, 50))
    x[1, 0], x[2, -1], x[3, 7] = 1e30, np.inf, np.nan
    y, (dx,) = backend.run(BOTH, with_gradients(functools.partial(mp.layer_norm, **backend.options)), x, x)
    assert np.isnan(f64(y)[1:4]).all()
    assert np.isnan(f64(dx)[1:4]).all()
    np.testing.assert_array_equal(f64(y)[::4], f64(x)[::4] - 2)
    assert np.isfinite(f64(dx)[::4]).all()


def test_the_policy_sets_only_the_output_dtype():
    y = mp.layer_norm(np.float32([9e4, 9e4 + 2]), policy="c=f16")
    np.testing.assert_array_equal(y, np.array([-1, 1], F16), strict=True)
    assert mp.layer_norm(y, out_dtype=F32, policy="c=f16").dtype == F32


@pytest.mark.parametrize("shape", [(3, 0, 20), (3, 0)], ids=str)
def test_empty_input(shape):
    x, ones = np.ones(shape, BF16), np.ones(shape[-1], F32)
    y, (dx, *parameters) = jax.jit(with_gradients(mp.layer_norm))(x, x, ones, ones)
    assert y.shape == dx.shape == shape
    np.testing.assert_array_equal(parameters, [0 * ones] * 2)


def test_the_backward_pass_keeps_only_x_and_the_scale():
    x, row = jax.ShapeDtypeStruct((4096, 4096), BF16), jax.ShapeDtypeStruct((4096,), F32)
    assert saved_bytes(mp.layer_norm, x, row, row) == 2 * x.size + 4 * row.size
