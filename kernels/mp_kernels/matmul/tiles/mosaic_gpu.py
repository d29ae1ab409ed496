"""Tiles of the Hopper matmul, and which products it takes."""

import dataclasses

from mp_kernels.backend import ceil_div
from mp_kernels.chips import KIB, Chip
from mp_kernels.matmul.problem import MatmulProblem

CONSUMERS = 2  # warpgroups that multiply; a third one loads
WGMMA_ROWS = 64  # of one wgmma instruction, and so of one consumer
BLOCK_M = CONSUMERS * WGMMA_ROWS
BLOCK_K = 64  # 128 bytes, the widest swizzle
STORE_SLOTS = 2  # staging buffers of each consumer, for each result
_BARRIER_BYTES = 2 * KIB  # barriers, and alignment between the buffers


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    block_n: int
    stages: int  # (a, b) blocks in shared memory
    band: int  # row tiles that are walked together, so that their operands meet in L2
    programs: int  # persistent: each takes every `programs`-th tile


@dataclasses.dataclass(frozen=True)
class MosaicGpuVectorTiles:
    """For products in which m, n or k is 1. They are bound by memory, and leave the tensor cores alone."""

    block_elements: int  # at most


def takes_vector_kernel(problem: MatmulProblem) -> bool:
    sizes = (problem.m, problem.n, problem.k)
    return 1 in sizes and all(size == 1 or size % 128 == 0 for size in sizes)


def mosaic_gpu_refusal(problem: MatmulProblem) -> str | None:
    if takes_vector_kernel(problem):
        return None
    m, n, k = problem.m, problem.n, problem.k
    stored = {
        "the left operand": (k, m) if problem.transpose_a else (m, k),
        "the right operand": (n, k) if problem.transpose_b else (k, n),
        "the result": (m, n),
    }
    # TMA sees a matrix as whole 8 × 64 tiles, or one short row of them, and fills the rest with zeros.
    for name, (rows, columns) in stored.items():
        if (rows > 8 and rows % 8) or columns % 64:
            return (
                "needs matrices whose columns are a multiple of 64 and whose rows are under 8 or a multiple "
                f"of 8, or vectors of a multiple of 128 ({name} is stored as {rows} × {columns})"
            )
    return None


def store_columns(problem: MatmulProblem) -> int:
    """Width of a staging buffer: narrow enough that 128 × 256 tiles keep four stages in most products."""
    return 32 if problem.with_slope or problem.out_dtype.itemsize > 2 else 64


def tile_count(problem: MatmulProblem, block_n: int) -> int:
    return problem.batch * ceil_div(problem.m, BLOCK_M) * ceil_div(problem.n, block_n)


def _tiles(problem: MatmulProblem, chip: Chip, block_n: int, band: int) -> MosaicGpuTiles:
    result_bytes = problem.out_dtype.itemsize + problem.with_slope * problem.dtype.itemsize
    staging = STORE_SLOTS * BLOCK_M * store_columns(problem) * result_bytes
    stage = (BLOCK_M + block_n) * BLOCK_K * problem.dtype.itemsize
    programs = min(chip.cores, tile_count(problem, block_n))
    steps = ceil_div(tile_count(problem, block_n), programs) * ceil_div(problem.k, BLOCK_K)
    # At least two: a consumer holds on to one stage until it has started on the next.
    stages = max(2, min((chip.fast_memory - _BARRIER_BYTES - staging) // stage, steps))
    return MosaicGpuTiles(block_n, stages, min(band, ceil_div(problem.m, BLOCK_M)), programs)


def mosaic_gpu_candidates(problem: MatmulProblem, chip: Chip) -> list[MosaicGpuTiles | MosaicGpuVectorTiles]:
    if takes_vector_kernel(problem):
        return [MosaicGpuVectorTiles(4096), MosaicGpuVectorTiles(8192)]

    # 128 × 256 is the largest tile whose sums fit the registers, and loads three quarters of the bytes a
    # product that 128 × 128 does. That ratio is the cost model (no timing is behind it): the narrow tile
    # wins only where the wide one leaves cores idle or hangs over the edge.
    def cost(block_n: int) -> int:
        return ceil_div(tile_count(problem, block_n), chip.cores) * (BLOCK_M + block_n)

    # 132 tiles in a band of 16 cover about 2048 × 2048, and a square needs the fewest operand bytes.
    widths = sorted((256, 128), key=cost)
    return list(dict.fromkeys(_tiles(problem, chip, width, band) for width in widths for band in (16, 8, 4)))
