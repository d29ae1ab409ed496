"""Runs a grouped product on the matmul's kernels: lists its tiles in a table, and pads the operands.

`matmul.mosaic_gpu.work` describes the table, and how a kernel reads it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mp_kernels.backends.mosaic_gpu.common import start
from mp_kernels.core.arrays import ceil_div, round_up
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.mosaic_gpu.kernel import kernel_for, padded_operands
from mp_kernels.ops.matmul.mosaic_gpu.kernel import padding as dense_padding
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import ROW_ALIGNMENT
from mp_kernels.ops.matmul.mosaic_gpu.tiles import Tiles, mosaic_gpu_candidates, padded
from mp_kernels.ops.ragged_dot import groups
from mp_kernels.ops.ragged_dot.problem import RaggedProblem

_INT32_LIMIT = 2**31


def refusal(problem: RaggedProblem, chip: Chip) -> str | None:
    if candidates(problem, chip):
        return None
    return "takes only arrays that it can cut into parts of under 2³¹ elements without cutting a sum"


def candidates(problem: RaggedProblem, chip: Chip) -> Sequence[Tiles]:
    def least_part(tiles: Any) -> RaggedProblem:
        return dataclasses.replace(problem, m=min(problem.m, tiles.block_m), n=min(problem.n, tiles.block_n))

    return [
        tiles for tiles in mosaic_gpu_candidates(problem, chip) if not _oversized(least_part(tiles), tiles)
    ]


def padding(problem: RaggedProblem, tiles: Tiles) -> str | None:
    """Describes for `explain` why operands are copied, or returns None if they are not."""
    if _oversized(problem, tiles):
        return "operands are split to stay under 2³¹ elements"
    return dense_padding(problem, tiles)


def run(
    problem: RaggedProblem, tiles: Any, a: jax.Array, b: jax.Array, ends: jax.Array, *, interpret: Any
) -> Sequence[jax.Array]:
    if _oversized(problem, tiles):
        return [_run_in_halves(problem, tiles, a, b, ends, interpret)]
    name, launch = kernel_for("ragged_dot", tiles, interpret)
    full = padded(problem, tiles)
    operands = [*padded_operands(full, [a, b]), table(problem, tiles.block_m, ends)]
    (y,) = start(name, launch, full, tiles, operands, interpret)
    return [y[:, : problem.m, : problem.n]]


def _oversized(problem: RaggedProblem, tiles: Tiles) -> int:
    """The elements of those padded arrays that are too large for int32 indices."""
    return sum(size for size in map(math.prod, padded(problem, tiles).array_shapes()) if size >= _INT32_LIMIT)


def _run_in_halves(
    problem: RaggedProblem, tiles: Any, a: jax.Array, b: jax.Array, ends: jax.Array, interpret: Any
) -> jax.Array:
    """Cuts the result in two at the edge of a tile, along an axis that makes an oversized array smaller."""
    m = min(problem.m, round_up(ceil_div(problem.m, 2), tiles.block_m))
    n = min(problem.n, round_up(ceil_div(problem.n, 2), tiles.block_n))

    def run_rows(first: int, end: int) -> jax.Array:
        rows = lax.slice_in_dim(a, first, end, axis=2 if problem.transpose_a else 1)
        own = jnp.clip(ends - first, 0, end - first) if problem.ragged_axis == "m" else ends
        return run(dataclasses.replace(problem, m=end - first), tiles, rows, b, own, interpret=interpret)[0]

    def run_columns(first: int, end: int) -> jax.Array:
        columns = lax.slice_in_dim(b, first, end, axis=1 if problem.transpose_b else 2)
        return run(dataclasses.replace(problem, n=end - first), tiles, a, columns, ends, interpret=interpret)[
            0
        ]

    if _oversized(dataclasses.replace(problem, m=m), tiles) < _oversized(problem, tiles):
        return jnp.concatenate([run_rows(0, m), run_rows(m, problem.m)], axis=1)
    return jnp.concatenate([run_columns(0, n), run_columns(n, problem.n)], axis=2)


def table(problem: RaggedProblem, block_m: int, ends: jax.Array) -> jax.Array:
    if problem.ragged_axis == "m":
        # The rows that are in no group form one more group, whose tiles write zeros.
        ends = jnp.append(ends, jnp.int32(problem.m))
        group, first, end, count = groups.row_tiles(ends, problem.m, block_m, ROW_ALIGNMENT)
    else:
        # The tiles are dealt in turn, so with the longest sums first, the programs finish close together.
        starts, count = groups.starts_of(ends), jnp.int32(len(ends))
        group = jnp.argsort(starts - ends).astype(jnp.int32)
        first, end = starts[group], ends[group]
    return jnp.stack([group, first, end, jnp.full_like(group, count)], axis=1)
