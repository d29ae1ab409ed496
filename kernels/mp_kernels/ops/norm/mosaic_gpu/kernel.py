"""The norms and their backward passes in Mosaic GPU, for Ampere and later GPUs and for any shape.

The forward pass has one program for each block of rows. It loads from global memory straight into registers,
and the many programs on an SM hide each other's latency.

The backward pass has few programs, because each one writes partial sums of the parameters' gradients. Each
loops over many blocks. Where the GPU has TMA and the blocks suit it, the next blocks are prefetched into
shared memory. Elsewhere they too are loaded straight from global memory.

`rows.py` has the loops over rows and columns, so this file holds only the arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import apply, divide, lane_lowering, program_grid, start
from mp_kernels.core.arrays import F32, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.norm.formulas import centred, inverse_rms, mean_terms
from mp_kernels.ops.norm.mosaic_gpu.rows import Chunk, RowPasses, RowSchedule
from mp_kernels.ops.norm.mosaic_gpu.tiles import (
    MosaicGpuTiles,
    accumulates_in_shared_memory,
    fits_registers,
    mosaic_gpu_candidates,
    prefetched_dtypes,
)
from mp_kernels.ops.norm.problem import NormBackward, NormForward, NormProblem


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return None


def candidates(problem: NormForward | NormBackward, chip: Chip) -> Sequence[MosaicGpuTiles]:
    return mosaic_gpu_candidates(problem, chip)


def run(
    problem: NormProblem, tiles: MosaicGpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    if isinstance(problem, NormForward):
        return start(f"{problem.name}_mosaic_gpu", _forward, problem, tiles, arrays, interpret)
    return start(f"{problem.name}_bwd_mosaic_gpu", _backward, problem, tiles, arrays, interpret)


def _inverse_rms(problem: NormProblem, squares: jax.Array) -> jax.Array:
    return apply(lambda squares: inverse_rms(squares, problem.width, problem.eps), squares)


def _squared(values: jax.Array) -> jax.Array:
    return values * values


def _times_scale(problem: NormProblem, chunk: Chunk, values: jax.Array, scale: Any) -> jax.Array:
    if scale is None:
        return values
    multiplier = chunk.load_row(scale)
    return values * (multiplier + problem.scale_offset if problem.scale_offset else multiplier)


def _centring(
    problem: NormProblem, passes: RowPasses, x_of: Callable[[Any], jax.Array]
) -> Callable[[Chunk, Any], jax.Array]:
    """Returns the function from a chunk's inputs to the values to normalise. LayerNorm takes two passes."""
    if not problem.centred:
        return lambda chunk, inputs: x_of(inputs)
    (mean,) = passes.row_sums(lambda _, inputs: mean_terms(x_of(inputs), problem.width))
    (excess,) = passes.row_sums(lambda chunk, inputs: x_of(inputs) - chunk.spread(mean))
    return lambda chunk, inputs: centred(
        x_of(inputs), chunk.spread(mean), chunk.spread(excess), problem.width
    )


def _forward(
    name: str, problem: NormForward, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    def kernel(*refs: Any) -> None:
        group, program = divide(lax.axis_index("program"), tiles.programs)
        by_row = [ref.at[group] for ref in refs]
        scale = by_row.pop(1) if problem.scale_dtype is not None else None
        bias = by_row.pop(1) if problem.bias_dtype is not None else None
        RowSchedule(problem.rows, tiles, program).for_each(
            by_row, lambda _, blocks: _forward_block(problem, tiles, blocks, scale, bias)
        )

    dtypes = [dtype for dtype in (problem.out_dtype, problem.residual_dtype) if dtype is not None]
    return program_grid(
        name,
        kernel,
        problem.groups * tiles.programs,
        out_type=[result(arrays[0].shape, dtype) for dtype in dtypes],
        compiler_params=lane_lowering(),
    )(*arrays)


def _forward_block(
    problem: NormForward, tiles: MosaicGpuTiles, blocks: Sequence[Any], scale: Any, bias: Any
) -> None:
    """Normalises one block of rows: first the sums along its rows, and then the results."""
    x, residual, y, total = (
        blocks if problem.residual_dtype is not None else (blocks[0], None, blocks[1], None)
    )

    def read(chunk: Chunk) -> jax.Array:
        if residual is None:
            return chunk.load(x)
        return (chunk.load(x) + chunk.load(residual)).astype(problem.residual_dtype).astype(F32)

    passes = RowPasses(problem.width, tiles, read, in_registers=fits_registers(problem, tiles))
    centre = _centring(problem, passes, lambda values: values)
    (squares,) = passes.row_sums(lambda chunk, values: _squared(centre(chunk, values)))
    inv_rms = _inverse_rms(problem, squares)

    def write(chunk: Chunk, values: jax.Array) -> None:
        if total is not None:
            chunk.store(total, values)
        scaled = _times_scale(problem, chunk, centre(chunk, values) * chunk.spread(inv_rms), scale)
        chunk.store(y, scaled if bias is None else scaled + chunk.load_row(bias))

    passes.for_each(write)


def _backward(
    name: str, problem: NormBackward, tiles: MosaicGpuTiles, *arrays: jax.Array
) -> Sequence[jax.Array]:
    block_shape = (tiles.block_rows, problem.width)
    types = [result(arrays[0].shape, dtype) for dtype in problem.dx_dtypes]
    scratch: dict[str, Any] = {}
    # Every program writes its own partial sums: atomics would make the gradients differ from run to run.
    names = problem.parameter_gradients
    types += [result((problem.groups, tiles.programs * tiles.block_rows, problem.width), F32)] * len(names)
    if accumulates_in_shared_memory(problem, tiles):
        scratch["shared_sums"] = [plgpu.SMEM(block_shape, F32) for _ in names]
    if tiles.stages:
        dtypes = prefetched_dtypes(problem)
        scratch["buffers"] = [plgpu.SMEM((tiles.stages, *block_shape), dtype) for dtype in dtypes]
        scratch["loaded"] = plgpu.Barrier(num_arrivals=len(dtypes), num_barriers=tiles.stages)

    def kernel(*refs: Any, shared_sums: Any = (), buffers: Any = (), loaded: Any = None) -> None:
        group, program = divide(lax.axis_index("program"), tiles.programs)
        sources, targets = (
            [ref.at[group] for ref in part] for part in (refs[: len(arrays)], refs[len(arrays) :])
        )
        scale = sources.pop(1) if problem.scale_dtype is not None else None
        schedule = RowSchedule(problem.rows, tiles, program)

        # The parameters' gradients are accumulated in shared memory if they fit, or else in the results.
        dx_targets = targets[: len(problem.dx_dtypes)]
        partial_sums = [schedule.block(target, 0) for target in targets[len(dx_targets) :]]
        sums = dict(zip(names, shared_sums or partial_sums, strict=True))
        for total in sums.values():
            _fill(problem, tiles, total, lambda chunk: chunk.block.zeros())

        def visit(step: jax.Array, blocks: Sequence[Any]) -> None:
            dxs = [schedule.block(dx, step) for dx in dx_targets]
            _backward_block(problem, tiles, blocks, scale, dxs, sums, schedule.overlapping_rows(step))

        if tiles.stages:
            schedule.for_each_prefetched(sources, visit, buffers, loaded)
        else:
            schedule.for_each(sources, visit)
        for shared, partial in zip(shared_sums, partial_sums, strict=False):
            _fill(problem, tiles, partial, functools.partial(Chunk.load, ref=shared))

    results = program_grid(
        name,
        kernel,
        problem.groups * tiles.programs,
        out_type=types,
        scratch_types=scratch,
        compiler_params=lane_lowering(),
    )(*arrays)
    count = len(problem.dx_dtypes)
    return [*results[:count], *(jnp.sum(partial, axis=1, keepdims=True) for partial in results[count:])]


def _fill(
    problem: NormProblem, tiles: MosaicGpuTiles, block: Any, read: Callable[[Chunk], jax.Array]
) -> None:
    RowPasses(problem.width, tiles, read).for_each(lambda chunk, values: chunk.store(block, values))


def _backward_block(
    problem: NormBackward,
    tiles: MosaicGpuTiles,
    blocks: Sequence[Any],
    scale: Any,
    dxs: Sequence[Any],
    sums: dict[str, Any],
    overlapping_rows: jax.Array | None,
) -> None:
    """Differentiates one block of rows: first the sums along its rows, and then the gradients."""
    x_block, dy_block, *dsum_block = blocks

    def read(chunk: Chunk) -> dict[str, jax.Array]:
        x, dy = chunk.load(x_block), chunk.load(dy_block)
        return {"x": x, "dy": dy, "scaled_dy": _times_scale(problem, chunk, dy, scale)}

    passes = RowPasses(problem.width, tiles, read, in_registers=fits_registers(problem, tiles))
    centre = _centring(problem, passes, lambda inputs: inputs["x"])
    squares, products, *dy_sums = passes.row_sums(
        lambda chunk, inputs: _squared(centre(chunk, inputs)),
        lambda chunk, inputs: centre(chunk, inputs) * inputs["scaled_dy"],
        *[lambda _, inputs: inputs["scaled_dy"]] * problem.centred,
    )
    inv_rms = _inverse_rms(problem, squares)
    projection = products * inv_rms * (1 / problem.width)  # The row mean of `scaled_dy * normalised`.

    def write(chunk: Chunk, inputs: dict[str, jax.Array]) -> None:
        normalised, scaled_dy = centre(chunk, inputs) * chunk.spread(inv_rms), inputs["scaled_dy"]
        if problem.centred:
            scaled_dy -= chunk.spread(dy_sums[0] * (1 / problem.width))
        dx = (scaled_dy - normalised * chunk.spread(projection)) * chunk.spread(inv_rms)
        for dsum in dsum_block:
            dx += chunk.load(dsum)
        for name, total in sums.items():
            terms = inputs["dy"] * normalised if name == "dscale" else inputs["dy"]
            chunk.accumulate(total, terms, overlapping_rows)
        for target in dxs:
            chunk.store(target, dx)

    passes.for_each(write)
