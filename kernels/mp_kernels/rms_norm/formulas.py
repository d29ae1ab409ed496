"""The arithmetic that the reference and every kernel share."""

import jax
import jax.numpy as jnp


def inverse_rms(sum_of_squares: jax.Array, width: int, eps: float) -> jax.Array:
    """`rsqrt(mean square + eps)`; NaN where the squares overflowed, since 0 would pass for a result."""
    inv_rms = jax.lax.rsqrt(sum_of_squares * (1 / width) + eps)
    return jnp.where(sum_of_squares < jnp.inf, inv_rms, jnp.full_like(inv_rms, jnp.nan))
