"""Casts the arrays that go into a module and come out of it."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.casting import marks, table
from mp_core.loss_scale import is_loss_scale

Opaque = tuple[type, ...]
# Masks use -1e9 or less. This is that value rounded to bf16.
_HIGHEST_MASK = -998244352.0


def is_floating(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and table.is_floating(value.dtype)


def mapped(convert: Callable[[Any], Any], tree: Any, opaque: Opaque = ()) -> Any:
    """Converts the floating-point arrays outside `opaque` types. If none changes, returns `tree` itself."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, opaque) or is_loss_scale(x))
    converted = [convert(leaf) if is_floating(leaf) else leaf for leaf in leaves]
    return tree if all(map(operator.is_, leaves, converted)) else jax.tree.unflatten(structure, converted)


def floating_leaves(tree: Any, opaque: Opaque) -> list[Any]:
    return list(filter(is_floating, jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, opaque))))


def astype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else jnp.asarray(x).astype(dtype)


def widened(tree: Any, opaque: Opaque = ()) -> Any:
    """Shows half-precision arrays as f32, so that a module's code is traced as it is in the f32 model."""
    return mapped(lambda x: marks.widen(x) if table.is_half(x.dtype) else x, tree, opaque)


def stored(tree: Any, dtype: Any) -> Any:
    """Casts arrays and also `ShapeDtypeStruct`s, since checkpoints are restored into `eval_shape` models."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf.update(dtype=dtype)
        return astype(leaf, dtype) if is_floating(leaf) else leaf

    return jax.tree.map(convert, tree)


def is_kv_cache(name: str) -> bool:
    """Flax's convention for these names tells cached keys and values from a recurrent state."""
    return name.startswith("cached_")


def keeping_masks_finite(x: Any, dtype: Any) -> Any:
    """Casts what may be an additive mask. As -inf, it would make the softmax of a fully masked row NaN."""
    if table.is_half(np.dtype(dtype)) and x.dtype not in (dtype, jnp.float16):
        floor = float(jnp.finfo(dtype).min) / 2  # This leaves room for the scores that are added to it.
        x = jnp.where((x <= min(floor, _HIGHEST_MASK)) & (x > -jnp.inf), floor, x)
    return astype(x, dtype)
