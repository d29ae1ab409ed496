"""What the tests of optimizer steps and of the training job share."""

import jax
import numpy as np
import optax

TINY_JOB = ["--width=16", "--layers=1", "--heads=2", "--batch=4", "--length=16"]


def bits(tree):
    """Equal only if every leaf has the same path, dtype, shape and bytes."""

    def describe(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return str(array.dtype), array.shape, array.tobytes()

    return {jax.tree_util.keystr(path): describe(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def assert_trees_close(actual, expected, rtol=1e-6, atol=1e-7):
    def compare(a, b):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=rtol, atol=atol, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def random_tree(seed, times=1.0, dtype=np.float32):
    """Parameters or gradients: a matrix, a vector and a 0-d leaf."""
    rng = np.random.default_rng(seed)
    tree = {"layers": [{"w": rng.normal(size=(4, 6))}], "bias": rng.normal(size=6), "gain": rng.normal()}
    return jax.tree.map(lambda leaf: np.asarray(leaf * times).astype(dtype), tree)


def poisoned(tree, value=np.inf):
    """A copy of a `random_tree` with `value` as the matrix's last element."""
    copy = jax.tree.map(np.array, tree)
    copy["layers"][0]["w"][-1, -1] = value
    return copy


def stepper(tx):
    """A jitted `(params, state, grads) -> (params, state)`."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)
