"""Tile sizes for the Mosaic TPU norms."""

import dataclasses
import math

from mp_kernels.backends.mosaic_tpu.geometry import (
    LANES,
    ROW_TILE,
    SUBLANES,
    VMEM_MARGIN,
    block_length,
    piece_shape,
    vmem_budget,
)
from mp_kernels.core.arrays import round_up
from mp_kernels.core.chips import MIB, Chip
from mp_kernels.ops.norm.problem import NormBackward, NormForward


@dataclasses.dataclass(frozen=True)
class MosaicTpuTiles:
    block_rows: int
    block_columns: int  # If this is less than the width, each row is read twice.
    piece_rows: int
    piece_columns: int
    factor_rows: int  # Rows that are reduced across lanes together, which hides the reduction's latency.
    cores: int  # Each core keeps its own partial sum of the scale's gradient.
    vmem_bytes: int


# Bytes moved per grid step, best first. Large blocks amortise the fixed cost of a step. Small blocks shorten
# the first read and the last write, which cannot overlap with computation.
_STEP_BYTES = (4 * MIB, 2 * MIB, 8 * MIB)
# When rows are too wide for VMEM, each block of rows writes a partial sum of the scale's gradient. With this
# many rows per block, those sums are 1% of the memory traffic.
_WIDE_BLOCK_ROWS = 128
# A row's f32 sum is one register wide.
_SCRATCH_BYTES_PER_SUM = 4 * LANES
# Two buffers each for the scale and its gradient, and the gradient's running sum.
_SCRATCH_BYTES_PER_COLUMN = 5 * 4 * SUBLANES


def sums_per_row(problem: NormForward | NormBackward) -> int:
    """The squares, in the backward pass the products, and for LayerNorm two or three sums that centre."""
    if isinstance(problem, NormForward):
        return 3 if problem.centred else 1
    return 5 if problem.centred else 2


def _bytes_per_element(problem: NormForward | NormBackward) -> int:
    if isinstance(problem, NormForward):
        dtypes = [problem.out_dtype, problem.residual_dtype, problem.residual_dtype]
    else:
        dtypes = [problem.dy_dtype, problem.dsum_dtype, *problem.dx_dtypes]
    return sum(dtype.itemsize for dtype in (problem.x_dtype, *dtypes) if dtype is not None)


def _piece_registers(problem: NormForward | NormBackward, chip: Chip) -> int:
    """Returns the largest piece, in registers, that doesn't spill according to the compiler's LLO dump.

    With a piece of 32 registers, the backward pass spills 60 registers on a v5e.
    """
    light = isinstance(problem, NormForward) and problem.residual_dtype is None and not problem.centred
    # A v4 has 32 registers, and the others 64.
    registers = (4 if chip.name == "v4" else 16) * (2 if light else 1)
    # For narrow rows, each register of values needs its own register of per-row factors.
    return max(registers // 2, 4) if problem.width <= LANES else registers


def _tiles(problem: NormForward | NormBackward, chip: Chip, step_bytes: int) -> MosaicTpuTiles:
    piece_rows, piece_columns = piece_shape(problem.rows, problem.width, _piece_registers(problem, chip))
    element = _bytes_per_element(problem)
    per_row = _SCRATCH_BYTES_PER_SUM * max(sums_per_row(problem), 2)
    per_column = _SCRATCH_BYTES_PER_COLUMN * (2 if problem.centred else 1)  # LayerNorm has a bias too.

    def vmem(rows: int, columns: int) -> int:
        rows, columns = round_up(rows, ROW_TILE), round_up(columns, LANES)
        scratch = rows * per_row + columns * per_column
        return 2 * rows * columns * element + scratch + VMEM_MARGIN

    columns = round_up(problem.width, piece_columns)
    if vmem(piece_rows, columns) <= vmem_budget(chip):
        max_rows = step_bytes // max(round_up(columns, LANES) * element, 2 * per_row)
        rows = block_length(problem.rows, piece_rows, max_rows, chip.cores)
    else:
        rows = block_length(problem.rows, piece_rows, _WIDE_BLOCK_ROWS, chip.cores)
        max_columns = step_bytes // (round_up(rows, ROW_TILE) * element + per_column)
        columns = block_length(problem.width, piece_columns, max_columns)
    factor_rows = (
        rows if rows <= ROW_TILE else math.gcd(rows, ROW_TILE if chip.name == "v4" else 4 * ROW_TILE)
    )
    return MosaicTpuTiles(
        rows, columns, piece_rows, piece_columns, factor_rows, chip.cores, vmem(rows, columns)
    )


def mosaic_tpu_candidates(problem: NormForward | NormBackward, chip: Chip) -> list[MosaicTpuTiles]:
    options = dict.fromkeys(_tiles(problem, chip, step_bytes) for step_bytes in _STEP_BYTES)
    return [tiles for tiles in options if tiles.vmem_bytes <= vmem_budget(chip)]
