"""The pytree ops for one leaf, in jnp. Under `vmap`, a leaf has the axes of `inv_scale` before its own."""

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.arrays import F16, F32, widened
from mp_kernels.ops.unscale import formulas


def unscale(leaf: jax.Array, inv_scale: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The unscaled leaf, and whether it is finite."""
    values = _unscaled(leaf, inv_scale)
    if jnp.finfo(dtype).max < jnp.finfo(values.dtype).max:
        # This is checked before the cast, because XLA may remove a cast down that is followed by one up.
        finite = jnp.abs(values) < formulas.rounds_to_infinity(dtype)
    else:
        finite = jnp.isfinite(values)
    return values.astype(dtype), finite.all(_own_axes(leaf, inv_scale))


def stats(leaf: jax.Array, inv_scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest magnitude, the three sums of squares, and whether the unscaled leaf is finite."""
    values, axes = _unscaled(leaf, inv_scale), _own_axes(leaf, inv_scale)
    magnitudes = jnp.abs(values)
    sums = [square.sum(axes) for square in formulas.scaled_squares(magnitudes.astype(F32))]
    # A maximum can drop a NaN, but a sum can't.
    peak = jnp.where(jnp.isnan(sums[0]), jnp.inf, magnitudes.max(axes, initial=0))
    # A complex number's magnitude can overflow while both of its parts are finite.
    finite = jnp.isfinite(values).all(axes) if jnp.iscomplexobj(values) else peak < jnp.inf
    return peak, jnp.stack(sums, -1), finite


def stats_on_cpu(leaf: jax.Array, inv_scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Like `stats`, with two reductions in place of four, because XLA's CPU backend makes a pass for each."""
    if widened(leaf.dtype) != F32:
        return stats(leaf, inv_scale)
    axes, factor = _own_axes(leaf, inv_scale), jnp.abs(inv_scale)
    wide = leaf.astype(F32)
    largest = jnp.abs(wide).max(axes, initial=0)
    # After division by the largest value, no square overflows. Squares of f16 values fit f32 anyway.
    unit = jnp.ones_like(largest) if leaf.dtype == F16 else jnp.clip(largest, 2.0**-100, 2.0**100)
    squares = jnp.square(_unscaled(wide, 1 / unit)).sum(axes)
    peak = formulas.magnitude(jnp.where(jnp.isnan(squares), jnp.inf, largest * factor))
    norm = jnp.sqrt(squares) * (unit * factor)
    return peak, jnp.stack(formulas.scaled_squares(norm), -1), peak < jnp.inf


def is_finite(leaf: jax.Array, inv_scale: jax.Array) -> jax.Array:
    return jnp.isfinite(leaf).all(_own_axes(leaf, inv_scale))


def _unscaled(leaf: jax.Array, inv_scale: jax.Array) -> jax.Array:
    wide = leaf.astype(widened(leaf.dtype))
    return wide * jax.lax.expand_dims(inv_scale, _own_axes(leaf, inv_scale)).astype(wide.dtype)


def _own_axes(leaf: jax.Array, inv_scale: jax.Array) -> tuple[int, ...]:
    return tuple(range(inv_scale.ndim, leaf.ndim))
