"""Unscaling and gradient statistics in Mosaic GPU, for Ampere and later GPUs and for leaves of any shape.

One launch takes many leaves, each as an operand of its own, and loads them straight from global memory. A
table tells each program (one warpgroup) which chunks of which leaf to work on. To keep compilation fast, the
arithmetic is compiled once for each type of chunk, and only a load and a store are compiled for each leaf.
No two programs touch the same element. Each writes its own partial result, and XLA reduces those.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.mosaic_gpu import opaque
from mp_kernels.backends.mosaic_gpu.common import (
    WARPGROUP,
    Block,
    apply,
    divide,
    lane_lowering,
    load,
    program_grid,
    start,
    store,
)
from mp_kernels.core.arrays import F32, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.unscale.formulas import SHIFTS, magnitude, scaled_squares
from mp_kernels.ops.unscale.launches import leaves_by_launch
from mp_kernels.ops.unscale.mosaic_gpu.tiles import (
    Assignment,
    MosaicGpuTiles,
    assign_programs,
    mosaic_gpu_candidates,
)
from mp_kernels.ops.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem

# A program's partial result is the largest magnitude that it saw, followed by any sums of squares.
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
    # Working in place needs mutable references. Those are an effect, which `custom_partitioning` refuses,
    # so they are hidden inside one equation.
    leaves = [result(leaf.shape, dtype) for leaf, dtype in zip(arrays[1:], problem.out_dtypes, strict=True)]
    return opaque.call(unscale, [*leaves, result(arrays[0].shape, jnp.int32)], *arrays)


def _launches(
    name: str, problem: TreeProblem, tiles: MosaicGpuTiles, inv_scale: jax.Array, leaves: Sequence[jax.Array]
) -> Iterator[tuple[list[int], Sequence[Assignment], list[jax.Array], jax.Array]]:
    """Runs each launch, and yields its leaves' indices, its programs' work, and the results of `_launch`."""
    parts = leaves_by_launch(problem, tiles.leaves)
    # Under `jit`, identical launches are traced and lowered once.
    launch: Any = _launch if len(parts) == 1 else jax.jit(_launch, static_argnums=(0, 1, 4, 5))
    for part in parts:
        work = tuple(assign_programs([problem.shapes[i] for i in part], inv_scale.size, tiles))
        options = (problem.out_dtypes, problem.in_place) if isinstance(problem, UnscaleProblem) else ()
        own_options = (tuple(values[i] for i in part) for values in options)
        arrays = [leaves[i].reshape(inv_scale.size, -1) for i in part]
        results, partials = launch(name, work, inv_scale, arrays, *own_options)
        yield part, work, results, partials


def _unscale(
    name: str, problem: UnscaleProblem, tiles: MosaicGpuTiles, inv_scale: jax.Array, *leaves: jax.Array
) -> Sequence[jax.Array]:
    unscaled: dict[int, jax.Array] = {}
    partials = []
    for part, _, results, partial in _launches(name, problem, tiles, inv_scale, leaves):
        unscaled.update(zip(part, results, strict=True))
        partials.append(partial[:, 0])
    largest = jnp.max(jnp.concatenate(partials, axis=1), axis=1)
    results = [unscaled[i].reshape(leaf.shape) for i, leaf in enumerate(leaves)]
    return [*results, (largest == jnp.inf).astype(jnp.int32).reshape(inv_scale.shape)]


def _stats(
    name: str, problem: StatsProblem, tiles: MosaicGpuTiles, inv_scale: jax.Array, *leaves: jax.Array
) -> Sequence[jax.Array]:
    order, by_leaf = [], []
    for part, assignments, _, partials in _launches(name, problem, tiles, inv_scale, leaves):
        order += part
        counts = np.bincount([work.leaf for work in assignments]).astype(np.int32)
        by_leaf.append(_reduce_by_leaf(partials, counts))
    largest, sums = (jnp.concatenate(arrays, axis=1) for arrays in zip(*by_leaf, strict=True))
    if order != sorted(order):
        largest, sums = (values[:, np.argsort(order).astype(np.int32)] for values in (largest, sums))
    return [largest.reshape(*inv_scale.shape, -1), sums.reshape(*inv_scale.shape, -1, len(SHIFTS))]


def _reduce_by_leaf(partials: jax.Array, counts: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Combines the partial results of each leaf's programs, of which there are `counts[leaf]`.

    This is a gather, which XLA fuses into the reduction. `segment_sum` would be a scatter, with atomics.
    """
    offsets = jnp.arange(counts.max(), dtype=jnp.int32)[None]
    programs = (np.cumsum(counts, dtype=np.int32) - counts)[:, None] + offsets
    gathered = jnp.take(partials, programs, axis=2, mode="clip")
    own = jnp.where((offsets < counts[:, None])[None, None], gathered, 0)
    return jnp.max(own[:, 0], axis=2), jnp.sum(own[:, 1:], axis=3).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _ChunkType:
    """All chunks of one type are handled by the same code, whichever leaf they belong to."""

    length: int
    vector: int  # The number of elements that a lane loads at once.
    dtype: np.dtype
    out_dtype: np.dtype | None  # None if the leaf is only read.

    @property
    def lanes(self) -> int:
        return math.gcd(self.length, WARPGROUP)


def _chunk_type(length: int, leaf: jax.Array, out_dtype: np.dtype | None) -> _ChunkType:
    groups, size = leaf.shape
    # A vector is 128 bits of the narrower dtype. With several groups, each must start at a whole vector.
    vector = 16 // min(leaf.dtype.itemsize, (leaf.dtype if out_dtype is None else out_dtype).itemsize)
    return _ChunkType(length, math.gcd(vector, size) if groups > 1 else vector, leaf.dtype, out_dtype)


def _launch(
    name: str,
    assignments: Sequence[Assignment],
    inv_scale: jax.Array,
    flat: Sequence[jax.Array],
    out_dtypes: Sequence[np.dtype] | None = None,
    in_place: Sequence[bool] = (),
) -> tuple[list[jax.Array], jax.Array]:
    """Runs one kernel, which unscales the leaves if `out_dtypes` is given and otherwise computes statistics.

    Each leaf has the shape `[groups, size]`. Returns the unscaled leaves, if any, and the partial results
    with shape `[groups, values, programs]`.
    """
    groups, programs = inv_scale.size, len(assignments)
    # The kernel switches on the type of chunk, and then on the leaf. This maps both to their branches.
    branches: dict[_ChunkType, dict[int, int]] = {}
    table = []
    for work in assignments:
        chunk = _chunk_type(work.length, flat[work.leaf], out_dtypes[work.leaf] if out_dtypes else None)
        leaf_branches = branches.setdefault(chunk, {})
        leaf_branch = leaf_branches.setdefault(work.leaf, len(leaf_branches))
        # Positions are in units of `lanes` elements, so the compiler can see that wide loads are aligned.
        table.append((list(branches).index(chunk), leaf_branch, work.first // chunk.lanes, work.count))

    def kernel(table: Any, inv_scale: Any, sources: Any, outputs: Any, partials: Any) -> None:
        group, program = divide(lax.axis_index("program"), programs)
        type_branch, *work = (table[program, column] for column in range(4))
        handlers = [
            functools.partial(
                _process_chunks,
                chunk,
                [(sources[i], outputs.get(i, sources[i])) for i in indices],
                group,
                *work,
            )
            for chunk, indices in branches.items()
        ]
        for row, value in enumerate(lax.switch(type_branch, handlers, inv_scale[group])):
            partials[group, row, program] = value

    # An operand that is a mutable reference shares its buffer with its result.
    reused = {i: jax.new_ref(flat[i]) for i, donated in enumerate(in_place) if donated}
    types = {i: result(flat[i].shape, dtype) for i, dtype in enumerate(out_dtypes or ()) if i not in reused}
    partials_type = result((groups, 1 if out_dtypes else 1 + len(SHIFTS), programs), F32)
    written, partials = program_grid(
        name, kernel, groups * programs, out_type=[types, partials_type], compiler_params=lane_lowering()
    )(
        jnp.asarray(np.array(table, np.int32)),
        inv_scale.reshape(groups),
        [reused.get(i, leaf) for i, leaf in enumerate(flat)],
    )
    written |= {i: jax.freeze(ref) for i, ref in reused.items()}
    return [written[i] for i in sorted(written)], partials


def _process_chunks(
    chunk: _ChunkType,
    leaves: Sequence[tuple[Any, Any]],
    group: jax.Array,
    leaf: jax.Array,
    first: jax.Array,
    count: jax.Array,
    inv_scale: jax.Array,
) -> _Partial:
    """Does one program's work. `leaves[leaf]` holds the references that it reads from and writes to."""
    is_scalar = chunk.length == 1
    block = Block(1, chunk.length, chunk.lanes, chunk.vector)
    largest, total = (functools.partial(block.reduce_rows, reduction) for reduction in (jnp.max, jnp.sum))

    def on_leaf(action: Callable[[Any, Any], Any]) -> Any:
        return lax.switch(leaf, [functools.partial(action, *refs) for refs in leaves])

    def process(index: jax.Array, partial: _Partial) -> _Partial:
        offset = first * chunk.lanes + index * chunk.length
        where = (group, offset) if is_scalar else (pl.ds(group, 1), pl.ds(offset, chunk.length))

        def read(source: Any, _: Any) -> jax.Array:
            return source[where] if is_scalar else load(source.at[where], block.layout)

        values = on_leaf(read).astype(F32) * inv_scale
        if chunk.out_dtype is None:
            sizes = apply(magnitude, values)
            sums = [old + total(new) for old, new in zip(partial[1:], scaled_squares(sizes), strict=True)]
            return (jnp.maximum(partial[0], largest(sizes)), *sums)

        rounded = values.astype(chunk.out_dtype)

        def write(_: Any, target: Any) -> None:
            # In a chunk of fewer than 128 elements, several warps read and write the same element. In place,
            # only the barrier that `lane_lowering` puts before a store keeps them from unscaling it twice.
            store(target.at[where], rounded)

        on_leaf(write)
        return (jnp.maximum(partial[0], largest(apply(magnitude, rounded.astype(F32)))),)

    zeros = (jnp.zeros((), F32),) * (1 + len(SHIFTS) if chunk.out_dtype is None else 1)
    return lax.fori_loop(0, count, process, zeros)
