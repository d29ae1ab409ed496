"""Computes `activation(a @ b + bias)` in Pallas Triton.

Each program computes one tile of the result, and applies the bias and activation to its f32 accumulator.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.triton.common import both, inside, launch, load, load_f32, loop, store, window
from mp_kernels.core.arrays import F32, ceil_div, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.matmul.triton.tiles import TritonTiles, triton_candidates

candidates = triton_candidates


def refusal(problem: MatmulProblem, chip: Chip) -> str | None:
    return None


def run(problem: MatmulProblem, tiles: TritonTiles, *arrays: jax.Array, interpret: Any) -> list[jax.Array]:
    def spec(rows: int | None, columns: int | None, transposed: bool = False, whole: int = 1) -> pl.BlockSpec:
        """Returns a block spec that follows the output tile. An axis given as None has `whole` elements."""
        order = -1 if transposed else 1

        def index(program: jax.Array, batch: jax.Array) -> tuple[Any, ...]:
            i, j = _tile(problem, tiles, program)
            return batch, *(i if rows else 0, j if columns else 0)[::order]

        return pl.BlockSpec((None, *(rows or whole, columns or whole)[::order]), index)

    operands = {
        "a": (arrays[0], spec(tiles.block_m, None, problem.transpose_a, whole=max(problem.k, tiles.block_k))),
        "b": (arrays[1], spec(None, tiles.block_n, problem.transpose_b, whole=max(problem.k, tiles.block_k))),
    }
    if problem.bias_dtype is not None:
        operands["bias"] = (arrays[2], spec(None, tiles.block_n))
    shape, tile = (problem.batch, problem.m, problem.n), spec(tiles.block_m, tiles.block_n)
    results = {"y": (result(shape, problem.out_dtype), tile)}
    if problem.with_slope:
        results["slope"] = (result(shape, problem.dtype), tile)
    outputs = launch(
        functools.partial(_kernel, problem, tiles),
        "matmul_triton",
        operands,
        results,
        grid=(ceil_div(problem.m, tiles.block_m) * ceil_div(problem.n, tiles.block_n), problem.batch),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )
    return list(outputs.values())


def _tile(problem: MatmulProblem, tiles: TritonTiles, program: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the row and column of the output tile that a program computes.

    Tiles are visited column by column within a band of `group_m` rows, which improves reuse in the L2 cache.
    """
    tiles_m = ceil_div(problem.m, tiles.block_m)
    group_m = min(tiles.group_m, tiles_m)
    band_size = np.int32(group_m * ceil_div(problem.n, tiles.block_n))
    top, place = lax.div(program, band_size) * group_m, lax.rem(program, band_size)
    height = np.int32(group_m) if tiles_m % group_m == 0 else lax.min(tiles_m - top, np.int32(group_m))
    return top + lax.rem(place, height), lax.div(place, height)


def _kernel(problem: MatmulProblem, tiles: TritonTiles, refs: dict[str, Any]) -> None:
    i, j = _tile(problem, tiles, pl.program_id(0))
    a_k_axis, b_k_axis = int(not problem.transpose_a), int(problem.transpose_b)

    def operand(ref: Any, k_axis: int, step: jax.Array, index: jax.Array, block: int, size: int) -> jax.Array:
        """Loads a block without transposing it. Tensor cores read either layout from shared memory."""
        along_k, across = (step, tiles.block_k), (0, block)
        mask = both(inside(step, tiles.block_k, problem.k, k_axis), inside(index, block, size, 1 - k_axis))
        return load(window(ref, across, along_k) if k_axis else window(ref, along_k, across), mask)

    def accumulate(step: jax.Array, total: jax.Array) -> jax.Array:
        return total + lax.dot_general(
            operand(refs["a"], a_k_axis, step, i, tiles.block_m, problem.m),
            operand(refs["b"], b_k_axis, step, j, tiles.block_n, problem.n),
            (((a_k_axis,), (b_k_axis,)), ((), ())),
            # Products of half-precision values are exact in f32, so the default precision loses nothing.
            precision=lax.Precision.DEFAULT,
            preferred_element_type=F32,
        )

    total = loop(
        ceil_div(problem.k, tiles.block_k), accumulate, jnp.zeros((tiles.block_m, tiles.block_n), F32)
    )
    columns = inside(j, tiles.block_n, problem.n, 1)
    if "bias" in refs:
        total += load_f32(refs["bias"], columns)
    y, slope = activate(problem.activation, total)
    mask = both(inside(i, tiles.block_m, problem.m, 0), columns)
    store(refs["y"], y, mask)
    if problem.with_slope:
        store(refs["slope"], slope, mask)
