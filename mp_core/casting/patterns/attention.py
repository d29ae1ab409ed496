"""Matches the product of attention weights and values, and works out which axis is which."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.casting import table
from mp_core.casting.equations import F32, as_stored, convert
from mp_core.casting.patterns import graph, scores
from mp_core.casting.patterns.graph import Input, Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.match import Match, NearMiss, arranged, inputs_of, typed_like
from mp_core.casting.patterns.scores import KEYS, PATTERN, Scores
from mp_core.ops.attention import attention
from mp_core.policy import Policy
from mp_kernels.core.sharding import explicit_sharding

ROOTS = table.names("dot_general")
_FEATURES = "features"
_LEAST_FACTOR = 2.0**-16


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The label of each axis of `dot_product_attention`, or None if there is no such axis.

    The query heads are `heads` times `repeats`. The op is mapped over the axes in `mapped`.
    """

    batch: str | None
    queries: str | None
    heads: str | None
    repeats: str | None
    mapped: tuple[str, ...]


def match(root: Node) -> Match | None:
    """Matches attention whose last product is `root`."""
    whole = value_of(root, [f"axis{axis}" for axis in range(root.aval.ndim)])
    factors = scores.factors_of(whole, KEYS) if table.is_product(root.eqn) else None
    for weights, value in (factors, factors[::-1]) if factors else ():
        if (softmax := scores.softmax_of(weights)) is not None:
            return _replacement(whole, weights, value, *softmax)
        scores.refuse_changed_softmax(weights)
    return None


def _replacement(whole: Value, weights: Value, value: Value, logits: Value, anchor: Node) -> Match:
    root, parts = whole.node, scores.parse(logits, anchor)
    factors = scores.factors_of(parts.product, _FEATURES) or []
    key, query = sorted(factors, key=lambda factor: KEYS not in factor.labels) if factors else (value, value)
    own = [label for label in value.labels if label is not None and label not in weights.labels]
    if KEYS in query.labels or KEYS not in key.labels or KEYS not in value.labels or not own:
        raise NearMiss(anchor, PATTERN, "its products do not have the axes of queries, keys and values")
    if _FEATURES not in query.labels or _size(value, own[-1]) != _size(query, _FEATURES):
        raise NearMiss(anchor, PATTERN, "the values have another head size than the keys")
    if graph.is_used_outside([parts.product.node], root):
        raise NearMiss(anchor, PATTERN, "its scores or its weights are used elsewhere")
    if _reads_scores(parts, query, key, root):
        raise NearMiss(anchor, PATTERN, "its bias or its mask is computed from its scores")
    policy = _policy(parts.product.node, root, anchor)

    (query_factor, query), (key_factor, key) = (_without_safe_factor(x, policy) for x in (query, key))
    scale = parts.scale * query_factor * key_factor
    if not _LEAST_FACTOR**3 <= abs(scale) <= _LEAST_FACTOR**-3:
        raise NearMiss(anchor, PATTERN, f"its scores are multiplied by {scale:g}")
    axes, is_causal = _axes(whole, query, key, value, own[-1], parts)
    if axes.repeats is None and (pair := _without_repeated_heads(key, value, axes.heads)) is not None:
        key, value = pair
    inputs = inputs_of(
        [query, key, value, *(x for x, _ in parts.biases), *(x for x, _ in parts.masks)], anchor, PATTERN
    )
    if any(root.flow.facts(bias.atom).is_differentiated for bias in inputs[3 : 3 + len(parts.biases)]):
        raise NearMiss(anchor, PATTERN, "its bias needs a gradient")
    # From here on, the values' last axis has the same label as that of the queries and the keys.
    labels = [given.labels for given in inputs]
    labels[2] = tuple(_FEATURES if label == own[-1] else label for label in labels[2])
    result = [_FEATURES if label == own[-1] else label for label in whole.labels]
    sizes = dict(zip(result, root.aval.shape, strict=True)) | {KEYS: _size(key, KEYS), None: 1}
    attend = functools.partial(_attend, parts, axes, sizes, scale, is_causal, policy)

    def run(arrays: list[Any]) -> list[Any]:
        y = _mapped(attend, axes.mapped, list(map(Input.constrained, inputs, arrays)), labels)
        order = (*axes.mapped, axes.batch, axes.queries, axes.heads, axes.repeats, _FEATURES)
        return [typed_like(arranged(as_stored(y), order, result), root.aval)]

    casts = dict.fromkeys(range(3), np.dtype(policy.compute_dtype))
    return Match(anchor, [given.atom for given in inputs], [root], run, casts)


def _without_safe_factor(value: Value, policy: Policy) -> tuple[float, Value]:
    """Takes a constant factor off the queries or the keys, if they can as well be rounded without it.

    That is so for a moderate factor in bf16, which has the range of f32, and for no factor in f16.
    """
    factor, rest = without_constant_factor(value)
    is_safe = policy.compute_dtype == jnp.bfloat16 and _LEAST_FACTOR <= abs(factor) <= 1 / _LEAST_FACTOR
    return (factor, rest) if is_safe else (1.0, value)


def _reads_scores(parts: Scores, query: Value, key: Value, root: Node) -> bool:
    """Whether a bias or a mask is computed from the scores, or from a second product of the same operands.

    It would see rounded scores, and the op does not round its own.
    """
    sources = [without_constant_factor(x)[1].node for x in (query, key)]
    from_both = graph.computed_from(sources[0], root) & graph.computed_from(sources[1], root)
    terms = [x.node for x, _ in (*parts.biases, *parts.masks)]
    products = (node for node in from_both.difference(sources) if node.name == "dot_general")
    return any(not graph.computed_from(node, root).isdisjoint(terms) for node in products)


def _size(value: Value, label: str) -> Any:
    return value.node.aval.shape[value.labels.index(label)]


def _policy(first: Node, second: Node, anchor: Node) -> Policy:
    policies = [node.flow.products.get(node.eqn) for node in (first, second)]
    dtypes = {None if policy is None else np.dtype(policy.compute_dtype) for policy in policies}
    if len(dtypes) != 1 or not table.is_half(dtypes.pop()):
        raise NearMiss(anchor, PATTERN, "its two products do not run in the same half-precision dtype")
    return policies[1]


def _axes(
    whole: Value, query: Value, key: Value, value: Value, features: str, parts: Scores
) -> tuple[_Axes, bool]:
    """Assigns the labels to the op's axes. Any assignment is right, and this one avoids copies."""
    labels = [label for label in query.labels if label not in (None, _FEATURES)]
    own = [label for label in labels if label is not None and label not in key.labels + value.labels]
    causal = scores.take_causal_mask(parts, own)
    queries = causal or max(own, key=lambda label: _length(_size(query, label)), default=None)
    shared = [label for label in labels if label in key.labels and label in value.labels]
    batch, heads = [None, None, *shared][-2:]
    if batch is None and heads is not None and queries in labels[labels.index(heads) :]:
        batch, heads = heads, None
    # Merging two axes into the query heads is possible only if the second is not split between devices.
    is_split = dict(zip(query.labels, query.node.aval.sharding.spec, strict=False))
    repeats = next((label for label in reversed(own) if label != queries and not is_split.get(label)), None)
    used = {None, batch, queries, heads, repeats, features}
    others = [
        *labels,
        *key.labels,
        *value.labels,
        *(a for x, _ in (*parts.biases, *parts.masks) for a in x.labels),
    ]
    mapped = tuple(
        label for label in whole.labels if label is not None and label not in used and label in others
    )
    return _Axes(batch, queries, heads, repeats, mapped), causal is not None


def _length(size: Any) -> float:
    return math.inf if jax.export.is_symbolic_dim(size) else size


def _without_repeated_heads(key: Value, value: Value, heads: str | None) -> tuple[Value, Value] | None:
    """Undoes `jnp.repeat` along the heads, since the op shares a key head between query heads by itself."""
    found = []
    for x in (key, value):
        if heads is None or x.name != "reshape" or x.node.eqn.params["dimensions"] is not None:
            return None
        axis, source, shape = x.labels.index(heads), x.node.operands[0], x.node.aval.shape
        if source.aval.shape[:axis] + source.aval.shape[axis + 2 :] != shape[:axis] + shape[axis + 1 :]:
            return None
        if source.aval.ndim != len(shape) + 1:
            return None
        original = value_of(source, [*x.labels[: axis + 1], "copies", *x.labels[axis + 1 :]], x.constraint)
        if original.input is None or "copies" in original.input.labels:
            return None
        found.append((original, source.aval.shape[axis]))
    return (found[0][0], found[1][0]) if found[0][1] == found[1][1] else None


def _mapped(
    attend: Any, mapped: Sequence[str], arrays: Sequence[Any], labels: Sequence[graph.Labels]
) -> jax.Array:
    if not mapped:
        return attend(arrays, labels)
    in_axes = [own.index(mapped[0]) if mapped[0] in own else None for own in labels]
    inner = [tuple(label for label in own if label != mapped[0]) for own in labels]
    return jax.vmap(lambda arrays: _mapped(attend, mapped[1:], arrays, inner), (in_axes,))(list(arrays))


def _attend(
    parts: Scores,
    axes: _Axes,
    sizes: dict[Any, Any],
    scale: float,
    is_causal: bool,
    policy: Policy,
    arrays: Sequence[Any],
    labels: Sequence[graph.Labels],
) -> jax.Array:
    """Calls the op. The result is `[batch, queries, heads, repeats, features]`."""
    batch, heads, repeats = (sizes[label] for label in (axes.batch, axes.heads, axes.repeats))
    query = arranged(arrays[0], labels[0], (axes.batch, axes.queries, axes.heads, axes.repeats, _FEATURES))
    query = _broadcast(query, (batch, sizes[axes.queries], heads, repeats, sizes[_FEATURES]))
    key, value = (arranged(arrays[i], labels[i], (axes.batch, KEYS, axes.heads, _FEATURES)) for i in (1, 2))
    shape = (batch, sizes[KEYS], jax.core.max_dim(key.shape[2], value.shape[2]), sizes[_FEATURES])
    key, value = _broadcast(key, shape), _broadcast(value, shape)

    order = (axes.batch, axes.heads, axes.repeats, axes.queries, KEYS)
    rest = (arranged(array, own, order) for array, own in zip(arrays[3:], labels[3:], strict=True))
    biases = [convert(next(rest), F32) * np.float32(factor) for _, factor in parts.biases]
    masks = [next(rest) == holds for _, holds in parts.masks]
    bias = functools.reduce(jnp.add, biases) if biases else None
    mask = functools.reduce(jnp.logical_and, masks) if masks else None

    def with_merged_heads(x: jax.Array | None) -> jax.Array | None:
        if x is None:
            return None
        return jax.lax.collapse(
            x if x.shape[1:3] == (1, 1) else _broadcast(x, (x.shape[0], heads, repeats, *x.shape[3:])), 1, 3
        )

    competes = scores.masks_compete(parts)
    y = attention(
        jax.lax.collapse(query, 2, 4),
        key,
        value,
        with_merged_heads(bias),
        with_merged_heads(mask),
        scale=scale,
        is_causal=is_causal,
        policy=policy,
        # A fully masked row stays finite in the op. Where the traced code gives NaN, that is added below.
        masked_score=None if parts.fill == -math.inf and not competes else parts.fill,
        bias_may_mask=competes,
    )
    y = y.reshape(query.shape, out_sharding=explicit_sharding(jax.typeof(query)))
    may_be_nan = parts.fill == -math.inf or scores.lowest_bias(parts) == -math.inf
    if may_be_nan and (bias is not None or mask is not None):
        # Where all of a row's scores are -inf, the traced code gives NaN, and its caller may rely on that.
        is_infinite = jnp.zeros((1,) * 5, bool) if bias is None else bias == -jnp.inf
        for allowed in ([] if mask is None else [mask]) + ([_causal(query, key)] if is_causal else []):
            is_infinite = jnp.where(allowed, is_infinite, parts.fill == -math.inf)
        y = jnp.where(_by_query(is_infinite.all(-1)), jnp.nan, y)
    return y


def _causal(query: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.tri(query.shape[1], key.shape[1], dtype=bool)[None, None, None]


def _by_query(rows: jax.Array) -> jax.Array:
    """Turns a value for each row of the scores into one that broadcasts against the query."""
    return jnp.moveaxis(rows, 3, 1)[..., None]


def _broadcast(x: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape)
