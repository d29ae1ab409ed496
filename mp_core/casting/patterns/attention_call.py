"""Calls the attention op in place of the code that `attention` has matched."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.casting.equations import F32, as_stored, convert
from mp_core.casting.patterns.conditions import Condition
from mp_core.casting.patterns.graph import Labels, Value
from mp_core.casting.patterns.masks import KEYS, Masks, all_of
from mp_core.casting.patterns.match import arranged
from mp_core.casting.patterns.scores import Scores
from mp_core.casting.patterns.terms import Read, Term
from mp_core.casting.patterns.weights import Weights
from mp_core.ops.attention import attention
from mp_core.policy import Policy
from mp_kernels.core.sharding import explicit_sharding

FEATURES = "features"
# A larger factor after dropout is applied to the result, since its rate would be too close to 1.
_LARGEST_DROPOUT_FACTOR = 2.0**10


@dataclasses.dataclass(frozen=True)
class Axes:
    """The label of each axis of `dot_product_attention`, or None if there is no such axis.

    The query heads are `heads` times `repeats`. The op is mapped over the axes in `mapped`.
    """

    batch: str | None
    queries: str | None
    heads: str | None
    repeats: str | None
    value_features: str
    mapped: tuple[str, ...]

    @property
    def of_result(self) -> Labels:
        return (*self.mapped, self.batch, self.queries, self.heads, self.repeats, self.value_features)


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """Its operands are the query, the key, the value, and then the inputs of its terms.

    Attributes:
        sizes: The size of each label, and 1 for None.
        biases: The terms of `scores.biases`.
    """

    scores: Scores
    weights: Weights
    masks: Masks
    biases: Sequence[Term]
    sink: Term | float | None
    axes: Axes
    sizes: dict[Any, Any]
    policy: Policy

    @functools.cached_property
    def term_inputs(self) -> list[Value]:
        terms = [*self.biases, *self.masks.terms, *(x.term for x in self._dropout)]
        terms += [x.term for x in self.weights.selected if self._may_give_nan]
        terms += [self.sink] if isinstance(self.sink, Term) else []
        return list(dict.fromkeys(value for term in terms for value in term.inputs))

    @property
    def _lengths(self) -> tuple[Any, Any]:
        return self.sizes[self.axes.queries], self.sizes[KEYS]

    @functools.cached_property
    def _masks_again(self) -> bool:
        """Whether the mask is also applied to the weights, where it changes only the fully masked rows."""
        has_no_weight = self.scores.fill == -math.inf or not self.scores.masks_compete
        return has_no_weight and bool(self.scores.masks) and set(self.scores.masks) <= set(self.weights.kept)

    @property
    def _dropout(self) -> list[Condition]:
        return [x for x in self.weights.kept if not (self._masks_again and x in self.scores.masks)]

    @functools.cached_property
    def _may_give_nan(self) -> bool:
        """Whether all of a row's scores can be -inf."""
        is_infinite = self.scores.fill == -math.inf and self.masks.may_hide_a_row(*self._lengths)
        return is_infinite or self.scores.lowest_bias == -math.inf

    def run(self, arrays: Sequence[Any], labels: Sequence[Labels], done: int = 0) -> jax.Array:
        """The result has the axes `axes.of_result`, without the first `done`, which are mapped already."""
        if done == len(self.axes.mapped):
            return self._attend(arrays, labels)
        mapped = self.axes.mapped[done]
        in_axes = [own.index(mapped) if mapped in own else None for own in labels]
        inner = [tuple(label for label in own if label != mapped) for own in labels]
        return jax.vmap(lambda arrays: self.run(arrays, inner, done + 1), (in_axes,))(list(arrays))

    def _attend(self, arrays: Sequence[Any], labels: Sequence[Labels]) -> jax.Array:
        axes, sizes, scores = self.axes, self.sizes, self.scores
        order = (axes.batch, axes.queries, axes.heads, axes.repeats, FEATURES)
        query = _broadcast(arranged(arrays[0], labels[0], order), tuple(sizes[label] for label in order))
        key, value = (
            arranged(arrays[i], labels[i], (axes.batch, KEYS, axes.heads, features))
            for i, features in ((1, FEATURES), (2, axes.value_features))
        )
        shape = (sizes[axes.batch], sizes[KEYS], jax.core.max_dim(key.shape[2], value.shape[2]))
        key, value = (_broadcast(x, (*shape, x.shape[3])) for x in (key, value))

        order = (axes.batch, axes.heads, axes.repeats, axes.queries, KEYS)
        rest = (arranged(array, own, order) for array, own in zip(arrays[3:], labels[3:], strict=True))
        read = dict(zip(self.term_inputs, rest, strict=True)).__getitem__
        biases = [
            _in_f32(x, read) * np.float32(c) for x, (_, c) in zip(self.biases, scores.biases, strict=True)
        ]
        bias = functools.reduce(jnp.add, biases) if biases else None
        sink = None if self.sink is None else _in_f32(self.sink, read)
        kept, factor = all_of(self._dropout, read), self.weights.factor
        is_rescaled = kept is not None and 1 <= factor <= _LARGEST_DROPOUT_FACTOR
        y = attention(
            jax.lax.collapse(query, 2, 4),
            key,
            value,
            self._with_merged_heads(bias),
            self._with_merged_heads(all_of(self.masks.others, read)),
            scale=scores.scale,
            softcap=scores.softcap,
            segment_ids=self.masks.segment_ids(read, sizes[axes.batch], *self._lengths),
            sinks=None if sink is None else _broadcast(sink, (1, *query.shape[2:4], 1, 1)).ravel(),
            dropout_mask=self._with_merged_heads(kept),
            dropout_rate=1 - 1 / factor if is_rescaled else 0.0,
            policy=self.policy,
            **self.masks.options(*self._lengths),
            **self._masked_scores(),
        )
        y = y.reshape((*query.shape[:4], value.shape[3]), out_sharding=explicit_sharding(jax.typeof(query)))
        y = as_stored(self._with_masked_rows(y, read, bias, sink))
        return y if is_rescaled or factor == 1 else convert(y, F32) * np.float32(factor)

    def _masked_scores(self) -> dict[str, Any]:
        scores, competes = self.scores, self.scores.masks_compete
        if scores.adds_fill and (competes or self.masks.may_hide_a_row(*self._lengths)):
            return {"masked_score": scores.fill, "bias_may_mask": competes, "adds_masks": True}
        is_default = not competes and (scores.adds_fill or scores.fill == -math.inf)
        return {"masked_score": None if is_default else scores.fill, "bias_may_mask": competes}

    def _with_merged_heads(self, x: jax.Array | None) -> jax.Array | None:
        if x is None:
            return None
        heads = self.sizes[self.axes.heads], self.sizes[self.axes.repeats]
        return jax.lax.collapse(
            x if x.shape[1:3] == (1, 1) else _broadcast(x, (x.shape[0], *heads, *x.shape[3:])), 1, 3
        )

    def _with_masked_rows(self, y: jax.Array, read: Read, bias: Any, sink: Any) -> jax.Array:
        """The op averages a fully masked row's values. The traced code may give zeros or NaN instead."""
        gives_zeros = self._masks_again and self.masks.may_hide_a_row(*self._lengths)
        if not gives_zeros and not self._may_give_nan:
            return y
        allowed = self.masks.allowed(read, *self._lengths)
        if gives_zeros:
            y = jnp.where(_by_query(allowed.any(-1)), y, 0)
        if self._may_give_nan:
            is_infinite = jnp.zeros((1,) * 5, bool) if bias is None else bias == -jnp.inf
            if self.scores.adds_fill:
                is_nan = is_infinite.all(-1)
            else:
                is_nan = jnp.where(allowed, is_infinite, self.scores.fill == -math.inf).all(-1)
            if sink is not None:
                is_nan &= sink[..., 0] == -jnp.inf
            is_selected = all_of(self.weights.selected, read)
            # The caller may rely on the NaN. A selection after the softmax removes it.
            fill = jnp.nan if is_selected is None else jnp.where(_by_query(is_selected.any(-1)), jnp.nan, 0)
            y = jnp.where(_by_query(is_nan), jnp.asarray(fill, y.dtype), y)
        return y


def _in_f32(term: Term | float, read: Read) -> jax.Array:
    x = jnp.asarray(term.compute(read) if isinstance(term, Term) else term, F32)
    return x if x.ndim else x.reshape((1,) * 5)


def _by_query(rows: jax.Array) -> jax.Array:
    """Turns a value for each row of the scores into one that broadcasts against the query."""
    return jnp.moveaxis(rows, 3, 1)[..., None]


def _broadcast(x: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape)
