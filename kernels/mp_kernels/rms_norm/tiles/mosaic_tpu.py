"""Tiles for the Mosaic TPU norm."""

import dataclasses
import math

from mp_kernels.backend import round_up
from mp_kernels.chips import MIB, Chip
from mp_kernels.mosaic_tpu_geometry import (
    LANES,
    ROW_TILE,
    SUBLANES,
    VMEM_MARGIN,
    block_length,
    piece_shape,
    vmem_budget,
)
from mp_kernels.rms_norm.problem import NormBackward, NormForward


@dataclasses.dataclass(frozen=True)
class MosaicTpuTiles:
    block_rows: int
    block_columns: int  # under the width, each row is read twice: for its sums, and for its results
    piece_rows: int
    piece_columns: int
    factor_rows: int  # reduced across lanes at once, which hides the latency of doing so
    cores: int  # each keeps a partial sum of the scale's gradient
    vmem_bytes: int


# Bytes that one grid step moves, best first. A step's fixed cost wants blocks large; the first read and the
# last write, which overlap nothing, want them small.
_STEP_BYTES = (4 * MIB, 2 * MIB, 8 * MIB)
# Too-wide rows leave a partial sum for each block of rows; with this many that is 1% of the traffic.
_WIDE_BLOCK_ROWS = 128
# Two f32 sums a row, one register wide.
_SCRATCH_BYTES_A_ROW = 2 * 4 * LANES
# Two buffers each for the scale and its gradient, and the gradient's running sum.
_SCRATCH_BYTES_A_COLUMN = 5 * 4 * SUBLANES


def _bytes_an_element(problem: NormForward | NormBackward) -> int:
    if isinstance(problem, NormForward):
        dtypes = [problem.out_dtype, problem.residual_dtype, problem.residual_dtype]
    else:
        dtypes = [problem.dy_dtype, problem.dsum_dtype, *problem.dx_dtypes]
    return sum(dtype.itemsize for dtype in (problem.x_dtype, *dtypes) if dtype is not None)


def _piece_registers(problem: NormForward | NormBackward, chip: Chip) -> int:
    """The largest that don't spill, by the LLO dump. At 32 the backward spills 60 registers on a v5e."""
    light = isinstance(problem, NormForward) and problem.residual_dtype is None
    # A v4 has 32 registers, and the others 64.
    registers = (4 if chip.name == "v4" else 16) * (2 if light else 1)
    # In a narrow piece every register of values has a register of factors.
    return max(registers // 2, 4) if problem.width <= LANES else registers


def _tiles(problem: NormForward | NormBackward, chip: Chip, step_bytes: int) -> MosaicTpuTiles:
    piece_rows, piece_columns = piece_shape(problem.rows, problem.width, _piece_registers(problem, chip))
    element = _bytes_an_element(problem)

    def vmem(rows: int, columns: int) -> int:
        rows, columns = round_up(rows, ROW_TILE), round_up(columns, LANES)
        scratch = rows * _SCRATCH_BYTES_A_ROW + columns * _SCRATCH_BYTES_A_COLUMN
        return 2 * rows * columns * element + scratch + VMEM_MARGIN

    columns = round_up(problem.width, piece_columns)
    if vmem(piece_rows, columns) <= vmem_budget(chip):
        most_rows = step_bytes // max(round_up(columns, LANES) * element, 2 * _SCRATCH_BYTES_A_ROW)
        rows = block_length(problem.rows, piece_rows, most_rows, chip.cores)
    else:
        rows = block_length(problem.rows, piece_rows, _WIDE_BLOCK_ROWS, chip.cores)
        most_columns = step_bytes // (round_up(rows, ROW_TILE) * element + _SCRATCH_BYTES_A_COLUMN)
        columns = block_length(problem.width, piece_columns, most_columns)
    factor_rows = (
        rows if rows <= ROW_TILE else math.gcd(rows, ROW_TILE if chip.name == "v4" else 4 * ROW_TILE)
    )
    return MosaicTpuTiles(
        rows, columns, piece_rows, piece_columns, factor_rows, chip.cores, vmem(rows, columns)
    )


def mosaic_tpu_candidates(problem: NormForward | NormBackward, chip: Chip) -> list[MosaicTpuTiles]:
    options = dict.fromkeys(_tiles(problem, chip, step_bytes) for step_bytes in _STEP_BYTES)
    return [tiles for tiles in options if tiles.vmem_bytes <= vmem_budget(chip)]
