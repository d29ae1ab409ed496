"""The grouped product on a CPU: a loop over the tiles that hold rows.

Unlike the batched product in `reference`, it keeps no copy of the matrices, and skips empty groups.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core.arrays import ceil_div
from mp_kernels.ops.ragged_dot import groups
from mp_kernels.ops.ragged_dot.reference import Multiply

# Each tile copies its matrix out of the stack, so low tiles cost copies, and high ones multiply more padding.
_LEAST_HEIGHT, _MOST_HEIGHT = 16, 256


def product(
    multiply: Multiply, x: jax.Array, w: jax.Array, ends: jax.Array, transposed: bool, dtype: np.dtype
) -> jax.Array:
    """As `reference.product`."""
    labels = tuple("mk"), tuple("nk" if transposed else "kn"), tuple("mn")

    def write(y: jax.Array, group: jax.Array, top: jax.Array, is_own: jax.Array) -> jax.Array:
        new = multiply(lax.dynamic_slice_in_dim(x, top, len(is_own)), w[group], labels, dtype)
        old = lax.dynamic_slice_in_dim(y, top, len(is_own))
        return lax.dynamic_update_slice_in_dim(y, jnp.where(is_own, new, old), top, 0)

    return _over_tiles(write, jnp.zeros((len(x), w.shape[1 if transposed else 2]), dtype), ends, len(x))


def sums(multiply: Multiply, x: jax.Array, y: jax.Array, ends: jax.Array, dtype: np.dtype) -> jax.Array:
    """As `reference.sums`."""

    def add(total: jax.Array, group: jax.Array, top: jax.Array, is_own: jax.Array) -> jax.Array:
        left, right = (lax.dynamic_slice_in_dim(factor, top, len(is_own)) for factor in (x, y))
        left, right = (jnp.where(is_own, rows, jnp.zeros_like(rows)) for rows in (left, right))
        part = multiply(left, right, (tuple("mk"), tuple("mn"), tuple("kn")), dtype)
        return lax.dynamic_update_index_in_dim(total, total[group] + part, group, 0)

    return _over_tiles(add, jnp.zeros((len(ends), x.shape[1], y.shape[1]), dtype), ends, len(x))


def _over_tiles(step: Callable[..., jax.Array], result: jax.Array, ends: jax.Array, rows: int) -> jax.Array:
    """Calls `step(result, group, top, is_own)` for blocks that start at row `top` and lie within the rows."""
    height = min(max(ceil_div(rows, len(ends)), _LEAST_HEIGHT), _MOST_HEIGHT, rows)
    tiles = groups.row_tiles(ends, rows, height)

    def body(i: jax.Array, result: jax.Array) -> jax.Array:
        top = jnp.minimum(tiles.first[i], rows - height)
        block = top + jnp.arange(height, dtype=jnp.int32)[:, None]
        return step(result, tiles.group[i], top, groups.is_between(block, tiles.first[i], tiles.end[i]))

    return lax.fori_loop(jnp.int32(0), tiles.used, body, result)
