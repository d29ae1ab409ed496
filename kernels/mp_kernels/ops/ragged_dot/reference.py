"""The grouped product in jnp, as one batched product of tiles that each hold rows of a single group.

A tile is as high as the average group. Whatever the sizes and the number of groups, the tiles then have at
most about twice as many rows as the operand. Rows of other groups are replaced and never multiplied by zero,
so that a NaN stays in its group.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.arrays import ceil_div
from mp_kernels.core.labels import Axes
from mp_kernels.ops.ragged_dot import groups

# The height of a tile if the number of rows or of groups is not known.
_SYMBOLIC_HEIGHT = 128

# A dense product: given the factors, the labels of both and of the result, and the result's dtype.
Multiply = Callable[[jax.Array, jax.Array, tuple[Axes, Axes, Axes], np.dtype], jax.Array]


def product(
    multiply: Multiply, x: jax.Array, w: jax.Array, ends: jax.Array, transposed: bool, dtype: np.dtype
) -> jax.Array:
    """Multiplies each group of `x[m, k]` with its matrix in `w[g, k, n]`, or `w[g, n, k]` if transposed."""
    tiles, rows = _tiles(ends, x.shape[0])
    labels = tuple("tmk"), tuple("tnk" if transposed else "tkn"), tuple("tmn")
    y = multiply(_take(x, rows), w[tiles.group], labels, dtype)
    tile = groups.owners(tiles.end, x.shape[0])
    # A row that is in no group has no tile, which puts its place beyond the end.
    place = tile * rows.shape[1] + jnp.arange(x.shape[0], dtype=jnp.int32) - _take(tiles.first, tile)
    return _take(y.reshape(-1, y.shape[-1]), place)


def sums(multiply: Multiply, x: jax.Array, y: jax.Array, ends: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x[m, k].T @ y[m, n]` over the rows of each group, as `[g, k, n]`."""
    tiles, rows = _tiles(ends, x.shape[0])
    parts = multiply(_take(x, rows), _take(y, rows), (tuple("tmk"), tuple("tmn"), tuple("tkn")), dtype)
    return jax.ops.segment_sum(parts, tiles.group, ends.shape[0], indices_are_sorted=True)


def _tiles(ends: jax.Array, count: int) -> tuple[groups.RowTiles, jax.Array]:
    """The tiles, and the index of each of their rows. A row that only pads its tile has the index `count`."""
    is_symbolic = jax.export.is_symbolic_dim(count + ends.shape[0])
    height = _SYMBOLIC_HEIGHT if is_symbolic else ceil_div(count, len(ends))
    tiles = groups.row_tiles(ends, count, height)
    rows = tiles.first[:, None] + jnp.arange(height, dtype=jnp.int32)[None]
    return tiles, jnp.where(rows < tiles.end[:, None], rows, count)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)
