"""Tile sizes for the Triton norms and their backward passes."""

import dataclasses

from mp_kernels.core.arrays import F32, ceil_div, next_power_of_two
from mp_kernels.core.chips import Chip
from mp_kernels.ops.norm.problem import NormBackward, NormProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block_rows: int
    block_width: int  # Rows wider than this are processed in a loop and read twice.
    warps: int
    steps: int = 1  # Row blocks per backward program. Each program writes one partial sum for all of them.


# The widest rows that fit in an SM's 65,536 registers, according to ptxas. The forward pass holds one f32 per
# element. The backward pass holds three: the row, its cotangent and the scale's gradient.
_WIDEST_FORWARD = 32768
_WIDEST_BACKWARD = 16384
# The backward pass needs more registers with f32 rows, with a `dsum` to add, or with an f32 scale on a B200.
# Wider blocks then spill 8 to 104 bytes per thread. That may still be faster than reading the row twice, so
# a block of the whole row remains a candidate for autotuning.
_WIDEST_HEAVY_BACKWARD = 8192
_LOOPED_WIDTH = 4096
# Elements per program for narrow rows, where a single row would leave most threads idle.
_BLOCK = 2048
# Each thread does two 128-bit loads of half-precision values.
_ELEMENTS_PER_THREAD = 16
# A partial sum is written and read in f32, which costs as much as 1.3 half-precision rows.
_MIN_ROWS_PER_PARTIAL = 8
# The total elements held by the backward programs that are resident on one SM. At width 4096 this gives two
# partial sums per SM, as in the persistent backward kernel of the quack library.
_RESIDENT = 8192
# The bytes of the next rows that take 16 of a thread's registers.
_PREFETCHED_BYTES = 64


def prefetches(problem: NormBackward, tiles: TritonTiles) -> bool:
    """Whether a backward program loads its next rows into registers while it computes the present ones."""
    block_bytes = (
        tiles.block_rows * tiles.block_width * (problem.x_dtype.itemsize + problem.dy_dtype.itemsize)
    )
    # With up to 8 warps a thread can have more registers, and RMSNorm needs fewer than LayerNorm.
    room = _PREFETCHED_BYTES * ((tiles.warps <= 8) + (not problem.centred))
    return tiles.steps > 1 and block_bytes <= 32 * tiles.warps * room


def triton_candidates(problem: NormProblem, chip: Chip) -> list[TritonTiles]:
    whole = next_power_of_two(problem.width)
    width = whole if problem.width <= _widest(problem, chip) else _LOOPED_WIDTH
    options = [
        _tiles(problem, chip, width, _BLOCK, _ELEMENTS_PER_THREAD, _RESIDENT),
        _tiles(problem, chip, width, _BLOCK, _ELEMENTS_PER_THREAD, 2 * _RESIDENT),
        _tiles(problem, chip, width, _BLOCK // 2, _ELEMENTS_PER_THREAD // 2, _RESIDENT),
        _tiles(problem, chip, width, _BLOCK * 2, _ELEMENTS_PER_THREAD * 2, 2 * _RESIDENT),
        _tiles(problem, chip, width, _BLOCK * 4, _ELEMENTS_PER_THREAD, 2 * _RESIDENT),
    ]
    if _LOOPED_WIDTH < whole <= max(width, _WIDEST_BACKWARD):
        other = _LOOPED_WIDTH if width == whole else whole
        options.append(_tiles(problem, chip, other, _BLOCK, _ELEMENTS_PER_THREAD, _RESIDENT))
    return list(dict.fromkeys(options))


def _widest(problem: NormProblem, chip: Chip) -> int:
    if not isinstance(problem, NormBackward):
        return _WIDEST_FORWARD // 2 if problem.centred else _WIDEST_FORWARD
    if problem.centred:
        return _WIDEST_HEAVY_BACKWARD  # It holds the bias's gradient too.
    heavy = problem.dsum_dtype is not None or F32 in (problem.x_dtype, problem.dy_dtype, *problem.dx_dtypes)
    heavy |= problem.scale_dtype == F32 and chip.capability >= (10, 0)
    return _WIDEST_HEAVY_BACKWARD if heavy and problem.with_dscale else _WIDEST_BACKWARD


def _tiles(
    problem: NormProblem, chip: Chip, block_width: int, block: int, elements_per_thread: int, resident: int
) -> TritonTiles:
    block_rows = min(max(block // block_width, 1), next_power_of_two(problem.rows))
    elements = block_rows * block_width
    # With more than 16 warps, each thread gets only 64 registers.
    warps = min(max(elements // (32 * elements_per_thread), 1), 16)
    if not (isinstance(problem, NormBackward) and problem.parameter_gradients):
        return TritonTiles(block_rows, block_width, warps)
    programs = chip.cores * max(resident // max(elements, _BLOCK // 2), 1)
    partials = max(programs // (problem.groups * ceil_div(problem.width, block_width)), 1)
    row_blocks = ceil_div(problem.rows, block_rows)
    steps = max(ceil_div(row_blocks, partials), ceil_div(_MIN_ROWS_PER_PARTIAL, block_rows))
    return TritonTiles(block_rows, block_width, warps, min(steps, row_blocks))
