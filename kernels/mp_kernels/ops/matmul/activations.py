"""The activations of `linear` and their derivatives, using only operations that every backend supports."""

import math

import jax
import jax.numpy as jnp

ACTIVATIONS = ("relu", "gelu", "silu")

# jax.nn.gelu's default, 0.5 z (1 + tanh(u)) with u = sqrt(2 / pi) (z + 0.044715 z³), is z sigmoid(2 u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Inputs are clamped to this magnitude. The sigmoid is exactly 0 or 1 long before it, even in f64, and its
# cube still fits in f32.
_SATURATED = 1e4


def activate(activation: str | None, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the activation of `z` and its derivative. The compiler removes an unused derivative."""
    zero, one = jnp.zeros_like(z), jnp.ones_like(z)
    if activation is None:
        return z, one
    if activation == "relu":
        # `maximum` would drop a NaN on some backends.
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
