"""The norm and its backward pass in Pallas Triton.

A row that fits one block is read once. A wider one is read twice: for its sums, and for its results.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backend import F32, ceil_div, result
from mp_kernels.chips import Chip
from mp_kernels.rms_norm.formulas import inverse_rms
from mp_kernels.rms_norm.problem import NormBackward, NormForward, NormProblem
from mp_kernels.rms_norm.tiles.triton import TritonTiles, triton_candidates
from mp_kernels.triton_common import Mask, both, inside, launch, load_f32, loop, store, window

candidates = triton_candidates


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return None


def run(
    problem: NormForward | NormBackward, tiles: TritonTiles, *arrays: jax.Array, interpret: Any
) -> list[jax.Array]:
    if isinstance(problem, NormForward):
        names = _present(x=problem.x_dtype, scale=problem.scale_dtype, residual=problem.residual_dtype)
        return _forward(problem, tiles, dict(zip(names, arrays, strict=True)), interpret)
    names = _present(
        x=problem.x_dtype, scale=problem.scale_dtype, dy=problem.dy_dtype, dsum=problem.dsum_dtype
    )
    return _backward(problem, tiles, dict(zip(names, arrays, strict=True)), interpret)


def _present(**dtypes: np.dtype | None) -> dict[str, np.dtype]:
    return {name: dtype for name, dtype in dtypes.items() if dtype is not None}


def _whole_rows(problem: NormProblem, tiles: TritonTiles, name: str) -> pl.BlockSpec:
    """A program's block of an array on the grid (blocks of rows, groups)."""
    width = max(problem.width, tiles.block_width)
    if name == "scale":
        return pl.BlockSpec((None, 1, width), lambda _, group: (group, 0, 0))
    return pl.BlockSpec((None, tiles.block_rows, width), lambda rows, group: (group, rows, 0))


def _times_scale(
    problem: NormProblem,
    tiles: TritonTiles,
    refs: dict[str, Any],
    values: jax.Array,
    chunk: Any,
    columns: Mask,
) -> jax.Array:
    if "scale" not in refs:
        return values
    scale = load_f32(window(refs["scale"], (0, 1), (chunk, tiles.block_width)), columns)
    return values * (scale + problem.scale_offset if problem.scale_offset else scale)


def _row_sums(values: jax.Array) -> jax.Array:
    return jnp.sum(values, axis=1, keepdims=True)


def _forward(
    problem: NormForward, tiles: TritonTiles, arrays: dict[str, jax.Array], interpret: Any
) -> list[jax.Array]:
    shape = (problem.groups, problem.rows, problem.width)
    dtypes = _present(y=problem.out_dtype, sum=problem.residual_dtype)
    outputs = launch(
        functools.partial(_forward_kernel, problem, tiles),
        "rms_norm_triton",
        {name: (array, _whole_rows(problem, tiles, name)) for name, array in arrays.items()},
        {name: (result(shape, dtype), _whole_rows(problem, tiles, name)) for name, dtype in dtypes.items()},
        grid=(ceil_div(problem.rows, tiles.block_rows), problem.groups),
        warps=tiles.warps,
        interpret=interpret,
    )
    return list(outputs.values())


def _forward_kernel(problem: NormForward, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    rows = inside(pl.program_id(0), tiles.block_rows, problem.rows, 0)
    chunks = ceil_div(problem.width, tiles.block_width)

    def block(name: str, chunk: Any) -> Any:
        return window(refs[name], (0, tiles.block_rows), (chunk, tiles.block_width))

    def columns(chunk: Any) -> Mask:
        return inside(chunk, tiles.block_width, problem.width, 1)

    def read(chunk: Any, *, store_sum: bool) -> jax.Array:
        mask = both(rows, columns(chunk))
        x = load_f32(block("x", chunk), mask)
        if "residual" not in refs:
            return x
        total = (x + load_f32(block("residual", chunk), mask)).astype(refs["sum"].dtype)
        if store_sum:
            store(block("sum", chunk), total, mask)
        return total.astype(F32)

    def write(chunk: Any, normalised: jax.Array) -> None:
        y = _times_scale(problem, tiles, refs, normalised, chunk, columns(chunk))
        store(block("y", chunk), y, both(rows, columns(chunk)))

    if chunks == 1:
        x = read(0, store_sum=True)
        write(0, x * inverse_rms(_row_sums(x * x), problem.width, problem.eps))
        return

    def add_squares(chunk: jax.Array, squares: jax.Array) -> jax.Array:
        x = read(chunk, store_sum=True)
        return squares + x * x

    squares = loop(chunks, add_squares, jnp.zeros((tiles.block_rows, tiles.block_width), F32))
    inv_rms = inverse_rms(_row_sums(squares), problem.width, problem.eps)
    # The sum is formed again, not read back: nothing orders one thread's store before another's load.
    loop(chunks, lambda chunk, _: write(chunk, read(chunk, store_sum=False) * inv_rms), None)


def _backward(
    problem: NormBackward, tiles: TritonTiles, arrays: dict[str, jax.Array], interpret: Any
) -> list[jax.Array]:
    span, chunks = tiles.steps * tiles.block_rows, ceil_div(problem.width, tiles.block_width)
    spans = ceil_div(problem.rows, span)
    rows_spec = pl.BlockSpec((None, span, tiles.block_width), lambda chunk, rows, group: (group, rows, chunk))
    scale_spec = pl.BlockSpec((None, 1, tiles.block_width), lambda chunk, _, group: (group, 0, chunk))
    operands = {name: (array, scale_spec if name == "scale" else rows_spec) for name, array in arrays.items()}
    if chunks > 1:
        column_spec = pl.BlockSpec((None, span, 1), lambda _, rows, group: (group, rows, 0))
        statistics = _row_statistics(problem, tiles, arrays, interpret)
        operands |= {name: (array, column_spec) for name, array in statistics.items()}
    shape = (problem.groups, problem.rows, problem.width)
    results = {f"dx{i}": (result(shape, dtype), rows_spec) for i, dtype in enumerate(problem.dx_dtypes)}
    if problem.with_dscale:
        # Every program writes its own partial sum: programs run concurrently, and atomics would make the
        # gradient differ from run to run.
        partial_spec = pl.BlockSpec((None, 1, tiles.block_width), rows_spec.index_map)
        results["dscale"] = (result((problem.groups, spans, problem.width), F32), partial_spec)
    outputs = launch(
        functools.partial(_backward_kernel, problem, tiles),
        "rms_norm_bwd_triton",
        operands,
        results,
        grid=(chunks, spans, problem.groups),
        warps=tiles.warps,
        interpret=interpret,
    )
    if problem.with_dscale:
        outputs["dscale"] = jnp.sum(outputs["dscale"], axis=1, keepdims=True)
    return list(outputs.values())


def _backward_kernel(problem: NormBackward, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    columns = inside(pl.program_id(0), tiles.block_width, problem.width, 1)
    first = pl.program_id(1) * tiles.steps
    row_blocks = ceil_div(problem.rows, tiles.block_rows)
    one_block = problem.width <= tiles.block_width

    def walk(step: jax.Array, dscale: Any) -> Any:
        def block(name: str, width: int = tiles.block_width) -> Any:
            return window(refs[name], (step, tiles.block_rows), (0, width))

        rows = inside(first + step, tiles.block_rows, problem.rows, 0)
        mask = both(rows, columns)
        x, dy = load_f32(block("x"), mask), load_f32(block("dy"), mask)
        if one_block:
            inv_rms = inverse_rms(_row_sums(x * x), problem.width, problem.eps)
            if rows is not None:  # with eps = 0, a masked row would put 0 × inf into the scale's gradient
                inv_rms = jnp.where(rows, inv_rms, jnp.zeros_like(inv_rms))
        else:
            inv_rms = load_f32(block("inv_rms", 1), rows)
        normalised = x * inv_rms
        if problem.with_dscale:
            dscale += dy * normalised
        # The scale is loaded anew each step, from cache: holding it would take a fourth f32 an element.
        scaled_dy = _times_scale(problem, tiles, refs, dy, 0, columns)
        if one_block:
            projection = _row_sums(scaled_dy * normalised) * (1 / problem.width)
        else:
            projection = load_f32(block("projection", 1), rows)
        dx = (scaled_dy - normalised * projection) * inv_rms
        if "dsum" in refs:
            dx += load_f32(block("dsum"), mask)
        for i in range(len(problem.dx_dtypes)):
            store(block(f"dx{i}"), dx, mask)
        return dscale

    steps = (
        tiles.steps if row_blocks % tiles.steps == 0 else lax.min(row_blocks - first, np.int32(tiles.steps))
    )
    zeros = jnp.zeros((tiles.block_rows, tiles.block_width), F32) if problem.with_dscale else None
    dscale = loop(steps, walk, zeros)
    if dscale is not None:
        store(refs["dscale"], jnp.sum(dscale, axis=0, keepdims=True), columns)


def _row_statistics(
    problem: NormBackward, tiles: TritonTiles, arrays: dict[str, jax.Array], interpret: Any
) -> dict[str, jax.Array]:
    """The two sums that the backward pass needs of each wide row, so that it can then go by columns."""
    column = (
        result((problem.groups, problem.rows, 1), F32),
        pl.BlockSpec((None, tiles.block_rows, 1), lambda rows, group: (group, rows, 0)),
    )
    return launch(
        functools.partial(_row_statistics_kernel, problem, tiles),
        "rms_norm_bwd_triton_rows",
        {
            name: (array, _whole_rows(problem, tiles, name))
            for name, array in arrays.items()
            if name != "dsum"
        },
        {"inv_rms": column, "projection": column},
        grid=(ceil_div(problem.rows, tiles.block_rows), problem.groups),
        warps=tiles.warps,
        interpret=interpret,
    )


def _row_statistics_kernel(problem: NormBackward, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    rows = inside(pl.program_id(0), tiles.block_rows, problem.rows, 0)

    def add(chunk: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        columns = inside(chunk, tiles.block_width, problem.width, 1)
        x, dy = (
            load_f32(
                window(refs[name], (0, tiles.block_rows), (chunk, tiles.block_width)), both(rows, columns)
            )
            for name in ("x", "dy")
        )
        return sums[0] + x * x, sums[1] + x * _times_scale(problem, tiles, refs, dy, chunk, columns)

    zeros = jnp.zeros((tiles.block_rows, tiles.block_width), F32)
    squares, products = loop(ceil_div(problem.width, tiles.block_width), add, (zeros, zeros))
    inv_rms = inverse_rms(_row_sums(squares), problem.width, problem.eps)
    store(refs["inv_rms"], inv_rms, rows)
    store(refs["projection"], _row_sums(products) * inv_rms * (1 / problem.width), rows)
