"""`unscale_and_check`, `grad_stats` and `all_finite` on every backend, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from mp_kernels.ops.unscale import reference
from mp_kernels.ops.unscale.formulas import norm_from_sums
from tests.support import oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, WITH_F16, over

shapes = st.lists(st.integers(1, 40), max_size=3) | st.lists(st.integers(100, 9000), min_size=1, max_size=1)


def everything(backend, **keywords):
    def fn(tree, scale):
        return (
            mp.unscale_and_check(tree, scale, **keywords, **backend.options),
            mp.grad_stats(tree, scale, **backend.options),
            mp.all_finite(tree, **backend.options),
        )

    return fn


def run_everything(backend, tree, scale, **keywords):
    return backend.run("unscale grad_stats", everything(backend, **keywords), tree, np.float32(scale))


@over(dtypes=(BF16, F16, F32), slow=("triton", "mosaic_gpu", "mosaic_tpu", "float16", "float32"))
@oracles.seeded(3)
@given(shapes=st.lists(shapes, min_size=3, max_size=5))
def test_values(backend, dtype, shapes):
    tree = [normal(i, shape, F32 if i == 1 else dtype, 100) for i, shape in enumerate(shapes)]
    (unscaled, finite), stats, all_finite = run_everything(backend, tree, 1000)
    expected = [f64(leaf) / 1000 for leaf in tree]
    assert finite.dtype == stats.finite.dtype == all_finite.dtype == bool
    assert finite & stats.finite & all_finite
    for actual, peak, wanted in zip(unscaled, stats.max_abs, expected, strict=True):
        assert actual.dtype == peak.dtype == F32
        assert_accurate(actual, wanted)
        assert_accurate(peak, np.abs(wanted).max())
    assert_accurate(stats.norm, np.sqrt(sum((leaf**2).sum() for leaf in expected)))


@over(
    dtypes=(BF16, F32),
    slow=(
        "mosaic_tpu",
        "mosaic_gpu",
        "float32",
    ),
)
def test_one_bad_value_anywhere_in_ragged_leaves(backend, dtype):
    clean = [np.ones(shape, dtype) for shape in ((5003,), (37, 131), (1,))]
    compiled = jax.jit(everything(backend))
    assert run_everything(backend, clean, 4)[0][1]
    for value in (np.inf, -np.inf, np.nan):
        for leaf in range(len(clean)):
            for position in (0, -1):
                tree = [x.copy() for x in clean]
                tree[leaf].flat[position] = value
                (_, finite), stats, all_finite = compiled(tree, np.float32(4))
                assert [finite, stats.finite, all_finite, np.isfinite(stats.norm)] == [False] * 4
                assert [bool(np.isfinite(peak)) for peak in stats.max_abs] == [i != leaf for i in range(3)]


@over(
    slow=(
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
@pytest.mark.parametrize(
    "value, scale, finite", [(3e38, 0.5, False), (3e38, 1, True), (1, np.inf, False), (1, 0, False)]
)
def test_finiteness_is_checked_after_unscaling(backend, value, scale, finite):
    (_, flag), stats, all_finite = run_everything(backend, np.full(4, value, F32), scale)
    assert [flag, stats.finite, all_finite] == [finite, finite, True]


@over(dtypes=(BF16, F16))
def test_a_value_that_overflows_only_when_rounded(backend, dtype):
    edge = np.float32(65520 if dtype == F16 else (2 - 2**-8) * 2.0**127)
    fn = functools.partial(mp.unscale_and_check, loss_scale=1, out_dtype=dtype, **backend.options)
    for value, finite in ((np.nextafter(edge, np.float32(0)), True), (edge, False), (-edge, False)):
        out, flag = backend.run("unscale", fn, np.full(128, value, F32))
        assert out.dtype == dtype
        assert flag == finite == np.isfinite(f64(out)).all()


@over(*WITH_F16)
def test_f16_extremes(backend):
    tree = [np.full((128, 128), 200, F16), np.full(128, 1e-4, F16)]
    ((_, small), finite), stats, _ = run_everything(backend, tree, 2**15, policy="p=f16,c=f16")
    assert finite
    assert_accurate(small, f64(tree[1]) / 2**15)
    assert_accurate(stats.norm, 200 * 128 / 2**15)


@over(
    slow=(
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
def test_the_norm_neither_overflows_nor_underflows(backend):
    leaf = normal(0, (128, 128), F32)
    fn = jax.jit(functools.partial(mp.grad_stats, **backend.options))
    backend.run("grad_stats", fn, [leaf, leaf[0]])
    for size in 10.0 ** np.arange(-32, 37, 2):
        tree = [(f64(x) * size).astype(F32) for x in (leaf, leaf[0])]
        assert_accurate(fn(tree).norm, np.sqrt(sum((f64(x) ** 2).sum() for x in tree)))
        assert_accurate(fn(np.float32(size)).norm, size)


def test_the_norm_in_the_jnp_form_that_accelerators_get():
    norm = jax.jit(lambda leaf: norm_from_sums(reference.stats(leaf, jnp.ones((), F32))[1]))
    for size in 10.0 ** np.arange(-32, 37, 4):
        assert_accurate(norm(np.float32(size)), size)
        assert_accurate(norm(np.full(4, size, F32)), 2 * size)


@over(
    slow=(
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
def test_leaves_of_every_kind(backend):
    untouched = {
        "int": np.arange(3),
        "bool": jnp.array([True]),
        "float0": np.zeros(2, jax.dtypes.float0),
        "key": jax.random.key(0),
        "none": None,
        "text": "a",
    }
    inexact = {
        "complex": np.complex64([1 + 2j]),
        "empty": np.ones((0, 3), BF16),
        "f16": np.full(128, 2, F16),
        "kernel": np.full(128, 8, F32),
        "python": 2.0,
        "scalar": np.float32(-6),
    }
    backend.lower("unscale grad_stats", everything(backend), inexact, 4.0)
    (out, finite), stats, all_finite = everything(backend)(untouched | inexact, mp.StaticLossScale(4))
    assert finite & stats.finite & all_finite
    assert all(out[name] is leaf and stats.max_abs[name] is None for name, leaf in untouched.items())
    for name, leaf in inexact.items():
        expected = np.asarray(leaf).astype(np.complex64 if name == "complex" else F32) / 4
        np.testing.assert_array_equal(out[name], expected, strict=True)
        assert_accurate(stats.max_abs[name], np.abs(expected).max(initial=0))
    assert_accurate(stats.norm, np.sqrt(5 + 128 * 4 + 128 * 64 + 4 + 36) / 4)
    for bad in ({"complex": np.complex64([complex(1, np.nan)])}, {"f16": np.full(128, np.inf, F16)}):
        (_, finite), stats, all_finite = everything(backend)(untouched | inexact | bad, 4)
        assert not (finite | stats.finite | all_finite)


@over()
def test_an_empty_tree_is_finite(backend):
    (out, finite), stats, all_finite = everything(backend)({}, 8.0)
    assert (out, stats.max_abs, stats.norm) == ({}, {}, 0)
    assert finite & stats.finite & all_finite


@over()
def test_the_gradient_of_unscaling(backend):
    x = normal(0, (128,), F32)
    fn = jax.value_and_grad(lambda x: (mp.unscale_and_check(x, 4, **backend.options)[0] ** 2).sum())
    assert_accurate(backend.run("unscale", fn, x)[1], f64(x) / 8)
