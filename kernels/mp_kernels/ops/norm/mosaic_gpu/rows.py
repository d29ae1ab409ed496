"""How the Mosaic GPU norm kernels cover an array of any shape. Nothing here is specific to one norm.

A program (one warpgroup) works on a block of whole rows at a time, and on each block in chunks of columns.
Mosaic GPU has no masked loads or stores. Where a size doesn't divide evenly, the last block or chunk is
therefore moved back until it ends at the array's edge, and overlaps the one before it. The elements in the
overlap are computed and stored twice, by the same program, and are left out of sums the second time.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import Block, divide, turns
from mp_kernels.ops.norm.mosaic_gpu.tiles import CHUNK_ELEMENTS, MosaicGpuTiles


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some neighbouring columns of a block of rows. Its methods take references to whole rows."""

    block: Block
    first_column: Any
    overlap: int = 0  # The number of leading columns that the previous chunk has already covered.

    def _columns(self, ref: Any) -> Any:
        return ref.at[:, pl.ds(self.first_column, self.block.columns)]

    def load(self, ref: Any) -> jax.Array:
        return self.block.load(self._columns(ref))

    def load_row(self, ref: Any) -> jax.Array:
        return self.block.load_row(self._columns(ref))

    def store(self, ref: Any, values: jax.Array) -> None:
        self.block.store(self._columns(ref), values)

    def spread(self, per_row: jax.Array) -> jax.Array:
        return self.block.spread(per_row)

    def row_sums(self, values: jax.Array) -> jax.Array:
        return self.block.row_sums(self._without_overlap(values))

    def accumulate(self, ref: Any, values: jax.Array, overlapping_rows: jax.Array | None) -> None:
        """Adds `values` to `ref`, except for the rows and columns that have been added before."""
        if overlapping_rows is not None:
            values = self.block.zero_first(values, overlapping_rows, axis=0)
        self.store(ref, self.load(ref) + self._without_overlap(values))

    def _without_overlap(self, values: jax.Array) -> jax.Array:
        return self.block.zero_first(values, self.overlap, axis=1) if self.overlap else values


def _chunk_runs(width: int, tiles: MosaicGpuTiles) -> list[tuple[Chunk, int]]:
    """Splits a row into runs of equal chunks, and returns each run's first chunk and its length.

    Full-size chunks come first, then one with the remaining full vectors, then one with narrower vectors.
    If fewer columns than lanes are then left, an overlapping chunk covers them.
    """
    runs, done = [], 0
    vector = math.gcd(width, 8)  # Every row must start at a multiple of the vector's length.
    full, vectors = CHUNK_ELEMENTS // tiles.block_rows, vector * tiles.lanes
    for columns in (full, width % full // vectors * vectors, width % vectors // tiles.lanes * tiles.lanes):
        if columns and (count := (width - done) // columns):
            runs.append((Chunk(Block(tiles.block_rows, columns, tiles.lanes, vector), done), count))
            done += count * columns
    if done < width:
        first = width - tiles.lanes
        runs.append((Chunk(Block(tiles.block_rows, tiles.lanes, tiles.lanes), first, done - first), 1))
    return runs


def _advanced(chunk: Chunk, steps: Any) -> Chunk:
    return dataclasses.replace(chunk, first_column=chunk.first_column + steps * chunk.block.columns)


class RowPasses:
    """Makes any number of passes over a block of rows, chunk by chunk.

    `read(chunk)` loads a chunk's inputs. If `in_registers` is true, it is called once for each chunk, and
    all passes share its results. Otherwise each pass is a loop that reads the chunks again.
    """

    def __init__(
        self, width: int, tiles: MosaicGpuTiles, read: Callable[[Chunk], Any], *, in_registers: bool = False
    ) -> None:
        self._runs, self._read = _chunk_runs(width, tiles), read
        self._loaded: list[tuple[Chunk, Any]] = []
        if in_registers:
            chunks = [_advanced(first, index) for first, count in self._runs for index in range(count)]
            self._loaded = [(chunk, read(chunk)) for chunk in chunks]

    def for_each(self, visit: Callable[[Chunk, Any], None]) -> None:
        """Calls `visit(chunk, inputs)` for each chunk."""
        self._fold(lambda chunk, inputs, _: visit(chunk, inputs), None)

    def row_sums(self, *terms: Callable[[Chunk, Any], jax.Array]) -> list[jax.Array]:
        """Returns, for each of `terms`, the sum of `term(chunk, inputs)` along every row. It is one pass."""

        def add(chunk: Chunk, inputs: Any, sums: list[jax.Array]) -> list[jax.Array]:
            return [old + chunk.row_sums(term(chunk, inputs)) for old, term in zip(sums, terms, strict=True)]

        return self._fold(add, [self._runs[0][0].block.zero_per_row()] * len(terms))

    def _fold(self, visit: Callable[[Chunk, Any, Any], Any], carry: Any) -> Any:
        if self._loaded:
            for chunk, inputs in self._loaded:
                carry = visit(chunk, inputs, carry)
            return carry
        for first, count in self._runs:

            def step(index: Any, carry: Any, first: Chunk = first) -> Any:
                chunk = _advanced(first, index)
                return visit(chunk, self._read(chunk), carry)

            carry = step(0, carry) if count == 1 else lax.fori_loop(0, count, step, carry)
        return carry


@dataclasses.dataclass(frozen=True)
class RowSchedule:
    """The blocks of rows that one program works on, one in each step.

    Whole blocks are dealt to the programs round-robin. If rows are left over, the program that has the last
    whole block takes one more step, for a block that overlaps it. So no two programs write the same row.
    """

    rows: int
    tiles: MosaicGpuTiles
    program: jax.Array

    @property
    def _whole_blocks(self) -> int:
        return self.rows // self.tiles.block_rows

    @property
    def _leftover_rows(self) -> int:
        return self.rows % self.tiles.block_rows

    def _block_index(self, step: Any) -> jax.Array:
        return step * self.tiles.programs + self.program

    def steps(self) -> Any:
        """Returns the number of steps, as an int if every program takes exactly one."""
        programs = self.tiles.programs
        steps = 1 if programs == self._whole_blocks else turns(self.program, programs, self._whole_blocks)
        if self._leftover_rows:
            return steps + (self.program == (self._whole_blocks - 1) % programs).astype(jnp.int32)
        return steps

    def first_row(self, step: Any) -> jax.Array:
        index, size = self._block_index(step), self.tiles.block_rows
        if not self._leftover_rows:
            return index * size
        # The index is clamped first, so that the product fits int32.
        return lax.min(lax.min(index, self._whole_blocks) * size, self.rows - size)

    def block(self, ref: Any, step: Any) -> Any:
        """Returns the rows of a `[rows, width]` reference that belong to this step."""
        return ref.at[pl.ds(self.first_row(step), self.tiles.block_rows)]

    def overlapping_rows(self, step: Any) -> jax.Array | None:
        """Returns how many of the step's leading rows were covered before, or None if no step overlaps."""
        if not self._leftover_rows:
            return None
        is_last = self._block_index(step) >= self._whole_blocks
        return is_last.astype(jnp.int32) * (self.tiles.block_rows - self._leftover_rows)

    def for_each(self, sources: Sequence[Any], visit: Callable[[Any, Sequence[Any]], None]) -> None:
        """Calls `visit(step, blocks)` for each step, with that step's block of each of `sources`."""

        def take_step(step: Any) -> None:
            visit(step, [self.block(source, step) for source in sources])

        steps = self.steps()
        if isinstance(steps, int):
            take_step(0)
        else:
            pl.loop(0, steps)(take_step)

    def for_each_prefetched(
        self,
        sources: Sequence[Any],
        visit: Callable[[Any, Sequence[Any]], None],
        buffers: Sequence[Any],
        loaded: Any,
    ) -> None:
        """Like `for_each`, but TMA copies the blocks to `buffers` in shared memory some steps ahead.

        Step `s` uses stage `s % stages` of the buffers and of the barriers `loaded`.
        """
        steps, stages = self.steps(), self.tiles.stages

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            # Promising that the block is in bounds gives one plain bulk copy, however long the rows are.
            in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            for source, buffer in zip(sources, buffers, strict=True):
                block = self.block(source, step)
                plgpu.copy_gmem_to_smem(block, buffer.at[stage], loaded.at[stage], oob_mode=in_bounds)

        pl.loop(0, jnp.minimum(steps, stages))(lambda step: fetch(step, step))

        @pl.loop(0, steps)
        def take_step(step: jax.Array) -> None:
            stage = divide(step, stages)[1]
            plgpu.barrier_wait(loaded.at[stage])
            visit(step, [buffer.at[stage] for buffer in buffers])
            plgpu.commit_smem()  # Every lane must have read this stage before TMA overwrites it.
            pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
