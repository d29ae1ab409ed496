"""Rounds float32 values to the values of a half-precision dtype, stochastically or to the nearest.

The results are still float32, so casting them to the dtype is exact. The rounding itself cannot be a cast,
because XLA is allowed to remove a cast to half precision that is followed by a cast back.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

_F32_EXPONENT_MASK = np.uint32(0x7F800000)
_BITS_OF_ONE = np.uint32(0x3F800000)
_BF16_MASK = np.uint32(0xFFFF0000)


def step_key(seed: ArrayLike, step: ArrayLike) -> jax.Array:
    """Returns the uint32 key from which all of one step's random bits are made."""
    return _hash(_hash(jnp.asarray(seed, jnp.uint32)) + jnp.asarray(step, jnp.uint32))


def random_bits(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Returns a uint32 array that depends only on `key`, `stream` and each element's position.

    Under `jit`, the bits are therefore the same however the array is sharded. `jax.random.bits` has that
    property too, but this hash takes a fraction of Threefry's operations, and XLA fuses it on every platform.
    """
    position = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        position += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    (stream_key,) = np.random.SeedSequence(stream).generate_state(1)
    return _hash(_hash(position ^ key) ^ stream_key)


def round_stochastically(x: jax.Array, dtype: DTypeLike, bits: jax.Array) -> jax.Array:
    """Rounds each element to one of its two neighbours in `dtype`, so that its expected value is unchanged.

    A value whose upper neighbour is infinite becomes the largest finite value, since any chance of infinity
    would make the expectation infinite. Only a value that has no finite neighbour overflows.
    """
    if dtype == jnp.bfloat16:
        # bfloat16 is the upper half of float32. Random bits added to the lower half carry into the upper half
        # with the right probability, for subnormals too.
        rounded = _from_bits((_to_bits(x) + (bits >> 16)) & _BF16_MASK)
    else:
        spacing, inverse = _spacing(x, dtype)
        steps = jnp.abs(x) * inverse
        below = jnp.floor(steps)
        uniform = (bits >> 8).astype(jnp.float32) * 2.0**-24
        rounded = jnp.copysign(jnp.where(uniform < steps - below, below + 1, below) * spacing, x)
    return _limit_range(x, rounded, dtype)


def round_to_nearest(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to the nearest value of `dtype`, with ties to even. It overflows like `round_stochastically`."""
    if dtype == jnp.bfloat16:
        bits = _to_bits(x)
        rounded = _from_bits((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & _BF16_MASK)
    else:
        spacing, inverse = _spacing(x, dtype)
        rounded = jnp.round(x * inverse) * spacing
    return _limit_range(x, rounded, dtype)


def _spacing(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Returns the distance between the values of `dtype` around `x`, and its reciprocal."""
    info = jnp.finfo(dtype)
    power_of_two = _from_bits(_to_bits(x) & _F32_EXPONENT_MASK)
    # Subnormals have the same spacing as the smallest normal numbers.
    spacing = jnp.maximum(power_of_two, float(info.tiny)) * float(info.eps)
    # Negating the exponent is exact, which division on a GPU or TPU need not be.
    return spacing, _from_bits(2 * _BITS_OF_ONE - _to_bits(spacing))


def _limit_range(x: jax.Array, rounded: jax.Array, dtype: DTypeLike) -> jax.Array:
    info = jnp.finfo(dtype)
    largest = float(info.max)
    overflow = math.inf if dtype == jnp.bfloat16 else 2.0**info.maxexp
    # Multiplying by inf keeps the sign, and keeps a NaN.
    out_of_range = jnp.where(jnp.abs(x) < overflow, jnp.copysign(np.float32(largest), x), x * math.inf)
    return jnp.where(jnp.abs(x) <= largest, rounded, out_of_range)


def _hash(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
