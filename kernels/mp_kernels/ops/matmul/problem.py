"""A product as the kernels see it."""

import dataclasses
from typing import Literal

import numpy as np

from mp_kernels.core.arrays import ceil_div
from mp_kernels.core.family import Problem


@dataclasses.dataclass(frozen=True)
class MatmulProblem(Problem):
    """`activation(a @ b + bias)`, summed in f32 and rounded once.

    Operands: `a[batch, m, k]` and `b[batch, k, n]`, both of `dtype`, each stored with its last two axes
    swapped if its `transpose_` flag is set; then `bias[batch, 1, n]` if there is a `bias_dtype`.

    Results: `y[batch, m, n]` of `out_dtype`. If `with_slope` is set, the activation's derivative at the f32
    sum follows, with the same shape and of `dtype`. That field keeps its name because tuning caches store it.
    """

    batch: int
    m: int
    n: int
    k: int
    dtype: np.dtype
    out_dtype: np.dtype
    transpose_a: bool = False
    transpose_b: bool = False
    bias_dtype: np.dtype | None = None
    activation: str | None = None
    with_slope: bool = False

    @property
    def ragged_axis(self) -> Literal["m", "k"] | None:
        """The axis that a grouped product divides into groups at run time."""
        return None

    def row_tiles(self, height: int) -> int:
        """How many tiles of this height the results' rows need. For groups of rows it is an estimate."""
        return self.batch * ceil_div(self.m, height)

    def array_shapes(self) -> list[tuple[int, ...]]:
        return [(self.batch, *sides) for sides in ((self.m, self.k), (self.k, self.n), (self.m, self.n))]

    def array_dtypes(self) -> list[np.dtype]:
        return [d for d in (self.dtype, self.out_dtype, self.bias_dtype) if d is not None]
