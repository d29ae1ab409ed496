"""A tree of gradients as the kernels see it."""

import dataclasses
from typing import ClassVar

import numpy as np

from mp_kernels.core.family import Problem


@dataclasses.dataclass(frozen=True)
class TreeProblem(Problem):
    """Operands: `inv_scale`, an f32 scalar; then the leaves, in their own shapes. No leaf is empty.

    Under `vmap`, `groups` is a number, and every operand and result has one more leading axis of that size.
    """

    shapes: tuple[tuple[int, ...], ...]  # These leave out the axis of the groups.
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

    not_in_tuning_key: ClassVar[tuple[str, ...]] = ("in_place",)

    def array_dtypes(self) -> list[np.dtype]:
        return [*self.dtypes, *self.out_dtypes]


@dataclasses.dataclass(frozen=True)
class StatsProblem(TreeProblem):
    """Statistics of each leaf's `formulas.magnitude(leaf * inv_scale)`.

    Results, both f32: the largest magnitude of each leaf, `[leaves]`; then the three sums of its
    `formulas.scaled_squares`, `[leaves, 3]`.
    """
