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

If k is ragged, a group's first and last blocks can hold rows of other groups. Their copies signal a further
barrier, `fetched`, which only the producer waits for. It clears those rows, and then completes `loaded`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide, program_grid, turns
from mp_kernels.ops.matmul.mosaic_gpu import edges
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_types, stored, swizzled
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import BLOCK_M, CONSUMERS, MosaicGpuTiles
from mp_kernels.ops.matmul.mosaic_gpu.work import Span, Tile, Work, split_operands
from mp_kernels.ops.matmul.problem import MatmulProblem

# Warpgroups 0 and 1 belong to the kernel that uses the ring.
_PRODUCER = 2
_COPIES = 2  # One copy for each operand arrives at a barrier.


class Ring(NamedTuple):
    a: Any
    b: Any
    loaded: Any
    released: Any
    fetched: Any


def launch(
    name: str,
    problem: MatmulProblem,
    tiles: MosaicGpuTiles,
    arrays: Sequence[jax.Array],
    consume: Callable[[Work, Ring, Any, Sequence[Any], Any], None],
    scratch: Any,
    producer_registers: int | None = None,
) -> Sequence[jax.Array]:
    """Runs the producer in one warpgroup, and `consume(work, ring, bias, results, scratch)` in two."""

    def kernel(a: Any, b: Any, *refs: Any) -> None:
        bias, table, (*results, ring, scratch) = split_operands(problem, refs)
        work = Work(problem, BLOCK_M, tiles.block_n, tiles.block_k, tiles.band, table, tiles.cluster)

        def produce() -> None:
            if producer_registers is not None:
                plgpu.set_max_registers(producer_registers, action="decrease")
            _produce(work, tiles, a, b, ring)

        lax.cond(
            lax.axis_index("warpgroup") == _PRODUCER,
            produce,
            lambda: consume(work, ring, bias, results, scratch),
        )

    return program_grid(
        name,
        kernel,
        tiles.programs // tiles.cluster_size,
        out_type=result_types(problem),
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
        loaded=plgpu.Barrier(num_arrivals=_COPIES, num_barriers=loaded),
        released=plgpu.ClusterBarrier(collective_axes=("cluster",), **released)
        if tiles.cluster
        else plgpu.Barrier(**released),
        fetched=plgpu.Barrier(num_arrivals=_COPIES) if problem.ragged_axis == "k" else None,
    )


def tiles_of_program(work: Work, tiles: MosaicGpuTiles) -> jax.Array:
    """How many tiles this program computes. Both programs of a cluster compute the same number."""
    return turns(lax.axis_index("program"), tiles.programs // tiles.cluster_size, work.count())


def tile_at(work: Work, tiles: MosaicGpuTiles, turn: jax.Array) -> Tile:
    """This program's `turn`-th tile."""
    return work.tile(turn * (tiles.programs // tiles.cluster_size) + lax.axis_index("program"))


def for_each_tile(
    work: Work, tiles: MosaicGpuTiles, body: Callable[[jax.Array, Tile, jax.Array], None]
) -> jax.Array:
    """Calls `body(turn, tile, first_step)` for this program's tiles, and returns their total of steps."""

    def take_turn(turn: jax.Array, first_step: jax.Array) -> jax.Array:
        tile = tile_at(work, tiles, turn)
        body(turn, tile, first_step)
        return first_step + tile.steps

    return lax.fori_loop(0, tiles_of_program(work, tiles), take_turn, jnp.int32(0))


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


def _produce(work: Work, tiles: MosaicGpuTiles, a: Any, b: Any, ring: Ring) -> None:
    problem = work.problem
    # Two tiles that are side by side share their block of `a`, and two that are stacked share that of `b`.
    a_axes, b_axes = ("cluster" if tiles.cluster == axis else None for axis in "nm")

    def load_tile(turn: jax.Array, tile: Tile, first_step: jax.Array) -> None:
        rows, columns = pl.ds(tile.row, BLOCK_M), pl.ds(tile.column, tiles.block_n)

        @pl.loop(0, tile.steps)
        def load_step(k_step: jax.Array) -> None:
            step = first_step + k_step
            stage = stage_of(tiles, step)
            # The tensor cores and TMA both work through the async proxy, so this wait needs no fence.
            pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.released.at[stage]))
            # TMA fills the part of a block beyond the matrix with zeros, and counts those bytes as copied.
            # The batch is a separate axis, so a block never extends into the next matrix.
            start, own = work.depth(tile, k_step)
            depth = pl.ds(start, tiles.block_k)
            a_block = a.at[tile.sources[0], *stored(problem.transpose_a, rows, depth)]
            b_block = b.at[tile.sources[1], *stored(problem.transpose_b, depth, columns)]
            loaded = loaded_barrier(tiles, ring, turn, stage)

            def copy(barrier: Any) -> None:
                plgpu.copy_gmem_to_smem(a_block, ring.a.at[stage], barrier, collective_axes=a_axes)
                plgpu.copy_gmem_to_smem(b_block, ring.b.at[stage], barrier, collective_axes=b_axes)

            def copy_and_clear(own: Span) -> None:
                copy(ring.fetched)
                plgpu.barrier_wait(ring.fetched)
                edges.clear_other_rows([ring.a.at[stage], ring.b.at[stage]], own)
                plgpu.commit_smem()  # makes every thread's zeros visible to the tensor cores
                for _ in range(_COPIES):
                    plgpu.barrier_arrive(loaded)

            if own is None:
                copy(loaded)
            else:
                lax.cond(own.fills(tiles.block_k), lambda: copy(loaded), lambda: copy_and_clear(own))

    steps = for_each_tile(work, tiles, load_tile)

    # Every completion of a barrier must be awaited before the kernel ends, and no load waits for the last.
    # In a cluster, this also keeps a program alive while the other one can still signal its barriers.
    @pl.loop(0, jnp.minimum(steps, tiles.stages))
    def drain(stage: jax.Array) -> None:
        plgpu.barrier_wait(ring.released.at[stage])
