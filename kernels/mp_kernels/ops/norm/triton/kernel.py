"""RMSNorm, LayerNorm and their backward passes in Pallas Triton.

A row that fits in one block is read once. A wider row is read once for each round of sums along it, and once
more to compute the results. RMSNorm has one such round, and LayerNorm has two more that centre the row.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.triton.common import Mask, both, inside, launch, load, load_f32, loop, store, window
from mp_kernels.core.arrays import F32, ceil_div, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.norm.formulas import centred, inverse_rms, mean_terms
from mp_kernels.ops.norm.problem import NormBackward, NormForward, NormProblem
from mp_kernels.ops.norm.triton.tiles import TritonTiles, prefetches, triton_candidates

candidates = triton_candidates

# LayerNorm's two sums for each row, "mean" and "excess" (see `formulas`). It is empty for RMSNorm.
Centre = dict[str, jax.Array]


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return None


def run(
    problem: NormForward | NormBackward, tiles: TritonTiles, *arrays: jax.Array, interpret: Any
) -> list[jax.Array]:
    named = dict(zip(problem.operands, arrays, strict=True))
    if isinstance(problem, NormForward):
        return _forward(problem, tiles, named, interpret)
    return _backward(problem, tiles, named, interpret)


def _whole_rows(problem: NormProblem, tiles: TritonTiles, name: str) -> pl.BlockSpec:
    """Returns the block spec of the array `name` for a grid of (row blocks, groups)."""
    width = max(problem.width, tiles.block_width)
    if name in ("scale", "bias"):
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


def _centre(problem: NormProblem, tiles: TritonTiles, read: Callable[[Any], jax.Array]) -> Centre:
    """`read(chunk)` returns one chunk of a block of rows, with zeros beyond the last column."""
    if not problem.centred:
        return {}
    chunks = ceil_div(problem.width, tiles.block_width)

    def total(terms: Callable[[Any], jax.Array]) -> jax.Array:
        zeros = jnp.zeros((tiles.block_rows, tiles.block_width), F32)
        return _row_sums(terms(0) if chunks == 1 else loop(chunks, lambda i, sums: sums + terms(i), zeros))

    mean = total(lambda chunk: mean_terms(read(chunk), problem.width))
    excess = total(lambda chunk: _zero_outside(read(chunk) - mean, _columns(problem, tiles, chunk)))
    return {"mean": mean, "excess": excess}


def _centred(problem: NormProblem, x: jax.Array, centre: Centre, columns: Mask) -> jax.Array:
    return _zero_outside(centred(x, **centre, width=problem.width), columns) if centre else x


def _columns(problem: NormProblem, tiles: TritonTiles, chunk: Any) -> Mask:
    return inside(chunk, tiles.block_width, problem.width, 1)


def _zero_outside(values: jax.Array, mask: Mask) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, jnp.zeros_like(values))


def _forward(
    problem: NormForward, tiles: TritonTiles, arrays: dict[str, jax.Array], interpret: Any
) -> list[jax.Array]:
    shape = (problem.groups, problem.rows, problem.width)
    dtypes = {"y": problem.out_dtype} | ({"sum": problem.residual_dtype} if problem.residual_dtype else {})
    outputs = launch(
        functools.partial(_forward_kernel, problem, tiles),
        f"{problem.name}_triton",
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

    columns = functools.partial(_columns, problem, tiles)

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
        if "bias" in refs:
            y += load_f32(window(refs["bias"], (0, 1), (chunk, tiles.block_width)), columns(chunk))
        store(block("y", chunk), y, both(rows, columns(chunk)))

    if chunks == 1:
        loaded = read(0, store_sum=True)
        x = _centred(problem, loaded, _centre(problem, tiles, lambda _: loaded), columns(0))
        write(0, x * inverse_rms(_row_sums(x * x), problem.width, problem.eps))
        return

    centre = _centre(problem, tiles, functools.partial(read, store_sum=False))

    def read_centred(chunk: jax.Array, *, store_sum: bool) -> jax.Array:
        return _centred(problem, read(chunk, store_sum=store_sum), centre, columns(chunk))

    def add_squares(chunk: jax.Array, squares: jax.Array) -> jax.Array:
        x = read_centred(chunk, store_sum=True)
        return squares + x * x

    squares = loop(chunks, add_squares, jnp.zeros((tiles.block_rows, tiles.block_width), F32))
    inv_rms = inverse_rms(_row_sums(squares), problem.width, problem.eps)
    # The residual sum is recomputed. Reading it back would be a race between threads' stores and loads.
    loop(chunks, lambda chunk, _: write(chunk, read_centred(chunk, store_sum=False) * inv_rms), None)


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
    for name in problem.parameter_gradients:
        # Every program writes its own partial sum: programs run concurrently, and atomics would make the
        # gradient differ from run to run.
        partial_spec = pl.BlockSpec((None, 1, tiles.block_width), rows_spec.index_map)
        results[name] = (result((problem.groups, spans, problem.width), F32), partial_spec)
    outputs = launch(
        functools.partial(_backward_kernel, problem, tiles),
        f"{problem.name}_bwd_triton",
        operands,
        results,
        grid=(chunks, spans, problem.groups),
        warps=tiles.warps,
        interpret=interpret,
    )
    for name in problem.parameter_gradients:
        outputs[name] = jnp.sum(outputs[name], axis=1, keepdims=True)
    return list(outputs.values())


def _backward_kernel(problem: NormBackward, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    columns = inside(pl.program_id(0), tiles.block_width, problem.width, 1)
    first = pl.program_id(1) * tiles.steps
    row_blocks = ceil_div(problem.rows, tiles.block_rows)
    one_block = problem.width <= tiles.block_width

    def fetch(step: Any) -> list[jax.Array]:
        mask = both(inside(first + step, tiles.block_rows, problem.rows, 0), columns)
        blocks = (
            window(refs[name], (step, tiles.block_rows), (0, tiles.block_width)) for name in ("x", "dy")
        )
        return [load(block, mask) for block in blocks]

    def process_rows(step: Any, fetched: list[jax.Array], sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
        def block(name: str, width: int = tiles.block_width) -> Any:
            return window(refs[name], (step, tiles.block_rows), (0, width))

        rows = inside(first + step, tiles.block_rows, problem.rows, 0)
        mask = both(rows, columns)
        x, dy = (lax.convert_element_type(values, F32) for values in fetched)
        if one_block:
            x = _centred(problem, x, _centre(problem, tiles, lambda _: x), columns)
            inv_rms = inverse_rms(_row_sums(x * x), problem.width, problem.eps)
            if rows is not None:  # With eps = 0, a masked row would add 0 × inf to the scale's gradient.
                inv_rms = jnp.where(rows, inv_rms, jnp.zeros_like(inv_rms))
        else:
            centre: Centre = {
                name: load_f32(block(name, 1), rows) for name in ("mean", "excess") if name in refs
            }
            x = _centred(problem, x, centre, columns)
            inv_rms = load_f32(block("inv_rms", 1), rows)
        normalised = x * inv_rms
        sums = {name: total + (dy * normalised if name == "dscale" else dy) for name, total in sums.items()}
        # The scale is reloaded from cache at each step. Keeping it would take a fourth register per element.
        scaled_dy = _times_scale(problem, tiles, refs, dy, 0, columns)
        if one_block:
            projection = _row_sums(scaled_dy * normalised) * (1 / problem.width)
        else:
            projection = load_f32(block("projection", 1), rows)
        if problem.centred and one_block:
            scaled_dy -= _row_sums(scaled_dy) * (1 / problem.width)
        elif problem.centred:
            scaled_dy -= load_f32(block("mean_dy", 1), rows)
        dx = (scaled_dy - normalised * projection) * inv_rms
        if "dsum" in refs:
            dx += load_f32(block("dsum"), mask)
        for i in range(len(problem.dx_dtypes)):
            store(block(f"dx{i}"), dx, mask)
        return sums

    steps = (
        tiles.steps if row_blocks % tiles.steps == 0 else lax.min(row_blocks - first, np.int32(tiles.steps))
    )
    zeros = {
        name: jnp.zeros((tiles.block_rows, tiles.block_width), F32) for name in problem.parameter_gradients
    }

    def fetch_next_and_process(step: jax.Array, carry: Any) -> Any:
        return fetch(step + 1), process_rows(step, *carry)

    if prefetches(problem, tiles):
        # The last block is processed after the loop, so that nothing beyond it is fetched.
        totals = process_rows(steps - 1, *loop(steps - 1, fetch_next_and_process, (fetch(0), zeros)))
    else:
        totals = loop(steps, lambda step, sums: process_rows(step, fetch(step), sums), zeros)
    for name, total in totals.items():
        store(refs[name], jnp.sum(total, axis=0, keepdims=True), columns)


def _row_statistics(
    problem: NormBackward, tiles: TritonTiles, arrays: dict[str, jax.Array], interpret: Any
) -> dict[str, jax.Array]:
    """Computes the per-row sums of wide rows, so that the backward kernel can split rows into blocks."""
    column = (
        result((problem.groups, problem.rows, 1), F32),
        pl.BlockSpec((None, tiles.block_rows, 1), lambda rows, group: (group, rows, 0)),
    )
    return launch(
        functools.partial(_row_statistics_kernel, problem, tiles),
        f"{problem.name}_bwd_triton_rows",
        {
            name: (array, _whole_rows(problem, tiles, name))
            for name, array in arrays.items()
            if name != "dsum"
        },
        dict.fromkeys(["inv_rms", "projection", *["mean", "excess", "mean_dy"] * problem.centred], column),
        grid=(ceil_div(problem.rows, tiles.block_rows), problem.groups),
        warps=tiles.warps,
        interpret=interpret,
    )


def _row_statistics_kernel(problem: NormBackward, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    rows = inside(pl.program_id(0), tiles.block_rows, problem.rows, 0)

    def read(name: str, chunk: Any) -> jax.Array:
        block = window(refs[name], (0, tiles.block_rows), (chunk, tiles.block_width))
        return load_f32(block, both(rows, _columns(problem, tiles, chunk)))

    centre = _centre(problem, tiles, functools.partial(read, "x"))

    def add(chunk: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        columns = _columns(problem, tiles, chunk)
        x = _centred(problem, read("x", chunk), centre, columns)
        scaled_dy = _times_scale(problem, tiles, refs, read("dy", chunk), chunk, columns)
        return [total + term for total, term in zip(sums, (x * x, x * scaled_dy, scaled_dy), strict=False)]

    zeros = [jnp.zeros((tiles.block_rows, tiles.block_width), F32)] * (2 + problem.centred)
    squares, products, *dy_sums = map(_row_sums, loop(ceil_div(problem.width, tiles.block_width), add, zeros))
    inv_rms = inverse_rms(squares, problem.width, problem.eps)
    statistics = {"inv_rms": inv_rms, "projection": products * inv_rms * (1 / problem.width), **centre}
    if problem.centred:
        statistics["mean_dy"] = dy_sums[0] * (1 / problem.width)
    for name, values in statistics.items():
        store(refs[name], values, rows)
