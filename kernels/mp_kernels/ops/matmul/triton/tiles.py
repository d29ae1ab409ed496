"""Tile sizes for the Triton matmul."""

import dataclasses

from mp_kernels.core.arrays import ceil_div, next_power_of_two
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.problem import MatmulProblem

_MIN_DOT_SIZE = 16  # Triton requires every dimension of a dot to be at least this.


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int  # Pipeline depth: the blocks of each operand that are being loaded into shared memory.
    group_m: int  # Rows of tiles that are visited together, so concurrent programs share operands in L2.


# Ordered from the largest tile (most operand reuse) to the smallest (most parallelism). Compiled for an H100,
# 128 × 256 spills registers with 4 warps but not with 8. Small tiles do little arithmetic per byte, so they
# take longer steps along K to keep more loads in flight.
_DEFAULT_TILES = (
    TritonTiles(128, 256, 64, 8, 4, 8),
    TritonTiles(128, 128, 64, 8, 4, 8),
    TritonTiles(64, 128, 64, 4, 4, 8),
    TritonTiles(64, 64, 128, 4, 4, 8),
    TritonTiles(64, 32, 128, 4, 4, 8),
)
# `autotune` also times these.
_AUTOTUNE_ONLY_TILES = (
    TritonTiles(256, 128, 64, 8, 3, 8),
    TritonTiles(128, 256, 64, 8, 3, 16),
    TritonTiles(128, 128, 32, 4, 4, 8),
    TritonTiles(64, 32, 256, 4, 3, 8),
)
# The tiles that win most often in tokamax's published autotuning results (openxla/tokamax, commit 783ea95).
# Its gated linear unit computes two products at once, so its widths are doubled here.
_HOPPER_WINNERS = (
    TritonTiles(64, 128, 32, 4, 3, 8),
    TritonTiles(64, 256, 32, 4, 3, 8),
    TritonTiles(128, 128, 32, 4, 3, 8),
    TritonTiles(128, 128, 32, 8, 3, 8),
)
# Blackwell keeps the accumulator in tensor memory, so these need not fit in registers. The first spills 316
# bytes per thread, and is still the most frequent winner.
_BLACKWELL_WINNERS = (
    TritonTiles(256, 256, 32, 4, 3, 8),
    TritonTiles(256, 256, 32, 8, 5, 8),
    TritonTiles(256, 256, 64, 8, 3, 8),
    TritonTiles(128, 256, 32, 4, 4, 8),
)
# On an H100, these win most of tokamax's cases with k under 512, and with k from 512 to 768.
_SHALLOW_HOPPER_TILES = {511: _HOPPER_WINNERS[0], 768: _AUTOTUNE_ONLY_TILES[2]}
# Loading one operand element takes an SM about as long as this many multiplications. This is an estimate: an
# H100 SM does 4,096 multiplications or loads one 128-byte line per cycle. `autotune` measures instead.
_LOAD_COST = 64
# Below this many multiplications the launch overhead dominates, so using more programs gains nothing.
_MIN_WORK = 2**22


def triton_candidates(problem: MatmulProblem, chip: Chip) -> list[TritonTiles]:
    def usable(*options: TritonTiles) -> list[TritonTiles]:
        return [_shrink_to_fit(tiles, problem, chip) for tiles in options if _fits_registers(tiles, problem)]

    defaults = usable(*_DEFAULT_TILES)
    choice = min(defaults, key=lambda tiles: _estimated_work(tiles, problem, chip))
    generation = chip.capability[0]
    if generation == 9:
        shallow = [tiles for deepest, tiles in _SHALLOW_HOPPER_TILES.items() if problem.k <= deepest]
        # Those results have no case in which a product is too small to occupy half of the SMs.
        choice = next((t for t in usable(*shallow) if 2 * _programs(t, problem) >= chip.cores), choice)
    winners = {9: _HOPPER_WINNERS, 10: _BLACKWELL_WINNERS}.get(generation, ())
    return list(dict.fromkeys([choice, *defaults, *usable(*_AUTOTUNE_ONLY_TILES, *winners)]))


def _programs(tiles: TritonTiles, problem: MatmulProblem) -> int:
    return problem.batch * ceil_div(problem.m, tiles.block_m) * ceil_div(problem.n, tiles.block_n)


def triton_shared_bytes(tiles: TritonTiles, problem: MatmulProblem) -> int:
    return tiles.stages * (tiles.block_m + tiles.block_n) * tiles.block_k * problem.dtype.itemsize


def _fits_registers(tiles: TritonTiles, problem: MatmulProblem) -> bool:
    """Returns whether the tile is small enough not to spill registers.

    Rows that aren't 16-byte aligned are loaded element by element, and each address takes a register.
    """
    rows = (problem.m if problem.transpose_a else problem.k, problem.k if problem.transpose_b else problem.n)
    few_registers = all(length % 8 == 0 for length in rows) and not problem.with_slope
    return few_registers or tiles.block_m * tiles.block_n <= 64 * 32 * tiles.warps


def _estimated_work(tiles: TritonTiles, problem: MatmulProblem, chip: Chip) -> int:
    """Estimates the work of the busiest SM, counting masked elements and a partly filled last wave."""
    step = tiles.block_m * tiles.block_n + _LOAD_COST * (tiles.block_m + tiles.block_n)
    return max(ceil_div(_programs(tiles, problem), chip.cores) * step * problem.k, _MIN_WORK)


def _shrink_to_fit(tiles: TritonTiles, problem: MatmulProblem, chip: Chip) -> TritonTiles:
    """Shrinks `tiles` to the size of the problem and to the chip's shared memory."""
    block_m, block_n, block_k = (
        min(block, max(next_power_of_two(size), _MIN_DOT_SIZE))
        for block, size in (
            (tiles.block_m, problem.m),
            (tiles.block_n, problem.n),
            (tiles.block_k, problem.k),
        )
    )
    warps = tiles.warps if block_m * block_n >= 128 * 128 else 4
    group_m = min(tiles.group_m, ceil_div(problem.m, block_m))
    tiles = TritonTiles(block_m, block_n, block_k, warps, tiles.stages, group_m)
    while triton_shared_bytes(tiles, problem) >= chip.fast_memory and tiles.block_k > _MIN_DOT_SIZE:
        if tiles.stages > 3:
            tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
        else:
            tiles = dataclasses.replace(tiles, block_k=tiles.block_k // 2)
    return tiles
