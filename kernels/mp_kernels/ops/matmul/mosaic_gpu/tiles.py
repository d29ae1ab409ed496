"""Chooses the Mosaic GPU matmul kernel for a problem, its tile sizes, and how far the operands are padded.

The type of a tile configuration says which kernel runs.
"""

import dataclasses
import itertools
import math

from mp_kernels.core.arrays import ceil_div, round_up
from mp_kernels.core.chips import KIB, Chip
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import (
    ROW_ALIGNMENT,
    MosaicGpuTiles,
    tcgen05_candidates,
    wgmma_candidates,
)
from mp_kernels.ops.matmul.problem import MatmulProblem

_VECTOR_MULTIPLE = 128  # one element for each lane of a warpgroup
_INT32_LIMIT = 2**31
_MMA_EDGE_BYTES = 8 * KIB  # the buffer through which the mma kernel writes some rows of a tile
_HOPPER = (9, 0)  # the only compute capability that has wgmma
_BLACKWELL = 10  # the major compute capability that has tcgen05


@dataclasses.dataclass(frozen=True)
class MosaicGpuVectorTiles:
    """Tiles for products in which m, n or k is 1. These are memory-bound, so they use no tensor cores."""

    block_elements: int  # the most elements that a program loads in one step


@dataclasses.dataclass(frozen=True)
class MosaicGpuMmaTiles:
    """Tiles of the mma kernel, for GPUs without wgmma. `stages` and `band` are as in `MosaicGpuTiles`."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    band: int
    tma: bool  # whether the GPU copies blocks with TMA, which needs a fence that Ampere lacks
    programs: int | None = None  # None gives each tile a program of its own


Tiles = MosaicGpuTiles | MosaicGpuMmaTiles | MosaicGpuVectorTiles


def padded(problem: MatmulProblem, tiles: Tiles) -> MatmulProblem:
    """The smallest problem that contains `problem` and that the kernel of these tiles can run."""
    if isinstance(tiles, MosaicGpuVectorTiles):
        return _padded_for_vectors(problem)
    if isinstance(tiles, MosaicGpuTiles):
        full = _padded_for_tma(problem)
    else:
        m, n, k = map(round_up, _sizes(problem), (tiles.block_m, tiles.block_n, tiles.block_k))
        full = dataclasses.replace(problem, m=m, n=n, k=k)
    if (axis := problem.ragged_axis) is None:
        return full
    # The last block of a ragged axis is moved back until it fits, so the axis only has to hold one block.
    length = max(round_up(getattr(problem, axis), ROW_ALIGNMENT), getattr(tiles, f"block_{axis}"))
    return dataclasses.replace(full, **{axis: length})  # type: ignore[arg-type]


def _padded_for_vectors(problem: MatmulProblem) -> MatmulProblem:
    m, n, k = (1 if size == 1 else round_up(size, _VECTOR_MULTIPLE) for size in _sizes(problem))
    return dataclasses.replace(problem, m=m, n=n, k=k)


def _padded_for_tma(problem: MatmulProblem) -> MatmulProblem:
    # TMA addresses a matrix as whole 8 × 64 tiles, or as a single row of shorter tiles. It fills the part of
    # a block that lies beyond the matrix with zeros, so the sizes need not be multiples of the block's.
    def fit(size: int, counts_columns: bool) -> int:
        if counts_columns:
            return round_up(size, 64)
        return size if size < 8 else round_up(size, 8)

    return dataclasses.replace(
        problem,
        m=fit(problem.m, problem.transpose_a),
        n=fit(problem.n, True),
        k=fit(problem.k, problem.transpose_b or not problem.transpose_a),
    )


def _sizes(problem: MatmulProblem) -> tuple[int, int, int]:
    return problem.m, problem.n, problem.k


def _array_sizes(problem: MatmulProblem) -> list[int]:
    return [math.prod(shape) for shape in problem.array_shapes()]


def axis_to_split(problem: MatmulProblem, tiles: Tiles) -> tuple[str, int] | None:
    """An axis to split and the length of its parts, or None if the padded arrays fit int32 indices."""

    def oversized(part: MatmulProblem) -> int:
        return sum(size for size in _array_sizes(padded(part, tiles)) if size >= _INT32_LIMIT)

    if not (elements := oversized(problem)):
        return None
    count = elements // _INT32_LIMIT + 1
    # k comes last, because its parts have to be added up afterwards.
    splits = ((axis, ceil_div(getattr(problem, axis), count)) for axis in ("batch", "m", "n", "k"))
    return next(
        (axis, size)
        for axis, size in splits
        if oversized(dataclasses.replace(problem, **{axis: size})) < elements  # type: ignore[arg-type]
    )


def mosaic_gpu_candidates(problem: MatmulProblem, chip: Chip) -> list[Tiles]:
    """The default tiles, then others worth timing."""
    full = _padded_for_tma(problem)
    wgmma: list[Tiles] = [*wgmma_candidates(full, chip)] if chip.capability == _HOPPER else []
    groups = [wgmma or _mma_candidates(problem, chip)]
    if chip.capability[0] == _BLACKWELL:
        # These are never the default, because the PTX model does not run tcgen05.
        groups[0] += tcgen05_candidates(full, chip)
    if 1 in _sizes(problem) and not problem.ragged_axis:
        groups.insert(0, [MosaicGpuVectorTiles(4096), MosaicGpuVectorTiles(8192)])
    # The kernel that needs less padding wins, and the vector kernel wins a tie.
    return min(groups, key=lambda group: sum(_array_sizes(padded(problem, group[0]))))


def _mma_tiles(
    problem: MatmulProblem, chip: Chip, block_m: int, block_n: int, block_k: int
) -> MosaicGpuMmaTiles:
    # A program has only four warps, so leave room for a second program on the SM to hide its waits.
    room = chip.fast_memory // 2 - KIB
    room -= _MMA_EDGE_BYTES * (problem.ragged_axis == "m")
    stage = (block_m + block_n) * block_k * problem.dtype.itemsize
    stages = min(max(2, room // stage), 4, ceil_div(problem.k, block_k))
    band = min(16, ceil_div(problem.m, block_m))
    count = problem.row_tiles(block_m) * ceil_div(problem.n, block_n)
    programs = min(2 * chip.cores, count) if problem.ragged_axis else None
    return MosaicGpuMmaTiles(block_m, block_n, block_k, stages, band, chip.capability >= _HOPPER, programs)


def _mma_candidates(problem: MatmulProblem, chip: Chip) -> list[Tiles]:
    # The cost counts the elements that are moved, and is not based on timings. SMs that the last wave of
    # programs leaves idle count as busy, and an array that is padded or cut to size is read and written.
    def cost(tiles: MosaicGpuMmaTiles) -> int:
        full = padded(problem, tiles)
        programs = round_up(full.row_tiles(tiles.block_m) * (full.n // tiles.block_n), chip.cores)
        sizes = zip(_array_sizes(problem), _array_sizes(full), strict=True)
        copies = sum(before + after for before, after in sizes if before != after)
        return programs * (tiles.block_m + tiles.block_n) * full.k + copies

    # 128 × 128 is the largest tile whose accumulator fits in one warpgroup's registers.
    def blocks(size: int) -> list[int]:
        return [128, 64] if size > 64 else [round_up(size, 32)]

    shapes = itertools.product(blocks(problem.m), blocks(problem.n), [32, 64] if problem.k > 32 else [32])
    return [*sorted((_mma_tiles(problem, chip, *shape) for shape in shapes), key=cost)]
