"""The tiles of a product, in the order in which they are dealt to the programs.

A dense product's tiles follow from its shape. A grouped product's depend on the group sizes, so the kernel
reads them from a table. Each row of the table is `(group, first, end, count)`, where only the first `count`
rows are in use. Every range from `first` up to `end` lies within the ragged axis:

- If m is ragged, a row of the table is a row of tiles, which write that range of the result's rows. The range
  ends at most `block_m` after `first` rounded down to `ROW_ALIGNMENT`. The group after the last stands for
  the rows that are in no group.
- If k is ragged, a row of the table is one matrix of the result, which is a sum over that range.

A block of an operand starts at a multiple of `ROW_ALIGNMENT`, and is moved back if it would pass the end of
the ragged axis. So it can hold rows of other groups, which the module `edges` keeps out of the result.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mp_kernels.backends.mosaic_gpu.common import divide
from mp_kernels.core.arrays import ceil_div
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import ROW_ALIGNMENT
from mp_kernels.ops.matmul.problem import MatmulProblem


class Span(NamedTuple):
    """The indices from `first` up to `end`. It is empty if `end` is not the greater one."""

    first: Any
    end: Any

    def within(self, start: Any, length: int) -> "Span":
        """The part that lies in a block of this length, counted from the block's start."""
        return Span(jnp.maximum(self.first - start, 0), jnp.minimum(self.end - start, length))

    def fills(self, length: int) -> jax.Array:
        return self.end - self.first == length


class Tile(NamedTuple):
    """One tile of the result.

    Attributes:
        sources: The batch indices of its blocks of `a` and `b`.
        batch: The batch index of the result.
        row: Its first row.
        column: Its first column.
        steps: The number of blocks along k, which is at least 1.
        written: If m is ragged, the rows of the result that it writes.
        is_zero: If m is ragged, whether it writes zeros in place of its sums.
        summed: If k is ragged, the range that it sums over.
    """

    sources: tuple[Any, Any]
    batch: Any
    row: jax.Array
    column: jax.Array
    steps: Any
    written: Span | None = None
    is_zero: Any = None
    summed: Span | None = None


@dataclasses.dataclass(frozen=True)
class Work:
    """A product's tiles, as one program sees them. Both programs of a cluster use the same indices."""

    problem: MatmulProblem
    block_m: int
    block_n: int
    block_k: int
    band: int
    table: Any = None
    cluster: str | None = None

    def count(self) -> Any:
        """The number of tiles, or of pairs of tiles if the programs form clusters."""
        if self.problem.ragged_axis == "m":
            return self.table[0, 3] * self._tiles_n
        return self.problem.row_tiles(self.block_m) * self._tiles_n // (2 if self.cluster else 1)

    def tile(self, index: jax.Array) -> Tile:
        if self.problem.ragged_axis == "m":
            return self._tile_of_rows(index)
        down, across = (2 if self.cluster == axis else 1 for axis in "mn")
        tiles_m, tiles_n = ceil_div(self.problem.m, self.block_m) // down, self._tiles_n // across
        batch, row, column = _position(index, tiles_m, tiles_n, ceil_div(self.band, down))
        if self.cluster == "m":
            row = row * down + lax.axis_index("cluster")
        if self.cluster == "n":
            column = column * across + lax.axis_index("cluster")
        row, column = row * self.block_m, column * self.block_n
        if self.problem.ragged_axis is None:
            return Tile((batch, batch), batch, row, column, ceil_div(self.problem.k, self.block_k))
        group, summed = self._entry(batch)
        # An empty group takes one step too, in which every row is replaced with zeros.
        steps = divide(summed.end - _aligned(summed.first) + (self.block_k - 1), self.block_k)[0]
        return Tile((0, 0), group, row, column, jnp.maximum(steps, 1), summed=summed)

    def depth(self, tile: Tile, step: jax.Array) -> tuple[jax.Array, Span | None]:
        """Where a step's blocks start along k, and if k is ragged, which part of them belongs in the sum."""
        if tile.summed is None:
            return step * self.block_k, None
        wanted = _aligned(tile.summed.first) + step * self.block_k
        start = _aligned(jnp.minimum(wanted, self.problem.k - self.block_k))
        # If the block was moved back, the previous step has already added its rows before `wanted`.
        own = Span(jnp.maximum(tile.summed.first, wanted), tile.summed.end)
        return start, own.within(start, self.block_k)

    @property
    def _tiles_n(self) -> int:
        return ceil_div(self.problem.n, self.block_n)

    def _entry(self, index: jax.Array) -> tuple[jax.Array, Span]:
        return self.table[index, 0], Span(self.table[index, 1], self.table[index, 2])

    def _tile_of_rows(self, index: jax.Array) -> Tile:
        _, entry, column = _position(index, self.table[0, 3], self._tiles_n, self.band)
        group, written = self._entry(entry)
        row = _aligned(jnp.minimum(written.first, self.problem.m - self.block_m))
        is_zero = group == self.problem.batch
        steps = lax.select(is_zero, jnp.int32(1), jnp.int32(ceil_div(self.problem.k, self.block_k)))
        matrix = jnp.minimum(group, self.problem.batch - 1)
        return Tile((0, matrix), 0, row, column * self.block_n, steps, written, is_zero)


def split_operands(problem: MatmulProblem, refs: Any) -> tuple[Any, Any, Any]:
    """Returns the bias or None, the table or None, and the others of the references after `a` and `b`."""
    if problem.ragged_axis is not None:
        return None, refs[0], refs[1:]
    return (None, None, refs) if problem.bias_dtype is None else (refs[0], None, refs[1:])


def _aligned(row: jax.Array) -> jax.Array:
    return divide(row, ROW_ALIGNMENT)[0] * ROW_ALIGNMENT


def _position(index: jax.Array, tiles_m: Any, tiles_n: int, band_rows: int) -> tuple[jax.Array, ...]:
    """The batch index, row and column of the `index`-th tile, counted in tiles.

    Tiles are numbered down the columns of one band of rows after another, so that tiles which are computed
    at the same time share operands in the L2 cache.
    """
    batch, index = divide(index, tiles_m * tiles_n)
    band, index = divide(index, band_rows * tiles_n)
    height = jnp.minimum(tiles_m - band * band_rows, band_rows)
    return batch, band * band_rows + lax.rem(index, height), lax.div(index, height)
