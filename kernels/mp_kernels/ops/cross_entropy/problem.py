"""What the kernel of the cross-entropy receives and returns."""

import dataclasses

import numpy as np

from mp_kernels.core.family import Problem

# The kernel takes rows whose length is a multiple of this, so that each of its threads has whole vectors.
ROW_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class RowsProblem(Problem):
    """The operands are `z[groups, rows, width]`, int32 `labels[groups, rows]`, and if present, f32
    `bias[groups, 1, width]` and f32 `slopes[groups, rows, 4]`, which holds the fields of `Slopes`.

    The results are f32 `sums[groups, rows, 5]`, which holds the fields of `RowSums` and the argmax, and with
    slopes `dz[groups, rows, width]`. Columns from `classes` on are padding: they are ignored, and `dz` is 0.
    """

    groups: int
    rows: int
    classes: int
    width: int
    dtype: np.dtype
    dz_dtype: np.dtype | None
    has_bias: bool
    terms: tuple[str, ...]
    softcap: float | None
    scale: float
    with_argmax: bool

    def array_shapes(self) -> list[tuple[int, ...]]:
        return [(self.groups, self.rows, self.width)]

    def array_dtypes(self) -> list[np.dtype]:
        return [dtype for dtype in (self.dtype, self.dz_dtype) if dtype is not None]
