"""Stochastic rounding is unbiased over a dtype's whole range, and its random bits are independent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mp_core.optax.rounding import random_bits, round_stochastically, round_to_nearest, step_key

HALVES = [jnp.bfloat16, jnp.float16]
stochastic = jax.jit(round_stochastically, static_argnums=1)
nearest = jax.jit(round_to_nearest, static_argnums=1)


def positive_values(dtype):
    """Every finite value of the dtype from zero up, in float64."""
    largest = np.array(jnp.finfo(dtype).max, dtype).view(np.uint16)
    return np.arange(largest + 1, dtype=np.uint16).view(dtype).astype(np.float64)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", HALVES)
def test_the_expectation_is_exact_between_every_pair_of_neighbours(dtype, sign):
    # Evenly spaced bits stand for the uniform distribution, so the mean has no sampling error.
    values = sign * positive_values(dtype)
    lower, upper = values[:-1, None], values[1:, None]
    x = lower + (upper - lower) * (np.arange(len(lower))[:, None] % 16) / 16
    bits = np.arange(16, dtype=np.uint32)[None] << 28
    rounded = np.asarray(stochastic(np.tile(x.astype(np.float32), 16), dtype, bits), np.float64)
    assert np.all((rounded == lower) | (rounded == upper))
    np.testing.assert_array_equal(rounded.mean(axis=1, keepdims=True), x)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_tiny_fraction_of_the_smallest_subnormal_is_not_lost(dtype):
    x = float(jnp.finfo(dtype).smallest_subnormal) / 2**16
    rounded = stochastic(np.full(2**16, x, np.float32), dtype, np.arange(2**16, dtype=np.uint32) << 16)
    assert np.asarray(rounded, np.float64).mean() == x


@pytest.mark.parametrize("dtype", HALVES)
def test_the_top_of_the_range(dtype):
    second, largest = positive_values(dtype)[-2:]
    above = largest + 0.99 * (largest - second)
    x = np.float32([largest, above, -above, np.inf, -np.inf, np.nan, 0])
    # A NaN whose bits would carry into the sign if they were rounded.
    x[-1:].view(np.uint32)[0] = 0x7FFFFFFF
    expected = [largest, largest, -largest, np.inf, -np.inf, np.nan, np.nan]
    for bits in (0, 2**32 - 1):
        np.testing.assert_array_equal(stochastic(x, dtype, np.uint32(bits)), expected)
    np.testing.assert_array_equal(nearest(x, dtype), expected)


def test_a_value_with_no_finite_neighbour_overflows():
    assert stochastic(np.float32([65536, -1e30]), jnp.float16, np.uint32(0)).tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize("dtype", HALVES)
def test_round_to_nearest_matches_a_cast(dtype):
    values = positive_values(dtype)
    x = (values[:-1, None] + np.diff(values)[:, None] * [0, 0.49, 0.5, 0.51]).astype(np.float32)
    x = np.stack([x, -x])
    np.testing.assert_array_equal(nearest(x, dtype), x.astype(dtype).astype(np.float32))


def test_bits_are_uniform_and_uncorrelated_across_seeds_steps_streams_and_positions():
    @jax.jit
    def draw(seed, step):
        return jnp.stack([random_bits(step_key(seed, step), stream, (256, 256)) for stream in range(3)])

    samples = np.concatenate([draw(seed, step) for seed in (0, 1) for step in (0, 1, 2)]) / 2**32
    shifted = [np.roll(samples[:1], 1, axis) for axis in (1, 2)]
    samples = np.concatenate([samples, *shifted]).reshape(-1, 256 * 256)
    standard_error = 1 / 256
    assert np.abs(samples.mean(axis=1) - 0.5).max() < 4.5 * standard_error / np.sqrt(12)
    assert np.abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 4.5 * standard_error
