"""Casts the arrays that go into a module and come out of it."""

import contextlib
import operator
from collections.abc import Callable, Iterator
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
    old, structure = jax.tree.flatten(tree, lambda x: isinstance(x, (Iterator, opaque)) or is_loss_scale(x))
    new = [convert(leaf) if is_floating(leaf) else leaf for leaf in old]
    return tree if all(map(operator.is_, old, new)) else jax.tree.unflatten(structure, new)


def leaves(tree: Any, opaque: Opaque) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, opaque))


def astype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else jnp.asarray(x).astype(dtype)


def widened(tree: Any, opaque: Opaque = ()) -> Any:
    """Shows half-precision arrays as f32, so that a module's code is traced as it is in the f32 model."""
    return mapped(lambda x: marks.widen(x) if table.is_half(x.dtype) else x, tree, opaque)


@contextlib.contextmanager
def argument(value: Any, opaque: Opaque) -> Iterator[Any]:
    """Widens an argument. That copies a list or a dict, so changes to the copy are passed on afterwards."""
    wide = widened(value, opaque)
    before = leaves(wide, opaque) if wide is not value and isinstance(value, list | dict) else []
    yield wide
    if before and list(map(id, before)) != list(map(id, leaves(wide, opaque))):
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(wide)


def narrowed(new: Any, old: Any, opaque: Opaque = ()) -> Any:
    """Undoes `widened` for a value that replaces `old`, so that state such as a cache keeps its dtypes."""
    olds, news = (list(filter(is_floating, leaves(tree, opaque))) for tree in (old, new))
    dtypes = (x.dtype if table.is_half(x.dtype) else y.dtype for x, y in zip(olds, news, strict=True))
    return mapped(lambda x: astype(x, next(dtypes, x.dtype)), new, opaque) if len(olds) == len(news) else new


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
