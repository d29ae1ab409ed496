"""Tiles for the Triton matmul."""

import dataclasses

from mp_kernels.backend import ceil_div, next_power_of_two
from mp_kernels.chips import Chip
from mp_kernels.matmul.problem import MatmulProblem

_LEAST_SIDE = 16  # of a Triton dot


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int  # blocks of each operand that are on their way into shared memory
    group_m: int  # rows of tiles that are walked together, so that programs in flight share operands in L2


# From the most reuse to the most programs. Compiled for H100, 128 × 256 spills with 4 warps and not with 8.
# Small tiles do little arithmetic a byte, so they take longer steps along k to keep more bytes in flight.
_LADDER = (
    TritonTiles(128, 256, 64, 8, 4, 8),
    TritonTiles(128, 128, 64, 8, 4, 8),
    TritonTiles(64, 128, 64, 4, 4, 8),
    TritonTiles(64, 64, 128, 4, 4, 8),
    TritonTiles(64, 32, 128, 4, 4, 8),
)
# Worth timing, but never the untuned choice.
_ALTERNATIVES = (
    TritonTiles(256, 128, 64, 8, 3, 8),
    TritonTiles(128, 256, 64, 8, 3, 16),
    TritonTiles(128, 128, 32, 4, 4, 8),
    TritonTiles(64, 32, 256, 4, 3, 8),
)
# An SM loads one operand element in the time of about this many multiplications. It is an estimate, from
# H100's 4,096 multiplications a cycle and SM against a 128-byte line a cycle; `autotune` measures instead.
_LOAD_COST = 64
# Below this many multiplications a product ends before a launch does, so more programs gain nothing.
_LEAST_WORK = 2**22


def triton_candidates(problem: MatmulProblem, chip: Chip) -> list[TritonTiles]:
    ladder, alternatives = (
        [_fitted(tiles, problem, chip) for tiles in options if _fits_registers(tiles, problem)]
        for options in (_LADDER, _ALTERNATIVES)
    )
    choice = min(ladder, key=lambda tiles: _estimated_work(tiles, problem, chip))
    return list(dict.fromkeys([choice, *ladder, *alternatives]))


def triton_shared_bytes(tiles: TritonTiles, problem: MatmulProblem) -> int:
    return tiles.stages * (tiles.block_m + tiles.block_n) * tiles.block_k * problem.dtype.itemsize


def _fits_registers(tiles: TritonTiles, problem: MatmulProblem) -> bool:
    """Rows that aren't 16-byte aligned are loaded element by element, with an address in registers each."""
    rows = (problem.m if problem.transpose_a else problem.k, problem.k if problem.transpose_b else problem.n)
    lean = all(length % 8 == 0 for length in rows) and not problem.with_slope
    return lean or tiles.block_m * tiles.block_n <= 64 * 32 * tiles.warps


def _estimated_work(tiles: TritonTiles, problem: MatmulProblem, chip: Chip) -> int:
    """Of the busiest SM. Masked lanes count, and so does a last wave that leaves other SMs idle."""
    programs = problem.batch * ceil_div(problem.m, tiles.block_m) * ceil_div(problem.n, tiles.block_n)
    step = tiles.block_m * tiles.block_n + _LOAD_COST * (tiles.block_m + tiles.block_n)
    return max(ceil_div(programs, chip.cores) * step * problem.k, _LEAST_WORK)


def _fitted(tiles: TritonTiles, problem: MatmulProblem, chip: Chip) -> TritonTiles:
    """`tiles`, cut down to the problem and to the chip's shared memory."""
    block_m, block_n, block_k = (
        min(block, max(next_power_of_two(size), _LEAST_SIDE))
        for block, size in (
            (tiles.block_m, problem.m),
            (tiles.block_n, problem.n),
            (tiles.block_k, problem.k),
        )
    )
    warps = tiles.warps if block_m * block_n >= 128 * 128 else 4
    group_m = min(tiles.group_m, ceil_div(problem.m, block_m))
    tiles = TritonTiles(block_m, block_n, block_k, warps, tiles.stages, group_m)
    while triton_shared_bytes(tiles, problem) >= chip.fast_memory and tiles.block_k > _LEAST_SIDE:
        if tiles.stages > 3:
            tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
        else:
            tiles = dataclasses.replace(tiles, block_k=tiles.block_k // 2)
    return tiles
