"""Checks what `autocast` fuses in a function, and that its value and gradients stay right."""

import jax
import jax.numpy as jnp
import numpy as np

import mp_core as mp
from tests.support.accuracy import assert_accurate, normal
from tests.support.tracing import with_gradients

FUSED = ("rms_norm", "add_rms_norm", "layer_norm", "dot_product_attention", "linear_cross_entropy")
# Attention in f16 rounds its operands, its weights, its result and their cotangents.
F16_ROUNDINGS = 2e-3


def arrays(*shapes):
    return [normal(seed, shape, np.float16).astype(np.float32) for seed, shape in enumerate(shapes)]


def fused_ops(fn, *args):
    return [row.op for row in mp.explain(fn, *args).rows if row.op in FUSED]


def near_misses(fn, *args):
    return [row for row in mp.explain(fn, *args).rows if row.op == "near miss"]


def assert_matches_f32(fn, *args, bound=None):
    """Compares `fn` under autocast with `fn` itself: its results, and the gradients of all its arguments."""
    shapes = jax.eval_shape(fn, *args)
    cotangent = jax.tree.map(lambda x: jnp.asarray(normal(9, x.shape, x.dtype)), shapes)
    fast = mp.autocast(fn, "c=f16,o=f32")
    actual, expected = (jax.jit(with_gradients(f))(cotangent, *args) for f in (fast, fn))
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if a.dtype != jax.dtypes.float0:
            assert_accurate(a, e, bound=bound)


def assert_fused(ops, fn, *args, bound=None):
    fast = mp.autocast(fn, "c=f16")
    assert (fused_ops(fast, *args), near_misses(fast, *args)) == (ops.split(), [])
    assert fused_ops(mp.autocast(fn, "c=f16", fuse=False), *args) == []
    assert_matches_f32(fn, *args, bound=bound)


def assert_left_alone(reason, fn, *args, bound=None):
    gradient = jax.grad(lambda args: sum(x.sum() for x in jax.tree.leaves(mp.autocast(fn, "c=f16")(*args))))
    assert fused_ops(gradient, args) == []
    (miss,) = near_misses(gradient, args)
    assert reason in miss.reason and miss.source.startswith(("test_", "spellings.py"))
    assert_matches_f32(fn, *args, bound=bound)
