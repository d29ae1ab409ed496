"""Leaf-by-leaf work on gradients and optimizer states, whose trees may also hold ints, keys and functions."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def has_dtype(leaf: Any, kind: type) -> bool:
    """Whether `leaf` is a number or an array of that kind, such as `jnp.inexact`."""
    numeric = isinstance(leaf, int | float | complex | np.generic | np.ndarray | jax.Array)
    return numeric and jnp.issubdtype(jnp.result_type(leaf), kind)


def inexact_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if has_dtype(leaf, jnp.inexact)]


def inexact_paths(tree: Any) -> list[str]:
    """A name such as `"blocks/0/kernel"` for each of `inexact_leaves(tree)`."""

    def name(path: tuple[Any, ...]) -> str:
        # Flax boxes each parameter in an object with this one attribute.
        boxed = len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value")
        return jax.tree_util.keystr(path[:-1] if boxed else path, simple=True, separator="/")

    return [name(path) for path, leaf in jax.tree.leaves_with_path(tree) if has_dtype(leaf, jnp.inexact)]


def map_inexact(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: function(leaf) if has_dtype(leaf, jnp.inexact) else leaf, tree)


def replace_inexact(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_inexact(lambda _: next(remaining), tree)


def at_least_f32(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def widen_f16(tree: Any) -> Any:
    return map_inexact(lambda leaf: at_least_f32(leaf) if has_dtype(leaf, np.float16) else leaf, tree)


def zero_unless(keeps: jax.Array, tree: Any) -> Any:
    def zero(leaf: Any) -> Any:
        return jnp.where(keeps, leaf, jnp.zeros_like(leaf)) if has_dtype(leaf, jnp.number) else leaf

    return jax.tree.map(zero, tree)


def advance_if(advances: jax.Array, new: Any, old: Any) -> Any:
    """`new` in `old`'s dtypes if `advances`, and else `old`, bit for bit."""

    def choose(new_leaf: Any, old_leaf: Any) -> Any:
        # Optax drops the moments of a leaf whose gradient is None, such as an integer buffer in Equinox.
        if new_leaf is old_leaf or new_leaf is None:
            return old_leaf
        if has_dtype(new_leaf, jnp.floating) and has_dtype(old_leaf, jnp.inexact):
            new_leaf = jnp.asarray(new_leaf, jnp.result_type(old_leaf))
        return jnp.where(advances, new_leaf, old_leaf)

    return jax.tree.map(choose, new, old, is_leaf=lambda node: node is None)
