"""Unscaling and gradient statistics on a TPU. Each leaf gets one launch and is read in its stored layout."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.backends.mosaic_tpu.common import call, fold_lanes, fold_sublanes, loop, masked
from mp_kernels.backends.mosaic_tpu.geometry import LANES
from mp_kernels.core.arrays import F32, ceil_div, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.unscale.formulas import SHIFTS, magnitude, rounds_to_infinity, scaled_squares
from mp_kernels.ops.unscale.mosaic_tpu.tiles import LeafPlan, MosaicTpuTiles, mosaic_tpu_candidates, plan_leaf
from mp_kernels.ops.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem

candidates = mosaic_tpu_candidates


def refusal(problem: TreeProblem, chip: Chip) -> str | None:
    return None


def _block_index(plan: LeafPlan, steps: int, split: Any, step: Any) -> list[Any]:
    """Returns a block's index along each axis. Each core takes a range of blocks in memory order."""
    number, index = split * steps + step, []
    for size, block in zip(plan.view[::-1], plan.block[::-1], strict=True):
        count = np.int32(ceil_div(size, block))
        index.append(jax.lax.rem(number, count))
        number = jax.lax.div(number, count)
    return index[::-1]


def _kernel(
    plan: LeafPlan,
    steps: int,
    inv_scale_ref: Any,
    lane_ref: Any,
    leaf_ref: Any,
    totals_ref: Any,
    *out_refs: Any,
) -> None:
    """Writes the leaf's largest magnitude to one lane of `totals_ref`.

    Without `out_refs`, the sums of squares go in the same lane. The other lanes get zeros, so that XLA can
    combine the totals of all leaves with one fused addition. Stacking scalars or concatenating would cost
    another launch per leaf.
    """
    step = pl.program_id(2)
    index = _block_index(plan, steps, pl.program_id(1), step)
    inv_scale = inv_scale_ref[0, 0]
    # For each total: the elementwise operation that combines two pieces, and the matching reduction.
    reductions = [(jnp.maximum, jnp.max)] + [(jnp.add, jnp.sum)] * (totals_ref.shape[0] - 1)

    def fold(values: jax.Array, combine: Any, reduce: Any) -> jax.Array:
        return fold_sublanes(fold_lanes(values, combine), reduce)

    def visit(spans: tuple[Any, ...], totals: list[jax.Array]) -> list[jax.Array]:
        axis = len(spans)
        if axis < len(plan.block):
            return loop(
                plan.block[axis], plan.piece[axis], lambda span, so_far: visit((*spans, span), so_far), totals
            )
        values = leaf_ref[spans].astype(F32) * inv_scale
        for out_ref in out_refs:
            out_ref[spans] = values.astype(out_ref.dtype)
        sizes = magnitude(jnp.atleast_2d(values))
        for axis in range(-len(spans), 0):
            where = (plan.view[axis], plan.block[axis], index[axis], spans[axis].start)
            sizes = masked(sizes, sizes.ndim + axis, *where)
        sizes = sizes.reshape(sizes.shape[-2:])
        terms = [sizes] if out_refs else [sizes, *scaled_squares(sizes)]
        return [
            combine(total, fold(term, combine, reduce))
            for total, term, (combine, reduce) in zip(totals, terms, reductions, strict=True)
        ]

    zeros = fold(jnp.zeros((math.prod(plan.piece[:-1]), plan.piece[-1]), F32), jnp.add, jnp.sum)
    totals = visit((), [zeros] * len(reductions))
    is_leaf_lane = jax.lax.broadcasted_iota(jnp.int32, (1, LANES), 1) == lane_ref[0]
    for slot, (total, (combine, reduce)) in enumerate(zip(totals, reductions, strict=True)):
        so_far = jnp.where(step == 0, 0.0, totals_ref[pl.ds(slot, 1), :])
        totals_ref[pl.ds(slot, 1), :] = jnp.where(is_leaf_lane, combine(so_far, reduce(total)), 0.0)


# Jitted, so that leaves of one shape and dtype are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("tiles", "grouped", "out_dtype", "in_place", "interpret"))
def _run_leaf(
    inv_scale: jax.Array,
    lane: jax.Array,
    leaf: jax.Array,
    *,
    tiles: MosaicTpuTiles,
    grouped: bool,
    out_dtype: np.dtype | None,
    in_place: bool,
    interpret: Any,
) -> list[jax.Array]:
    """Returns the totals, `[groups, cores, slots, lanes]`, and the unscaled leaf if `out_dtype` is given."""
    groups, lead = inv_scale.shape[0], int(grouped)
    plan = plan_leaf(leaf.shape[lead:], leaf.dtype, tiles, grouped)
    order = (*range(lead), *(lead + axis for axis in plan.order))
    stored = leaf.transpose(order)
    view = stored.reshape(leaf.shape[:lead] + plan.view)
    blocks = math.prod(map(ceil_div, plan.view, plan.block))
    splits = math.gcd(blocks, tiles.cores)
    steps = blocks // splits

    leaf_spec = pl.BlockSpec(
        (None,) * lead + plan.block, lambda group, *at: (*[group] * lead, *_block_index(plan, steps, *at))
    )
    inv_scale_spec = pl.BlockSpec((None, 1, 1), lambda group, *at: (group, 0, 0), memory_space=pltpu.SMEM)
    slots = 1 + len(SHIFTS) if out_dtype is None else 1
    totals_spec = pl.BlockSpec((None, None, slots, LANES), lambda group, split, step: (group, split, 0, 0))
    written = [] if out_dtype is None else [result(view.shape, out_dtype)]
    totals, *unscaled = call(
        functools.partial(_kernel, plan, steps),
        inv_scale,
        lane,
        view,
        grid=(groups, splits, steps),
        in_specs=[inv_scale_spec, pl.BlockSpec(memory_space=pltpu.SMEM), leaf_spec],
        out_specs=[totals_spec] + [leaf_spec] * len(written),
        out_shape=[result((groups, splits, slots, LANES), F32), *written],
        input_output_aliases={2: 1} if in_place else {},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="grad_stats_mosaic_tpu" if out_dtype is None else "unscale_mosaic_tpu",
    )
    return [totals, *(each.reshape(stored.shape).transpose(np.argsort(order)) for each in unscaled)]


def _merge(totals: Sequence[jax.Array]) -> jax.Array:
    """Merges the totals of up to `LANES` leaves, each in its own lane, into `[groups, lanes, slots]`."""
    by_cores = collections.defaultdict(list)
    for each in totals:
        by_cores[each.shape[1]].append(each)
    cores = jnp.concatenate([functools.reduce(jnp.add, same) for same in by_cores.values()], axis=1)
    is_largest = np.arange(cores.shape[2])[None, :, None] == 0
    return jnp.where(is_largest, jnp.max(cores, axis=1), jnp.sum(cores, axis=1)).swapaxes(1, 2)


def run(
    problem: UnscaleProblem | StatsProblem, tiles: MosaicTpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    inv_scale, *leaves = arrays
    grouped = problem.groups is not None
    run_leaf = functools.partial(
        _run_leaf, inv_scale.reshape(-1, 1, 1), tiles=tiles, grouped=grouped, interpret=interpret
    )
    if isinstance(problem, StatsProblem):
        totals = [
            run_leaf(np.full(1, number % LANES, np.int32), leaf, out_dtype=None, in_place=False)[0]
            for number, leaf in enumerate(leaves)
        ]
        tables = [_merge(totals[start : start + LANES]) for start in range(0, len(totals), LANES)]
        table = jnp.concatenate(tables, axis=1)[:, : len(totals)]
        stats = [table[..., 0], table[..., 1:]]
        return stats if grouped else [each[0] for each in stats]

    unscaled, largest = [], collections.defaultdict(list)
    for leaf, out_dtype, in_place in zip(leaves, problem.out_dtypes, problem.in_place, strict=True):
        totals, values = run_leaf(np.zeros(1, np.int32), leaf, out_dtype=out_dtype, in_place=in_place)
        unscaled.append(values)
        largest[out_dtype].append(totals)
    overflows = [
        functools.reduce(jnp.maximum, totals) >= (math.inf if dtype == F32 else rounds_to_infinity(dtype))
        for dtype, totals in largest.items()
    ]
    flag = jnp.any(functools.reduce(jnp.logical_or, overflows), axis=(1, 2, 3)).astype(jnp.int32)
    return [*unscaled, flag if grouped else flag[0]]
