"""The matmul on Hopper: persistent programs in which one warpgroup feeds two others through TMA.

A program's warpgroups meet only at two barriers for each stage of a ring in shared memory:

    loaded[stage]    completes when the TMA copies of both operands' blocks have landed;
    released[stage]  completes when both consumers' wgmmas have finished reading them.

All three count the same steps (tile by tile, and along k within a tile), and step `s` uses stage
`s % stages`. Each barrier's completion is awaited before the other's next one can happen, so nobody misses
a phase. The ring runs on from one tile into the next: loads overlap the epilogue.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backend import F32, ceil_div, result
from mp_kernels.chips import Chip
from mp_kernels.matmul import mosaic_gpu_vector
from mp_kernels.matmul.activations import activate
from mp_kernels.matmul.problem import MatmulProblem
from mp_kernels.matmul.tiles.mosaic_gpu import (
    BLOCK_K,
    BLOCK_M,
    CONSUMERS,
    STORE_SLOTS,
    WGMMA_ROWS,
    MosaicGpuTiles,
    mosaic_gpu_candidates,
    mosaic_gpu_refusal,
    store_columns,
    takes_vector_kernel,
    tile_count,
)
from mp_kernels.mosaic_gpu_common import divide, load, program_grid, start, turns

# A program starts with 168 registers a lane, and 40 + 2 × 232 = 3 × 168.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232


def refusal(problem: MatmulProblem, chip: Chip) -> str | None:
    return mosaic_gpu_refusal(problem)


def candidates(problem: MatmulProblem, chip: Chip) -> Sequence[Any]:
    return mosaic_gpu_candidates(problem, chip)


def run(problem: MatmulProblem, tiles: Any, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
    if takes_vector_kernel(problem):
        return start("matmul_mosaic_gpu_vector", mosaic_gpu_vector.launch, problem, tiles, arrays, interpret)
    return start("matmul_mosaic_gpu", _launch, problem, tiles, arrays, interpret)


class _Ring(NamedTuple):
    a: Any
    b: Any
    loaded: Any
    released: Any


def _swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    swizzle = min(128, shape[-1] * dtype.itemsize)
    tiled = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    swizzled = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiled, swizzled))


def _stored(transposed: bool, rows: Any, columns: Any) -> tuple[Any, Any]:
    return (columns, rows) if transposed else (rows, columns)


def _launch(
    name: str, problem: MatmulProblem, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    dtypes = [problem.out_dtype, problem.dtype][: 1 + problem.with_slope]
    ring = _Ring(
        a=_swizzled((tiles.stages, *_stored(problem.transpose_a, BLOCK_M, BLOCK_K)), problem.dtype),
        b=_swizzled((tiles.stages, *_stored(problem.transpose_b, BLOCK_K, tiles.block_n)), problem.dtype),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=tiles.stages),
        released=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=tiles.stages),
    )
    staging = [_swizzled((CONSUMERS, STORE_SLOTS, WGMMA_ROWS, store_columns(problem)), d) for d in dtypes]

    def kernel(a: Any, b: Any, *refs: Any) -> None:
        *refs_in_gmem, ring, staging = refs
        bias = refs_in_gmem.pop(0) if problem.bias_dtype is not None else None
        lax.cond(
            lax.axis_index("warpgroup") == CONSUMERS,
            lambda: _produce(problem, tiles, a, b, ring),
            lambda: _consume(problem, tiles, ring, bias, staging, refs_in_gmem),
        )

    return program_grid(
        name,
        kernel,
        tiles.programs,
        out_type=[result((problem.batch, problem.m, problem.n), dtype) for dtype in dtypes],
        scratch_types=[ring, staging],
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
    )(*arrays)


def _turns(problem: MatmulProblem, tiles: MosaicGpuTiles) -> jax.Array:
    return turns(lax.axis_index("program"), tiles.programs, tile_count(problem, tiles.block_n))


def _tile(problem: MatmulProblem, tiles: MosaicGpuTiles, turn: jax.Array) -> tuple[jax.Array, ...]:
    """Batch index, first row and first column. Tiles run down a band of rows, then across it."""
    tiles_m, tiles_n = ceil_div(problem.m, BLOCK_M), ceil_div(problem.n, tiles.block_n)
    batch, index = divide(turn * tiles.programs + lax.axis_index("program"), tiles_m * tiles_n)
    band, index = divide(index, tiles.band * tiles_n)
    height = jnp.minimum(tiles_m - band * tiles.band, tiles.band)
    row, column = band * tiles.band + lax.rem(index, height), lax.div(index, height)
    return batch, row * BLOCK_M, column * tiles.block_n


def _stage(tiles: MosaicGpuTiles, step: jax.Array) -> jax.Array:
    return divide(step, tiles.stages)[1]


def _produce(problem: MatmulProblem, tiles: MosaicGpuTiles, a: Any, b: Any, ring: _Ring) -> None:
    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
    count, k_steps = _turns(problem, tiles), ceil_div(problem.k, BLOCK_K)

    @pl.loop(0, count)
    def load_tile(turn: jax.Array) -> None:
        batch, row, column = _tile(problem, tiles, turn)

        @pl.loop(0, k_steps)
        def load_step(k_step: jax.Array) -> None:
            step = turn * k_steps + k_step
            stage = _stage(tiles, step)
            # wgmma and TMA both work through the async proxy, so this wait needs no fence beside it.
            pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.released.at[stage]))
            # Beyond an edge TMA fills in zeros, which add nothing, and still counts the whole block's bytes.
            # The batch is an axis of its own, so a block never runs on into the next matrix.
            depth = pl.ds(k_step * BLOCK_K, BLOCK_K)
            a_block = a.at[batch, *_stored(problem.transpose_a, pl.ds(row, BLOCK_M), depth)]
            b_block = b.at[batch, *_stored(problem.transpose_b, depth, pl.ds(column, tiles.block_n))]
            plgpu.copy_gmem_to_smem(a_block, ring.a.at[stage], ring.loaded.at[stage])
            plgpu.copy_gmem_to_smem(b_block, ring.b.at[stage], ring.loaded.at[stage])

    # No load awaits the last releases, and a barrier must not be freed with a completion unobserved.
    @pl.loop(0, jnp.minimum(count * k_steps, tiles.stages))
    def drain(stage: jax.Array) -> None:
        plgpu.barrier_wait(ring.released.at[stage])


def _consume(
    problem: MatmulProblem, tiles: MosaicGpuTiles, ring: _Ring, bias: Any, staging: Any, results: Any
) -> None:
    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")

    @pl.loop(0, _turns(problem, tiles))
    def compute_tile(turn: jax.Array) -> None:
        multiply = functools.partial(_multiply, problem, tiles, ring, turn)
        sums = pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, tiles.block_n), F32))
        _store(problem, sums, _tile(problem, tiles, turn), bias, staging, results)

    # Shared memory must outlive the copies that read it.
    plgpu.wait_smem_to_gmem(0)


def _multiply(
    problem: MatmulProblem, tiles: MosaicGpuTiles, ring: _Ring, turn: jax.Array, sums: Any
) -> jax.Array:
    """This consumer's rows of one tile."""
    k_steps = ceil_div(problem.k, BLOCK_K)
    rows = pl.ds(lax.axis_index("warpgroup") * WGMMA_ROWS, WGMMA_ROWS)

    @pl.loop(0, k_steps)
    def multiply_step(k_step: jax.Array) -> None:
        step = turn * k_steps + k_step
        stage = _stage(tiles, step)
        plgpu.barrier_wait(ring.loaded.at[stage])
        a, b = ring.a.at[stage, *_stored(problem.transpose_a, rows, slice(None))], ring.b.at[stage]
        plgpu.wgmma(
            sums,
            a.transpose((1, 0)) if problem.transpose_a else a,
            b.transpose((1, 0)) if problem.transpose_b else b,
        )
        # This step's wgmma stays in flight to keep the tensor cores busy. Only the one before it is known
        # to have finished, so only that one's stage may be released.
        plgpu.wgmma_wait(1)
        pl.when(k_step > 0)(lambda: plgpu.barrier_arrive(ring.released.at[_stage(tiles, step - 1)]))

    plgpu.wgmma_wait(0)
    plgpu.barrier_arrive(ring.released.at[_stage(tiles, (turn + 1) * k_steps - 1)])
    return sums[...]


def _store(
    problem: MatmulProblem,
    sums: jax.Array,
    tile: tuple[jax.Array, ...],
    bias: Any,
    staging: Any,
    results: Any,
) -> None:
    """The epilogue, strip by strip: one strip leaves through TMA while the next is computed."""
    batch, row, column = tile
    consumer, width = lax.axis_index("warpgroup"), store_columns(problem)
    rows = pl.ds(row + consumer * WGMMA_ROWS, WGMMA_ROWS)

    def store_strip(strip: int) -> None:
        z, columns = sums[:, strip * width : (strip + 1) * width], pl.ds(column + strip * width, width)
        if bias is not None:
            layout = plgpu.Layout.WGMMA.reduce(0)
            row_of_bias = load(bias.at[batch, 0, columns], layout)
            z += lax.broadcast_in_dim(row_of_bias.astype(F32), z.shape, (1,))
        # Each copy is a group of its own. Only the previous strip's, which use the other slot, may still be
        # reading; and none of the previous tile's, which can have ended on either slot.
        slots = [buffer.at[consumer, strip % STORE_SLOTS] for buffer in staging]
        plgpu.wait_smem_to_gmem((STORE_SLOTS - 1) * len(slots) if strip else 0, wait_read_only=True)
        for slot, value in zip(slots, activate(problem.activation, z), strict=False):
            slot[...] = value.astype(slot.dtype)
        plgpu.commit_smem()  # makes every lane's writes visible to TMA
        for slot, target in zip(slots, results, strict=True):
            plgpu.copy_smem_to_gmem(slot, target.at[batch, rows, columns])  # drops rows beyond the edge

    # A strip lies wholly inside the result or wholly beyond it, and then must not be left for TMA to drop:
    # if the result is one strip wide, Mosaic GPU ignores the column, and it would overwrite the real one.
    always_inside = problem.n % sums.shape[1] or sums.shape[1]
    for strip in range(sums.shape[1] // width):
        inside = strip * width < always_inside or column + strip * width < problem.n
        pl.when(inside)(functools.partial(store_strip, strip))
