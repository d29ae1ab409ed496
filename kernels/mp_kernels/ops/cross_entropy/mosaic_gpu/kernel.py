"""A row of logits, its sums and its gradient in one launch of Mosaic GPU, for Ampere and later GPUs.

Each program is one warpgroup and has one row, which it sweeps twice in blocks of columns. The first sweep
finds the sums, and corrects them whenever the maximum grows. The second writes the gradient. It goes from the
row's end to its start, because the blocks that were read last are the likeliest to be in the cache.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu import common
from mp_kernels.backends.mosaic_gpu.common import WARPGROUP, Block
from mp_kernels.core.arrays import F32, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.cross_entropy.problem import RowsProblem
from mp_kernels.ops.cross_entropy.reference import Loss, RowSums, Slopes

# A block of this many columns gives each thread one 128-bit load of half-precision values.
_VECTOR_COLUMNS = 8 * WARPGROUP
# The argmax is carried in f32, which counts exactly up to here.
_MOST_CLASSES = 2**24
_LOWEST = float(np.finfo(np.float32).min)


@dataclasses.dataclass(frozen=True)
class RowTiles:
    columns: int


class _Running(NamedTuple):
    """The sums over the columns so far. `gaps` is the sum of `peak - values`."""

    peak: jax.Array
    exponentials: jax.Array
    picked: jax.Array
    gaps: jax.Array
    argmax: jax.Array


@dataclasses.dataclass(frozen=True)
class _Columns:
    """A block of one row. `real` is the number of its columns that are not padding."""

    block: Block
    first: Any
    real: int

    def of(self, ref: Any) -> Any:
        return ref.at[:, pl.ds(self.first, self.block.columns)]

    def positions(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.block.shape, 1, layout=self.block.layout)

    def filled(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.block.shape, value, F32), self.block.layout)

    def with_padding(self, values: jax.Array, fill: float) -> jax.Array:
        if self.real == self.block.columns:
            return values
        return lax.select(self.positions() < self.real, values, self.filled(fill))


def refusal(problem: RowsProblem, chip: Chip) -> str | None:
    return f"takes at most {_MOST_CLASSES:,} classes" if problem.width > _MOST_CLASSES else None


def candidates(problem: RowsProblem, chip: Chip) -> Sequence[RowTiles]:
    return [RowTiles(count * _VECTOR_COLUMNS) for count in (4, 2, 8)]


def run(problem: RowsProblem, tiles: RowTiles, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
    return common.start("cross_entropy_mosaic_gpu", _launch, problem, tiles, arrays, interpret)


def _launch(name: str, problem: RowsProblem, tiles: RowTiles, *arrays: jax.Array) -> Sequence[jax.Array]:
    loss = Loss(problem.classes, problem.terms, problem.softcap, problem.scale)  # type: ignore[arg-type]

    def kernel(z: Any, labels: Any, *refs: Any) -> None:
        group, row = common.divide(lax.axis_index("program"), problem.rows)
        rest, label = list(refs), labels[group, row]
        bias = rest.pop(0).at[group] if problem.has_bias else None

        def read(columns: _Columns) -> tuple[jax.Array, jax.Array]:
            """The logits before their gain, and whether each belongs to the label."""
            values = columns.block.load(columns.of(z.at[group, pl.ds(row, 1)]))
            if bias is not None:
                values += columns.block.load(columns.of(bias))
            return loss.before_gain(values), columns.positions() == label - columns.first

        def add(columns: _Columns, running: _Running) -> _Running:
            return _with_block(problem, loss, columns, *read(columns), running)

        start = _Running(*(jnp.float32(value) for value in (_LOWEST, 0, 0, 0, 0)))
        *totals, gaps, argmax = _sweep(problem, tiles, add, start, backwards=False)
        sums = RowSums(totals[0], totals[1], totals[2], gaps * (1 / problem.classes))
        sums_ref = rest[0 if problem.dz_dtype is None else 1]
        for index, value in enumerate((*sums, argmax)):
            sums_ref[group, row, index] = value
        if problem.dz_dtype is None:
            return
        slopes_ref, _, dz = rest
        slopes = Slopes(*(slopes_ref[group, row, index] for index in range(len(Slopes._fields))))
        factor = loss.softmax_factor(slopes, sums)

        def write(columns: _Columns, _: None) -> None:
            gradient = loss.derivative(*read(columns), sums.peak, factor, slopes.label, slopes.uniform)
            columns.block.store(columns.of(dz.at[group, pl.ds(row, 1)]), columns.with_padding(gradient, 0))

        _sweep(problem, tiles, write, None, backwards=True)

    shape = arrays[0].shape
    types = [result((*shape[:2], len(_Running._fields)), F32)]
    types += [result(shape, problem.dz_dtype)] if problem.dz_dtype is not None else []
    programs, params = problem.groups * problem.rows, common.lane_lowering()
    return common.program_grid(name, kernel, programs, out_type=types, compiler_params=params)(*arrays)


def _sweep(
    problem: RowsProblem, tiles: RowTiles, visit: Callable[[_Columns, Any], Any], carry: Any, backwards: bool
) -> Any:
    """Folds `visit` over the row: a loop over full blocks, then whole vectors, and then the rest."""
    count = problem.classes // tiles.columns
    middle = problem.classes // _VECTOR_COLUMNS * _VECTOR_COLUMNS

    def columns(first: Any, size: int, real: int) -> _Columns:
        return _Columns(Block(1, size, WARPGROUP), first, real)

    def loop(carry: Any) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            first = (count - 1 - index if backwards else index) * tiles.columns
            return visit(columns(first, tiles.columns, tiles.columns), carry)

        return lax.fori_loop(0, count, step, carry) if count else carry

    def between(first: int, end: int) -> Callable[[Any], Any]:
        real = min(end, problem.classes) - first
        return lambda carry: visit(columns(first, end - first, real), carry) if end > first else carry

    parts = [loop, between(count * tiles.columns, middle), between(middle, problem.width)]
    for part in reversed(parts) if backwards else parts:
        carry = part(carry)
    return carry


def _with_block(
    problem: RowsProblem, loss: Loss, columns: _Columns, values: jax.Array, is_label: jax.Array, old: _Running
) -> _Running:
    real = columns.with_padding(values, -np.inf)
    own_peak = jnp.max(real)
    peak = jnp.maximum(old.peak, own_peak)
    exponentials = old.exponentials * jnp.exp(loss.times_gain(old.peak - peak))
    exponentials += jnp.sum(jnp.exp(loss.times_gain(real - peak)))
    picked = old.picked + jnp.sum(lax.select(is_label, values, columns.filled(0)))
    gaps, argmax, seen = old.gaps, old.argmax, jnp.asarray(columns.first, F32)
    if "uniform" in problem.terms:
        # Before the first block the peak is the lowest f32, and its rise may overflow.
        gaps += lax.select(seen > 0, seen * (peak - old.peak), jnp.float32(0))
        gaps += jnp.sum(columns.with_padding(peak - values, 0))
    if problem.with_argmax:
        # As in jnp, the first of equal values wins, and a NaN beats every number.
        # A NaN's rank is positive. The maximum can't show one, because the interpreter's may drop it.
        earliness, size = -columns.positions().astype(F32), columns.block.columns
        ranks = lax.select(real == own_peak, earliness, columns.filled(-np.inf))
        rank = jnp.max(lax.select(real != real, earliness + size, ranks))
        is_better = ((own_peak > old.peak) | (rank > 0)) & (old.peak == old.peak)
        argmax = lax.select(is_better, seen + lax.select(rank > 0, size - rank, -rank), argmax)
        peak = lax.select(rank > 0, jnp.float32(np.nan), peak)
    return _Running(peak, exponentials, picked, gaps, argmax)
