"""Turns group sizes, which are run-time values, into ranges of rows that are always within bounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class RowTiles(NamedTuple):
    """Tile `i` holds the rows from `first[i]` up to `end[i]`, which all belong to `group[i]`.

    The arrays are as long as the worst sizes need. Only the first `used` tiles hold any rows.
    """

    group: jax.Array
    first: jax.Array
    end: jax.Array
    used: jax.Array


def ends_of(sizes: jax.Array, rows: int) -> jax.Array:
    """The row at which each group ends. A negative size counts as zero, and no group passes the last row."""
    sizes = jnp.clip(sizes, 0, min(jnp.iinfo(sizes.dtype).max, 2**31 - 1)).astype(jnp.int32)
    last = jnp.asarray(rows, jnp.int32)
    sizes = jnp.minimum(sizes, last)
    if not jax.export.is_symbolic_dim(most := sizes.shape[-1] * rows) and most < 2**31:
        return jnp.minimum(jnp.cumsum(sizes, -1, dtype=jnp.int32), last)
    # The sum could wrap around, and then rows would belong to two groups. Unsigned, it passes the last row
    # before it wraps, and the running maximum keeps it there.
    ends = jnp.minimum(jnp.cumsum(sizes.astype(jnp.uint32), -1, dtype=jnp.uint32), last.astype(jnp.uint32))
    return lax.cummax(ends.astype(jnp.int32), sizes.ndim - 1)


def starts_of(ends: jax.Array) -> jax.Array:
    return jnp.pad(ends[:-1], (1, 0))


def owners(ends: jax.Array, count: int) -> jax.Array:
    """For each position below `count`, the index of the range that holds it, or past them all `len(ends)`."""
    positions = lax.broadcasted_iota(jnp.int32, (*ends.shape[:-1], count, 1), ends.ndim - 1)
    return (ends[..., None, :] <= positions).sum(-1, dtype=jnp.int32)


def most_tiles(rows: int, groups: int, height: int, alignment: int = 1) -> int:
    """The number of tiles that `row_tiles` needs for the worst sizes."""
    if jax.export.is_symbolic_dim(rows + groups):
        return (rows + groups * (height + alignment)) // height
    return min(rows, (rows + min(groups, rows) * (height + alignment - 2)) // height)


def row_tiles(ends: jax.Array, rows: int, height: int, alignment: int = 1) -> RowTiles:
    """Cuts each group every `height` rows, counting from the last multiple of `alignment` at its start."""
    starts = starts_of(ends)
    origins = starts - starts % alignment
    counts = jnp.where(ends > starts, (ends - origins + height - 1) // height, 0)
    totals = jnp.cumsum(counts, dtype=jnp.int32)
    tiles = most_tiles(rows, ends.shape[0], height, alignment)
    group = jnp.minimum(owners(totals, tiles), ends.shape[0] - 1)
    top = origins[group] + (jnp.arange(tiles, dtype=jnp.int32) - (totals - counts)[group]) * height
    first, end = (jnp.clip(row, starts[group], ends[group]) for row in (top, top + height))
    return RowTiles(group, first, end, totals[-1])


def is_between(rows: jax.Array, first: Any, end: Any) -> jax.Array:
    return (first <= rows) & (rows < end)
