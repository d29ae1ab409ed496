"""Tiles of the Hopper norm, and which shapes it takes."""

import dataclasses
import math

import numpy as np

from mp_kernels.backend import F32
from mp_kernels.chips import KIB, Chip
from mp_kernels.rms_norm.problem import NormBackward, NormForward, NormProblem

# Of a piece: 32 values a lane. The backward pass holds four such arrays at once, in 255 registers.
PIECE_ELEMENTS = 4096
# The forward pass holds a block in registers up to 128 values a lane, and reads longer rows twice.
RESIDENT_ELEMENTS = 16384
# Backward programs on one core. Three keep the partial sums of bf16 16384 × 4096 to 3% of the bytes moved.
_MOST_PROGRAMS_A_CORE = 3
_RESERVED_BYTES = 4 * KIB  # shared memory that CUDA, the barriers and the row sums take from each program


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    block_rows: int
    lanes: int  # that share a row: 128, or at most a warp's 32
    programs: int  # of each group. Backward, each walks over many blocks and writes one partial sum.
    stages: int = 0  # backward: blocks that TMA holds ready in shared memory; 0 reads global memory twice


def staged_dtypes(problem: NormBackward) -> list[np.dtype]:
    return [dtype for dtype in (problem.x_dtype, problem.dy_dtype, problem.dsum_dtype) if dtype is not None]


def _blocks(problem: NormProblem) -> list[tuple[int, int]]:
    """The `(block_rows, lanes)` that divide the array, best first."""
    rows, width = problem.rows, problem.width
    # A lane loads 128 bits if it has eight columns. Sums within a warp need no barrier, but make a block
    # at least four rows, which is too much for the registers when rows are long.
    order = (128, 32, 16) if width >= 1024 else (32, 16, 128) if width % 256 == 0 else (16, 32, 128)
    blocks = []
    for lanes in order:
        fewest_rows = 128 // lanes
        if width % lanes == 0 and rows % fewest_rows == 0:
            repeats = 1 if lanes == 128 else max(PIECE_ELEMENTS // (fewest_rows * width), 1)
            blocks.append((math.gcd(rows, fewest_rows << (repeats.bit_length() - 1)), lanes))
    return blocks


def mosaic_gpu_refusal(problem: NormProblem) -> str | None:
    if _blocks(problem):
        return None
    return (
        "needs a width that is a multiple of 128, or of 32 with 4i rows, or of 16 with 8i rows "
        f"(there are {problem.rows} rows of {problem.width})"
    )


def _backward(
    problem: NormBackward, chip: Chip, block_rows: int, lanes: int, stages: int
) -> MosaicGpuTiles | None:
    elements, blocks = block_rows * problem.width, problem.rows // block_rows
    bytes_an_element = stages * sum(dtype.itemsize for dtype in staged_dtypes(problem))
    shared = elements * (bytes_an_element + problem.with_dscale * F32.itemsize) if stages else 0
    programs_a_core = min(chip.fast_memory // (shared + _RESERVED_BYTES), _MOST_PROGRAMS_A_CORE)
    if programs_a_core == 0:
        return None
    # A partial sum costs more bytes than a block, so once every core has work, a program takes eight or more.
    wanted = min(max(problem.groups * blocks // 8, chip.cores), chip.cores * programs_a_core)
    return MosaicGpuTiles(block_rows, lanes, min(max(wanted // problem.groups, 1), blocks), stages)


def mosaic_gpu_candidates(problem: NormForward | NormBackward, chip: Chip) -> list[MosaicGpuTiles]:
    # Beyond the first, only blocks that still fit the registers are worth timing.
    first, *others = _blocks(problem)
    blocks = [first, *(block for block in others if block[0] * problem.width <= RESIDENT_ELEMENTS)]
    if isinstance(problem, NormForward):
        return [MosaicGpuTiles(rows, lanes, problem.rows // rows) for rows, lanes in blocks]
    found = [_backward(problem, chip, *first, stages) for stages in (2, 3, 0)]
    found += [_backward(problem, chip, *block, 2) for block in blocks[1:]]
    return [tiles for tiles in found if tiles is not None]
