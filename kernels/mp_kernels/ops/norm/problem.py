"""A norm, and its backward pass, as the kernels see them."""

import dataclasses
from typing import ClassVar

import numpy as np

from mp_kernels.core.family import Problem


@dataclasses.dataclass(frozen=True)
class NormProblem(Problem):
    """Rows are `[groups, rows, width]`. Each group has its own scale and bias, of shape `[groups, 1, width]`.

    There is one group unless `vmap` maps over the scale, the bias, or their gradients.
    """

    groups: int
    rows: int
    width: int
    eps: float
    scale_offset: float
    x_dtype: np.dtype
    scale_dtype: np.dtype | None  # None if there is no scale operand.
    centred: bool = dataclasses.field(default=False, kw_only=True)  # True for LayerNorm.

    # The key holds the op's name, which tells the two norms apart. A bias adds little to either kernel.
    not_in_tuning_key: ClassVar[tuple[str, ...]] = (
        "eps",
        "scale_offset",
        "centred",
        "bias_dtype",
        "with_dbias",
    )

    @property
    def name(self) -> str:
        """The start of the kernel's name."""
        return "layer_norm" if self.centred else "rms_norm"

    def array_shapes(self) -> list[tuple[int, ...]]:
        return [(self.groups, self.rows, self.width)]


@dataclasses.dataclass(frozen=True)
class NormForward(NormProblem):
    """Operands: `x`; `scale` if any; `bias` if any; `residual` if any.

    Results: `y`; then, with a residual, `x + residual` formed in f32 and rounded to `residual_dtype`. It is
    that rounded sum which is normalized.
    """

    out_dtype: np.dtype
    residual_dtype: np.dtype | None = None
    bias_dtype: np.dtype | None = None

    @property
    def operands(self) -> list[str]:
        return _present(
            x=self.x_dtype, scale=self.scale_dtype, bias=self.bias_dtype, residual=self.residual_dtype
        )

    def array_dtypes(self) -> list[np.dtype]:
        dtypes = (self.x_dtype, self.scale_dtype, self.out_dtype, self.residual_dtype, self.bias_dtype)
        return [d for d in dtypes if d is not None]


@dataclasses.dataclass(frozen=True)
class NormBackward(NormProblem):
    """Operands: `x` (the rows that were normalized); `scale` if any; `dy`; `dsum` if any.

    `dsum` is the cotangent of `add_rms_norm`'s second result, and is added to `dx` in f32.

    Results: `dx`, once in each of `dx_dtypes` (one or two of them); then each of `parameter_gradients` as
    f32 `[groups, 1, width]`.
    """

    dy_dtype: np.dtype
    dx_dtypes: tuple[np.dtype, ...]
    with_dscale: bool
    dsum_dtype: np.dtype | None = None
    with_dbias: bool = False

    @property
    def operands(self) -> list[str]:
        return _present(x=self.x_dtype, scale=self.scale_dtype, dy=self.dy_dtype, dsum=self.dsum_dtype)

    @property
    def parameter_gradients(self) -> tuple[str, ...]:
        """The names of the results that are sums over all rows."""
        return ("dscale",) * self.with_dscale + ("dbias",) * self.with_dbias

    def array_dtypes(self) -> list[np.dtype]:
        dtypes = (self.x_dtype, self.scale_dtype, self.dy_dtype, self.dsum_dtype, *self.dx_dtypes)
        return [d for d in dtypes if d is not None]


def _present(**dtypes: np.dtype | None) -> list[str]:
    return [name for name, dtype in dtypes.items() if dtype is not None]
