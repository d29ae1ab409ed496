"""Runs a grouped product on the matmul's kernels: lists its tiles in a table, and pads the operands.

`matmul.mosaic_gpu.work` describes the table, and how a kernel reads it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mp_kernels.backends.mosaic_gpu.common import start
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.mosaic_gpu.kernel import kernel_for, padded_operands
from mp_kernels.ops.matmul.mosaic_gpu.kernel import padding as padding
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import ROW_ALIGNMENT
from mp_kernels.ops.matmul.mosaic_gpu.tiles import Tiles, mosaic_gpu_candidates, padded
from mp_kernels.ops.ragged_dot import groups
from mp_kernels.ops.ragged_dot.problem import RaggedProblem


def refusal(problem: RaggedProblem, chip: Chip) -> str | None:
    return None if candidates(problem, chip) else "takes arrays of under 2³¹ elements, counting their padding"


def candidates(problem: RaggedProblem, chip: Chip) -> Sequence[Tiles]:
    return [
        tiles
        for tiles in mosaic_gpu_candidates(problem, chip)
        if max(map(math.prod, padded(problem, tiles).array_shapes())) < 2**31
    ]


def run(
    problem: RaggedProblem, tiles: Any, a: jax.Array, b: jax.Array, ends: jax.Array, *, interpret: Any
) -> Sequence[jax.Array]:
    name, launch = kernel_for("ragged_dot", tiles, interpret)
    full = padded(problem, tiles)
    operands = [*padded_operands(full, [a, b]), table(problem, tiles.block_m, ends)]
    (y,) = start(name, launch, full, tiles, operands, interpret)
    return [y[:, : problem.m, : problem.n]]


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
