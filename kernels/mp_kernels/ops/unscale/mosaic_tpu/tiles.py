"""Tile sizes for the Mosaic TPU unscale and statistics kernels, and how to view a leaf without a copy."""

import dataclasses
import itertools
import math

import numpy as np

from mp_kernels.backends.mosaic_tpu.geometry import (
    LANES,
    REGISTER,
    ROW_TILE,
    SUBLANES,
    block_length,
    piece_length,
    piece_shape,
)
from mp_kernels.core.arrays import next_power_of_two, round_up
from mp_kernels.core.chips import Chip
from mp_kernels.ops.unscale.problem import TreeProblem, UnscaleProblem


@dataclasses.dataclass(frozen=True)
class MosaicTpuTiles:
    block_values: int
    piece_registers: int
    cores: int


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """How a kernel reads one leaf.

    The leaf is transposed to `order` and reshaped to `view`, either a vector or `[matrices, rows, columns]`.
    """

    order: tuple[int, ...]
    view: tuple[int, ...]
    block: tuple[int, ...]
    piece: tuple[int, ...]


def mosaic_tpu_candidates(problem: TreeProblem, chip: Chip) -> list[MosaicTpuTiles]:
    # These are the largest pieces that don't spill in the LLO dump. A v4 has half as many registers.
    registers = (16 if isinstance(problem, UnscaleProblem) else 8) // (2 if chip.name == "v4" else 1)
    # The largest block, read and written as f32 with two buffers each, takes 8 of the 16 MiB that a v4 has.
    return [MosaicTpuTiles(values, registers, chip.cores) for values in (1 << 19, 1 << 18, 1 << 17)]


def _stored_order(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Returns the order of the axes in a TPU's memory, outermost first.

    XLA tiles the two axes that need the least padding, so it stores a (768, 50257) array by columns. A
    transpose to that order is free, whereas XLA would have to copy the array for a kernel that reads rows.
    """

    def padded_size(pair: tuple[int, int]) -> int:
        columns, rows = (shape[axis] for axis in pair)
        row_tile = min(max(next_power_of_two(rows), 4 // dtype.itemsize), SUBLANES)
        return math.prod(shape) // (rows * columns) * round_up(rows, row_tile) * round_up(columns, LANES)

    axes = range(len(shape))
    minor, second = min(itertools.permutations(reversed(axes), 2), key=padded_size)
    return (*(axis for axis in axes if axis not in (minor, second)), second, minor)


def _view(shape: tuple[int, ...], grouped: bool) -> tuple[int, ...]:
    """Returns `shape` with axes merged only where the reshape needs no copy."""
    if len(shape) >= 2:
        matrices, (rows, columns) = math.prod(shape[:-2]), shape[-2:]
        return (1, matrices * rows, columns) if rows % ROW_TILE == 0 else (matrices, rows, columns)
    size = math.prod(shape)
    if grouped:
        return (1, 1, size)
    return (1, size // LANES, LANES) if size % REGISTER == 0 else (size,)


def plan_leaf(shape: tuple[int, ...], dtype: np.dtype, tiles: MosaicTpuTiles, grouped: bool) -> LeafPlan:
    order = _stored_order(shape, dtype) if len(shape) >= 2 else tuple(range(len(shape)))
    view = _view(tuple(shape[axis] for axis in order), grouped)
    if len(view) == 1:
        # Mosaic treats a vector as a single row, which fills an eighth of each register.
        piece = piece_length(view[0], REGISTER, tiles.piece_registers * LANES)
        return LeafPlan(order, view, (block_length(view[0], piece, tiles.block_values),), (piece,))
    matrices, rows, columns = view
    piece_rows, piece_columns = piece_shape(rows, columns, tiles.piece_registers)
    block_columns = block_length(columns, piece_columns, tiles.block_values // round_up(piece_rows, ROW_TILE))
    max_rows = tiles.block_values // round_up(block_columns, LANES)
    block_rows = block_length(rows, piece_rows, max_rows, tiles.cores)
    max_matrices = max_rows // round_up(block_rows, ROW_TILE)
    block = (block_length(matrices, 1, max_matrices, tiles.cores), block_rows, block_columns)
    return LeafPlan(order, view, block, (1, piece_rows, piece_columns))
