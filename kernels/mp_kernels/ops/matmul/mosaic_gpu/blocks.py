"""What the Mosaic GPU matmul kernels share: result types, and the layout of blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import swizzle_transforms
from mp_kernels.core.arrays import result
from mp_kernels.ops.matmul.problem import MatmulProblem


def result_dtypes(problem: MatmulProblem) -> list[np.dtype]:
    """The dtype of the product and, if it is saved, that of the activation's derivative."""
    return [problem.out_dtype, problem.dtype] if problem.with_slope else [problem.out_dtype]


def result_types(problem: MatmulProblem) -> list[jax.ShapeDtypeStruct]:
    return [result(problem.array_shapes()[-1], dtype) for dtype in result_dtypes(problem)]


def stored(transposed: bool, rows: Any, columns: Any) -> tuple[Any, Any]:
    """A matrix's two sizes or indices, in the order in which its axes are stored."""
    return (columns, rows) if transposed else (rows, columns)


def swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(shape[-1], dtype))


def for_each_part(
    parts: Sequence[jax.Array], count: Any, store_part: Callable[[jax.Array, jax.Array], None]
) -> None:
    """Calls `store_part(i, parts[i])` for the first `count` parts of an accumulator.

    The loop is in the kernel and not in Python. If it were unrolled, the assembler would interleave the
    activations of several parts and spill registers.
    """
    branches = [lambda part=part: part for part in parts]
    pl.loop(0, count)(lambda i: store_part(i, lax.switch(i, branches)))
