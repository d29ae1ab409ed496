"""A tree of gradients as the kernels see it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class TreeProblem:
    """Operands: `inv_scale`, an f32 scalar; then the leaves, in their own shapes. No leaf is empty.

    Under `vmap`, `groups` is a number, and every operand and result has one more leading axis of that size.
    """

    shapes: tuple[tuple[int, ...], ...]  # without the groups' axis
    dtypes: tuple[np.dtype, ...]
    groups: int | None

    def array_shapes(self) -> list[tuple[int, ...]]:
        return [shape if self.groups is None else (self.groups, *shape) for shape in self.shapes]

    def array_dtypes(self) -> list[np.dtype]:
        return list(self.dtypes)


@dataclasses.dataclass(frozen=True)
class UnscaleProblem(TreeProblem):
    """Results: each leaf times `inv_scale` in f32, rounded to its `out_dtypes` entry; then an int32 scalar,
    1 if any rounded value is inf or NaN and else 0.

    A leaf that is `in_place` was donated and keeps its dtype: its result should take over its buffer.
    """

    out_dtypes: tuple[np.dtype, ...]
    in_place: tuple[bool, ...]

    def array_dtypes(self) -> list[np.dtype]:
        return [*self.dtypes, *self.out_dtypes]


@dataclasses.dataclass(frozen=True)
class StatsProblem(TreeProblem):
    """Results, both f32, of each leaf's `formulas.magnitude(leaf * inv_scale)`: the largest, `[leaves]`;
    and the sums of its `formulas.scaled_squares`, `[leaves, 3]`.
    """
