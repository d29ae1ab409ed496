"""The arithmetic that the reference and every kernel share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Squares are summed three times over, with the values shifted down, left alone and shifted up. For every
# norm that fits f32 one of the three sums has neither overflowed nor lost its terms to underflow, and sums
# from different programs and devices can simply be added.
SHIFTS = (2.0**-70, 1.0, 2.0**80)
_SMALLEST_TRUSTED_SUM = 2.0**-64


def magnitude(values: jax.Array) -> jax.Array:
    """`abs`, with inf for NaN: a maximum can drop a NaN, but never an inf."""
    size = jnp.abs(values)
    return jnp.where(size < jnp.inf, size, jnp.full_like(size, jnp.inf))


def scaled_squares(magnitudes: jax.Array) -> list[jax.Array]:
    # The `where` changes no value. It keeps XLA from turning (x c)(x c) into (x x)(c c), which overflows.
    positive = magnitudes > 0
    shifted = [magnitudes if c == 1 else jnp.where(positive, magnitudes * c, magnitudes) for c in SHIFTS]
    return [value * value for value in shifted]


def norm_from_sums(sums: jax.Array) -> jax.Array:
    """The L2 norm, from the three sums of `scaled_squares`."""

    def in_range(down: Any, plain: Any, up: Any) -> jax.Array:
        return jnp.where(sums[1] < _SMALLEST_TRUSTED_SUM, up, jnp.where(sums[1] < jnp.inf, plain, down))

    # Chosen before the root is taken, whose derivative at a sum that underflowed is infinite.
    return jnp.sqrt(in_range(*sums)) * in_range(*(np.float32(1 / shift) for shift in SHIFTS))


def rounds_to_infinity(dtype: np.dtype) -> float:
    """The dtype's largest number, plus half of the gap below it."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (int(np.log2(float(info.max))) - info.nmant - 1)
