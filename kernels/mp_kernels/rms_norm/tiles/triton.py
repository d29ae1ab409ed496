"""Tiles for the Triton norm and its backward pass."""

import dataclasses

from mp_kernels.backend import F32, ceil_div, next_power_of_two
from mp_kernels.chips import Chip
from mp_kernels.rms_norm.problem import NormBackward, NormProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block_rows: int
    block_width: int  # rows wider than this are looped over, and read twice
    warps: int
    steps: int = 1  # blocks of rows that a backward program walks; it writes one partial sum for them all


# The widest rows that stay in an SM's 65,536 registers, by ptxas's report. The forward pass holds one f32 an
# element, and the backward pass three: the row, its cotangent and the scale's gradient.
_WIDEST_FORWARD = 32768
_WIDEST_BACKWARD = 16384
# With f32 rows or a `dsum` to add, or on B200 with an f32 scale, wider blocks spill 8 to 104 bytes a thread.
# That may still beat a second read, so the whole row stays a candidate.
_WIDEST_HEAVY_BACKWARD = 8192
_LOOPED_WIDTH = 4096
# Elements a program at small widths, where one row would leave most lanes idle.
_BLOCK = 2048
# Two 128-bit loads of halves a thread.
_ELEMENTS_A_THREAD = 16
# A partial sum is written and read in f32, which costs as much as 1.3 rows of halves do.
_LEAST_ROWS_A_PARTIAL = 8
# Elements that the backward programs of one SM hold together. At width 4096 that is two partial sums an SM,
# as in quack's persistent backward kernel.
_RESIDENT = 8192


def triton_candidates(problem: NormProblem, chip: Chip) -> list[TritonTiles]:
    whole = next_power_of_two(problem.width)
    width = whole if problem.width <= _widest(problem, chip) else _LOOPED_WIDTH
    options = [
        _tiles(problem, chip, width, _BLOCK, _ELEMENTS_A_THREAD, _RESIDENT),
        _tiles(problem, chip, width, _BLOCK, _ELEMENTS_A_THREAD, 2 * _RESIDENT),
        _tiles(problem, chip, width, _BLOCK // 2, _ELEMENTS_A_THREAD // 2, _RESIDENT),
        _tiles(problem, chip, width, _BLOCK * 2, _ELEMENTS_A_THREAD * 2, 2 * _RESIDENT),
        _tiles(problem, chip, width, _BLOCK * 4, _ELEMENTS_A_THREAD, 2 * _RESIDENT),
    ]
    if _LOOPED_WIDTH < whole <= max(width, _WIDEST_BACKWARD):
        other = _LOOPED_WIDTH if width == whole else whole
        options.append(_tiles(problem, chip, other, _BLOCK, _ELEMENTS_A_THREAD, _RESIDENT))
    return list(dict.fromkeys(options))


def _widest(problem: NormProblem, chip: Chip) -> int:
    if not isinstance(problem, NormBackward):
        return _WIDEST_FORWARD
    heavy = problem.dsum_dtype is not None or F32 in (problem.x_dtype, problem.dy_dtype, *problem.dx_dtypes)
    heavy |= problem.scale_dtype == F32 and chip.capability >= (10, 0)
    return _WIDEST_HEAVY_BACKWARD if heavy and problem.with_dscale else _WIDEST_BACKWARD


def _tiles(
    problem: NormProblem, chip: Chip, block_width: int, block: int, elements_a_thread: int, resident: int
) -> TritonTiles:
    block_rows = min(max(block // block_width, 1), next_power_of_two(problem.rows))
    elements = block_rows * block_width
    # Past 16 warps a thread gets only 64 registers.
    warps = min(max(elements // (32 * elements_a_thread), 1), 16)
    if not (isinstance(problem, NormBackward) and problem.with_dscale):
        return TritonTiles(block_rows, block_width, warps)
    programs = chip.cores * max(resident // max(elements, _BLOCK // 2), 1)
    partials = max(programs // (problem.groups * ceil_div(problem.width, block_width)), 1)
    row_blocks = ceil_div(problem.rows, block_rows)
    steps = max(ceil_div(row_blocks, partials), ceil_div(_LEAST_ROWS_A_PARTIAL, block_rows))
    return TritonTiles(block_rows, block_width, warps, min(steps, row_blocks))
