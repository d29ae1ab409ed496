"""Grouped products for the tests: group sizes, operands, and the right results in float64."""

import jax
import numpy as np

from mp_kernels.core.arrays import BF16
from mp_kernels.ops.ragged_dot.problem import RaggedProblem
from tests.support.accuracy import assert_accurate, f64, normal


def slices(sizes, rows):
    """Each group's rows. A negative size counts as zero, and no group passes the last row."""
    start = 0
    for size in np.asarray(sizes).tolist():
        yield slice(start, start := min(start + max(size, 0), rows))


def product(x, w, sizes):
    y = np.zeros((len(x), w.shape[2]))
    for matrix, own in zip(f64(w), slices(sizes, len(x)), strict=True):
        y[own] = f64(x)[own] @ matrix
    return y


def sums(x, y, sizes):
    return np.stack([f64(x)[own].T @ f64(y)[own] for own in slices(sizes, len(x))])


def with_gradients(x, w, sizes, g):
    """The product, and the gradients of `x` and `w` for the cotangent `g`."""
    return product(x, w, sizes), product(g, np.swapaxes(w, 1, 2), sizes), sums(x, g, sizes)


def assert_matches(actual, expected):
    """Asserts that zeros are exact, that just the expected values are not finite, and the rest accurate."""
    actual, is_finite = np.asarray(actual), np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(f64(actual)), is_finite)
    np.testing.assert_array_equal(f64(actual)[expected == 0], 0)
    assert_accurate(actual[is_finite], expected[is_finite])


def problem(kind, groups, rows, k, n, dtype=BF16, out_dtype=None):
    """`kind` is "product", "transposed" for the gradient of the rows, or "sums" for that of the matrices."""
    dtypes = dtype, dtype if out_dtype is None else out_dtype
    if kind == "sums":
        return RaggedProblem(groups, k, n, rows, *dtypes, transpose_a=True)
    return RaggedProblem(groups, rows, n, k, *dtypes, transpose_b=kind == "transposed")


def operand_types(problem):
    a, b, _ = problem.array_shapes()
    flipped = zip((a, b), (problem.transpose_a, problem.transpose_b), strict=True)
    shapes = [(batch, j, i) if flip else (batch, i, j) for (batch, i, j), flip in flipped]
    factors = [jax.ShapeDtypeStruct(shape, problem.dtype) for shape in shapes]
    return [*factors, jax.ShapeDtypeStruct((problem.batch,), np.int32)]


def check_kernel(problem, sizes, run):
    """Checks `run(a, b, ends)`. Rows that are in no group hold NaN, as does all of the second group."""
    a, b = (normal(seed, kind.shape, kind.dtype) for seed, kind in enumerate(operand_types(problem)[:2]))
    own = list(slices(sizes, a.shape[1]))
    for rows in own[1], slice(own[-1].stop, None):
        a[0, rows] = np.nan
        b[(0, rows) if problem.transpose_a else 1] = np.nan
    (actual,) = run(a, b, np.int32([rows.stop for rows in own]))
    assert actual.dtype == problem.out_dtype
    if problem.transpose_a:
        assert_matches(actual, sums(a[0], b[0], sizes))
    else:
        assert_matches(actual[0], product(a[0], b.swapaxes(1, 2) if problem.transpose_b else b, sizes))
