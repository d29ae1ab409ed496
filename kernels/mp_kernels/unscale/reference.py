"""One leaf's share of the tree ops, in jnp. A leaf has `inv_scale`'s axes (from `vmap`) before its own."""

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.backend import F32, widened
from mp_kernels.unscale import formulas


def unscale(leaf: jax.Array, inv_scale: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The unscaled leaf, and whether it is finite."""
    values = _unscaled(leaf, inv_scale)
    if jnp.finfo(dtype).max < jnp.finfo(values.dtype).max:
        # Judged before the cast, because XLA is allowed to drop a cast down that is followed by one up.
        finite = jnp.abs(values) < formulas.rounds_to_infinity(dtype)
    else:
        finite = jnp.isfinite(values)
    return values.astype(dtype), finite.all(_own_axes(leaf, inv_scale))


def stats(leaf: jax.Array, inv_scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest magnitude, the three sums of squares, and whether the unscaled leaf is finite."""
    values, axes = _unscaled(leaf, inv_scale), _own_axes(leaf, inv_scale)
    magnitudes = formulas.magnitude(values)
    peak = magnitudes.max(axes, initial=0)
    sums = jnp.stack([square.sum(axes) for square in formulas.scaled_squares(magnitudes.astype(F32))], -1)
    # A complex number's magnitude can overflow while both of its parts are finite.
    return peak, sums, jnp.isfinite(values).all(axes) if jnp.iscomplexobj(values) else peak < jnp.inf


def is_finite(leaf: jax.Array, inv_scale: jax.Array) -> jax.Array:
    return jnp.isfinite(leaf).all(_own_axes(leaf, inv_scale))


def _unscaled(leaf: jax.Array, inv_scale: jax.Array) -> jax.Array:
    wide = leaf.astype(widened(leaf.dtype))
    return wide * jax.lax.expand_dims(inv_scale, _own_axes(leaf, inv_scale)).astype(wide.dtype)


def _own_axes(leaf: jax.Array, inv_scale: jax.Array) -> tuple[int, ...]:
    return tuple(range(inv_scale.ndim, leaf.ndim))
