"""Tile sizes for the Mosaic TPU matmul."""

import dataclasses

from mp_kernels.backends.mosaic_tpu.geometry import LANES, ROW_TILE, VMEM_MARGIN, block_length, vmem_budget
from mp_kernels.core.arrays import round_up
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.problem import MatmulProblem


@dataclasses.dataclass(frozen=True)
class MosaicTpuTiles:
    block_m: int
    block_n: int
    block_k: int
    piece_m: int  # Rows per dot. Mosaic unrolls the dot, so code size and compile time grow with this.
    vmem_bytes: int


# (m, n) block sizes, best first. `b` is read once per block of rows, so a block of 1024 rows does 1024
# operations per byte. That is above the 560 that a v6e needs to keep its MXU busy, the highest of any TPU.
_RESULT_BLOCKS = ((1024, 512), (512, 512))
_K_BLOCKS = (4096, 2048, 1024, 512)
_MAX_PIECE_ROWS = 512
_MAX_CANDIDATES = 4


def _length(size: int, most: int) -> int:
    """Returns the block length for an axis. An axis that fits in one block needs no mask."""
    return size if size <= most else block_length(size, LANES, most)


def _tiles(problem: MatmulProblem, max_m: int, max_n: int, max_k: int) -> MosaicTpuTiles:
    m, n, k = _length(problem.m, max_m), _length(problem.n, max_n), _length(problem.k, max_k)
    halved = m > _MAX_PIECE_ROWS and m % (2 * LANES) == 0
    if n == 1 and problem.transpose_b:
        # Pallas special-cases a transposed vector, and for bf16 emits code that fails Mosaic's verifier.
        n = LANES
    rows = round_up(m, LANES if problem.transpose_a else ROW_TILE)
    columns, depth = round_up(n, LANES), round_up(k, LANES)
    # Two buffers for each operand, and a copy that the compiler makes when it masks or transposes one.
    operands = 3 * (rows + columns) * depth * problem.dtype.itemsize
    result_bytes = problem.out_dtype.itemsize + problem.with_slope * problem.dtype.itemsize
    # Two buffers for each result, plus f32 values for the product, the accumulator and the activation.
    sums = 1 + (k < problem.k) + (problem.activation is not None)
    results = rows * columns * (2 * result_bytes + 4 * sums)
    return MosaicTpuTiles(m, n, k, m // 2 if halved else m, operands + results + VMEM_MARGIN)


def mosaic_tpu_candidates(problem: MatmulProblem, chip: Chip) -> list[MosaicTpuTiles]:
    """Returns the tile sizes that fit in VMEM, best first.

    A block that spans all of K is preferred, because it needs no accumulator in VMEM.
    """
    whole_k = [_tiles(problem, m, n, problem.k) for m, n in _RESULT_BLOCKS]
    split_k = [_tiles(problem, m, n, k) for m, n in _RESULT_BLOCKS for k in _K_BLOCKS]
    ordered = dict.fromkeys([whole_k[0], *split_k[:2], whole_k[1], *split_k[2:]])
    return [tiles for tiles in ordered if tiles.vmem_bytes <= vmem_budget(chip)][:_MAX_CANDIDATES]
