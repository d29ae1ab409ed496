"""The accuracy that docs/numerics.md promises, as an assertion."""

import jax
import jax.numpy as jnp
import numpy as np

BOUNDS = {"bfloat16": 3e-3, "float16": 4e-4, "float32": 1e-5, "float64": 1e-12}
SMALL = 256


def f64(x):
    return np.asarray(x).astype(np.float64)


def normal(seed, shape, dtype, scale=1.0):
    """Random values, rounded to `dtype` on the host."""
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def assert_accurate(actual, expected, *, terms=None, bound=None):
    """Asserts that the relative error in the L2 norm is within the bound for `actual`'s dtype.

    A small array also passes if every element is within one unit in the last place. For a result whose terms
    cancel, `terms` gives their magnitudes, and the error is taken relative to those.
    """
    dtype = np.dtype(actual.dtype)
    bound = BOUNDS[dtype.name] if bound is None else bound
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape
    # Against an infinite reference, any error would be within the bound.
    assert np.isfinite(expected).all(), "the reference is not finite"
    error = np.abs(actual - expected)
    if actual.size < SMALL:
        info = jnp.finfo(dtype)
        exponent = np.floor(np.log2(np.maximum(np.abs(expected), float(info.tiny))))
        if (error <= 2.0**exponent * float(info.eps)).all():
            return
    size = np.linalg.norm(expected if terms is None else terms)
    assert np.isfinite(size), "the reference's norm is not finite"
    assert np.linalg.norm(error) <= bound * size, f"error {np.linalg.norm(error) / size:.3g} > {bound:g}"


def assert_same(actual, expected, bound=None):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_accurate(a, e, bound=bound)
