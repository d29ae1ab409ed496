"""Turns the shape rules of `lax.ragged_dot` and `lax.ragged_dot_general` into axis labels."""

from typing import Any

import jax

from mp_kernels.core.errors import describe
from mp_kernels.core.labels import Axes
from mp_kernels.ops.matmul.shapes import Labelled, for_dot_general
from mp_kernels.ops.ragged_dot.axes import GROUPS, ROWS


def for_ragged_dot(lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array) -> tuple[Labelled, Axes]:
    """Checks the shapes, and returns the labels of the factors and the result, and those of the sizes."""
    given = f"lhs is {describe(lhs)} and rhs is {describe(rhs)}"
    if (lhs.ndim, rhs.ndim) != (2, 3):
        raise TypeError(
            f"ragged_dot: lhs must be [rows, k] and rhs must be [groups, k, n], but {given}. "
            "Use jax.vmap for a batch."
        )
    if lhs.shape[1] != rhs.shape[1]:
        raise TypeError(
            f"ragged_dot: the last axis of lhs must be as long as the middle axis of rhs, but {given}."
        )
    if group_sizes.shape != rhs.shape[:1]:
        raise TypeError(
            f"ragged_dot: group_sizes must have shape {rhs.shape[:1]}, one size for each matrix of rhs, "
            f"but it is {describe(group_sizes)} and rhs is {describe(rhs)}."
        )
    return ((ROWS, "k"), (GROUPS, "k", "n"), (ROWS, "n")), (GROUPS,)


def for_ragged_dot_general(
    lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, numbers: Any
) -> tuple[Labelled, Axes] | None:
    """The same for operands that JAX has checked. None if a batch axis is the ragged one."""
    (contracting, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in batch:
        return None
    left, right, result = for_dot_general(lhs, rhs, numbers.dot_dimension_numbers)
    names = {left[ragged]: ROWS} | {right[axis]: GROUPS for axis in numbers.rhs_group_dimensions}
    left, right, result = (tuple(names.get(label, label) for label in own) for own in (left, right, result))
    if ragged in contracting:
        result, peers = (GROUPS, *result), list(contracting)
    else:
        result = tuple(label for label in result if label != GROUPS)
        peers = [axis for axis in range(lhs.ndim) if axis not in (*contracting, *batch)]
    # Sizes of more than one axis have the batch axes, and the axes of the ragged one's kind that precede it.
    leading = [*batch, *peers[: peers.index(ragged)]] if group_sizes.ndim > 1 else []
    return (left, right, result), (*(left[axis] for axis in leading), GROUPS)
