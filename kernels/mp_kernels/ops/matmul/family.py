"""The matrix product's kernels, and when `auto` uses them."""

from collections.abc import Sequence

import numpy as np

from mp_kernels import compat
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family
from mp_kernels.ops.matmul.problem import MatmulProblem

# The Triton kernel keeps its wide, pipelined loads only if the rows are multiples of this many elements.
_ALIGNMENT = 16


def _defaults(op_name: str, problem: MatmulProblem, chip: Chip) -> Sequence[str]:
    """Products go to XLA's GEMM, unless it would write out its f32 sums only for another pass to round them.

    It does that for an activation, and before JAX 0.12 for a half-precision bias. That can move four times as
    many bytes as a kernel does.
    """
    m, n, k = problem.m, problem.n, problem.k
    if chip.platform != "cuda" or problem.out_dtype not in (BF16, F16) or n % _ALIGNMENT or k % _ALIGNMENT:
        return ()
    # The sums take 8 bytes each to write and to read. They must be at least a quarter of the operands' bytes.
    if problem.activation is not None and 4 * 8 * m * n >= 2 * k * (m + n):
        # After Hopper, Mosaic GPU's default kernel does not use the newest matrix instructions.
        return ("triton", "mosaic_gpu") if chip.capability < (10, 0) else ("triton",)
    has_half_bias = problem.bias_dtype is not None and problem.bias_dtype in (BF16, F16)
    return ("triton",) if has_half_bias and not compat.GEMM_FUSES_COMPUTED_BIAS else ()


def _dtype_refusal(problem: MatmulProblem, dtypes: Sequence[np.dtype]) -> Refusal | None:
    if problem.dtype != F32:
        return None
    halves = " or ".join(str(dtype) for dtype in dtypes if dtype != F32)
    return Refusal(f"multiplies {halves} operands, not float32", "policy='c=bf16'", about_operands=True)


FAMILY = Family(
    modules={name: f"mp_kernels.ops.matmul.{name}.kernel" for name in ("triton", "mosaic_gpu", "mosaic_tpu")},
    defaults=_defaults,
    dtype_refusal=_dtype_refusal,
)
