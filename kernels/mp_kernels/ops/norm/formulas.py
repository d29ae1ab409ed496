"""Arithmetic that is shared by the reference implementation and all kernels.

LayerNorm centres a row with two sums. The first gives the mean, but rounded: at 10,000 an f32 mean is off by
up to 0.0005, and that would shift every result. The second sum, `excess`, adds up `x - mean` and so measures
that error. `centred` then subtracts both.
"""

import jax
import jax.numpy as jnp


def inverse_rms(sum_of_squares: jax.Array, width: int, eps: float) -> jax.Array:
    """Returns `rsqrt(mean square + eps)`, or NaN if the sum overflowed, because 0 would hide the overflow."""
    inv_rms = jax.lax.rsqrt(sum_of_squares * (1 / width) + eps)
    return jnp.where(sum_of_squares < jnp.inf, inv_rms, jnp.full_like(inv_rms, jnp.nan))


def mean_terms(x: jax.Array, width: int) -> jax.Array:
    """Returns the values whose sum along a row is its mean.

    Dividing after the sum would let a compiler merge that step into `x - mean` as a fused multiply-add in
    some places and not in others. `excess` would then correct a different mean than the one subtracted.
    """
    return x * (1 / width)


def centred(x: jax.Array, mean: jax.Array, excess: jax.Array, width: int) -> jax.Array:
    """Returns `x - mean - excess / width`, in a form that is exactly 0 for a constant row."""
    return ((x - mean) * width - excess) * (1 / width)
