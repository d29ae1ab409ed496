"""Builds problems for the kernels of any backend, with random operands and expected results in float64."""

import dataclasses

import numpy as np

from mp_kernels.core.arrays import BF16, F16, F32, round_up
from mp_kernels.ops.cross_entropy.problem import ROW_MULTIPLE, RowsProblem
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.norm.problem import NormBackward, NormForward
from mp_kernels.ops.unscale.formulas import SHIFTS
from mp_kernels.ops.unscale.problem import StatsProblem, UnscaleProblem
from tests.support.accuracy import assert_accurate, f64, normal


def matmul(m, n, k, *, batch=1, dtype=BF16, out_dtype=None, **options):
    return MatmulProblem(batch, m, n, k, dtype, dtype if out_dtype is None else out_dtype, **options)


def norm(rows, width, dtype=BF16, **changes):
    return dataclasses.replace(NormForward(1, rows, width, 1e-6, 0.0, dtype, dtype, dtype), **changes)


def norm_backward(rows, width, dtype=BF16, **changes):
    problem = NormBackward(1, rows, width, 1e-6, 0.0, dtype, dtype, dtype, (dtype,), True)
    return dataclasses.replace(problem, **changes)


def layer_norm(rows, width, dtype=BF16, **changes):
    return norm(rows, width, dtype, **{"centred": True, "bias_dtype": dtype} | changes)


def layer_norm_backward(rows, width, dtype=BF16, **changes):
    return norm_backward(rows, width, dtype, **{"centred": True, "with_dbias": True} | changes)


def loss_rows(rows, classes, dtype=BF16, **changes):
    width = round_up(classes, ROW_MULTIPLE)
    problem = RowsProblem(1, rows, classes, width, dtype, dtype, False, ("label",), None, 1.0, False)
    return dataclasses.replace(problem, **changes)


def stats(shapes, dtypes=(F16,), groups=None):
    return StatsProblem(tuple(shapes), _cycled(dtypes, shapes), groups)


def unscale(shapes, dtypes=(F16,), out_dtypes=(F32,), groups=None, in_place=(False,)):
    dtypes, out_dtypes, in_place = (_cycled(values, shapes) for values in (dtypes, out_dtypes, in_place))
    return UnscaleProblem(tuple(shapes), dtypes, groups, out_dtypes, in_place)


def _cycled(values, shapes):
    return tuple(values[i % len(values)] for i in range(len(shapes)))


def operand_types(problem):
    """Returns the shape and dtype of each operand."""
    if isinstance(problem, MatmulProblem):
        a = (problem.k, problem.m) if problem.transpose_a else (problem.m, problem.k)
        b = (problem.n, problem.k) if problem.transpose_b else (problem.k, problem.n)
        slots = [(a, problem.dtype), (b, problem.dtype), ((1, problem.n), problem.bias_dtype)]
        lead = (problem.batch,)
    elif isinstance(problem, NormForward | NormBackward):
        rows, lead = (problem.rows, problem.width), (problem.groups,)
        forward = isinstance(problem, NormForward)
        others = [problem.residual_dtype] if forward else [problem.dy_dtype, problem.dsum_dtype]
        slots = [(rows, problem.x_dtype), ((1, problem.width), problem.scale_dtype)]
        slots += [((1, problem.width), problem.bias_dtype)] if forward else []
        slots += [(rows, dtype) for dtype in others]
    elif isinstance(problem, RowsProblem):
        lead = (problem.groups,)
        slots = [((problem.rows, problem.width), problem.dtype), ((problem.rows,), np.dtype(np.int32))]
        slots += [((1, problem.width), F32)] * problem.has_bias
        slots += [((problem.rows, 4), F32)] * (problem.dz_dtype is not None)
    else:
        slots = [((), F32), *zip(problem.shapes, problem.dtypes, strict=True)]
        lead = () if problem.groups is None else (problem.groups,)
    return [((*lead, *shape), dtype) for shape, dtype in slots if dtype is not None]


def operands(problem):
    arrays = [np.asarray(normal(seed, *kind)) for seed, kind in enumerate(operand_types(problem))]
    if isinstance(problem, MatmulProblem):  # Keep the sums near 1, where activations are not linear.
        arrays[0] = (f64(arrays[0]) / problem.k**0.5).astype(problem.dtype)
    elif getattr(problem, "centred", False):  # A mean that is wrongly masked must be visible.
        arrays[0] = (f64(arrays[0]) + 3).astype(problem.x_dtype)
    elif isinstance(problem, RowsProblem):  # The labels run from the first class to the last.
        arrays[0][..., problem.classes :] = np.nan
        arrays[1].flat = np.linspace(problem.classes - 1, 0, arrays[1].size)
    return arrays


def assert_right(problem, arrays, results):
    expected = _EXPECTED[type(problem)](problem, *arrays)
    if isinstance(problem, StatsProblem):  # For values near 1, only the unshifted sum is within f32's range.
        results = [results[0], results[1][..., SHIFTS.index(1.0)]]
    if isinstance(problem, RowsProblem):
        *sums, argmax = np.moveaxis(results[0], -1, 0)
        sums = sums if "uniform" in problem.terms else sums[:-1]
        results = [*sums, *[argmax.astype(np.int32)] * problem.with_argmax, *results[1:]]
    assert [result.dtype for result in results] == [dtype for _, dtype, _ in expected]
    for result, (values, dtype, terms) in zip(results, expected, strict=True):
        if dtype == np.int32:
            np.testing.assert_array_equal(result, values)
        else:
            assert_accurate(result, values, terms=terms)


def _matmul(problem, a, b, bias=0.0):
    a, b = f64(a), f64(b)
    z = (a.swapaxes(1, 2) if problem.transpose_a else a) @ (b.swapaxes(1, 2) if problem.transpose_b else b)
    z += f64(bias)
    activate = {
        None: lambda z: z,
        "relu": lambda z: np.maximum(z, 0),
        "silu": lambda z: z / (1 + np.exp(-z)),
        "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    }[problem.activation]
    slope = (activate(z + 1e-8) - activate(z - 1e-8)) / 2e-8
    return [(activate(z), problem.out_dtype, None), (slope, problem.dtype, None)][: 1 + problem.with_slope]


def _split_scale(problem, arrays):
    if problem.scale_dtype is None:
        return 1.0, arrays
    return f64(arrays[0]) + problem.scale_offset, arrays[1:]


def _centred(problem, x):
    return x - x.mean(-1, keepdims=True) if problem.centred else x


def _inverse_rms(problem, x):
    return 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + problem.eps)


def _norm(problem, x, *rest):
    multiplier, residual = _split_scale(problem, rest)
    bias, *residual = residual if problem.bias_dtype is not None else (0.0, *residual)
    x = f64((x.astype(F32) + residual[0].astype(F32)).astype(problem.residual_dtype) if residual else x)
    y = _centred(problem, x) * _inverse_rms(problem, _centred(problem, x)) * multiplier + f64(bias)
    return [(y, problem.out_dtype, None), (x, problem.residual_dtype, None)][: 1 + len(residual)]


def _norm_backward(problem, x, *rest):
    multiplier, (dy, *dsum) = _split_scale(problem, rest)
    x, dy = _centred(problem, f64(x)), f64(dy)
    inv_rms = _inverse_rms(problem, x)
    direct = dy * multiplier * inv_rms
    dx = (
        _centred(problem, direct)
        - x * inv_rms**2 * np.mean(direct * x, -1, keepdims=True)
        + sum(map(f64, dsum))
    )
    results = [(dx, dtype, direct if problem.width == 1 else None) for dtype in problem.dx_dtypes]
    terms = {"dscale": dy * x * inv_rms, "dbias": dy}
    return results + [(terms[name].sum(1, keepdims=True), F32, None) for name in problem.parameter_gradients]


def _loss_rows(problem, z, labels, *rest):
    z = (f64(z) + (f64(rest[0]) if problem.has_bias else 0))[..., : problem.classes]
    gain = problem.softcap or problem.scale
    values = np.tanh(z * problem.scale / gain) if problem.softcap else z
    one_hot = np.arange(problem.classes) == labels[..., None]
    peak = values.max(-1, keepdims=True)
    exponentials = np.exp(gain * (values - peak))
    total = exponentials.sum(-1, keepdims=True)
    sums = [peak[..., 0], total[..., 0], np.where(one_hot, values, 0).sum(-1)]
    sums += [(peak - values).mean(-1)] * ("uniform" in problem.terms)
    results = [(x, F32, None) for x in sums] + [(values.argmax(-1), np.int32, None)] * problem.with_argmax
    if problem.dz_dtype is None:
        return results
    base, growth, label, uniform = np.moveaxis(f64(rest[-1])[..., None], -2, 0)
    factor = base + growth * (gain * peak + np.log(total)) * ("squared" in problem.terms)
    dz = (exponentials / total * factor - label * one_hot - uniform) * problem.scale
    dz *= 1 - values**2 if problem.softcap else 1
    return [
        *results,
        (np.pad(dz, [(0, 0), (0, 0), (0, problem.width - problem.classes)]), problem.dz_dtype, None),
    ]


def _unscaled_rows(inv_scale, leaves):
    return [f64(leaf).reshape(*inv_scale.shape, -1) * f64(inv_scale)[..., None] for leaf in leaves]


def _unscale(problem, inv_scale, *leaves):
    rows = _unscaled_rows(inv_scale, leaves)
    results = [
        (row.reshape(leaf.shape), dtype, None)
        for row, leaf, dtype in zip(rows, leaves, problem.out_dtypes, strict=True)
    ]
    return [*results, (~np.isfinite(np.concatenate(rows, -1)).all(-1), np.dtype(np.int32), None)]


def _stats(problem, inv_scale, *leaves):
    rows = _unscaled_rows(inv_scale, leaves)
    peaks = np.stack([np.abs(row).max(-1) for row in rows], -1)
    return [(peaks, F32, None), (np.stack([np.sum(row * row, -1) for row in rows], -1), F32, None)]


_EXPECTED = {
    MatmulProblem: _matmul,
    NormForward: _norm,
    NormBackward: _norm_backward,
    RowsProblem: _loss_rows,
    UnscaleProblem: _unscale,
    StatsProblem: _stats,
}
