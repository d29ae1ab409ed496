"""The norm and its derivatives in jnp. `multiplier` is the scale plus its offset, broadcast against `x`."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.rms_norm.formulas import inverse_rms

# How a sum of squares that overflowed becomes NaN. XLA makes one pass of a norm only if that sum has a single
# use, and "select" is a second one. "remainder" is not, but is exact and fused on GPUs only. "root" is not
# either, and the CPU's library fuses it, but it needs an eps of at least `LEAST_EPS_FOR_ROOT`.
Guard = Literal["select", "remainder", "root"]
LEAST_EPS_FOR_ROOT = 2.0**-80


def rounded_sum(x: jax.Array, residual: jax.Array, wide: np.dtype) -> tuple[jax.Array, jax.Array]:
    """`x + residual`, rounded to the residual's dtype; and that rounded sum in `wide`."""
    total = (x.astype(wide) + residual.astype(wide)).astype(residual.dtype)
    if total.dtype == wide:
        return total, total
    # XLA is allowed to drop a cast down and up again, but not this.
    bits = jnp.finfo(wide).nexp, jnp.finfo(total.dtype).nmant
    return total, jax.lax.reduce_precision(total.astype(wide), *bits)


def row_inv_rms(x: jax.Array, eps: float, guard: Guard = "select") -> jax.Array:
    squares = (x * x).sum(-1, keepdims=True)
    if guard == "select":
        return inverse_rms(squares, _width(x), eps)
    if guard == "remainder":
        return jax.lax.rsqrt(jax.lax.rem(squares, np.array(np.inf, x.dtype)) * (1 / _width(x)) + eps)
    # The quotient of a finite sum is at least 2⁻⁸⁸, which the subtraction leaves as it is. That of an
    # infinite sum is 0, and becomes negative.
    quotient = 2.0**40 / (squares * (1 / _width(x)) + eps)
    return jnp.sqrt(quotient - 2.0**-120) * 2.0**-20


def forward(x: jax.Array, multiplier: jax.Array | None, inv_rms: jax.Array) -> jax.Array:
    return _times(x * inv_rms, multiplier)


def tangent(
    x: jax.Array, multiplier: jax.Array | None, dx: jax.Array | None, dscale: jax.Array | None, eps: float
) -> jax.Array:
    inv_rms = row_inv_rms(x, eps)
    terms = [] if dscale is None else [x * inv_rms * dscale]
    if dx is not None:
        # The Jacobian of `x * inv_rms` is symmetric, so a tangent goes through it as a cotangent does.
        terms.append(_times(backward(x, None, dx, inv_rms, _mean_product(dx, x * inv_rms)), multiplier))
    return sum(terms[1:], terms[0])


def backward_sums(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, eps: float, row_axes: Sequence[int]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row, `inv_rms` and how much of the cotangent lies along it; then the scale's gradient."""
    inv_rms = row_inv_rms(x, eps)
    normed = x * inv_rms
    return inv_rms, _mean_product(_times(dy, multiplier), normed), (dy * normed).sum(row_axes)


def backward(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, inv_rms: jax.Array, along: jax.Array
) -> jax.Array:
    return (_times(dy, multiplier) - x * inv_rms * along) * inv_rms


def _mean_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(-1, keepdims=True) * (1 / _width(a))


def _width(x: jax.Array) -> int:
    return jax.core.max_dim(x.shape[-1], 1)


def _times(value: jax.Array, multiplier: jax.Array | None) -> jax.Array:
    return value if multiplier is None else value * multiplier
