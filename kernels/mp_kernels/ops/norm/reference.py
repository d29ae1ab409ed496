"""The norms and their derivatives in jnp. `multiplier` is the scale plus its offset."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.labels import Axes
from mp_kernels.ops.norm import formulas

# Three ways to turn a sum of squares that overflowed into NaN. XLA computes a norm in one pass only if that
# sum is used once, and "select" uses it twice. "remainder" uses it once, but is exact and fused only on GPUs.
# "root" uses it once and XLA's CPU library fuses it, but it needs an eps of at least `LEAST_EPS_FOR_ROOT`.
OverflowCheck = Literal["select", "remainder", "root"]
LEAST_EPS_FOR_ROOT = 2.0**-80


class RowStatistics(NamedTuple):
    """What normalizing needs to know about each row. Every array is `[..., 1]`."""

    inv_rms: jax.Array
    centre: tuple[jax.Array, jax.Array] | None  # LayerNorm's `mean` and `excess`; see `formulas`.
    mesh_axes: Axes = ()  # If several devices each hold a part of the row, the mesh axes between them.


class CotangentMeans(NamedTuple):
    """The means along each row that the backward pass needs, where `g` is `dy * multiplier`."""

    projection: jax.Array  # The mean of `g * normalized`.
    mean: jax.Array | None  # The mean of `g`, for LayerNorm.


def rounded_sum(x: jax.Array, residual: jax.Array, wide: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns `x + residual` rounded to the residual's dtype, and that rounded sum cast to `wide`."""
    total = (x.astype(wide) + residual.astype(wide)).astype(residual.dtype)
    if total.dtype == wide:
        return total, total
    # XLA may remove a cast down and up again, but it has to keep `reduce_precision`.
    bits = jnp.finfo(wide).nexp, jnp.finfo(total.dtype).nmant
    return total, jax.lax.reduce_precision(total.astype(wide), *bits)


def row_inv_rms(x: jax.Array, eps: float, check: OverflowCheck = "select", mesh_axes: Axes = ()) -> jax.Array:
    squares, width = _row_sum(x * x, mesh_axes), _width(x, mesh_axes)
    if check == "select":
        return formulas.inverse_rms(squares, width, eps)
    if check == "remainder":
        return jax.lax.rsqrt(jax.lax.rem(squares, np.array(np.inf, x.dtype)) * (1 / width) + eps)
    # The quotient of a finite sum is at least 2⁻⁸⁸, which the subtraction leaves as it is. That of an
    # infinite sum is 0, and becomes negative.
    quotient = 2.0**40 / (squares * (1 / width) + eps)
    return jnp.sqrt(quotient - 2.0**-120) * 2.0**-20


def row_statistics(
    x: jax.Array, eps: float, centred: bool, check: OverflowCheck = "select", mesh_axes: Axes = ()
) -> RowStatistics:
    centre = None
    if centred:
        mean = _row_sum(formulas.mean_terms(x, _width(x, mesh_axes)), mesh_axes)
        centre = mean, _row_sum(x - mean, mesh_axes)
    return RowStatistics(
        row_inv_rms(_centred(x, centre, mesh_axes), eps, check, mesh_axes), centre, mesh_axes
    )


def forward(
    x: jax.Array, multiplier: jax.Array | None, bias: jax.Array | None, rows: RowStatistics
) -> jax.Array:
    y = _times(_normalized(x, rows), multiplier)
    return y if bias is None else y + bias


def tangent(
    x: jax.Array,
    multiplier: jax.Array | None,
    dx: jax.Array | None,
    dscale: jax.Array | None,
    dbias: jax.Array | None,
    rows: RowStatistics,
) -> jax.Array:
    normalized = _normalized(x, rows)
    terms = [] if dscale is None else [normalized * dscale]
    if dx is not None:
        # The Jacobian of `normalized` is symmetric, so a tangent goes through it as a cotangent does.
        means = _cotangent_means(dx, normalized, rows)
        terms.append(_times(backward(x, None, dx, rows, means), multiplier))
    if dbias is not None:
        terms.append(jnp.zeros_like(x) + dbias)
    return sum(terms[1:], terms[0])


def backward_sums(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, rows: RowStatistics, row_axes: Sequence[int]
) -> tuple[tuple[RowStatistics, CotangentMeans], dict[str, jax.Array]]:
    """Returns the sums along each row that `backward` takes, and the gradients of the scale and the bias."""
    normalized = _normalized(x, rows)
    means = _cotangent_means(_times(dy, multiplier), normalized, rows)
    gradients = {"dscale": (dy * normalized).sum(row_axes)}
    if rows.centre is not None:
        gradients["dbias"] = dy.sum(row_axes)
    return (rows, means), gradients


def backward(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, rows: RowStatistics, means: CotangentMeans
) -> jax.Array:
    g = _times(dy, multiplier)
    if means.mean is not None:
        g -= means.mean
    return (g - _normalized(x, rows) * means.projection) * rows.inv_rms


def _centred(x: jax.Array, centre: tuple[jax.Array, jax.Array] | None, mesh_axes: Axes) -> jax.Array:
    return x if centre is None else formulas.centred(x, *centre, _width(x, mesh_axes))


def _normalized(x: jax.Array, rows: RowStatistics) -> jax.Array:
    return _centred(x, rows.centre, rows.mesh_axes) * rows.inv_rms


def _cotangent_means(g: jax.Array, normalized: jax.Array, rows: RowStatistics) -> CotangentMeans:
    def mean(values: jax.Array) -> jax.Array:
        return _row_sum(values, rows.mesh_axes) * (1 / _width(values, rows.mesh_axes))

    return CotangentMeans(mean(g * normalized), None if rows.centre is None else mean(g))


def _row_sum(values: jax.Array, mesh_axes: Axes) -> jax.Array:
    total = values.sum(-1, keepdims=True)
    return jax.lax.psum(total, mesh_axes) if mesh_axes else total


def _width(x: jax.Array, mesh_axes: Axes) -> int:
    return jax.core.max_dim(x.shape[-1], 1) * math.prod(map(jax.lax.axis_size, mesh_axes))


def _times(value: jax.Array, multiplier: jax.Array | None) -> jax.Array:
    return value if multiplier is None else value * multiplier
