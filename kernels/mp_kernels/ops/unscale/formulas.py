"""Gradient-statistics arithmetic that is shared by the reference implementation and all kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The sum of squares is computed three times, with the values multiplied by each of these factors. If the
# norm fits in f32, at least one of the sums has neither overflowed nor lost terms to underflow. Because the
# factors are fixed, partial sums from different programs and devices can simply be added.
SHIFTS = (2.0**-70, 1.0, 2.0**80)
_SMALLEST_TRUSTED_SUM = 2.0**-64


def magnitude(values: jax.Array) -> jax.Array:
    """Returns `abs(values)` with NaN replaced by inf, because a maximum can drop a NaN but never an inf."""
    size = jnp.abs(values)
    return jnp.where(size < jnp.inf, size, jnp.full_like(size, jnp.inf))


def scaled_squares(magnitudes: jax.Array) -> list[jax.Array]:
    # The `where` changes no value. It keeps XLA from turning (x c)(x c) into (x x)(c c), which overflows.
    positive = magnitudes > 0
    shifted = [magnitudes if c == 1 else jnp.where(positive, magnitudes * c, magnitudes) for c in SHIFTS]
    return [value * value for value in shifted]


def norm_from_sums(sums: jax.Array) -> jax.Array:
    """Returns the L2 norm, given the three sums of `scaled_squares`."""

    def in_range(down: Any, plain: Any, up: Any) -> jax.Array:
        return jnp.where(sums[1] < _SMALLEST_TRUSTED_SUM, up, jnp.where(sums[1] < jnp.inf, plain, down))

    # Select before taking the square root, whose derivative is infinite at a sum that underflowed to zero.
    return jnp.sqrt(in_range(*sums)) * in_range(*(np.float32(1 / shift) for shift in SHIFTS))


def rounds_to_infinity(dtype: np.dtype) -> float:
    """Returns the smallest value that rounds to infinity in `dtype`: its maximum plus half an ulp."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (int(np.log2(float(info.max))) - info.nmant - 1)
