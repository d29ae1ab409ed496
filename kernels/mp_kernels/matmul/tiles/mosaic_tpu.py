"""Tiles for the Mosaic TPU matmul."""

import dataclasses

from mp_kernels.backend import round_up
from mp_kernels.chips import Chip
from mp_kernels.matmul.problem import MatmulProblem
from mp_kernels.mosaic_tpu_geometry import LANES, ROW_TILE, VMEM_MARGIN, block_length, vmem_budget


@dataclasses.dataclass(frozen=True)
class MosaicTpuTiles:
    block_m: int
    block_n: int
    block_k: int
    piece_m: int  # rows of one product; Mosaic unrolls it, so code size and compile time grow with this
    vmem_bytes: int


# (m, n), best first. `b` is read once for each block of rows, so a block of 1024 rows does 1024 operations
# a byte: above the 560 that a v6e needs to keep its MXU busy, which is the most of any chip.
_RESULT_BLOCKS = ((1024, 512), (512, 512))
_K_BLOCKS = (4096, 2048, 1024, 512)
_MOST_PIECE_ROWS = 512
_MOST_CANDIDATES = 4


def _length(size: int, most: int) -> int:
    """An axis that fits is taken whole, and then needs no mask."""
    return size if size <= most else block_length(size, LANES, most)


def _tiles(problem: MatmulProblem, most_m: int, most_n: int, most_k: int) -> MosaicTpuTiles:
    m, n, k = _length(problem.m, most_m), _length(problem.n, most_n), _length(problem.k, most_k)
    halved = m > _MOST_PIECE_ROWS and m % (2 * LANES) == 0
    if n == 1 and problem.transpose_b:
        n = LANES  # Pallas has a special case for a transposed vector, whose bf16 form doesn't verify
    rows = round_up(m, LANES if problem.transpose_a else ROW_TILE)
    columns, depth = round_up(n, LANES), round_up(k, LANES)
    # Two buffers for each operand, and a copy that the compiler makes when it masks or transposes one.
    operands = 3 * (rows + columns) * depth * problem.dtype.itemsize
    result_bytes = problem.out_dtype.itemsize + problem.with_slope * problem.dtype.itemsize
    # Two buffers for each result, and in f32 the product, its running sum and the epilogue's values.
    sums = 1 + (k < problem.k) + (problem.activation is not None)
    results = rows * columns * (2 * result_bytes + 4 * sums)
    return MosaicTpuTiles(m, n, k, m // 2 if halved else m, operands + results + VMEM_MARGIN)


def mosaic_tpu_candidates(problem: MatmulProblem, chip: Chip) -> list[MosaicTpuTiles]:
    """The whole of K in one block comes first, where it fits: the sum then never passes through VMEM."""
    whole_k = [_tiles(problem, m, n, problem.k) for m, n in _RESULT_BLOCKS]
    split_k = [_tiles(problem, m, n, k) for m, n in _RESULT_BLOCKS for k in _K_BLOCKS]
    ordered = dict.fromkeys([whole_k[0], *split_k[:2], whole_k[1], *split_k[2:]])
    return [tiles for tiles in ordered if tiles.vmem_bytes <= vmem_budget(chip)][:_MOST_CANDIDATES]
