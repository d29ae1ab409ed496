"""Matches the product of attention weights and values, and works out which axis is which."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.casting import table
from mp_core.casting.patterns import graph, masks, scores, weights
from mp_core.casting.patterns.attention_call import FEATURES, AttentionCall, Axes
from mp_core.casting.patterns.graph import Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.masks import KEYS
from mp_core.casting.patterns.match import INSIDE_A_CALL, Match, NearMiss, arranged, inputs_of, typed_like
from mp_core.casting.patterns.regrouping import Regrouping
from mp_core.casting.patterns.scores import Scores
from mp_core.casting.patterns.terms import Term, term_of
from mp_core.casting.patterns.weights import PATTERN, Weights
from mp_core.policy import Policy
from mp_kernels.core.sharding import explicit_sharding

ROOTS = table.names("dot_general")
_LEAST_FACTOR = 2.0**-16
# A longer axis of the queries alone is not one of heads.
_MOST_REPEATS = 128


def match(root: Node) -> Match | None:
    """Matches attention whose last product is `root`."""
    whole = value_of(root, [f"axis{axis}" for axis in range(root.aval.ndim)])
    if whole.node is not root or not table.is_product(root.eqn):
        return None
    if (factors := scores.factors_of(whole, KEYS)) is None:
        for operand in root.operands:
            weights.refuse_softmax(operand, "its second product does not sum over exactly one axis")
        return None
    for first, value in (factors, factors[::-1]):
        regrouping = Regrouping(KEYS)
        if (softmax := weights.parse(first, regrouping)) is not None:
            own = [label for label in value.labels if label is not None and label not in first.labels]
            if KEYS not in value.labels or not own:
                raise NearMiss(softmax.anchor, PATTERN, "its values lack an axis of keys or of features")
            return _replacement(whole, softmax, value, own[-1], regrouping)
    return None


def _replacement(
    whole: Value, softmax: Weights, value: Value, features: str, regrouping: Regrouping
) -> Match:
    root, anchor = whole.node, softmax.anchor
    parts = scores.parse(softmax.scores, anchor, regrouping)
    factors = scores.factors_of(parts.product, FEATURES) or [value, value]
    key, query = sorted(factors, key=lambda factor: KEYS not in factor.labels)
    if KEYS in query.labels or not {KEYS, FEATURES} <= set(key.labels) or FEATURES not in query.labels:
        raise NearMiss(anchor, PATTERN, "its first product does not have the axes of queries and keys")
    if graph.is_used_outside([parts.product.node], root):
        raise NearMiss(anchor, PATTERN, "its scores or its weights are used elsewhere")
    biases = [_term(bias, anchor) for bias, _ in parts.biases]
    sink = _term(softmax.sink, anchor) if isinstance(softmax.sink, Value) else softmax.sink
    terms = [*biases, *(x.term for x in (*parts.masks, *softmax.kept)), *[sink] * isinstance(sink, Term)]
    others = [x for term in terms for x in term.inputs]  # type: ignore[union-attr]
    if _reads_scores(others, query, key, root):
        raise NearMiss(anchor, PATTERN, "its bias, its mask or its sink is computed from its scores")
    policy = _policy(parts.product.node, root, anchor)

    (query_factor, query), (key_factor, key) = (_without_safe_factor(x, policy) for x in (query, key))
    parts.scale *= query_factor * key_factor
    for what, number in (
        ("scale", parts.scale),
        ("soft cap", parts.softcap),
        ("last factor", softmax.factor),
    ):
        if number is not None and not _LEAST_FACTOR**3 <= abs(number) <= _LEAST_FACTOR**-3:
            raise NearMiss(anchor, PATTERN, f"its {what} is {number:g}")
    sizes: dict[Any, Any] = {None: 1}
    for x in (whole, query, key):
        sizes |= regrouping.sizes(x.labels, x.node.aval.shape)
    of_sink = regrouping.flat(sink.labels if isinstance(sink, Term) else ())
    if KEYS in of_sink:
        raise NearMiss(anchor, PATTERN, "its sink differs between the keys")
    axes = _axes(whole, (query, key, value, *others), features, parts, of_sink, sizes, regrouping)
    if axes.queries is None and _length(sizes[axes.repeats]) > _MOST_REPEATS:
        raise NearMiss(anchor, PATTERN, "its sink differs between the queries")
    if axes.queries is axes.repeats is None and _leading(key, FEATURES) != _leading(value, features):
        # This is how a router mixes its experts' results. The op would run once for each token.
        raise NearMiss(
            anchor, PATTERN, "it has no axis of queries, and its keys and values differ in their axes"
        )
    if axes.repeats is None and (pair := _without_repeated_heads(key, value, axes.heads)) is not None:
        key, value = pair
    sorted_masks = masks.sort(parts.masks, axes.queries, (axes.heads, axes.repeats), regrouping)
    call = AttentionCall(parts, softmax, sorted_masks, biases, sink, axes, sizes, policy)
    inputs = inputs_of([query, key, value, *call.term_inputs], anchor, PATTERN)
    if not all(regrouping.can_split(given.atom.aval, given.labels) for given in inputs):
        raise NearMiss(anchor, PATTERN, "it reshapes an axis whose first part has fewer heads than devices")

    def run(arrays: list[Any]) -> list[Any]:
        pairs = zip(inputs, arrays, strict=True)
        arrays = [regrouping.split(jnp.asarray(given.constrained(x)), given.labels) for given, x in pairs]
        kept: list[graph.Labels] = [regrouping.flat(given.labels) for given in inputs]
        for i, term in enumerate(call.term_inputs, 3):
            # A jitted function may have returned it with a broadcast.
            varying = regrouping.flat(term.labels)
            arrays[i] = arrays[i][tuple(slice(None) if label in varying else 0 for label in kept[i])]
            kept[i] = tuple(label for label in kept[i] if label in varying)
        y = call.run(arrays, kept)
        labels = regrouping.flat(whole.labels)
        if labels == tuple(filter(None, whole.labels)):
            return [typed_like(arranged(y, axes.of_result, whole.labels), root.aval)]
        y = jnp.broadcast_to(arranged(y, axes.of_result, labels), [sizes[label] for label in labels])
        return [typed_like(y.reshape(root.aval.shape, out_sharding=explicit_sharding(root.aval)), root.aval)]

    casts = dict.fromkeys(range(3), np.dtype(policy.compute_dtype))
    return Match(anchor, [given.atom for given in inputs], [root], run, casts)


def _leading(value: Value, features: str) -> set[str | None]:
    return set(value.labels) - {None, features}


def _term(value: Value, anchor: Node) -> Term:
    if (term := term_of(value)) is None:
        raise NearMiss(anchor, PATTERN, INSIDE_A_CALL)
    return term


def _without_safe_factor(value: Value, policy: Policy) -> tuple[float, Value]:
    """Takes a constant factor off the queries or the keys, if they can as well be rounded without it.

    That is so for a moderate factor in bf16, which has the range of f32, and for no factor in f16.
    """
    factor, rest = without_constant_factor(value)
    is_safe = policy.compute_dtype == jnp.bfloat16 and _LEAST_FACTOR <= abs(factor) <= 1 / _LEAST_FACTOR
    return (factor, rest) if is_safe else (1.0, value)


def _reads_scores(values: Iterable[Value], query: Value, key: Value, root: Node) -> bool:
    """Whether one of the values is computed from the scores, or from a second product of the same operands.

    It would see rounded scores, and the op does not round its own.
    """
    sources = [without_constant_factor(x)[1].node for x in (query, key)]
    from_both = graph.computed_from(sources[0], root) & graph.computed_from(sources[1], root)
    terms = [x.node for x in values]
    products = (node for node in from_both.difference(sources) if node.name == "dot_general")
    return any(not graph.computed_from(node, root).isdisjoint(terms) for node in products)


def _policy(first: Node, second: Node, anchor: Node) -> Policy:
    policies = [node.flow.products.get(node.eqn) for node in (first, second)]
    dtypes = {None if policy is None else np.dtype(policy.compute_dtype) for policy in policies}
    if len(dtypes) != 1 or not table.is_half(dtypes.pop()):
        raise NearMiss(anchor, PATTERN, "its two products do not run in the same half-precision dtype")
    return policies[1]


def _axes(
    whole: Value,
    operands: Sequence[Value],
    features: str,
    parts: Scores,
    of_sink: Sequence[str],
    sizes: dict[Any, Any],
    regrouping: Regrouping,
) -> Axes:
    """Assigns the labels to the op's axes. Any assignment is right, and this one avoids copies."""
    query, key, value = (regrouping.flat(x.labels) for x in operands[:3])
    labels = [label for label in query if label != FEATURES]
    own = [label for label in labels if label not in key + value]
    masked = regrouping.flat(label for x in parts.masks for label in x.term.labels)
    queries = max(
        (label for label in own if label not in of_sink),
        key=lambda label: (label in masked, _length(sizes[label])),
        default=None,
    )
    shared = [label for label in labels if label in key and label in value]
    batch, heads = [None, None, *shared][-2:]
    if (
        batch is None
        and heads is not None
        and heads not in of_sink
        and queries in labels[labels.index(heads) :]
    ):
        batch, heads = heads, None
    batch = None if batch in of_sink else batch
    # Merging two axes into the query heads is possible only if the second is not split between devices.
    spec = zip(operands[0].labels, operands[0].node.aval.sharding.spec, strict=False)
    is_split = {regrouping.flat([label])[0] for label, mesh_axes in spec if label and mesh_axes}
    repeats = next((label for label in reversed(own) if label != queries and label not in is_split), None)
    varying = regrouping.flat(label for x in operands for label in x.labels)
    unassigned = set(varying) - {batch, queries, heads, repeats, features}
    mapped = tuple(label for label in regrouping.flat(whole.labels) if label in unassigned)
    return Axes(batch, queries, heads, repeats, features, mapped)


def _length(size: Any) -> float:
    return math.inf if jax.export.is_symbolic_dim(size) else size


def _without_repeated_heads(key: Value, value: Value, heads: str | None) -> tuple[Value, Value] | None:
    """Undoes `jnp.repeat` along the heads, since the op shares a key head between query heads by itself."""
    found = []
    for x in (key, value):
        if (
            heads is None
            or heads not in x.labels
            or x.name != "reshape"
            or x.node.eqn.params["dimensions"] is not None
        ):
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
