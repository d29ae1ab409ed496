"""A norm, and its backward pass, as the kernels see them."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class NormProblem:
    """Rows are `[groups, rows, width]`. Each group has a scale of its own: `scale[groups, 1, width]`.

    There is one group unless `vmap` maps over the scale, or over its gradient.
    """

    groups: int
    rows: int
    width: int
    eps: float
    scale_offset: float
    x_dtype: np.dtype
    scale_dtype: np.dtype | None  # None: there is no scale operand, and the multiplier is 1

    def array_shapes(self) -> list[tuple[int, ...]]:
        return [(self.groups, self.rows, self.width)]


@dataclasses.dataclass(frozen=True)
class NormForward(NormProblem):
    """Operands: `x`; `scale` if any; `residual` if any.

    Results: `y`; then, with a residual, `x + residual` formed in f32 and rounded to `residual_dtype`. It is
    that rounded sum which is normalised.
    """

    out_dtype: np.dtype
    residual_dtype: np.dtype | None = None

    def array_dtypes(self) -> list[np.dtype]:
        dtypes = (self.x_dtype, self.scale_dtype, self.out_dtype, self.residual_dtype)
        return [d for d in dtypes if d is not None]


@dataclasses.dataclass(frozen=True)
class NormBackward(NormProblem):
    """Operands: `x` (the rows that were normalised); `scale` if any; `dy`; `dsum` if any.

    `dsum` is the cotangent of `add_rms_norm`'s second result, and is added to `dx` in f32.

    Results: `dx`, once in each of `dx_dtypes` (one or two of them); then, `with_dscale`, the scale's gradient
    as f32 `[groups, 1, width]`.
    """

    dy_dtype: np.dtype
    dx_dtypes: tuple[np.dtype, ...]
    with_dscale: bool
    dsum_dtype: np.dtype | None = None

    def array_dtypes(self) -> list[np.dtype]:
        dtypes = (self.x_dtype, self.scale_dtype, self.dy_dtype, self.dsum_dtype, *self.dx_dtypes)
        return [d for d in dtypes if d is not None]
