"""The matmul on Blackwell: `tcgen05` multiplies the blocks in the ring buffer into tensor memory.

One warp issues the multiplications, and a warpgroup writes the finished tiles. Tensor memory holds two
accumulators, which alternate from tile to tile, so that writing one tile overlaps computing the next. Each
accumulator has two barriers, which complete in strict alternation:

    filled[slot]   completes when the tile's last multiplication has finished;
    emptied[slot]  completes when the writer has read all of the tile.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide
from mp_kernels.core.arrays import F32
from mp_kernels.ops.matmul.mosaic_gpu import epilogue, ring
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import BLOCK_M, MosaicGpuTiles, store_columns
from mp_kernels.ops.matmul.mosaic_gpu.work import Tile, Work
from mp_kernels.ops.matmul.problem import MatmulProblem

_SLOTS = 2
_WRITER = 0


class _Accumulators(NamedTuple):
    sums: Any
    filled: Any
    emptied: Any


def launch(
    name: str, problem: MatmulProblem, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    def consume(work: Work, blocks: ring.Ring, bias: Any, results: Sequence[Any], scratch: Any) -> None:
        accumulators, staging = scratch

        # Only the warp that issues the multiplications releases a stage. Nothing would hold the ring back for
        # the other three, so if they waited on its barriers too, they could miss a phase and hang.
        def in_first_warp(warp: jax.Array) -> None:
            pl.when(warp == 0)(lambda: _multiply(work, tiles, blocks, accumulators))

        lax.cond(
            lax.axis_index("warpgroup") == _WRITER,
            lambda: _write(work, tiles, accumulators, bias, staging.of(0), results),
            lambda: plgpu.warp_map(in_first_warp),
        )

    barriers = functools.partial(plgpu.Barrier, num_barriers=_SLOTS, orders_tensor_core=True)
    accumulators = _Accumulators(plgpu.TMEM((BLOCK_M, _SLOTS * tiles.block_n), F32), barriers(), barriers())
    return ring.launch(
        name, problem, tiles, arrays, consume, (accumulators, epilogue.staging_types(problem, writers=1))
    )


def _multiply(work: Work, tiles: MosaicGpuTiles, blocks: ring.Ring, accumulators: _Accumulators) -> None:
    def multiply_tile(turn: jax.Array, tile: Tile, first_step: jax.Array) -> None:
        slot = divide(turn, _SLOTS)[1]
        sums = accumulators.sums.at[:, pl.ds(slot * tiles.block_n, tiles.block_n)]
        pl.when(turn >= _SLOTS)(lambda: plgpu.barrier_wait(accumulators.emptied.at[slot]))

        @pl.loop(0, tile.steps)
        def multiply_step(k_step: jax.Array) -> None:
            stage = ring.stage_of(tiles, first_step + k_step)
            plgpu.barrier_wait(ring.loaded_barrier(tiles, blocks, turn, stage))
            # The tensor core itself releases the stage, when it has finished reading it.
            a, b = ring.operands(work.problem, blocks, stage)
            plgpu.tcgen05_mma(sums, a, b, blocks.released.at[stage], accumulate=k_step > 0)

        plgpu.tcgen05_commit_arrive(accumulators.filled.at[slot])

    ring.for_each_tile(work, tiles, multiply_tile)

    # Every completion of a barrier must be awaited before the kernel ends.
    @pl.loop(0, jnp.minimum(ring.tiles_of_program(work, tiles), _SLOTS))
    def drain(slot: jax.Array) -> None:
        plgpu.barrier_wait(accumulators.emptied.at[slot])


def _write(
    work: Work,
    tiles: MosaicGpuTiles,
    accumulators: _Accumulators,
    bias: Any,
    staging: epilogue.Staging,
    results: Sequence[Any],
) -> None:
    problem, width, layout = work.problem, store_columns(work.problem), plgpu.Layout.TCGEN05

    @pl.loop(0, ring.tiles_of_program(work, tiles))
    def write_tile(turn: jax.Array) -> None:
        slot, tile = divide(turn, _SLOTS)[1], ring.tile_at(work, tiles, turn)
        plgpu.barrier_wait(accumulators.filled.at[slot])

        @pl.loop(0, epilogue.begin_strips(problem, tile.column, tiles.block_n))
        def write_strip(strip: jax.Array) -> None:
            columns = pl.ds(slot * tiles.block_n + strip * width, width)
            sums = plgpu.async_load_tmem(accumulators.sums.at[:, columns], layout=layout)
            epilogue.store_strip(problem, tile, tile.row, bias, staging, results, layout, strip, sums)

        plgpu.wait_load_tmem()  # The loads must be complete before the accumulator is overwritten.
        plgpu.barrier_arrive(accumulators.emptied.at[slot])

    # Shared memory must outlive the copies that read it.
    plgpu.wait_smem_to_gmem(0)
