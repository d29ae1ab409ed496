"""Turns the shape rules of `jnp.matmul` and `lax.dot_general` into axis labels, and checks the shapes."""

import operator
from typing import Any

import jax

from mp_kernels.core.errors import describe
from mp_kernels.core.labels import Axes

Labelled = tuple[Axes, Axes, Axes]  # The labels of the two factors and of the result.


def for_matmul(name: str, names: str, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array, Labelled]:
    """Returns the factors without their broadcast axes, and the labels. `names` is for error messages."""
    given = f"{names[0]} is {describe(a)} and {names[1]} is {describe(b)}"
    if 0 in (a.ndim, b.ndim):
        raise ValueError(f"{name}: both factors need at least one axis, but {given}. Use * for a scalar.")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        which = "only" if b.ndim == 1 else "second-to-last"
        raise TypeError(
            f"{name}: the last axis of {names[0]} must be as long as the {which} axis of {names[1]}, "
            f"but {given}."
        )
    rank = max(a.ndim, b.ndim, 2) - 2
    batch = tuple(f"b{axis}" for axis in range(rank))
    a_sizes, b_sizes = (dict(zip(batch[::-1], x.shape[:-2][::-1], strict=False)) for x in (a, b))
    for label in batch:
        sizes = a_sizes.get(label), b_sizes.get(label)
        if None in sizes or sizes[0] == sizes[1]:
            continue
        if 1 not in sizes:
            raise ValueError(f"{name}: batch axes must be equal or 1, but {given}.")
        # An axis that only one factor has joins that factor's rows or columns, so nothing is copied.
        del (a_sizes if sizes[0] == 1 else b_sizes)[label]

    def squeezed(x: jax.Array, sizes: dict[str, int]) -> tuple[jax.Array, Axes]:
        own = batch[rank - max(x.ndim - 2, 0) :]
        dropped = [axis for axis, label in enumerate(own) if label not in sizes]
        return jax.lax.squeeze(x, dropped) if dropped else x, tuple(label for label in own if label in sizes)

    m, n = ("m",) * (a.ndim > 1), ("n",) * (b.ndim > 1)
    (a, a_batch), (b, b_batch) = squeezed(a, a_sizes), squeezed(b, b_sizes)
    return a, b, ((*a_batch, *m, "k"), (*b_batch, "k", *n), (*batch, *m, *n))


def for_dot_general(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any) -> Labelled:
    def error(rule: str) -> TypeError:
        return TypeError(
            f"dot_general: {rule}, but dimension_numbers is {dimension_numbers!r}, "
            f"lhs is {describe(lhs)} and rhs is {describe(rhs)}."
        )

    try:
        (lhs_k, rhs_k), (lhs_b, rhs_b) = (
            [[operator.index(axis) for axis in side] for side in pair] for pair in dimension_numbers
        )
    except (TypeError, ValueError):
        raise error("the form is ((lhs contracting, rhs contracting), (lhs batch, rhs batch))") from None
    for x, axes in ((lhs, lhs_k + lhs_b), (rhs, rhs_k + rhs_b)):
        if len(set(axes)) < len(axes) or not all(0 <= axis < x.ndim for axis in axes):
            raise error("each axis must exist, counted from 0, and be named once")
    for kind, left, right in (("contracting", lhs_k, rhs_k), ("batch", lhs_b, rhs_b)):
        if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
            raise error(f"the {kind} axes of lhs and rhs must have the same sizes")

    def labelled(x: jax.Array, contracting: list[int], batch: list[int], free: str) -> Axes:
        shared = {axis: f"k{i}" for i, axis in enumerate(contracting)}
        shared |= {axis: f"b{i}" for i, axis in enumerate(batch)}
        return tuple(shared.get(axis, f"{free}{axis}") for axis in range(x.ndim))

    left_labels, right_labels = labelled(lhs, lhs_k, lhs_b, "m"), labelled(rhs, rhs_k, rhs_b, "n")
    free = (label for label in left_labels + right_labels if label[0] in "mn")
    return left_labels, right_labels, (*(left_labels[axis] for axis in lhs_b), *free)
