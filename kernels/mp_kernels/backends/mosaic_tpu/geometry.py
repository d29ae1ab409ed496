"""Tile sizes for TPU kernels.

Arrays are tiled at two levels. A block is the tile that one grid step holds in VMEM. A piece is the part of a
block that one loop iteration holds in registers. A block is a whole number of pieces, so it may extend past
the end of the array, and the kernels mask the excess.
"""

from mp_kernels.core.arrays import ceil_div, round_up
from mp_kernels.core.chips import MIB, Chip

LANES = 128
SUBLANES = 8
REGISTER = SUBLANES * LANES  # The number of f32 values in one vector register.
ROW_TILE = 16  # Two bf16 rows are packed into each sublane.
# VMEM reserved for the compiler's own scratch space and register spills.
VMEM_MARGIN = 2 * MIB


def vmem_budget(chip: Chip) -> int:
    """Returns the bytes of VMEM that a kernel may use. XLA needs the rest to prefetch arrays."""
    return min(chip.fast_memory * 3 // 4, 64 * MIB)


def piece_length(size: int, unit: int, most: int) -> int:
    """Returns a multiple of `unit` that is at most `most`, or `size` if the axis is shorter than `unit`."""
    return size if size <= unit else block_length(size, unit, most)


def block_length(size: int, piece: int, most: int, cores: int = 1) -> int:
    """Returns a block length that is a multiple of `piece` and at most `most`.

    The number of blocks is chosen so that the cores can share them equally. A length that divides the axis
    exactly is preferred, unless it would more than double the number of blocks.
    """
    pieces = ceil_div(size, piece)
    fewest = round_up(ceil_div(pieces, max(most // piece, 1)), cores)
    exact = (blocks for blocks in range(fewest, 2 * fewest + 1, cores) if pieces % blocks == 0)
    return piece * ceil_div(pieces, next(exact, fewest))


def piece_shape(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """Returns the widest (rows, columns) shape whose f32 values fill about `registers` registers."""
    values = registers * REGISTER
    width = piece_length(columns, LANES, values // ROW_TILE)
    return piece_length(rows, ROW_TILE, values // round_up(width, LANES)), width
