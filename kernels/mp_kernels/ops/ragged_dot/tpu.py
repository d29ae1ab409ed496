"""The grouped product on a TPU, where XLA has one of its own.

XLA does not say what it writes for rows that are in no group, or for an empty group's sum, so those are
replaced with zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.ops.ragged_dot import groups

_SUM_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def product(
    precision: Any, x: jax.Array, w: jax.Array, ends: jax.Array, transposed: bool, dtype: np.dtype
) -> jax.Array:
    """As `reference.product`."""
    numbers = lax.RaggedDotDimensionNumbers((((1,), (2 if transposed else 1,)), ((), ())), (0,), (0,))
    y = lax.ragged_dot_general(x, w, ends - groups.starts_of(ends), numbers, precision, dtype)
    return jnp.where(jnp.arange(x.shape[0], dtype=jnp.int32)[:, None] < ends[-1], y, jnp.zeros_like(y))


def sums(precision: Any, x: jax.Array, y: jax.Array, ends: jax.Array, dtype: np.dtype) -> jax.Array:
    """As `reference.sums`."""
    sizes = ends - groups.starts_of(ends)
    total = lax.ragged_dot_general(x, y, sizes, _SUM_OVER_ROWS, precision, dtype)
    return jnp.where(sizes[:, None, None] > 0, total, jnp.zeros_like(total))
