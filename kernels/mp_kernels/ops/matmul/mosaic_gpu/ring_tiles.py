"""Tile sizes of the persistent matmul kernels, which use wgmma on Hopper and `tcgen05` on Blackwell."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from mp_kernels.core.arrays import F32, ceil_div
from mp_kernels.core.chips import KIB, Chip
from mp_kernels.ops.matmul.problem import MatmulProblem

CONSUMERS = 2  # warpgroups that multiply with wgmma; a third one loads
WGMMA_ROWS = 64  # rows of one wgmma instruction
BLOCK_M = CONSUMERS * WGMMA_ROWS
STORE_SLOTS = 2  # staging buffers that each writing warpgroup has for each result
ROW_ALIGNMENT = 8  # An asynchronous copy into swizzled memory starts at a multiple of this many rows.
_BLOCK_K = 64  # 128 bytes, the widest swizzle
_BARRIER_BYTES = 2 * KIB  # barriers, and alignment between the buffers
# With this depth, a part's f32 partial sums are at most as many bytes as the operands that its tiles load.
_LEAST_SPLIT_DEPTH = 512


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    """How a product is divided among programs. Tuning caches store these fields by name.

    Attributes:
        block_n: The width of a tile. Its height is `BLOCK_M`.
        stages: How many pairs of operand blocks shared memory holds.
        band: How many rows of tiles are computed together, so that they share operands in the L2 cache.
        programs: The kernel is persistent: each program takes every `programs`-th tile.
        block_k: The depth of a block.
        schedule: Which warpgroup does what. The modules `wgmma` and `tcgen05` describe the choices.
        cluster: The axis along which two programs form a cluster and share an operand, or None.
        splits: Into how many parts k is split. Each part has its own tiles, and XLA adds the parts in f32.
    """

    block_n: int
    stages: int
    band: int
    programs: int
    block_k: int = _BLOCK_K
    schedule: Literal["cooperative", "ping_pong", "tcgen05"] = "cooperative"
    cluster: Literal["m", "n"] | None = None
    splits: int = 1

    @property
    def block_m(self) -> int:
        return BLOCK_M

    @property
    def cluster_size(self) -> int:
        return 2 if self.cluster else 1


def store_columns(problem: MatmulProblem) -> int:
    """The width of a staging buffer: narrow enough that most 128 × 256 tiles have room for four stages."""
    return 32 if problem.with_slope or problem.out_dtype.itemsize > 2 or problem.ragged_axis == "m" else 64


def tile_count(problem: MatmulProblem, block_n: int) -> int:
    return problem.row_tiles(BLOCK_M) * ceil_div(problem.n, block_n)


def without_epilogue(problem: MatmulProblem) -> MatmulProblem:
    """The bias and the activation apply to the whole sum, so the parts of a split k give plain f32 sums."""
    return dataclasses.replace(problem, out_dtype=F32, bias_dtype=None, activation=None, with_slope=False)


def split_along_k(problem: MatmulProblem, splits: int) -> MatmulProblem:
    """The problem in which each part of k is a further batch element."""
    if splits == 1:
        return problem
    return dataclasses.replace(without_epilogue(problem), batch=problem.batch * splits, k=problem.k // splits)


def wgmma_candidates(problem: MatmulProblem, chip: Chip) -> list[MosaicGpuTiles]:
    widths = _widths(problem, chip)
    # 132 tiles in a band of 16 rows cover about 2048 × 2048, and a square needs the fewest operand bytes.
    found = [*_split_tiles(problem, chip)]
    found += [_tiles(problem, chip, width, band) for width in widths for band in (16, 8, 4)]
    if tile_count(problem, 128) > chip.cores:
        # One warpgroup's registers hold the accumulator of a whole 128 × 128 tile, but of no wider one.
        found += [
            _tiles(problem, chip, 128, schedule="ping_pong", cluster=cluster) for cluster in (None, "m")
        ]
    depths = (_BLOCK_K, 2 * _BLOCK_K) if problem.k % (2 * _BLOCK_K) == 0 else (_BLOCK_K,)
    found.append(_tiles(problem, chip, 128, block_k=depths[-1]))
    # Clusters are never the default, because neither the interpreter nor the PTX model runs a multicast.
    found += [
        _tiles(problem, chip, 256, block_k=depth, cluster=cluster)
        for depth in depths
        for cluster in (None, "m", "n")
    ]
    return list(dict.fromkeys(filter(None, found)))


def tcgen05_candidates(problem: MatmulProblem, chip: Chip) -> list[MosaicGpuTiles]:
    found = [*_split_tiles(problem, chip, schedule="tcgen05")]
    found += [_tiles(problem, chip, width, schedule="tcgen05") for width in _widths(problem, chip)]
    return list(filter(None, found))


def _widths(problem: MatmulProblem, chip: Chip) -> list[int]:
    # 128 × 256 is the largest tile whose accumulator fits in registers, and it loads three quarters of the
    # bytes that 128 × 128 tiles load for the same product. The cost counts those bytes and is not based on
    # timings. The narrow tile wins only where the wide one leaves SMs idle or extends past the result.
    def cost(block_n: int) -> int:
        return ceil_div(tile_count(problem, block_n), chip.cores) * (BLOCK_M + block_n)

    return sorted((256, 128), key=cost)


def _split_tiles(problem: MatmulProblem, chip: Chip, **options: Any) -> Iterator[MosaicGpuTiles | None]:
    """Yields tiles that split k, if the result alone has too few tiles for half of the SMs.

    That is the case of a weight gradient. There k is the leading axis of both operands, so splitting it needs
    no copy.
    """
    if not problem.transpose_a or problem.transpose_b or problem.ragged_axis:
        return
    most = min(chip.cores // tile_count(problem, 128), problem.k // _LEAST_SPLIT_DEPTH)
    splits = next((n for n in range(most, 1, -1) if problem.k % (n * _BLOCK_K) == 0), None)
    if splits:
        yield _tiles(split_along_k(problem, splits), chip, 128, splits=splits, **options)


def _tiles(
    problem: MatmulProblem, chip: Chip, block_n: int, band: int = 16, **options: Any
) -> MosaicGpuTiles | None:
    """Returns None if shared memory is too small for these tiles, or if they do not suit the problem."""
    tiles = MosaicGpuTiles(block_n, 0, min(band, ceil_div(problem.m, BLOCK_M)), 0, **options)
    # A group's tiles have their own rows and their own number of steps, so they can't be taken in pairs.
    if problem.ragged_axis and (tiles.cluster or tiles.schedule == "ping_pong"):
        return None
    if tiles.cluster:
        down, across = (tiles.cluster_size if tiles.cluster == axis else 1 for axis in "mn")
        if problem.m % (down * BLOCK_M) or problem.n % (across * block_n) or problem.k % tiles.block_k:
            return None
    result_bytes = problem.out_dtype.itemsize + problem.with_slope * problem.dtype.itemsize
    slots = STORE_SLOTS + (problem.ragged_axis == "m")  # Partial tiles have a buffer of their own.
    staging = slots * BLOCK_M * store_columns(problem) * result_bytes
    stage = (BLOCK_M + block_n) * tiles.block_k * problem.dtype.itemsize
    room = (chip.fast_memory - _BARRIER_BYTES - staging) // stage
    # There must be two stages, because a consumer releases a stage only after it has started on the next.
    if room < 2:
        return None
    programs = min(chip.cores - chip.cores % tiles.cluster_size, tile_count(problem, block_n))
    steps = ceil_div(tile_count(problem, block_n), programs) * ceil_div(problem.k, tiles.block_k)
    return dataclasses.replace(tiles, stages=max(2, min(room, steps)), programs=programs)
