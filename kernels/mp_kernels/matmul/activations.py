"""`linear`'s activations and their derivatives, in operations that every kernel language has."""

import math

import jax
import jax.numpy as jnp

ACTIVATIONS = ("relu", "gelu", "silu")

# jax.nn.gelu's default, 0.5 z (1 + tanh(u)) with u = sqrt(2 / pi) (z + 0.044715 z³), is z sigmoid(2 u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Every gate is exactly 0 or 1 in f64 long before this, and its cube still fits f32.
_SATURATED = 1e4


def activate(activation: str | None, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The activation of the sum `z`, and its derivative there. An unused derivative costs nothing."""
    zero, one = jnp.zeros_like(z), jnp.ones_like(z)
    if activation is None:
        return z, one
    if activation == "relu":
        # Not `maximum`, which drops a NaN in some kernel languages.
        return jnp.where(z <= 0, zero, z), jnp.where(z > 0, one, zero)
    bounded = jnp.minimum(jnp.maximum(z, -_SATURATED), _SATURATED)
    if activation == "gelu":
        square = bounded * bounded
        logit = bounded * (_GELU_LINEAR + _GELU_CUBIC * square)
        rate = bounded * (_GELU_LINEAR + 3 * _GELU_CUBIC * square)
    else:
        logit = rate = bounded
    gate = jax.lax.logistic(logit)
    return z * gate, gate * (1 + rate * (1 - gate))
