"""Compares a half-precision result with its f32 counterparts, and keeps a few numbers."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from mp_core.casting.equations import F32

Kind = Literal["overflow", "underflow", "error"]

# A relative error above this is a finding. Rounding once to bf16 gives 0.002.
LARGE_ERROR = 0.1
# It is a finding if fp8 turns a larger share of an operand's elements into zero.
_MOST_FLUSHED = 0.5
# Masks use -1e9 or less, and are meant to act like -inf. This is that value rounded to bf16.
_HIGHEST_MASK = -998244352.0


class Statistics(NamedTuple):
    """All but the last three describe the unrounded result, without its infinities and masks."""

    largest: float
    smallest: float  # The smallest magnitude that is not zero.
    rms: float
    overflowed: bool  # Some element is not finite in half precision, and is finite in f32.
    lost: float  # The relative error from elements below the smallest normal number.
    error: float  # The relative error of everything since the last product.

    @property
    def kind(self) -> Kind | None:
        if self.overflowed:
            return "overflow"
        return "underflow" if self.lost > LARGE_ERROR else "error" if self.error > LARGE_ERROR else None


def compare(half: jax.Array, unrounded: jax.Array, exact: jax.Array, operands: list[Any]) -> Statistics:
    """`unrounded` is the f32 result on the same operands, and `exact` that on operands that were not rounded.

    `operands` are those of an addition, among which there may be a mask.
    """
    return Statistics(*(value.item() for value in jax.device_get(_compare(half, unrounded, exact, operands))))


@jax.jit
def _compare(half: jax.Array, unrounded: jax.Array, exact: jax.Array, operands: list[Any]) -> tuple[Any, ...]:
    info, half = jnp.finfo(half.dtype), half.astype(F32)
    is_mask = unrounded <= _HIGHEST_MASK
    for operand in operands:
        is_mask |= operand.astype(F32) == float(info.min)
    is_value = jnp.isfinite(unrounded) & ~is_mask
    size = jnp.where(is_value, jnp.abs(unrounded), 0)
    counts = is_value & jnp.isfinite(half) & jnp.isfinite(exact)

    def norm(values: jax.Array, unit: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(jnp.where(counts, values, 0) / unit)))

    # Dividing by the largest magnitude keeps the squares within the range of f32.
    largest = size.max(initial=0)
    unit = jnp.maximum(jnp.maximum(largest, jnp.where(counts, jnp.abs(exact), 0).max(initial=0)), 1e-37)
    own = norm(unrounded, unit)
    # In a fully masked row, the -inf of a mask turns into a NaN that f32 does not have.
    overflowed = (is_value & ~jnp.isfinite(half)) | (jnp.isnan(half) & jnp.isfinite(exact))
    return (
        largest,
        jnp.where(size > 0, size, jnp.inf).min(initial=jnp.inf),
        own * unit / max(half.size, 1) ** 0.5,
        overflowed.any(),
        norm(jnp.where(size < float(info.tiny), half - unrounded, 0), unit) / jnp.maximum(own, 1e-30),
        norm(half - exact, unit) / jnp.maximum(jnp.maximum(norm(exact, unit), own), 1e-30),
    )


def compare_scaled(rounded: jax.Array, operand: jax.Array) -> Statistics:
    """Checks an fp8 operand. It cannot overflow, but a few outliers can leave no range for the rest."""
    largest, flushed = (value.item() for value in _flushed(rounded, operand))
    return Statistics(largest, largest, largest, False, flushed if flushed > _MOST_FLUSHED else 0.0, 0.0)


@jax.jit
def _flushed(rounded: jax.Array, operand: jax.Array) -> tuple[jax.Array, jax.Array]:
    nonzero = operand != 0
    return largest_finite(operand.astype(F32)), (nonzero & (rounded == 0)).sum() / jnp.maximum(
        nonzero.sum(), 1
    )


@jax.jit
def largest_finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x) & (x > _HIGHEST_MASK), jnp.abs(x), 0).max(initial=0)
