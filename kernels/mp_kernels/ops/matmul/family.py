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
    """Products go to XLA's GEMM, with one exception.

    Before JAX 0.12, XLA cannot add a half-precision bias to the f32 sums inside its GEMM. It writes the sums
    out and reads them back, which can move four times as many bytes as the kernel does.
    """
    unfused = chip.platform == "cuda" and not compat.GEMM_FUSES_COMPUTED_BIAS
    halves = problem.bias_dtype is not None and {problem.bias_dtype, problem.out_dtype} <= {BF16, F16}
    aligned = problem.n % _ALIGNMENT == 0 and problem.k % _ALIGNMENT == 0
    return ("triton",) if unfused and halves and aligned else ()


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
