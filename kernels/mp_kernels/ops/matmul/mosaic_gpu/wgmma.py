"""The matmul on Hopper: two consumer warpgroups multiply the blocks in the ring buffer with wgmma.

In the "cooperative" schedule, each consumer computes half of the rows of every tile. In the "ping_pong"
schedule, they take whole tiles in turn, so one keeps the tensor cores busy while the other writes its tile.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import turns
from mp_kernels.core.arrays import F32
from mp_kernels.ops.matmul.mosaic_gpu import epilogue, ring
from mp_kernels.ops.matmul.mosaic_gpu.blocks import for_each_part
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import (
    BLOCK_M,
    CONSUMERS,
    WGMMA_ROWS,
    MosaicGpuTiles,
    store_columns,
)
from mp_kernels.ops.matmul.mosaic_gpu.work import Tile, Work
from mp_kernels.ops.matmul.problem import MatmulProblem

# A program starts with 168 registers per thread. The producer gives up what the consumers gain:
# 40 + 2 × 232 = 3 × 168.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232


def launch(
    name: str, problem: MatmulProblem, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    consume = functools.partial(_consume, tiles)
    staging = epilogue.staging_types(problem, CONSUMERS)
    return ring.launch(name, problem, tiles, arrays, consume, staging, _PRODUCER_REGISTERS)


def _consume(
    tiles: MosaicGpuTiles, work: Work, blocks: ring.Ring, bias: Any, results: Any, staging: epilogue.Staging
) -> None:
    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
    problem, consumer = work.problem, lax.axis_index("warpgroup")
    takes_turns, width = tiles.schedule == "ping_pong", store_columns(problem)
    first_row, height = (0, BLOCK_M) if takes_turns else (consumer * WGMMA_ROWS, WGMMA_ROWS)

    def compute_tile(turn: jax.Array, tile: Tile, first_step: jax.Array) -> None:
        rows = pl.ds(first_row, height)
        multiply = functools.partial(_multiply, problem, tiles, blocks, turn, first_step, tile.steps, rows)
        sums = pl.run_scoped(multiply, plgpu.ACC((height, tiles.block_n), F32))
        for top in range(0, height, WGMMA_ROWS):
            strips = [sums[top : top + WGMMA_ROWS, i : i + width] for i in range(0, tiles.block_n, width)]
            where = tile, tile.row + first_row + top, bias, staging.of(consumer), results
            store = functools.partial(epilogue.store_strip, problem, *where, plgpu.Layout.WGMMA)
            for_each_part(strips, epilogue.begin_strips(problem, tile.column, tiles.block_n), store)

    if takes_turns:

        @pl.loop(0, turns(consumer, CONSUMERS, ring.tiles_of_program(work, tiles)))
        def take_turn(index: jax.Array) -> None:
            turn = index * CONSUMERS + consumer
            tile = ring.tile_at(work, tiles, turn)
            compute_tile(turn, tile, turn * tile.steps)
    else:
        ring.for_each_tile(work, tiles, compute_tile)

    # Shared memory must outlive the copies that read it.
    plgpu.wait_smem_to_gmem(0)


def _multiply(
    problem: MatmulProblem,
    tiles: MosaicGpuTiles,
    blocks: ring.Ring,
    turn: jax.Array,
    first_step: jax.Array,
    steps: Any,
    rows: Any,
    sums: Any,
) -> jax.Array:
    """The f32 sums of these rows of one tile."""

    def release(step: jax.Array) -> None:
        plgpu.barrier_arrive(blocks.released.at[ring.stage_of(tiles, step)])

    @pl.loop(0, steps)
    def multiply_step(k_step: jax.Array) -> None:
        step = first_step + k_step
        stage = ring.stage_of(tiles, step)
        plgpu.barrier_wait(ring.loaded_barrier(tiles, blocks, turn, stage))
        plgpu.wgmma(sums, *ring.operands(problem, blocks, stage, rows))
        # This step's wgmma stays in flight to keep the tensor cores busy. Only the one before it is known
        # to have finished, so only that one's stage may be released.
        plgpu.wgmma_wait(1)
        pl.when(k_step > 0)(lambda: release(step - 1))

    plgpu.wgmma_wait(0)
    release(first_step + steps - 1)
    return sums[...]
