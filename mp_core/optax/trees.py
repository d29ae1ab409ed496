"""Helpers for pytrees of gradients and optimizer state, which may also hold integers, keys and functions."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

T = TypeVar("T")
KeyPath: TypeAlias = tuple[Any, ...]


def check_optimizer(caller: str, inner: Any) -> None:
    if not all(callable(getattr(inner, method, None)) for method in ("init", "update")):
        raise TypeError(f"{caller}: inner must be an optimizer such as optax.adamw(1e-3), got {inner!r}.")


def differentiated_params(params: Any) -> Any:
    """Returns the tree that gradients are taken for. Lookahead keeps a second copy of the parameters."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def nodes_of_type(tree: Any, cls: type[T]) -> list[T]:
    """Returns the outermost subtrees that are instances of `cls`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, cls))
    return [node for node in nodes if isinstance(node, cls)]


def has_dtype(leaf: Any, kind: DTypeLike) -> bool:
    """Returns whether `leaf` is a number or an array of that kind, such as `jnp.inexact`."""
    numeric = isinstance(leaf, int | float | complex | np.generic | np.ndarray | jax.Array)
    return numeric and jnp.issubdtype(jnp.result_type(leaf), kind)


def inexact_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if has_dtype(leaf, jnp.inexact)]


def path_names(path: KeyPath) -> tuple[str, ...]:
    """Returns the keys of a path as strings, without the `value` attribute of the box that Flax may add."""
    boxed = len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value")
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in (path[:-1] if boxed else path))


def inexact_paths(tree: Any) -> list[str]:
    """Returns a path such as `"blocks/0/kernel"` for each of `inexact_leaves(tree)`."""
    leaves = jax.tree.leaves_with_path(tree)
    return ["/".join(path_names(path)) for path, leaf in leaves if has_dtype(leaf, jnp.inexact)]


def map_inexact(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: function(leaf) if has_dtype(leaf, jnp.inexact) else leaf, tree)


def replace_inexact(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_inexact(lambda _: next(remaining), tree)


def at_least_f32(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def is_half(leaf: Any) -> bool:
    return has_dtype(leaf, np.float16) or has_dtype(leaf, jnp.bfloat16)


def widen_half(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: at_least_f32(leaf) if is_half(leaf) else leaf, tree)


def widen_f16(tree: Any) -> Any:
    return map_inexact(lambda leaf: at_least_f32(leaf) if has_dtype(leaf, np.float16) else leaf, tree)


def zero_unless(keep: jax.Array, tree: Any) -> Any:
    def zero(leaf: Any) -> Any:
        return jnp.where(keep, leaf, jnp.zeros_like(leaf)) if has_dtype(leaf, jnp.number) else leaf

    return jax.tree.map(zero, tree)


def select_state(use_new: jax.Array, new: Any, old: Any) -> Any:
    """Returns `new`, cast to the dtypes of `old`, if `use_new` is true, and otherwise `old` bit for bit."""

    def choose(new_leaf: Any, old_leaf: Any) -> Any:
        # Optax drops the moments of a leaf whose gradient is None, such as an integer buffer in Equinox.
        if new_leaf is old_leaf or new_leaf is None:
            return old_leaf
        if has_dtype(new_leaf, jnp.floating) and has_dtype(old_leaf, jnp.inexact):
            new_leaf = jnp.asarray(new_leaf, jnp.result_type(old_leaf))
        return jnp.where(use_new, new_leaf, old_leaf)

    return jax.tree.map(choose, new, old, is_leaf=lambda node: node is None)
