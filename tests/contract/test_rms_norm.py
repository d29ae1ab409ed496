"""`rms_norm` and `add_rms_norm` on every backend, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from mp_kernels.ops.norm import reference
from tests.support import oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, WITH_F16, over
from tests.support.tracing import saved_bytes, with_gradients

BOTH = "rms_norm rms_norm_bwd"


def check_norm(backend, shape, dtype, scale_dtype, offset=0.0):
    x, dy, scale = normal(0, shape, dtype, 3), normal(1, shape, dtype), normal(2, shape[-1:], scale_dtype)
    fn = with_gradients(functools.partial(mp.rms_norm, scale_offset=offset, **backend.options))
    y, gradients = backend.run(BOTH, fn, dy, x, scale)
    assert [y.dtype, *(g.dtype for g in gradients)] == [dtype, dtype, scale_dtype]
    assert_accurate(y, oracles.rms_norm(x, f64(scale) + offset))
    expected = oracles.rms_norm_gradients(x, f64(scale) + offset, dy)
    for actual, (wanted, terms) in zip(gradients, expected, strict=True):
        assert_accurate(actual, wanted, terms=terms)


def check_add_norm(backend, shape, dtype, residual_dtype):
    x, dy = normal(0, shape, dtype), normal(1, shape, dtype)
    residual, dsum = normal(2, shape, residual_dtype, 4), normal(3, shape, residual_dtype)
    scale = normal(4, shape[-1:], F32)
    fn = with_gradients(functools.partial(mp.add_rms_norm, **backend.options))
    (y, total), (dx, dresidual, dscale) = backend.run(BOTH, fn, (dy, dsum), x, residual, scale)
    rounded = (x.astype(F32) + residual.astype(F32)).astype(residual_dtype)
    np.testing.assert_array_equal(total, rounded, strict=True)
    assert [y.dtype, dx.dtype, dresidual.dtype] == [dtype, dtype, residual_dtype]
    assert_accurate(y, oracles.rms_norm(rounded, scale))
    (through, _), (wanted_dscale, terms) = oracles.rms_norm_gradients(rounded, scale, dy)
    assert_accurate(dx, through + f64(dsum))
    assert_accurate(dresidual, through + f64(dsum))
    assert_accurate(dscale, wanted_dscale, terms=terms)


@over(
    dtypes=(BF16, F16, F32),
    slow=(
        "mosaic_gpu",
        "float32",
    ),
)
@oracles.seeded(3)
@given(
    outer=st.lists(st.integers(1, 3), max_size=2),
    rows=st.integers(3, 70),
    width=st.integers(2, 700),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_values_and_gradients(backend, dtype, outer, rows, width, offset):
    check_norm(backend, (*outer, rows, width), dtype, F32, offset)


@over(
    slow=(
        "triton",
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
@pytest.mark.parametrize("width", [1, 5, 576, 2520])
def test_odd_widths(backend, width):
    check_norm(backend, (7, width), BF16, F32)


@over("jnp", dtypes=(BF16, F16, F32))
def test_cpu_row_blocks_with_leftover_rows(backend, dtype, monkeypatch):
    monkeypatch.setattr("mp_kernels.ops.norm.cpu.block_rows", lambda x: 8)
    check_norm(backend, (3, 15, 77), dtype, F32, offset=1.0)
    if dtype != F32:
        check_add_norm(backend, (3, 15, 77), dtype, F32)


@pytest.mark.parametrize("guard", ["select", "remainder", "root"])
def test_an_overflow_guard_changes_no_other_row(guard):
    x = np.float32([[1e30, 0], [3, 4], [1e19, 1e19], [1e-20, 0]])
    eps = reference.LEAST_EPS_FOR_ROOT
    y = jax.jit(lambda x: x * reference.row_inv_rms(x, eps, guard))(x)
    assert np.isnan(y[0]).all()
    for row in range(1, len(x)):
        assert_accurate(y[row], oracles.rms_norm(x[row], eps=eps))


@pytest.mark.parametrize("eps", [0.0, 1e-30, reference.LEAST_EPS_FOR_ROOT, 1e-6])
def test_many_rows_of_every_magnitude_in_jnp(eps):
    """There are enough bf16 rows here to reach the CPU's fastest code path."""
    sizes = 2.0 ** np.linspace(-55, 58, 4096)[:, None]
    x = normal(0, (4096, 128), BF16, sizes)
    y = f64(mp.rms_norm(x, eps=eps, backend="jnp"))
    np.testing.assert_allclose(y, oracles.rms_norm(x, eps=eps), rtol=2.0**-8 * 1.01)


@over(slow=("mosaic_gpu",))
def test_one_very_wide_row(backend):
    check_norm(backend, (65536,), BF16, F32)


@over(slow=("mosaic_gpu", "triton"))
def test_a_bf16_scale_gradient_is_summed_in_f32(backend):
    x = np.ones((32768, 128), BF16)
    fn = with_gradients(functools.partial(mp.rms_norm, eps=0.0, **backend.options))
    _, (_, dscale) = backend.run(BOTH, fn, x, x, x[0])
    np.testing.assert_array_equal(dscale, np.full(128, 32768, BF16), strict=True)


@over()
def test_without_a_scale_and_with_no_eps(backend):
    x, dy = (normal(seed, (5, 100), F32) for seed in (0, 1))
    y, (dx,) = backend.run(
        BOTH, with_gradients(functools.partial(mp.rms_norm, eps=0, **backend.options)), dy, x
    )
    assert_accurate(y, oracles.rms_norm(x, eps=0))
    assert_accurate(dx, oracles.rms_norm_gradients(x, 1.0, dy, eps=0)[0][0])


@over(dtypes=(BF16, F16), slow=("float16",))
@pytest.mark.parametrize("wide_residual", [False, True])
def test_add_rms_norm(backend, dtype, wide_residual):
    check_add_norm(backend, (21, 200), dtype, F32 if wide_residual else dtype)


@over(dtypes=(BF16, F16))
def test_it_is_the_rounded_sum_that_is_normalised(backend, dtype):
    x, residual = (normal(seed, (4, 100), dtype) for seed in (0, 1))
    fn = functools.partial(mp.add_rms_norm, out_dtype=F32, **backend.options)
    y, total = backend.run("rms_norm", fn, x, residual)
    assert_accurate(y, oracles.rms_norm(total))


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("argument", [0, 1, 2])
def test_gradient_of_one_add_rms_norm_result_for_one_argument(result, argument):
    args = normal(0, (3, 8), F32), normal(1, (3, 8), F32), normal(2, (8,), F32)
    dy = normal(3, (3, 8), F32)
    actual = jax.jit(jax.grad(lambda *xs: (mp.add_rms_norm(*xs)[result] * dy).sum(), argument))(*args)
    (dx, _), (dscale, _) = oracles.rms_norm_gradients(args[0] + args[1], args[2], dy)
    assert_accurate(actual, [(dx, dx, dscale), (dy, dy, np.zeros(8))][result][argument])


@over(*WITH_F16)
def test_f16_rows_whose_squares_overflow_f16(backend):
    x = np.repeat(np.array([[300], [6e4]], F16), 128, 1)
    np.testing.assert_array_equal(
        backend.run("rms_norm", functools.partial(mp.rms_norm, **backend.options), x), 1
    )


@over(*WITH_F16)
def test_the_input_is_not_cast_down_first(backend):
    fn = functools.partial(mp.rms_norm, policy="c=f16", **backend.options)
    y = backend.run("rms_norm", fn, np.full((128, 128), 9e4, F32))
    np.testing.assert_array_equal(y, np.ones((128, 128), F16), strict=True)


@over()
def test_a_mean_square_beyond_f32_is_never_a_silent_zero(backend):
    x = np.ones((4096 if backend.name == "jnp" else 128, 128), BF16)  # 4096 reaches the fast CPU path.
    x[3] = 1e30
    y, (dx,) = backend.run(BOTH, with_gradients(functools.partial(mp.rms_norm, **backend.options)), x, x)
    assert np.isnan(f64(y)[3]).all()
    assert np.isnan(f64(dx)[3]).all()
    np.testing.assert_array_equal(np.delete(f64(y), 3, 0), 1)


@over(*WITH_F16)
def test_rows_of_zeros_with_an_eps_below_f16(backend):
    x = np.zeros((128, 128), F16)
    fn = with_gradients(functools.partial(mp.rms_norm, eps=1e-8, **backend.options))
    y, (dx, dscale) = backend.run(BOTH, fn, x + 1, x, x[0] + 1)
    np.testing.assert_array_equal(y, 0)
    np.testing.assert_array_equal(dx, 1e4)
    np.testing.assert_array_equal(dscale, 0)


@over()
def test_the_offset_is_added_in_f32(backend):
    fn = functools.partial(mp.rms_norm, eps=0.0, scale_offset=1, out_dtype=F32, **backend.options)
    y = backend.run("rms_norm", fn, np.ones((128, 128), BF16), np.full(128, 2**-8, BF16))
    np.testing.assert_allclose(y, 1.00390625, rtol=1e-6)


@over()
@pytest.mark.parametrize("shape", [(3, 0, 2520), (3, 0)], ids=str)
def test_empty_input(backend, shape):
    x = np.ones(shape, BF16)
    fn = with_gradients(functools.partial(mp.rms_norm, **backend.options))
    y, (dx, dscale) = backend.run("", fn, x, x, np.ones(shape[-1], F32))
    assert y.shape == dx.shape == shape
    np.testing.assert_array_equal(dscale, np.zeros(shape[-1], F32), strict=True)


@over()
def test_no_cotangent_is_overwritten(backend):
    x, dy = (normal(seed, (6, 40), F32) for seed in (0, 1))
    norm = functools.partial(mp.rms_norm, **backend.options)
    _, (dx,) = backend.run(BOTH, with_gradients(lambda x: x + norm(jnp.sin(norm(x)))), dy, x)
    inner = oracles.rms_norm(x)
    middle = oracles.rms_norm_gradients(np.sin(inner), 1.0, dy)[0][0] * np.cos(inner)
    assert_accurate(dx, dy + oracles.rms_norm_gradients(x, 1.0, middle)[0][0])


@over()
@pytest.mark.parametrize("op", [mp.rms_norm, lambda x, scale, **k: mp.add_rms_norm(x, x, scale, **k)])
def test_the_backward_pass_keeps_little_more_than_x(backend, op):
    x, scale = jax.ShapeDtypeStruct((4096, 4096), BF16), jax.ShapeDtypeStruct((4096,), F32)
    assert 1 <= saved_bytes(functools.partial(op, **backend.options), x, scale) / (x.size * 2) <= 1.05
