"""Tile choices for the Mosaic GPU norm kernels."""

import dataclasses

import numpy as np

from mp_kernels.core.arrays import F32
from mp_kernels.core.chips import KIB, Chip
from mp_kernels.ops.norm.problem import NormBackward, NormForward, NormProblem

# A full chunk gives each lane 32 values. The backward pass holds four such arrays in a lane's 255 registers.
CHUNK_ELEMENTS = 4096
# The forward pass keeps up to 128 values for each lane in registers. It reads larger blocks twice.
_FORWARD_REGISTER_ELEMENTS = 16384
# With three backward programs on an SM, the partial sums at bf16 16384 × 4096 are 3% of the bytes moved.
_MAX_PROGRAMS_PER_SM = 3
# Shared memory that CUDA, the barriers and the row sums take from each program.
_RESERVED_BYTES = 4 * KIB
# Without prefetching, a larger accumulator stays in global memory, so that several programs fit on any SM.
_MAX_SHARED_SUM_BYTES = 32 * KIB


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    """How a norm is divided among programs. Tuning caches store these fields by name.

    Attributes:
        block_rows: The number of rows that a program works on at once.
        lanes: The number of lanes that share a row: 128, or a power of two up to a warp's 32.
        programs: The number of programs for each group. Each backward program writes one partial sum.
        stages: The number of blocks that the backward pass prefetches into shared memory with TMA. With 0,
            it loads straight from global memory.
    """

    block_rows: int
    lanes: int
    programs: int
    stages: int = 0


def fits_registers(problem: NormProblem, tiles: MosaicGpuTiles) -> bool:
    """Whether a block stays in registers between the kernel's passes, instead of being read again."""
    elements = tiles.block_rows * problem.width
    if isinstance(problem, NormForward):
        return elements <= _FORWARD_REGISTER_ELEMENTS
    return not tiles.stages and elements <= CHUNK_ELEMENTS


def accumulates_in_shared_memory(problem: NormBackward, tiles: MosaicGpuTiles) -> bool:
    """Whether a program keeps its partial sums of the parameters' gradients in shared memory."""
    sums = len(problem.parameter_gradients)
    is_small = sums * tiles.block_rows * problem.width * F32.itemsize <= _MAX_SHARED_SUM_BYTES
    # For rows within a warp, Mosaic GPU reads shared memory with `ldmatrix`. That needs 16-byte aligned
    # rows, which the compiler doesn't check.
    is_aligned = tiles.lanes == 128 or problem.width * F32.itemsize % 16 == 0
    return sums > 0 and is_aligned and (tiles.stages > 0 or is_small)


def prefetched_dtypes(problem: NormBackward) -> list[np.dtype]:
    return [dtype for dtype in (problem.x_dtype, problem.dy_dtype, problem.dsum_dtype) if dtype is not None]


def _floor_power_of_two(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def _block_shapes(problem: NormProblem) -> list[tuple[int, int]]:
    """Returns choices of `(block_rows, lanes)`, best first. No block is larger than the array."""
    rows, width = problem.rows, problem.width
    # A lane can load 128 bits if it has eight columns. Sums within a warp need no barrier, but then a block
    # has at least four rows, which is too much for the registers when rows are long.
    preferred = (128, 32, 16) if width >= 1024 else (32, 16, 128) if width % 256 == 0 else (16, 32, 128)
    shapes = []
    for lanes in preferred if width >= 16 else (_floor_power_of_two(width),):
        fewest_rows = 128 // lanes
        if lanes > width or fewest_rows > rows:
            continue
        if lanes == 128:
            shapes.append((1, lanes))
        elif fewest_rows * width <= _FORWARD_REGISTER_ELEMENTS:
            most_rows = _floor_power_of_two(min(max(CHUNK_ELEMENTS // width, 1), rows))
            shapes.append((max(most_rows, fewest_rows), lanes))
    # Lane counts that divide the width come first, because they need no overlapping chunk.
    shapes.sort(key=lambda shape: width % shape[1] != 0)
    # An array of a few short rows can't occupy 128 lanes. Its rows are taken one at a time.
    return shapes or [(1, min(_floor_power_of_two(width), 32))]


def _can_prefetch(problem: NormBackward, chip: Chip, block_rows: int) -> bool:
    """TMA needs Hopper or later and 16-byte aligned rows. Mosaic GPU copies multiples of 128 bytes."""
    row_bytes = problem.width * min(dtype.itemsize for dtype in prefetched_dtypes(problem))
    return chip.capability >= (9, 0) and row_bytes % 16 == 0 and block_rows * row_bytes % 128 == 0


def _backward_tiles(
    problem: NormBackward, chip: Chip, block_rows: int, lanes: int, stages: int
) -> MosaicGpuTiles | None:
    """Returns the tiles with this block shape and this many stages, or None if they can't run on the chip."""
    if stages and not _can_prefetch(problem, chip, block_rows):
        return None
    tiles = MosaicGpuTiles(block_rows, lanes, 1, stages)
    bytes_per_element = stages * sum(dtype.itemsize for dtype in prefetched_dtypes(problem))
    if accumulates_in_shared_memory(problem, tiles):
        bytes_per_element += len(problem.parameter_gradients) * F32.itemsize
    shared_bytes = block_rows * problem.width * bytes_per_element + _RESERVED_BYTES
    # Three programs can have 168 registers a lane. A block in registers takes more with `dsum` or centring.
    needs_more_registers = fits_registers(problem, tiles) and (
        problem.dsum_dtype is not None or problem.centred
    )
    programs_per_sm = min(chip.fast_memory // shared_bytes, _MAX_PROGRAMS_PER_SM - needs_more_registers)
    if programs_per_sm == 0:
        return None
    # A partial sum costs more bytes than a block does. Once every SM has a program, more programs are added
    # only while each still gets eight blocks.
    blocks = problem.rows // block_rows
    programs = min(max(problem.groups * blocks // 8, chip.cores), chip.cores * programs_per_sm)
    return dataclasses.replace(tiles, programs=min(max(programs // problem.groups, 1), blocks))


def mosaic_gpu_candidates(problem: NormForward | NormBackward, chip: Chip) -> list[MosaicGpuTiles]:
    shapes = _block_shapes(problem)
    if isinstance(problem, NormForward):
        return [MosaicGpuTiles(rows, lanes, problem.rows // rows) for rows, lanes in shapes]
    found = [_backward_tiles(problem, chip, *shapes[0], stages) for stages in (2, 3, 0)]
    found += [
        _backward_tiles(problem, chip, *shape, 2) or _backward_tiles(problem, chip, *shape, 0)
        for shape in shapes[1:]
    ]
    return [tiles for tiles in found if tiles is not None]
