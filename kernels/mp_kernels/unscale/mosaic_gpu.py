"""Unscaling and gradient statistics on Hopper: many leaves a launch, each as an operand of its own.

A table tells each program (one warpgroup) which run of pieces of which leaf is its own. The arithmetic is
compiled once for each kind of piece, and only a load and a store once for each leaf. Programs share no
element, and each writes its own partial result, which XLA reduces.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels import mosaic_gpu_opaque
from mp_kernels.backend import F32, result
from mp_kernels.chips import Chip
from mp_kernels.mosaic_gpu_common import WARPGROUP, Block, apply, divide, load, program_grid, start
from mp_kernels.unscale.formulas import SHIFTS, magnitude, scaled_squares
from mp_kernels.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem
from mp_kernels.unscale.tiles.mosaic_gpu import MosaicGpuTiles, Run, mosaic_gpu_candidates, share_out

# A program's partial result is the largest magnitude that it met; for statistics, the sums of squares follow.
_Partial = tuple[jax.Array, ...]


def refusal(problem: TreeProblem, chip: Chip) -> str | None:
    return None


def candidates(problem: TreeProblem, chip: Chip) -> Sequence[MosaicGpuTiles]:
    return mosaic_gpu_candidates(chip)


def run(
    problem: TreeProblem, tiles: MosaicGpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    if not isinstance(problem, UnscaleProblem):
        return start("grad_stats_mosaic_gpu", _stats, problem, tiles, arrays, interpret)

    def unscale(*arrays: jax.Array) -> Sequence[jax.Array]:
        return start("unscale_mosaic_gpu", _unscale, problem, tiles, arrays, interpret)

    if not any(problem.in_place):
        return unscale(*arrays)
    # Working in place takes mutable references. They are an effect, which `custom_partitioning` refuses.
    leaves = [result(leaf.shape, dtype) for leaf, dtype in zip(arrays[1:], problem.out_dtypes, strict=True)]
    return mosaic_gpu_opaque.call(unscale, [*leaves, result(arrays[0].shape, jnp.int32)], *arrays)


def _launches(problem: TreeProblem, tiles: MosaicGpuTiles) -> list[slice]:
    return [slice(first, first + tiles.leaves) for first in range(0, len(problem.shapes), tiles.leaves)]


def _unscale(
    name: str, problem: UnscaleProblem, tiles: MosaicGpuTiles, inv_scale: jax.Array, *leaves: jax.Array
) -> Sequence[jax.Array]:
    unscaled, partials = [], []
    for part in _launches(problem, tiles):
        shares = share_out(problem.shapes[part], inv_scale.size, tiles)
        results, partial = _launch(
            name, shares, inv_scale, leaves[part], problem.out_dtypes[part], problem.in_place[part]
        )
        unscaled += results
        partials.append(partial[:, 0])
    largest = jnp.max(jnp.concatenate(partials, axis=1), axis=1)
    return [*unscaled, (largest == jnp.inf).astype(jnp.int32).reshape(inv_scale.shape)]


def _stats(
    name: str, problem: StatsProblem, tiles: MosaicGpuTiles, inv_scale: jax.Array, *leaves: jax.Array
) -> Sequence[jax.Array]:
    by_leaf = []
    for part in _launches(problem, tiles):
        shares = share_out(problem.shapes[part], inv_scale.size, tiles)
        _, partials = _launch(name, shares, inv_scale, leaves[part])
        by_leaf.append(
            _reduce_by_leaf(partials, np.bincount([share.leaf for share in shares]).astype(np.int32))
        )
    largest, sums = (jnp.concatenate(arrays, axis=1) for arrays in zip(*by_leaf, strict=True))
    return [largest.reshape(*inv_scale.shape, -1), sums.reshape(*inv_scale.shape, -1, len(SHIFTS))]


def _reduce_by_leaf(partials: jax.Array, counts: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """A gather that XLA fuses into the reduction. `segment_sum` would be a scatter, and so use atomics."""
    offsets = jnp.arange(counts.max(), dtype=jnp.int32)[None]
    programs = (np.cumsum(counts, dtype=np.int32) - counts)[:, None] + offsets
    gathered = jnp.take(partials, programs, axis=2, mode="clip")
    own = jnp.where((offsets < counts[:, None])[None, None], gathered, 0)
    return jnp.max(own[:, 0], axis=2), jnp.sum(own[:, 1:], axis=3).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _Kind:
    """Pieces that the same code can handle, whichever leaf they are from."""

    length: int
    vector: int
    dtype: np.dtype
    out_dtype: np.dtype | None  # None: the leaf is only read


def _kind(share: Run, leaf: jax.Array, out_dtype: np.dtype | None) -> _Kind:
    groups, size = leaf.shape
    # 128 bits of the narrower dtype. Every group but the first is only as aligned as the leaf's size.
    vector = 16 // min(leaf.dtype.itemsize, (leaf.dtype if out_dtype is None else out_dtype).itemsize)
    return _Kind(share.length, math.gcd(vector, size) if groups > 1 else vector, leaf.dtype, out_dtype)


def _launch(
    name: str,
    shares: Sequence[Run],
    inv_scale: jax.Array,
    leaves: Sequence[jax.Array],
    out_dtypes: Sequence[np.dtype] | None = None,
    in_place: Sequence[bool] = (),
) -> tuple[list[jax.Array], jax.Array]:
    """The unscaled leaves if there are `out_dtypes`, and the partial results as `[groups, :, programs]`."""
    groups = inv_scale.size
    flat = [leaf.reshape(groups, -1) for leaf in leaves]
    members: dict[_Kind, dict[int, int]] = {}  # for each kind, its leaves and their numbers among them
    table = []
    for share in shares:
        kind = _kind(share, flat[share.leaf], out_dtypes[share.leaf] if out_dtypes else None)
        own = members.setdefault(kind, {})
        member = own.setdefault(share.leaf, len(own))
        table.append((list(members).index(kind), member, share.first // WARPGROUP, share.count))

    def kernel(table: Any, inv_scale: Any, sources: Any, fresh: Any, partials: Any) -> None:
        group, program = divide(lax.axis_index("program"), len(shares))
        kind, *share = (table[program, column] for column in range(4))
        branches = [
            functools.partial(
                _visit, each, [(sources[i], fresh.get(i, sources[i])) for i in own], group, *share
            )
            for each, own in members.items()
        ]
        for row, value in enumerate(lax.switch(kind, branches, inv_scale[group])):
            partials[group, row, program] = value

    # An operand that is a mutable reference shares its buffer with its result.
    reused = {i: jax.new_ref(flat[i]) for i, donated in enumerate(in_place) if donated}
    types = {i: result(flat[i].shape, dtype) for i, dtype in enumerate(out_dtypes or ()) if i not in reused}
    partials_type = result((groups, 1 if out_dtypes else 1 + len(SHIFTS), len(shares)), F32)
    written, partials = program_grid(name, kernel, groups * len(shares), out_type=[types, partials_type])(
        jnp.asarray(np.array(table, np.int32)),
        inv_scale.reshape(groups),
        [reused.get(i, leaf) for i, leaf in enumerate(flat)],
    )
    written |= {i: jax.freeze(ref) for i, ref in reused.items()}
    return [written[i].reshape(leaves[i].shape) for i in sorted(written)], partials


def _visit(
    kind: _Kind,
    members: Sequence[tuple[Any, Any]],
    group: jax.Array,
    member: jax.Array,
    first: jax.Array,
    count: jax.Array,
    inv_scale: jax.Array,
) -> _Partial:
    """One program's run of pieces, from and to the references `members[member]`."""
    single = kind.length == 1
    layout = None if single else Block(1, kind.length, WARPGROUP, kind.vector).layout
    largest, total = (lambda x: x,) * 2 if single else (jnp.max, jnp.sum)

    def on_member(action: Callable[[Any, Any], Any]) -> Any:
        return lax.switch(member, [functools.partial(action, *refs) for refs in members])

    def visit_piece(index: jax.Array, partial: _Partial) -> _Partial:
        # The table counts in 128s: the compiler emits wide loads only if it can see that they are aligned.
        offset = first * WARPGROUP + index * kind.length
        where = (group, offset) if single else (pl.ds(group, 1), pl.ds(offset, kind.length))

        def read(source: Any, _: Any) -> jax.Array:
            return source[where] if single else load(source.at[where], layout)

        values = on_member(read).astype(F32) * inv_scale
        if kind.out_dtype is None:
            sizes = apply(magnitude, values)
            sums = [old + total(new) for old, new in zip(partial[1:], scaled_squares(sizes), strict=True)]
            return (jnp.maximum(partial[0], largest(sizes)), *sums)

        rounded = values.astype(kind.out_dtype)

        def store(_: Any, target: Any) -> None:
            target[where] = rounded

        if single:
            # In place, a lane overwrites only what it has read itself, except here: all lanes read and write
            # the same element. This is the warpgroup's barrier, or a late warp would unscale it twice.
            plgpu.commit_smem()
        on_member(store)
        return (jnp.maximum(partial[0], largest(apply(magnitude, rounded.astype(F32)))),)

    zeros = (jnp.zeros((), F32),) * (1 + len(SHIFTS) if kind.out_dtype is None else 1)
    return lax.fori_loop(0, count, visit_piece, zeros)
