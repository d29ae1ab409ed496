"""Hides frozen parameters from an optimizer, for the `trainable` argument of `loss_scaled`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mp_core.optax.trees import KeyPath, differentiated_params, has_dtype, path_names

Trainable: TypeAlias = Any | Callable[[Any], Any]
"""A pytree of booleans that is a prefix of the parameters, or a function from the parameters to one."""

# The booleans by path. Paths are compared by name, because NNX passes parameters to `init` inside Variables
# and to `update` as bare arrays, so no single tree would be a prefix of both.
Flags: TypeAlias = dict[tuple[str, ...], bool]


def trainable_flags(trainable: Trainable, params: Any) -> Flags:
    """Evaluates and validates `trainable`."""
    if trainable is None or not jax.tree.leaves(params):
        return {(): True}
    # A tree of booleans can be callable too, if it is an Equinox module.
    is_function = callable(trainable) and all(map(callable, jax.tree.leaves(trainable)))
    tree = trainable(differentiated_params(params)) if is_function else trainable
    flags = {}
    for path, flag in jax.tree.leaves_with_path(tree):
        is_boolean = has_dtype(flag, np.bool_) and np.ndim(flag) == 0
        if not is_boolean or isinstance(flag, jax.core.Tracer):
            raise TypeError(
                "loss_scaled: trainable must hold Python booleans, which are known at trace time, but "
                f"trainable{jax.tree_util.keystr(path)} is {flag!r}."
            )
        flags[path_names(path)] = bool(flag)
    return flags


def check_flags_used(flags: Flags, params: Any) -> None:
    """Raises ValueError if a flag's path is not in `params`."""

    def is_empty(node: Any) -> bool:
        return not jax.tree.leaves(node)

    nodes = jax.tree.leaves_with_path(differentiated_params(params), is_leaf=is_empty)
    known = {prefix for path, _ in nodes for prefix in _prefixes(path_names(path))}
    # A flag may describe something that was filtered out of the parameters, as Equinox does with functions.
    filtered = {path_names(path) for path, node in nodes if is_empty(node)}
    if unknown := [names for names in flags if names not in known and filtered.isdisjoint(_prefixes(names))]:
        raise ValueError(
            f"loss_scaled: trainable has an entry for {'/'.join(unknown[0])!r}, but the parameters don't. "
            "It must have the structure of the parameters, or of a prefix of them."
        )


def hide_frozen(flags: Flags, tree: Any) -> Any:
    """Replaces the frozen leaves of parameters or gradients with empty nodes, as `optax.masked` does."""
    if isinstance(tree, optax.LookaheadParams):
        return optax.LookaheadParams(*(hide_frozen(flags, copy) for copy in tree))

    def hide(path: KeyPath, leaf: Any) -> Any:
        names = path_names(path)
        flag = next((flags[prefix] for prefix in _prefixes(names) if prefix in flags), None)
        if flag is None and has_dtype(leaf, jnp.inexact):
            raise ValueError(
                f"loss_scaled: trainable has no entry for the parameter {'/'.join(names)!r}. "
                "Give True or False for it, or for a subtree that contains it."
            )
        return optax.MaskedNode() if flag is False else leaf

    return jax.tree.map_with_path(hide, tree)


def restore_frozen(updates: Any, grads: Any, params: Any) -> Any:
    """Puts zeros in place of the leaves that `hide_frozen` removed, in the parameters' dtypes if given."""
    originals = dict(jax.tree.leaves_with_path(grads)) | dict(jax.tree.leaves_with_path(params))

    def restore(path: KeyPath, update: Any) -> Any:
        if not isinstance(update, optax.MaskedNode) or path not in originals:
            return update
        original = originals[path]
        is_array = has_dtype(original, jnp.number) or has_dtype(original, np.bool_)
        return jnp.zeros_like(original) if is_array else original

    return jax.tree.map_with_path(restore, updates, is_leaf=lambda node: isinstance(node, optax.MaskedNode))


def _prefixes(names: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [names[:length] for length in range(len(names) + 1)]
