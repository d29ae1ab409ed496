"""The ops and their gradients in float64 NumPy, and the settings for drawing shapes."""

import numpy as np
from hypothesis import HealthCheck, Phase, settings

from tests.support.accuracy import f64


def seeded(examples):
    """The same shapes on every run. No shrinking: each example costs a compilation."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def rms_norm(x, multiplier=1.0, eps=1e-6):
    x = f64(x)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * f64(multiplier)


def rms_norm_gradients(x, multiplier, dy, eps=1e-6):
    """Returns dx and dscale, each paired with the magnitude of its terms, for `assert_accurate`."""
    x, dy = f64(x), f64(dy)
    inv_rms = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    direct = dy * f64(multiplier) * inv_rms
    dx = direct - x * inv_rms**2 * (direct * x).mean(-1, keepdims=True)
    products = (dy * x * inv_rms).reshape(-1, x.shape[-1])
    return (dx, direct), (products.sum(0), np.sqrt((products**2).sum(0)))


def _centred(x):
    x = f64(x)
    return x - x.mean(-1, keepdims=True)


def layer_norm(x, scale=1.0, bias=0.0, eps=1e-6):
    return _centred(x) / np.sqrt(f64(x).var(-1, keepdims=True) + eps) * f64(scale) + f64(bias)


def layer_norm_gradients(x, scale, dy, eps=1e-6):
    """Returns dx, dscale and dbias, each paired with the magnitude of its terms, for `assert_accurate`."""
    (dx, direct), dscale = rms_norm_gradients(_centred(x), scale, dy, eps)
    dy = f64(dy).reshape(-1, dx.shape[-1])
    return (_centred(dx), direct), dscale, (dy.sum(0), np.sqrt((dy**2).sum(0)))


def activation(name, z):
    if name is None:
        return z
    if name == "relu":
        return np.maximum(z, 0)
    if name == "silu":
        return z * (1 + np.tanh(z / 2)) / 2
    return z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2


def slope(name, z, step=1e-7):
    return (activation(name, z + step) - activation(name, z - step)) / (2 * step)


def sum_to(x, shape):
    """The gradient of broadcasting."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def matmul_gradients(a, b, g):
    a, b, g = f64(a), f64(b), f64(g)
    a2, b2 = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    g = g.reshape(np.matmul(a2, b2).shape)
    da, db = g @ b2.swapaxes(-1, -2), a2.swapaxes(-1, -2) @ g
    return sum_to(da, a2.shape).reshape(a.shape), sum_to(db, b2.shape).reshape(b.shape)
