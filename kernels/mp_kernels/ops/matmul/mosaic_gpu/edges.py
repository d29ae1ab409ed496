"""What the matmul kernels do where a block holds rows of more than one group.

Mosaic GPU has no masked loads or stores, and its asynchronous copies move whole tiles of eight rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import WARPGROUP, Block, divide, load, store
from mp_kernels.ops.matmul.mosaic_gpu.work import Span, Tile

_CLEARED_ROWS = 16
_VECTOR_BYTES = 16


def clear_other_rows(blocks: Sequence[Any], own: Span) -> None:
    """Writes zeros over the rows that are outside `own`, in both operands' blocks in shared memory.

    Clearing one operand is not enough, because zero times another group's NaN or infinity is NaN.
    """

    @pl.loop(0, blocks[0].shape[0] // _CLEARED_ROWS)
    def clear_piece(index: jax.Array) -> None:
        top = index * _CLEARED_ROWS

        @pl.when((top < own.first) | (top + _CLEARED_ROWS > own.end))
        def clear() -> None:
            for block in blocks:
                piece = block.at[pl.ds(top, _CLEARED_ROWS)]
                layout = Block(_CLEARED_ROWS, piece.shape[1], lanes=8).layout
                row = plgpu.broadcasted_iota(jnp.int32, piece.shape, 0, layout=layout)
                is_own = (row >= own.first - top) & (row < own.end - top)
                store(piece, lax.select(is_own, load(piece, layout), jnp.zeros(piece.shape, block.dtype)))


def store_own_rows(
    tile: Tile,
    top: jax.Array,
    columns: Any,
    values: jax.Array,
    buffer: Any,
    target: Any,
    store_all: Callable[[jax.Array], None],
) -> None:
    """Writes those rows of `values` that are the tile's own. If that is all of them, `store_all` does it.

    `values` belongs at row `top` and at these columns of the result `target`. `buffer` has its shape, and is
    in shared memory that only this warpgroup uses.
    """
    if tile.written is None:
        store_all(values)
        return
    values = lax.select(jnp.broadcast_to(tile.is_zero, values.shape), jnp.zeros_like(values), values)
    own = tile.written.within(top, len(values))
    pl.when(own.fills(len(values)))(lambda: store_all(values))

    @pl.when((own.first < own.end) & (own.end - own.first < len(values)))
    def store_some() -> None:
        store(buffer, values)
        _copy_rows(buffer, own, lambda first, count: target.at[0, pl.ds(top + first, count), columns])


def _copy_rows(buffer: Any, own: Span, destination: Callable[[jax.Array, int], Any]) -> None:
    """Copies rows in the tallest pieces that fit. The last one is moved back, so it may repeat some rows."""
    count, (too_many, columns) = own.end - own.first, buffer.shape
    # A strided layout also keeps Mosaic GPU from swizzling the buffer. If it did, it would misread any piece
    # whose first row is not a multiple of 8.
    vectors = {
        WARPGROUP * vector // columns: vector for vector in (_VECTOR_BYTES // buffer.dtype.itemsize, 2)
    }
    layouts = {
        height: plgpu.Layout.WG_STRIDED((height, columns), vec_size=vector)
        for height, vector in vectors.items()
        if height < too_many
    }
    for height, layout in (layouts | {1: Block(1, columns, lanes=columns // 2).layout}).items():

        def copy_piece(index: jax.Array, height: int = height, layout: Any = layout) -> None:
            first = jnp.minimum(own.first + index * height, own.end - height)
            store(destination(first, height), load(buffer.at[pl.ds(first, height)], layout))

        pieces = divide(count + (height - 1), height)[0]
        pl.loop(0, jnp.where((height <= count) & (count < too_many), pieces, 0))(copy_piece)
        too_many = height
