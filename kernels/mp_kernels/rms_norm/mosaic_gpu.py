"""The norm on Hopper. A program is one warpgroup, and takes a block of whole rows piece by piece.

Forward, a block goes straight into registers, and the many programs on a core hide each other's loads.
Backward, programs are few, to bound the partial sums of the scale's gradient; so TMA fetches their next
blocks into shared memory while they work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backend import F32, result
from mp_kernels.chips import Chip
from mp_kernels.mosaic_gpu_common import Block, apply, divide, program_grid, start, store, turns
from mp_kernels.rms_norm.formulas import inverse_rms
from mp_kernels.rms_norm.problem import NormBackward, NormForward, NormProblem
from mp_kernels.rms_norm.tiles.mosaic_gpu import (
    PIECE_ELEMENTS,
    RESIDENT_ELEMENTS,
    MosaicGpuTiles,
    mosaic_gpu_candidates,
    mosaic_gpu_refusal,
    staged_dtypes,
)


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return mosaic_gpu_refusal(problem)


def candidates(problem: NormForward | NormBackward, chip: Chip) -> Sequence[MosaicGpuTiles]:
    return mosaic_gpu_candidates(problem, chip)


def run(
    problem: NormProblem, tiles: MosaicGpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    if isinstance(problem, NormForward):
        return start("rms_norm_mosaic_gpu", _forward, problem, tiles, arrays, interpret)
    return start("rms_norm_bwd_mosaic_gpu", _backward, problem, tiles, arrays, interpret)


def _runs(width: int, tiles: MosaicGpuTiles) -> list[tuple[Block, int, int]]:
    """A row as runs of equal pieces: their block, the first column, their number.

    Whole pieces, then what is left in whole 128-bit vectors, then the rest in narrower ones.
    """
    runs, done = [], 0
    vectors = 8 * tiles.lanes
    whole = PIECE_ELEMENTS // tiles.block_rows
    for columns in (whole, width % whole // vectors * vectors, width % whole % vectors):
        if columns and (count := (width - done) // columns):
            runs.append((Block(tiles.block_rows, columns, tiles.lanes), done, count))
            done += count * columns
    return runs


def _fold(
    width: int, tiles: MosaicGpuTiles, visit: Callable[[Block, Any, Any], Any], carry: Any = None
) -> Any:
    """`carry = visit(block, columns, carry)` for each piece of a row."""
    for block, first, count in _runs(width, tiles):

        def step(index: Any, carry: Any, block: Block = block, first: int = first) -> Any:
            return visit(block, pl.ds(first + index * block.columns, block.columns), carry)

        carry = step(0, carry) if count == 1 else lax.fori_loop(0, count, step, carry)
    return carry


def _inverse_rms(problem: NormProblem, squares: jax.Array) -> jax.Array:
    return apply(lambda squares: inverse_rms(squares, problem.width, problem.eps), squares)


def _scaled(problem: NormProblem, values: jax.Array, block: Block, scale: Any, columns: Any) -> jax.Array:
    if scale is None:
        return values
    multiplier = block.load_row(scale.at[:, columns])
    return values * (multiplier + problem.scale_offset if problem.scale_offset else multiplier)


def _forward(
    name: str, problem: NormForward, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    def kernel(x: Any, *refs: Any) -> None:
        group, index = divide(lax.axis_index("program"), tiles.programs)
        rest = list(refs)
        scale = rest.pop(0).at[group] if problem.scale_dtype is not None else None
        rows = pl.ds(index * tiles.block_rows, tiles.block_rows)
        x, *rest = (ref.at[group, rows] for ref in (x, *rest))
        residual, y, total = rest if problem.residual_dtype is not None else (None, *rest, None)
        _normalise(problem, tiles, x, scale, residual, y, total)

    dtypes = [dtype for dtype in (problem.out_dtype, problem.residual_dtype) if dtype is not None]
    return program_grid(
        name,
        kernel,
        problem.groups * tiles.programs,
        out_type=[result(arrays[0].shape, dtype) for dtype in dtypes],
    )(*arrays)


def _normalise(
    problem: NormForward, tiles: MosaicGpuTiles, x: Any, scale: Any, residual: Any, y: Any, total: Any
) -> None:
    def read(block: Block, columns: Any) -> jax.Array:
        values = block.load(x.at[:, columns])
        if residual is None:
            return values
        return (values + block.load(residual.at[:, columns])).astype(total.dtype).astype(F32)

    def write(block: Block, columns: Any, values: jax.Array, squares: jax.Array) -> None:
        if total is not None:
            store(total.at[:, columns], values)
        normalised = values * block.spread(_inverse_rms(problem, squares))
        store(y.at[:, columns], _scaled(problem, normalised, block, scale, columns))

    runs = _runs(problem.width, tiles)
    if tiles.block_rows * problem.width <= RESIDENT_ELEMENTS:
        places = [
            (block, pl.ds(first + index * block.columns, block.columns))
            for block, first, count in runs
            for index in range(count)
        ]
        pieces = [(block, columns, read(block, columns)) for block, columns in places]
        squares = functools.reduce(jnp.add, [block.row_sums(values * values) for block, _, values in pieces])
        for piece in pieces:
            write(*piece, squares)
        return

    def add_squares(block: Block, columns: Any, squares: jax.Array) -> jax.Array:
        values = read(block, columns)
        return squares + block.row_sums(values * values)

    squares = _fold(problem.width, tiles, add_squares, runs[0][0].zero_per_row())
    _fold(
        problem.width, tiles, lambda block, columns, _: write(block, columns, read(block, columns), squares)
    )


def _backward(
    name: str, problem: NormBackward, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    block_shape = (tiles.block_rows, problem.width)
    types = [result(arrays[0].shape, dtype) for dtype in problem.dx_dtypes]
    scratch: dict[str, Any] = {}
    if problem.with_dscale:
        # Every program writes its own partial sum: atomics would make the gradient differ from run to run.
        types.append(result((problem.groups, tiles.programs * tiles.block_rows, problem.width), F32))
    if tiles.stages:
        dtypes = staged_dtypes(problem)
        scratch["buffers"] = [plgpu.SMEM((tiles.stages, *block_shape), dtype) for dtype in dtypes]
        scratch["loaded"] = plgpu.Barrier(num_arrivals=len(dtypes), num_barriers=tiles.stages)
        if problem.with_dscale:
            scratch["running"] = plgpu.SMEM(block_shape, F32)

    def kernel(*refs: Any, buffers: Any = (), loaded: Any = None, running: Any = None) -> None:
        group, program = divide(lax.axis_index("program"), tiles.programs)
        sources, targets = (
            [ref.at[group] for ref in part] for part in (refs[: len(arrays)], refs[len(arrays) :])
        )
        scale = sources.pop(1) if problem.scale_dtype is not None else None

        def rows(turn: Any) -> Any:
            return pl.ds((turn * tiles.programs + program) * tiles.block_rows, tiles.block_rows)

        # The running sum lives in shared memory if the blocks do, and else in its place in the result.
        # Either way a lane reads only what it wrote itself.
        partial = targets.pop().at[rows(0)] if problem.with_dscale else None
        sums = partial if running is None else running
        if sums is not None:
            _fill(problem, tiles, sums, lambda block, _: block.zeros())

        def differentiate(turn: jax.Array, blocks: Sequence[Any]) -> None:
            _differentiate(problem, tiles, blocks, scale, [dx.at[rows(turn)] for dx in targets], sums)

        count = turns(program, tiles.programs, problem.rows // tiles.block_rows)
        _walk(
            count, lambda turn: [source.at[rows(turn)] for source in sources], differentiate, buffers, loaded
        )
        if running is not None:
            _fill(problem, tiles, partial, lambda block, columns: block.load(running.at[:, columns]))

    results = program_grid(
        name,
        kernel,
        problem.groups * tiles.programs,
        out_type=types,
        scratch_types=scratch,
        # The default lowering infers a tiling for shared memory, which plain bulk copies do not have.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*arrays)
    if not problem.with_dscale:
        return results
    return [*results[:-1], jnp.sum(results[-1], axis=1, keepdims=True)]


def _fill(
    problem: NormProblem, tiles: MosaicGpuTiles, target: Any, value: Callable[[Block, Any], Any]
) -> None:
    def fill_piece(block: Block, columns: Any, _: None) -> None:
        store(target.at[:, columns], value(block, columns))

    _fold(problem.width, tiles, fill_piece)


def _walk(
    count: jax.Array,
    blocks: Callable[[Any], Sequence[Any]],
    visit: Callable[..., None],
    buffers: Any,
    loaded: Any,
) -> None:
    """`visit(turn, blocks(turn))` for `count` turns; on copies in shared memory, if there are buffers.

    Turn `t` uses stage `t % stages`. Each fetch is awaited once, before its stage is fetched into again.
    """
    if not buffers:
        pl.loop(0, count)(lambda turn: visit(turn, blocks(turn)))
        return
    stages = buffers[0].shape[0]

    def fetch(turn: jax.Array, stage: jax.Array) -> None:
        # In bounds, as turn < count. The promise buys one plain bulk copy, however long the rows are.
        for block, buffer in zip(blocks(turn), buffers, strict=True):
            in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            plgpu.copy_gmem_to_smem(block, buffer.at[stage], loaded.at[stage], oob_mode=in_bounds)

    pl.loop(0, jnp.minimum(count, stages))(lambda turn: fetch(turn, turn))

    @pl.loop(0, count)
    def take_turn(turn: jax.Array) -> None:
        stage = divide(turn, stages)[1]
        plgpu.barrier_wait(loaded.at[stage])
        visit(turn, [buffer.at[stage] for buffer in buffers])
        plgpu.commit_smem()  # every lane's reads of this stage come before TMA's writes to it
        pl.when(turn + stages < count)(lambda: fetch(turn + stages, stage))


def _differentiate(
    problem: NormBackward,
    tiles: MosaicGpuTiles,
    blocks: Sequence[Any],
    scale: Any,
    dxs: Sequence[Any],
    sums: Any,
) -> None:
    """One block, in two passes: the sums along its rows, and then the gradients."""
    x_block, dy_block, *dsum_block = blocks

    def read(block: Block, columns: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        x, dy = block.load(x_block.at[:, columns]), block.load(dy_block.at[:, columns])
        return x, dy, _scaled(problem, dy, block, scale, columns)

    def add_sums(block: Block, columns: Any, totals: Any) -> Any:
        x, _, scaled_dy = read(block, columns)
        return totals[0] + block.row_sums(x * x), totals[1] + block.row_sums(x * scaled_dy)

    zero = _runs(problem.width, tiles)[0][0].zero_per_row()
    squares, products = _fold(problem.width, tiles, add_sums, (zero, zero))
    inv_rms = _inverse_rms(problem, squares)
    along_x = products * inv_rms * (1 / problem.width)

    def write(block: Block, columns: Any, _: None) -> None:
        x, dy, scaled_dy = read(block, columns)
        normalised = x * block.spread(inv_rms)
        dx = (scaled_dy - normalised * block.spread(along_x)) * block.spread(inv_rms)
        for dsum in dsum_block:
            dx += block.load(dsum.at[:, columns])
        if sums is not None:
            store(sums.at[:, columns], block.load(sums.at[:, columns]) + dy * normalised)
        for target in dxs:
            store(target.at[:, columns], dx)

    _fold(problem.width, tiles, write)
