"""Unscaling and gradient statistics in Pallas Triton, with many leaves per kernel launch.

Each leaf is a separate operand, so nothing is concatenated. Each program works on one leaf, and finds it by
comparing its program id with leaf boundaries that are compiled into the kernel.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.triton.common import Carry, launch, load_f32, loop, store
from mp_kernels.core.arrays import F32, ceil_div, next_power_of_two, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.unscale.formulas import SHIFTS, magnitude, scaled_squares
from mp_kernels.ops.unscale.launches import leaves_by_launch
from mp_kernels.ops.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem
from mp_kernels.ops.unscale.triton.tiles import TritonTiles, triton_candidates

candidates = triton_candidates

_WHOLE = pl.BlockSpec()
_PARTIALS_PER_STEP = 512
_BRANCHES_PER_LEVEL = 12


@dataclasses.dataclass(frozen=True)
class _Plan:
    """One kernel launch. Its grid is (programs, groups). A program processes `steps` blocks of one leaf."""

    sizes: tuple[int, ...]
    groups: int
    block: int
    steps: int
    warps: int

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """The id of each leaf's first program, followed by the total number of programs."""
        return (0, *itertools.accumulate(ceil_div(size, self.steps * self.block) for size in self.sizes))


def refusal(problem: TreeProblem, chip: Chip) -> str | None:
    return None


def run(
    problem: UnscaleProblem | StatsProblem, tiles: TritonTiles, *arrays: jax.Array, interpret: Any
) -> list[jax.Array]:
    inv_scale, *leaves = (lax.reshape(array, (array.size,)) for array in arrays)
    lead = () if problem.groups is None else (problem.groups,)
    if isinstance(problem, StatsProblem):
        order, rows = [], []
        for members, plan in _plans(problem, tiles):
            order += members
            rows.append(_stats(plan, interpret, inv_scale, [leaves[i] for i in members]))
        table = jnp.concatenate(rows, axis=1)[:, np.argsort(order).astype(np.int32)]
        return [table[..., 0].reshape(*lead, -1), table[..., 1:].reshape(*lead, -1, len(SHIFTS))]

    unscaled: dict[int, jax.Array] = {}
    flags = []
    for members, plan in _plans(problem, tiles):
        out_dtypes = tuple(problem.out_dtypes[i] for i in members)
        in_place = tuple(problem.in_place[i] for i in members)
        *outputs, flag = _unscale(
            plan, out_dtypes, in_place, interpret, inv_scale, [leaves[i] for i in members]
        )
        unscaled.update(zip(members, outputs, strict=True))
        flags.append(flag)
    results = [lax.reshape(unscaled[i], (*lead, *shape)) for i, shape in enumerate(problem.shapes)]
    return [*results, jnp.max(jnp.concatenate(flags, axis=1), axis=1).reshape(lead)]


def _plans(problem: TreeProblem, tiles: TritonTiles) -> Iterator[tuple[list[int], _Plan]]:
    """Yields the indices of the leaves in each launch, together with the plan of that launch."""
    sizes, groups = [math.prod(shape) for shape in problem.shapes], problem.groups or 1
    for leaves in leaves_by_launch(problem, tiles.leaves):
        members = sorted(leaves, key=lambda i: (sizes[i], problem.dtypes[i].name))
        block = min(tiles.block, max(next_power_of_two(sizes[members[-1]]), 32))
        blocks = [ceil_div(sizes[i], block) for i in members]
        steps = min(ceil_div(groups * sum(blocks), tiles.programs), max(blocks))
        warps = max(tiles.warps * block // tiles.block, 1)
        yield members, _Plan(tuple(sizes[i] for i in members), groups, block, steps, warps)


def _fold_blocks(
    plan: _Plan,
    visit: Callable[[int, jax.Array, jax.Array], jax.Array],
    combine: Callable[[Carry, jax.Array], Carry],
    carry: Carry,
) -> Carry:
    """Folds `visit(leaf, offsets, mask)` over this program's blocks.

    The program finds its leaf with two flat sequences of branches: one over ranges of leaves, and one within
    the range. The alternatives use more registers. Compiled for an H100, a binary tree over 100 leaves takes
    146, because LLVM merges the branches and keeps every address live. Putting the loop over blocks outside
    the search spills the values that the compiler hoists out of that loop.
    """
    program, group = pl.program_id(0), pl.program_id(1)
    lanes = lax.iota(np.int32, plan.block)

    def visit_block(leaf: int, index: jax.Array) -> jax.Array:
        offsets = index * plan.block + lanes
        mask = offsets < plan.sizes[leaf]
        values = visit(leaf, offsets + group * plan.sizes[leaf] if plan.groups > 1 else offsets, mask)
        return lax.select(mask, values, lax.full_like(values, 0))  # 0 × an infinite factor is NaN

    # This starts from `carry`. Starting from the search's running result would keep that live and spill it.
    def fold_leaf(leaf: int) -> Carry:
        first = (program - plan.starts[leaf]) * plan.steps
        blocks = ceil_div(plan.sizes[leaf], plan.block)
        steps = blocks if blocks <= plan.steps else lax.min(blocks - first, np.int32(plan.steps))
        return loop(steps, lambda step, carry: combine(carry, visit_block(leaf, first + step)), carry)

    def search(at_leaf: Callable[[int], Any], leaves: range, found: Any) -> Any:
        if len(leaves) == 1:
            return at_leaf(leaves.start)
        stride = ceil_div(len(leaves), _BRANCHES_PER_LEVEL)
        for first in range(0, len(leaves), stride):
            part = leaves[first : first + stride]
            is_here = (program >= plan.starts[part.start]) & (program < plan.starts[part.stop])
            found = lax.cond(is_here, functools.partial(search, at_leaf, part), lambda found: found, found)
        return found

    leaves = range(len(plan.sizes))
    if plan.steps > 1:
        return search(fold_leaf, leaves, carry)
    # With one block per program, `combine` can go after the search, so it isn't compiled once per leaf.
    zeros = jnp.zeros(plan.block, F32)
    return combine(carry, search(lambda leaf: visit_block(leaf, program - plan.starts[leaf]), leaves, zeros))


def _operands(inv_scale: jax.Array, leaves: Sequence[jax.Array]) -> dict[str, tuple[jax.Array, pl.BlockSpec]]:
    return {"inv_scale": (inv_scale, _WHOLE)} | {f"leaf{i}": (leaf, _WHOLE) for i, leaf in enumerate(leaves)}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _unscale(
    plan: _Plan,
    out_dtypes: tuple[np.dtype, ...],
    in_place: tuple[bool, ...],
    interpret: Any,
    inv_scale: jax.Array,
    leaves: Sequence[jax.Array],
) -> list[jax.Array]:
    """Returns the unscaled leaves, then `[groups, programs]` flags that are 1 for a stored inf or NaN."""

    def kernel(refs: dict[str, Any]) -> None:
        factor = refs["inv_scale"][pl.program_id(1)]

        def visit(leaf: int, offsets: jax.Array, mask: jax.Array) -> jax.Array:
            values = load_f32(refs[f"leaf{leaf}"].at[offsets], mask) * factor
            return store(refs[f"out{leaf}"].at[offsets], values, mask).astype(F32)

        def combine(peaks: jax.Array, stored: jax.Array) -> jax.Array:
            return jnp.maximum(peaks, magnitude(stored))

        peak = jnp.max(_fold_blocks(plan, visit, combine, jnp.zeros(plan.block, F32)))
        refs["flags"][pl.program_id(1), pl.program_id(0)] = (peak == jnp.inf).astype(np.int32)

    results = {f"out{i}": (result(leaves[i].shape, dtype), _WHOLE) for i, dtype in enumerate(out_dtypes)}
    outputs = launch(
        kernel,
        "unscale_triton",
        _operands(inv_scale, leaves),
        results | {"flags": (result((plan.groups, plan.starts[-1]), np.int32), _WHOLE)},
        grid=(plan.starts[-1], plan.groups),
        warps=plan.warps,
        aliases={f"leaf{i}": f"out{i}" for i, donated in enumerate(in_place) if donated},
        interpret=interpret,
    )
    return list(outputs.values())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stats(plan: _Plan, interpret: Any, inv_scale: jax.Array, leaves: Sequence[jax.Array]) -> jax.Array:
    """Returns `[groups, leaves, 4]`: each leaf's largest magnitude and its three sums of squares."""

    def kernel(refs: dict[str, Any]) -> None:
        factor = refs["inv_scale"][pl.program_id(1)]

        def visit(leaf: int, offsets: jax.Array, mask: jax.Array) -> jax.Array:
            return load_f32(refs[f"leaf{leaf}"].at[offsets], mask) * factor

        def combine(carry: list[jax.Array], values: jax.Array) -> list[jax.Array]:
            sizes = magnitude(values)
            return [jnp.maximum(carry[0], sizes), *map(lax.add, carry[1:], scaled_squares(sizes))]

        peaks, *sums = _fold_blocks(plan, visit, combine, [jnp.zeros(plan.block, F32)] * (1 + len(SHIFTS)))
        for i, value in enumerate([jnp.max(peaks), *map(jnp.sum, sums)]):
            refs["partials"][pl.program_id(1), pl.program_id(0), jnp.int32(i)] = value

    partials = launch(
        kernel,
        "grad_stats_triton",
        _operands(inv_scale, leaves),
        {"partials": (result((plan.groups, plan.starts[-1], 1 + len(SHIFTS)), F32), _WHOLE)},
        grid=(plan.starts[-1], plan.groups),
        warps=plan.warps,
        interpret=interpret,
    )["partials"]
    return _reduce_partials(plan, partials, interpret)


def _reduce_partials(plan: _Plan, partials: jax.Array, interpret: Any) -> jax.Array:
    """Reduces the programs' partial results per leaf. XLA's segment sum would use atomics."""
    fields = partials.shape[-1]
    most = max(end - start for start, end in itertools.pairwise(plan.starts))
    block = min(next_power_of_two(most), _PARTIALS_PER_STEP)

    def kernel(refs: dict[str, Any]) -> None:
        leaf = pl.program_id(0)
        start, end = refs["starts"][leaf], refs["starts"][leaf + 1]
        is_peak = lax.broadcasted_iota(np.int32, (1, fields), 1) == 0

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            first = start + step * block
            mask = first + lax.broadcasted_iota(np.int32, (block, 1), 0) < end
            values = load_f32(refs["partials"].at[pl.ds(first, block), :], mask)
            return jnp.where(is_peak, jnp.maximum(total, values), total + values)

        total = loop(ceil_div(most, block), add, jnp.zeros((block, fields), F32))
        refs["table"][...] = jnp.where(
            is_peak, jnp.max(total, axis=0, keepdims=True), jnp.sum(total, axis=0, keepdims=True)
        )

    own_group = pl.BlockSpec((None, max(plan.starts[-1], block), fields), lambda _, group: (group, 0, 0))
    own_row = pl.BlockSpec((None, 1, fields), lambda leaf, group: (group, leaf, 0))
    return launch(
        kernel,
        "grad_stats_triton_leaves",
        {"starts": (np.array(plan.starts, np.int32), _WHOLE), "partials": (partials, own_group)},
        {"table": (result((plan.groups, len(plan.sizes), fields), F32), own_row)},
        grid=(len(plan.sizes), plan.groups),
        warps=8,
        interpret=interpret,
    )["table"]
