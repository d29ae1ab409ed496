"""The operand pipeline of the persistent matmul kernels, for Hopper and Blackwell.

A producer warpgroup copies blocks of both operands into a ring buffer in shared memory with TMA. Each stage
of the ring has two barriers:

    loaded[stage]    completes when the blocks of both operands have arrived;
    released[stage]  completes when everything that reads them has finished.

All warpgroups count the same steps (tile by tile, and along k within a tile), and step `s` uses stage
`s % stages`. The two barriers of a stage complete in strict alternation, so no warpgroup can miss a phase.
The ring continues from one tile to the next, so the next tile's loads overlap this tile's epilogue.

In a cluster, two programs compute neighbouring tiles in step with each other. Each copies half of the block
that they share, and TMA multicasts that half to both. So `released` waits for the readers of both programs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide, program_grid, turns
from mp_kernels.core.arrays import ceil_div, result
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_dtypes, stored, swizzled, tile_position
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import BLOCK_M, CONSUMERS, MosaicGpuTiles, tile_count
from mp_kernels.ops.matmul.problem import MatmulProblem

# Warpgroups 0 and 1 belong to the kernel that uses the ring.
_PRODUCER = 2


class Ring(NamedTuple):
    a: Any
    b: Any
    loaded: Any
    released: Any


def launch(
    name: str,
    problem: MatmulProblem,
    tiles: MosaicGpuTiles,
    arrays: Sequence[jax.Array],
    consume: Callable[[Ring, Any, Sequence[Any], Any], None],
    scratch: Any,
    producer_registers: int | None = None,
) -> Sequence[jax.Array]:
    """Runs the producer in one warpgroup, and `consume(ring, bias, results, scratch)` in the other two."""

    def kernel(a: Any, b: Any, *refs: Any) -> None:
        *results, ring, scratch = refs
        bias = results.pop(0) if problem.bias_dtype is not None else None

        def produce() -> None:
            if producer_registers is not None:
                plgpu.set_max_registers(producer_registers, action="decrease")
            _produce(problem, tiles, a, b, ring)

        lax.cond(
            lax.axis_index("warpgroup") == _PRODUCER, produce, lambda: consume(ring, bias, results, scratch)
        )

    return program_grid(
        name,
        kernel,
        tiles.programs // tiles.cluster_size,
        out_type=[result((problem.batch, problem.m, problem.n), dtype) for dtype in result_dtypes(problem)],
        scratch_types=[_ring_type(problem, tiles), scratch],
        num_threads=_PRODUCER + 1,
        thread_name="warpgroup",
        **({"cluster": (tiles.cluster_size,), "cluster_names": ("cluster",)} if tiles.cluster else {}),
    )(*arrays)


def _ring_type(problem: MatmulProblem, tiles: MosaicGpuTiles) -> Ring:
    # A warpgroup must wait for every phase of a barrier that it uses. Consumers that take turns each see only
    # some of the steps, so each has its own `loaded` barriers.
    loaded = tiles.stages * (CONSUMERS if tiles.schedule == "ping_pong" else 1)
    released: dict[str, Any] = {
        "num_arrivals": CONSUMERS if tiles.schedule == "cooperative" else 1,
        "num_barriers": tiles.stages,
        "orders_tensor_core": tiles.schedule == "tcgen05",
    }
    return Ring(
        a=swizzled((tiles.stages, *stored(problem.transpose_a, BLOCK_M, tiles.block_k)), problem.dtype),
        b=swizzled((tiles.stages, *stored(problem.transpose_b, tiles.block_k, tiles.block_n)), problem.dtype),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=loaded),
        released=plgpu.ClusterBarrier(collective_axes=("cluster",), **released)
        if tiles.cluster
        else plgpu.Barrier(**released),
    )


def tiles_of_program(problem: MatmulProblem, tiles: MosaicGpuTiles) -> jax.Array:
    """How many tiles this program computes. Both programs of a cluster compute the same number."""
    clusters, jobs = (n // tiles.cluster_size for n in (tiles.programs, tile_count(problem, tiles.block_n)))
    return turns(lax.axis_index("program"), clusters, jobs)


def tile_at(problem: MatmulProblem, tiles: MosaicGpuTiles, turn: jax.Array) -> tuple[jax.Array, ...]:
    """The batch index, first row and first column of this program's `turn`-th tile."""
    down, across = (tiles.cluster_size if tiles.cluster == axis else 1 for axis in "mn")
    tiles_m, tiles_n = ceil_div(problem.m, BLOCK_M) // down, ceil_div(problem.n, tiles.block_n) // across
    index = turn * (tiles.programs // tiles.cluster_size) + lax.axis_index("program")
    batch, row, column = tile_position(index, tiles_m, tiles_n, ceil_div(tiles.band, down))
    if tiles.cluster == "m":
        row = row * down + lax.axis_index("cluster")
    if tiles.cluster == "n":
        column = column * across + lax.axis_index("cluster")
    return batch, row * BLOCK_M, column * tiles.block_n


def steps_per_tile(problem: MatmulProblem, tiles: MosaicGpuTiles) -> int:
    return ceil_div(problem.k, tiles.block_k)


def stage_of(tiles: MosaicGpuTiles, step: jax.Array) -> jax.Array:
    return divide(step, tiles.stages)[1]


def loaded_barrier(tiles: MosaicGpuTiles, ring: Ring, turn: jax.Array, stage: jax.Array) -> Any:
    if tiles.schedule == "ping_pong":
        return ring.loaded.at[divide(turn, CONSUMERS)[1] * tiles.stages + stage]
    return ring.loaded.at[stage]


def operands(
    problem: MatmulProblem, ring: Ring, stage: jax.Array, rows: Any = slice(None)
) -> tuple[Any, Any]:
    """Views of a stage's blocks as `[rows, k]` and `[k, n]` matrices."""
    a, b = ring.a.at[stage, *stored(problem.transpose_a, rows, slice(None))], ring.b.at[stage]
    return (
        a.transpose((1, 0)) if problem.transpose_a else a,
        b.transpose((1, 0)) if problem.transpose_b else b,
    )


def _produce(problem: MatmulProblem, tiles: MosaicGpuTiles, a: Any, b: Any, ring: Ring) -> None:
    count, k_steps = tiles_of_program(problem, tiles), steps_per_tile(problem, tiles)
    # Two tiles that are side by side share their block of `a`, and two that are stacked share that of `b`.
    a_axes, b_axes = ("cluster" if tiles.cluster == axis else None for axis in "nm")

    @pl.loop(0, count)
    def load_tile(turn: jax.Array) -> None:
        batch, row, column = tile_at(problem, tiles, turn)

        @pl.loop(0, k_steps)
        def load_step(k_step: jax.Array) -> None:
            step = turn * k_steps + k_step
            stage = stage_of(tiles, step)
            # The tensor cores and TMA both work through the async proxy, so this wait needs no fence.
            pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.released.at[stage]))
            # TMA fills the part of a block beyond the matrix with zeros, and counts those bytes as copied.
            # The batch is a separate axis, so a block never extends into the next matrix.
            depth = pl.ds(k_step * tiles.block_k, tiles.block_k)
            a_block = a.at[batch, *stored(problem.transpose_a, pl.ds(row, BLOCK_M), depth)]
            b_block = b.at[batch, *stored(problem.transpose_b, depth, pl.ds(column, tiles.block_n))]
            loaded = loaded_barrier(tiles, ring, turn, stage)
            plgpu.copy_gmem_to_smem(a_block, ring.a.at[stage], loaded, collective_axes=a_axes)
            plgpu.copy_gmem_to_smem(b_block, ring.b.at[stage], loaded, collective_axes=b_axes)

    # Every completion of a barrier must be awaited before the kernel ends, and no load waits for the last.
    # In a cluster, this also keeps a program alive while the other one can still signal its barriers.
    @pl.loop(0, jnp.minimum(count * k_steps, tiles.stages))
    def drain(stage: jax.Array) -> None:
        plgpu.barrier_wait(ring.released.at[stage])
