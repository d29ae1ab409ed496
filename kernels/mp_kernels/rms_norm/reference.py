"""The norm and its derivatives in jnp. `multiplier` is the scale plus its offset, broadcast against `x`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.rms_norm.formulas import inverse_rms


def rounded_sum(x: jax.Array, residual: jax.Array, wide: np.dtype) -> tuple[jax.Array, jax.Array]:
    """`x + residual`, rounded to the residual's dtype; and that rounded sum in `wide`."""
    total = (x.astype(wide) + residual.astype(wide)).astype(residual.dtype)
    if total.dtype == wide:
        return total, total
    # XLA is allowed to drop a cast down and up again, but not this.
    return total, jax.lax.reduce_precision(
        total.astype(wide), jnp.finfo(wide).nexp, jnp.finfo(total.dtype).nmant
    )


def forward(x: jax.Array, multiplier: jax.Array | None, eps: float, platform: str | None = None) -> jax.Array:
    """XLA makes one pass of a norm only if the sum of squares has a single use, and `inverse_rms` has two.

    So where the platform is known, an overflow is turned into NaN in a way that its compiler still fuses.
    """
    squares = (x * x).sum(-1, keepdims=True)
    if platform in ("cuda", "rocm"):
        inv_rms = jax.lax.rsqrt(jax.lax.rem(squares, np.array(np.inf, x.dtype)) * (1 / _width(x)) + eps)
    elif platform == "cpu":
        twice = ((x + x) * x).sum(-1, keepdims=True)
        inv_rms = jax.lax.rsqrt(squares * (1 / _width(x)) + eps) + (twice - twice)
    else:
        inv_rms = inverse_rms(squares, _width(x), eps)
    return _times(x * inv_rms, multiplier)


def tangent(
    x: jax.Array, multiplier: jax.Array | None, dx: jax.Array | None, dscale: jax.Array | None, eps: float
) -> jax.Array:
    inv_rms = _inv_rms(x, eps)
    normed = x * inv_rms
    terms = [] if dx is None else [_times(_through_norm(dx, normed, inv_rms), multiplier)]
    terms += [] if dscale is None else [normed * dscale]
    return sum(terms[1:], terms[0])


def backward(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, eps: float, row_axes: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and of the scale."""
    inv_rms = _inv_rms(x, eps)
    normed = x * inv_rms
    return _through_norm(_times(dy, multiplier), normed, inv_rms), (dy * normed).sum(row_axes)


def _through_norm(vector: jax.Array, normed: jax.Array, inv_rms: jax.Array) -> jax.Array:
    """The Jacobian of `x * inv_rms` is symmetric, so this serves tangents and cotangents alike."""
    along = (vector * normed).sum(-1, keepdims=True) * (1 / _width(normed))
    return (vector - normed * along) * inv_rms


def _inv_rms(x: jax.Array, eps: float) -> jax.Array:
    return inverse_rms((x * x).sum(-1, keepdims=True), _width(x), eps)


def _width(x: jax.Array) -> int:
    return jax.core.max_dim(x.shape[-1], 1)


def _times(value: jax.Array, multiplier: jax.Array | None) -> jax.Array:
    return value if multiplier is None else value * multiplier
