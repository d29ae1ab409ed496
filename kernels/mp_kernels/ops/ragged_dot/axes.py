"""Reduces a grouped product with any axes to one of plain matrices.

Of the two factors and the result, one is a stack of matrices and has the axis `GROUPS`. The other two have
the axis `ROWS`. Any further axis that those two share is a batch axis, such as one that `vmap` adds. The
stack and the group sizes may each have any of the batch axes.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from mp_kernels.core.labels import Axes
from mp_kernels.ops.matmul.reference import expand_bias, positions
from mp_kernels.ops.ragged_dot import groups

ROWS, GROUPS = "rows", "groups"

# Computes the product of plain matrices, given its two factors and the row at which each group ends.
Plain = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class PlainAxes:
    """The labels that are merged into each axis of `x[rows, k]`, `w[groups, k, n]` and `y[rows, n]`.

    Attributes:
        sums_rows: True if the factors are `x` and `y`, and False if they are `x` and `w`.
        swapped: True if `x` is the second factor.
        transposed: True if `w` is a factor that is stored as `[groups, n, k]`.
    """

    sums_rows: bool
    swapped: bool
    transposed: bool
    rows: Axes
    groups: Axes
    k: Axes
    n: Axes

    def lengths(self, sizes: Mapping[str, int]) -> list[int]:
        """The lengths of the axes rows, groups, k and n."""
        return [math.prod(sizes[label] for label in own) for own in (self.rows, self.groups, self.k, self.n)]


def plain_axes(lhs: Axes, rhs: Axes, result: Axes) -> PlainAxes:
    sums_rows = GROUPS in result
    # A kernel writes rows of length n, so the factor that has the result's last axis goes second.
    swapped = result[-1] not in (*rhs, GROUPS) if sums_rows else GROUPS in lhs
    x, other = (rhs, lhs) if swapped else (lhs, rhs)
    w, y = (result, other) if sums_rows else (other, result)
    batch = tuple(label for label in x if label in y and label != ROWS)
    k, n = (tuple(label for label in own if label not in (*batch, ROWS)) for own in (x, y))
    transposed = not sums_rows and bool(k and n) and w.index(k[-1]) > w.index(n[-1])
    stacks = tuple(label for label in batch if label in w)
    return PlainAxes(sums_rows, swapped, transposed, (*batch, ROWS), (*stacks, GROUPS), k, n)


def apply(
    plain: Plain, operands: list[tuple[jax.Array, Axes]], result: Axes, sizes: Mapping[str, int]
) -> jax.Array:
    """Computes a product through `plain`. `operands` holds both factors and the sizes, with their labels."""
    lhs, rhs, (group_sizes, size_labels) = operands
    axes = plain_axes(lhs[1], rhs[1], result)

    def merged(array: jax.Array, labels: Axes, *parts: Axes) -> jax.Array:
        array = array.transpose(positions(labels, sum(parts, ())))
        return array.reshape([math.prod(sizes[label] for label in part) for part in parts])

    first, second = (rhs, lhs) if axes.swapped else (lhs, rhs)
    x = merged(*first, axes.rows, axes.k)
    if axes.sums_rows:
        other, order = merged(*second, axes.rows, axes.n), axes.groups + axes.k + axes.n
    else:
        sides = (axes.n, axes.k) if axes.transposed else (axes.k, axes.n)
        other, order = merged(*second, axes.groups, *sides), axes.rows + axes.n

    ends = groups.ends_of(group_sizes, sizes[ROWS])
    if x.shape[0] == sizes[ROWS]:
        value = plain(x, other, ends.reshape(-1))
    else:
        ends = expand_bias(ends, size_labels, (*axes.rows[:-1], GROUPS))
        by_group, ends = _regrouped(axes, ends, sizes)
        value = plain(x[by_group], other[by_group] if axes.sums_rows else other, ends)
        value = value if axes.sums_rows else value[jnp.argsort(by_group)]
    return value.reshape([sizes[label] for label in order]).transpose(positions(order, result))


def _regrouped(axes: PlainAxes, ends: jax.Array, sizes: Mapping[str, int]) -> tuple[jax.Array, jax.Array]:
    """The order of a batch's rows that brings together those of each matrix, and where each group then ends.

    Moving the rows costs less than a copy of a shared stack, or of its gradient, for each batch element.
    """
    stacks, count = axes.groups[:-1], axes.lengths(sizes)[1]
    offsets = jnp.arange(0, count, sizes[GROUPS], dtype=jnp.int32).reshape([sizes[label] for label in stacks])
    group = groups.owners(ends, sizes[ROWS])
    matrix = jnp.where(group < sizes[GROUPS], group + expand_bias(offsets, stacks, axes.rows), count)
    matrix = jnp.broadcast_to(matrix, [sizes[label] for label in axes.rows]).reshape(-1)
    by_group = jnp.argsort(matrix)
    ends = jnp.searchsorted(matrix[by_group], jnp.arange(count, dtype=jnp.int32), side="right")
    return by_group, ends.astype(jnp.int32)
