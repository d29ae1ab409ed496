"""A grouped product as the kernels see it."""

import dataclasses
from typing import Literal

from mp_kernels.core.arrays import ceil_div
from mp_kernels.ops.matmul.problem import MatmulProblem


@dataclasses.dataclass(frozen=True)
class RaggedProblem(MatmulProblem):
    """A product whose m or k axis is divided into `batch` groups. It has no bias and no activation.

    Without `transpose_a`, each group of rows has its own matrix: `a[1, m, k]` and `b[batch, k, n]`, which is
    stored with its last two axes swapped if `transpose_b` is set, give `y[1, m, n]`. Rows that are in no
    group give zeros.

    With `transpose_a`, each group has its own sum: `a[1, k, m]` and `b[1, k, n]` give `y[batch, m, n]`. That
    is the gradient of the matrices.

    The third operand is `ends[batch]`, the int32 index at which each group ends. It never decreases, and it
    stays within the divided axis.
    """

    @property
    def ragged_axis(self) -> Literal["m", "k"]:
        return "k" if self.transpose_a else "m"

    def row_tiles(self, height: int) -> int:
        return super().row_tiles(height) if self.transpose_a else ceil_div(self.m, height) + self.batch

    def array_shapes(self) -> list[tuple[int, ...]]:
        matrices, results = (1, self.batch) if self.transpose_a else (self.batch, 1)
        return [(1, self.m, self.k), (matrices, self.k, self.n), (results, self.m, self.n)]
