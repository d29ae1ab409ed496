"""How an array is cut up for a TPU: into blocks, which fit VMEM, and those into pieces, which fit registers.

A block is a whole number of pieces, so it may overhang the array; the kernels mask what hangs over.
"""

from mp_kernels.backend import ceil_div, round_up
from mp_kernels.chips import MIB, Chip

LANES = 128
SUBLANES = 8
REGISTER = SUBLANES * LANES  # f32 values
ROW_TILE = 16  # two bf16 rows share a sublane
# For the compiler's own scratch space and spills.
VMEM_MARGIN = 2 * MIB


def vmem_budget(chip: Chip) -> int:
    """What a kernel's buffers may take. XLA keeps the rest, for the arrays that it prefetches."""
    return min(chip.fast_memory * 3 // 4, 64 * MIB)


def piece_length(size: int, unit: int, most: int) -> int:
    """A multiple of `unit`, up to `most`; or all of an axis that is shorter than a unit."""
    return size if size <= unit else block_length(size, unit, most)


def block_length(size: int, piece: int, most: int, cores: int = 1) -> int:
    """Whole pieces, up to `most`, in blocks that the cores can share equally; a divisor if a good one is."""
    pieces = ceil_div(size, piece)
    fewest = round_up(ceil_div(pieces, max(most // piece, 1)), cores)
    exact = (blocks for blocks in range(fewest, 2 * fewest + 1, cores) if pieces % blocks == 0)
    return piece * ceil_div(pieces, next(exact, fewest))


def piece_shape(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """A piece of about so many f32 registers, as wide as it can be."""
    values = registers * REGISTER
    width = piece_length(columns, LANES, values // ROW_TILE)
    return piece_length(rows, ROW_TILE, values // round_up(width, LANES)), width
