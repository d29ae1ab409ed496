"""How the persistent matmul kernels write a tile: in strips of columns, through shared memory and TMA."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide, load
from mp_kernels.core.arrays import F32
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_gpu import edges
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_dtypes, swizzled
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import BLOCK_M, STORE_SLOTS, store_columns
from mp_kernels.ops.matmul.mosaic_gpu.work import Tile
from mp_kernels.ops.matmul.problem import MatmulProblem


class Staging(NamedTuple):
    """Buffers in shared memory: slots for each result, and if m is ragged, one for `edges.store_own_rows`."""

    slots: Sequence[Any]
    edge: Any

    def of(self, writer: Any) -> "Staging":
        """The buffers of one warpgroup."""
        edge = None if self.edge is None else self.edge.at[writer]
        return Staging([buffer.at[writer] for buffer in self.slots], edge)


def staging_types(problem: MatmulProblem, writers: int) -> Staging:
    """The buffers of `writers` warpgroups that share a tile's rows."""
    strip = BLOCK_M // writers, store_columns(problem)
    slots = [swizzled((writers, STORE_SLOTS, *strip), dtype) for dtype in result_dtypes(problem)]
    edge = plgpu.SMEM((writers, *strip), problem.out_dtype) if problem.ragged_axis == "m" else None
    return Staging(slots, edge)


def begin_strips(problem: MatmulProblem, column: jax.Array, block_n: int) -> jax.Array:
    """Waits until the staging buffers are free, and returns how many strips of a tile are to be written."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous strips may have ended on either slot.
    # A strip is either entirely inside the result or entirely outside. One that is outside must be skipped:
    # if the result is one strip wide, Mosaic GPU ignores the column index and overwrites that strip.
    width = store_columns(problem)
    return jnp.minimum(divide(problem.n - column, width)[0], block_n // width)


def store_strip(
    problem: MatmulProblem,
    tile: Tile,
    top: jax.Array,
    bias: Any,
    staging: Staging,
    results: Sequence[Any],
    layout: Any,
    strip: jax.Array,
    sums: jax.Array,
) -> None:
    """Applies the bias and the activation to one strip. TMA writes it while the next one is computed.

    The strips start at row `top` of the result, and `staging` holds this warpgroup's buffers.
    """
    rows, columns = pl.ds(top, sums.shape[0]), pl.ds(tile.column + strip * sums.shape[1], sums.shape[1])
    if bias is not None:
        row_of_bias = load(bias.at[tile.batch, 0, columns], layout.reduce(0))
        sums += lax.broadcast_in_dim(row_of_bias.astype(F32), sums.shape, (1,))

    def store_all(sums: jax.Array) -> None:
        # Wait until this slot is free. Each copy is its own commit group, and the previous strip's copies use
        # the other slot, so they may stay in flight.
        slots = [buffer.at[divide(strip, STORE_SLOTS)[1]] for buffer in staging.slots]
        plgpu.wait_smem_to_gmem((STORE_SLOTS - 1) * len(slots), wait_read_only=True)
        for slot, value in zip(slots, activate(problem.activation, sums), strict=False):
            slot[...] = value.astype(slot.dtype)
        plgpu.commit_smem()  # makes every thread's writes visible to TMA
        for slot, target in zip(slots, results, strict=True):
            plgpu.copy_smem_to_gmem(slot, target.at[tile.batch, rows, columns])  # drops rows beyond the edge

    edges.store_own_rows(tile, top, columns, sums, staging.edge, results[0], store_all)
