"""How the persistent matmul kernels write a tile: in strips of columns, through shared memory and TMA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide, load
from mp_kernels.core.arrays import F32
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_dtypes, swizzled
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import BLOCK_M, STORE_SLOTS, store_columns
from mp_kernels.ops.matmul.problem import MatmulProblem


def staging_types(problem: MatmulProblem, writers: int) -> list[Any]:
    """The buffers in shared memory for each result, if `writers` warpgroups share a tile's rows."""
    shape = (writers, STORE_SLOTS, BLOCK_M // writers, store_columns(problem))
    return [swizzled(shape, dtype) for dtype in result_dtypes(problem)]


def begin_strips(problem: MatmulProblem, column: jax.Array, block_n: int) -> jax.Array:
    """Waits until the staging buffers are free, and returns how many strips of a tile are to be written."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous strips may have ended on either slot.
    # A strip is either entirely inside the result or entirely outside. One that is outside must be skipped:
    # if the result is one strip wide, Mosaic GPU ignores the column index and overwrites that strip.
    width = store_columns(problem)
    return jnp.minimum(divide(problem.n - column, width)[0], block_n // width)


def store_strip(
    problem: MatmulProblem,
    corner: Sequence[jax.Array],
    bias: Any,
    staging: Sequence[Any],
    results: Sequence[Any],
    layout: Any,
    strip: jax.Array,
    sums: jax.Array,
) -> None:
    """Applies the bias and the activation to one strip. TMA writes it while the next one is computed.

    `corner` is the batch index, row and column at which the first strip starts, and `staging` holds this
    warpgroup's buffers.
    """
    batch, row, column = corner
    rows, columns = pl.ds(row, sums.shape[0]), pl.ds(column + strip * sums.shape[1], sums.shape[1])
    if bias is not None:
        row_of_bias = load(bias.at[batch, 0, columns], layout.reduce(0))
        sums += lax.broadcast_in_dim(row_of_bias.astype(F32), sums.shape, (1,))
    # Wait until this slot is free. Each copy is its own commit group, and the previous strip's copies use
    # the other slot, so they may stay in flight.
    slots = [buffer.at[divide(strip, STORE_SLOTS)[1]] for buffer in staging]
    plgpu.wait_smem_to_gmem((STORE_SLOTS - 1) * len(slots), wait_read_only=True)
    for slot, value in zip(slots, activate(problem.activation, sums), strict=False):
        slot[...] = value.astype(slot.dtype)
    plgpu.commit_smem()  # makes every thread's writes visible to TMA
    for slot, target in zip(slots, results, strict=True):
        plgpu.copy_smem_to_gmem(slot, target.at[batch, rows, columns])  # drops rows beyond the edge
