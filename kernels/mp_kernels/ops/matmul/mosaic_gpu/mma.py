"""The matmul for GPUs without wgmma, on the `mma.sync` instruction that Ampere and all later GPUs have.

A program is one warpgroup and computes one tile of the result. `plgpu.emit_pipeline` streams blocks of both
operands through shared memory, with `cp.async` on Ampere and with TMA on later GPUs. `cp.async` cannot mask
an edge, so m, n and k must be multiples of the block sizes, unless the axis is ragged.

How many tiles a grouped product has is known only at run time, so there a program takes several in turn.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import divide, load, program_grid, store, swizzle_transforms, turns
from mp_kernels.core.arrays import F32
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_gpu import edges
from mp_kernels.ops.matmul.mosaic_gpu.blocks import (
    for_each_part,
    result_types,
    stored,
)
from mp_kernels.ops.matmul.mosaic_gpu.tiles import MosaicGpuMmaTiles
from mp_kernels.ops.matmul.mosaic_gpu.work import Tile, Work, split_operands
from mp_kernels.ops.matmul.problem import MatmulProblem

# The accumulator is a list of strips of 32 rows. Mosaic GPU arranges the four warps 2 × 2 on such a strip,
# but 4 × 1 on a taller one, where each warp would have to read the whole block of `b` from shared memory.
_STRIP_ROWS = 32
_WARP_ROWS = 2
_STORE_COLUMNS = 64

# Returns `sums + a @ b`, given `sums`, `a` and `b`.
_MultiplyAdd = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def launch(
    name: str, problem: MatmulProblem, tiles: MosaicGpuMmaTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    return _launch(plgpu.mma, name, problem, tiles, arrays)  # type: ignore[attr-defined]


def launch_interpreted(
    name: str, problem: MatmulProblem, tiles: MosaicGpuMmaTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    """The same kernel for JAX's interpreter, which implements neither `plgpu.mma` nor `cp.async`.

    It multiplies with an ordinary dot, and always copies with TMA.
    """

    def multiply_add(sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return sums + jnp.dot(a.astype(F32), b.astype(F32))

    return _launch(multiply_add, name, problem, dataclasses.replace(tiles, tma=True), arrays)


def _launch(
    multiply_add: _MultiplyAdd,
    name: str,
    problem: MatmulProblem,
    tiles: MosaicGpuMmaTiles,
    arrays: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    programs = tiles.programs or problem.row_tiles(tiles.block_m) * (problem.n // tiles.block_n)

    def kernel(a: Any, b: Any, *refs: Any) -> None:
        bias, table, results = split_operands(problem, refs)
        *results, buffer = results if scratch else (*results, None)
        work = Work(problem, tiles.block_m, tiles.block_n, tiles.block_k, tiles.band, table)
        program = lax.axis_index("program")

        def compute_tile(index: jax.Array) -> None:
            tile = work.tile(index)
            _store(
                problem, tiles, _multiply(multiply_add, work, tiles, tile, a, b), tile, bias, buffer, results
            )

        if tiles.programs is None:
            compute_tile(program)
        else:
            pl.loop(0, turns(program, programs, work.count()))(
                lambda turn: compute_tile(turn * programs + program)
            )

    part = _STRIP_ROWS, min(tiles.block_n, _STORE_COLUMNS)
    scratch = [plgpu.SMEM(part, problem.out_dtype)] if problem.ragged_axis == "m" else []
    return program_grid(name, kernel, programs, out_type=result_types(problem), scratch_types=scratch)(
        *arrays
    )


def _layout(operand: str, problem: MatmulProblem) -> Any:
    return getattr(plgpu.Layout, operand)(problem.dtype, m_warps=_WARP_ROWS)


def _multiply(
    multiply_add: _MultiplyAdd,
    work: Work,
    tiles: MosaicGpuMmaTiles,
    tile: Tile,
    a: Any,
    b: Any,
) -> list[jax.Array]:
    """The f32 sums of one tile, as strips of rows."""
    problem = work.problem

    def block_spec(batch: Any, transposed: bool, shape: tuple[int, int], corner: Callable[..., Any]) -> Any:
        shape = stored(transposed, *shape)
        return plgpu.BlockSpec(
            (None, *map(pl.Element, shape)),
            lambda step: (batch, *stored(transposed, *corner(work.depth(tile, step)[0]))),
            transforms=swizzle_transforms(shape[1], problem.dtype),
            oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,  # type: ignore[call-arg]
        )

    def read(block: Any, transposed: bool, operand: str) -> jax.Array:
        view = block.transpose((1, 0)) if transposed else block
        # JAX 0.10, which this backend does not support, required an index.
        return plgpu.load(view, layout=_layout(operand, problem))  # type: ignore[call-arg]

    def multiply_step(step: Any, a_block: Any, b_block: Any, strips: list[jax.Array]) -> list[jax.Array]:
        if (own := work.depth(tile, step[0])[1]) is not None:
            pl.when(own.end - own.first < tiles.block_k)(
                lambda: edges.clear_other_rows([a_block, b_block], own)
            )
        left = read(a_block, problem.transpose_a, "MMA_LHS")
        right = read(b_block, problem.transpose_b, "MMA_RHS")
        strips = [
            multiply_add(sums, left[i * _STRIP_ROWS : (i + 1) * _STRIP_ROWS], right)
            for i, sums in enumerate(strips)
        ]
        if tiles.tma:
            plgpu.commit_smem()  # Orders the reads above before the TMA copy that refills these blocks.
        return strips

    zeros = plgpu.layout_cast(jnp.zeros((_STRIP_ROWS, tiles.block_n), F32), _layout("MMA_ACC", problem))
    return plgpu.emit_pipeline(
        multiply_step,
        grid=(tile.steps,),
        in_specs=[
            block_spec(
                tile.sources[0], problem.transpose_a, (tiles.block_m, tiles.block_k), lambda k: (tile.row, k)
            ),
            block_spec(
                tile.sources[1],
                problem.transpose_b,
                (tiles.block_k, tiles.block_n),
                lambda k: (k, tile.column),
            ),
        ],
        max_concurrent_steps=tiles.stages,
        init_carry=[zeros] * (tiles.block_m // _STRIP_ROWS),
    )(a, b)


def _store(
    problem: MatmulProblem,
    tiles: MosaicGpuMmaTiles,
    strips: list[jax.Array],
    tile: Tile,
    bias: Any,
    buffer: Any,
    results: Sequence[Any],
) -> None:
    """Adds the bias, applies the activation, and writes the tile."""
    # The activation's intermediate values for a strip of 128 columns would not fit in registers.
    width = min(tiles.block_n, _STORE_COLUMNS)
    parts = [sums[:, first : first + width] for sums in strips for first in range(0, tiles.block_n, width)]

    def store_part(index: jax.Array, z: jax.Array) -> None:
        down, across = divide(index, tiles.block_n // width)
        top, columns = tile.row + down * _STRIP_ROWS, pl.ds(tile.column + across * width, width)
        if bias is not None:
            bias_row = load(bias.at[tile.batch, 0, columns], _layout("MMA_ACC", problem).reduce(0))
            z += lax.broadcast_in_dim(bias_row.astype(F32), z.shape, (1,))

        def store_all(z: jax.Array) -> None:
            for target, value in zip(results, activate(problem.activation, z), strict=False):
                store(target.at[tile.batch, pl.ds(top, _STRIP_ROWS), columns], value)

        edges.store_own_rows(tile, top, columns, z, buffer, results[0], store_all)

    for_each_part(parts, len(parts), store_part)
