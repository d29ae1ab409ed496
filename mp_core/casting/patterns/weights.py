"""Matches attention's weights: a softmax along the keys, with any sinks, and the dropout that follows it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from mp_core.casting import table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.patterns.conditions import Condition, conditions_of, readings_of
from mp_core.casting.patterns.graph import Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.masks import KEYS
from mp_core.casting.patterns.match import NearMiss
from mp_core.casting.patterns.regrouping import Regrouping
from mp_core.casting.patterns.softmax import are_equal, is_maximum

PATTERN = "attention"
# How many nodes are searched for a softmax, and then for a product before it, to report a near miss.
_MOST_SEARCHED = 40


@dataclasses.dataclass
class Weights:
    """`factor * softmax(scores)`, and zero where one of the conditions in `kept` fails.

    Attributes:
        anchor: The softmax's sum.
        sink: One more logit in each row, whose weight is dropped.
        selected: Those conditions in `kept` that select a zero, which unlike a factor of zero removes a NaN.
    """

    scores: Value
    anchor: Node
    sink: Value | float | None = None
    factor: float = 1.0
    kept: list[Condition] = dataclasses.field(default_factory=list)
    selected: list[Condition] = dataclasses.field(default_factory=list)


def parse(weights: Value, regrouping: Regrouping) -> Weights | None:
    """Returns None if the weights have nothing to do with a softmax."""
    found, value, sink_side = Weights(weights, weights.node), weights, None
    while (quotient := _quotient(value)) is None:
        factor, rest = without_constant_factor(regrouping.behind(value))
        found.factor *= factor
        if rest == value and sink_side is None:
            if (sink_side := _dropped_column(value)) is not None:
                rest = value_of(value.node.operands[0], value.labels, value.constraint)
            else:
                rest = _before_mask(value, found)
        if rest == value:
            refuse_softmax(value.node)
            return None
        value = rest
    _take_softmax(*quotient, found)
    if sink_side is not None:
        _take_sink_column(found, sink_side, regrouping)
    return found


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """Splits an exponential that is divided by a sum into those two."""
    pairs = [value.operands] if value.name == "div" else []
    for a, b in (value.operands, value.operands[::-1]) if value.name == "mul" else ():
        is_power = b.name == "integer_pow" and b.node.eqn.params["y"] == -1
        if is_power or (b.name == "div" and b.operands[0].constant == 1):
            pairs.append([a, b.operands[-1]])
    for exponentials, total in pairs:
        if exponentials.name == "exp" and any(x.name == "reduce_sum" for x in _summands(total)):
            return exponentials, total
    return None


def _summands(total: Value) -> list[Value]:
    return sorted(total.operands, key=lambda x: x.name != "reduce_sum") if total.name == "add" else [total]


def _before_mask(value: Value, found: Weights) -> Value:
    """If `value` sets some weights to zero, records where, and returns the weights before that."""
    if value.name == "select_n" and value.node.operands[0].aval.dtype == np.bool_:
        which, *cases = value.operands
        for holds in (True, False):
            if cases[not holds].constant == 0 and (conditions := conditions_of(which, holds)) is not None:
                found.kept += conditions
                found.selected += conditions
                return cases[holds]
    for weights, mask in (value.operands, value.operands[::-1]) if value.name == "mul" else ():
        for reading in readings_of(mask):
            if reading.outside == 0 and math.isfinite(reading.inside):
                found.kept += reading.conditions
                found.factor *= float(reading.inside)
                return weights
    return value


def _dropped_column(value: Value) -> int | None:
    """0 or -1 if `value` is an array without its first or its last key, and otherwise None."""
    if (
        value.name != "slice"
        or KEYS not in value.labels
        or any(map(jax.export.is_symbolic_dim, value.node.aval.shape))
    ):
        return None
    params, axis = value.node.eqn.params, value.labels.index(KEYS)
    longer = tuple(size + (i == axis) for i, size in enumerate(value.node.aval.shape))
    if value.node.operands[0].aval.shape != longer or set(params["strides"] or [1]) != {1}:
        return None
    return params["start_indices"][axis] - 1


def _take_softmax(exponentials: Value, total: Value, found: Weights) -> None:
    own_sum, *more = _summands(total)
    found.anchor, (scores,) = own_sum.node, exponentials.operands
    if (summed := own_sum.reduced("reduce_sum", KEYS)) is None:
        raise NearMiss(found.anchor, PATTERN, "the softmax does not run over just the keys")
    unshifted, shift = scores.operands if scores.name == "sub" else (scores, None)
    if more:
        found.sink = _sink_in_sum(more[0], shift)
    if shift is not None and is_maximum(shift, unshifted, KEYS, at_least=found.sink):
        scores = unshifted
    elif more:
        found.sink = _sink_in_sum(more[0], None)
    if more and found.sink is None:
        raise NearMiss(found.anchor, PATTERN, "the softmax's sum has another term, which is not a sink's")
    if summed != exponentials and not _skips_only_zeros(summed, exponentials, scores):
        raise NearMiss(found.anchor, PATTERN, "the softmax's sum is not that of its exponentials")
    while not more and scores.name == "sub" and is_maximum(scores.operands[1], scores.operands[0], KEYS):
        scores = scores.operands[0]
    found.scores = scores


def _sink_in_sum(term: Value, shift: Value | None) -> Value | float | None:
    """The logit whose exponential is `term`, after `shift` has been subtracted from it."""
    if shift is None and term.constant is not None:
        return math.log(term.constant) if 0 < term.constant < math.inf else None
    if term.name != "exp":
        return None
    (logit,) = term.operands
    if shift is None:
        return logit
    if logit.name == "neg" and logit.operands == [shift]:
        return 0.0
    return logit.operands[0] if logit.name == "sub" and logit.operands[1] == shift else None


def _skips_only_zeros(summed: Value, exponentials: Value, scores: Value) -> bool:
    """Whether the sum leaves out just the scores that are -inf, as that of `softmax(where=)` does."""
    if not summed.name == scores.name == "select_n" or not len(summed.operands) == len(scores.operands) == 3:
        return False
    (which, zero, kept), (own_which, fill, _) = summed.operands, scores.operands
    return (
        are_equal(which, own_which)
        and (zero.constant, fill.constant) == (0, -math.inf)
        and kept == exponentials
    )


def _take_sink_column(found: Weights, side: int, regrouping: Regrouping) -> None:
    joined = regrouping.behind(found.scores)
    axis, pieces = joined.node.eqn.params.get("dimension") if joined.name else None, joined.node.operands
    if (
        found.sink is not None
        or joined.name != "concatenate"
        or len(pieces) != 2
        or joined.labels[axis] != KEYS  # type: ignore[index]
        or pieces[side].aval.shape[axis] != 1
    ):
        raise NearMiss(found.anchor, PATTERN, "a column of its weights is dropped, and that is not a sink's")
    found.sink, found.scores = joined.operands[side], joined.operands[~side]


def refuse_softmax(last: Node, why: str | None = None) -> None:
    """Reports a near miss if a softmax lies between an earlier product and the unknown step `last`."""
    name = last.eqn.primitive.name if last.eqn else ""
    for node in _sources(last):
        is_call = node.flow is not None and node.eqn in node.flow.nested and node.name != "copy"
        if is_call and _is_softmax_alone(node.flow.nested[node.eqn]):
            anchor, reason = node, f"its softmax is inside {node.eqn.primitive.name}, apart from its products"
        elif node.name in ("exp", "exp2") and (total := _sum_near(node)) is not None:
            anchor, reason = (
                total,
                f"its weights pass through {name} after the softmax, and that is not dropout",
            )
            if node.name == "exp2":
                reason = "its softmax is written with exp2"
            elif node is last:
                reason = "its exponentials are not divided by their sum before the second product"
        else:
            continue
        if any(source.name == "dot_general" for source in _sources(node)):
            raise NearMiss(anchor, PATTERN, why or reason)


def _sources(first: Node) -> list[Node]:
    """A node and the nearest ones that it is computed from, up to any product, without the broadcast ones."""
    found = [first]
    for node in found:
        if node.name != "dot_general" and len(found) < _MOST_SEARCHED:
            found += [x for x in node.operands if x not in found and 2 * _size(x) >= _size(first)]
    return found


def _size(node: Node) -> int:
    shape = getattr(node.aval, "shape", ())
    return math.prod([1000 if jax.export.is_symbolic_dim(size) else int(size) for size in shape])


def _sum_near(exponentials: Node) -> Node | None:
    """The sum of these exponentials, or the one in a log-sum-exp that has been subtracted before them."""
    after: list[Any] = [exponentials]
    for _ in range(3):
        after = [
            reader for node in after for reader in node.readers if reader and reader.name != "dot_general"
        ]
        if total := next((node for node in after if node.name == "reduce_sum"), None):
            return total
    before = [exponentials]
    for _ in range(8):
        before = [x for node in before for x in node.operands if node.name != "dot_general"][:_MOST_SEARCHED]
        if total := next((x for x in before if x.name == "reduce_sum" and x.operands[0].name == "exp"), None):
            return total
    return None


def _is_softmax_alone(flows: Iterable[Dataflow]) -> bool:
    def names(flows: Iterable[Dataflow]) -> Iterator[str]:
        for flow in flows:
            for eqn in flow.jaxpr.eqns:
                yield eqn.primitive.name
                yield from names(flow.nested.get(eqn, ()))

    found = set(names(flows))
    return {"exp", "reduce_sum"} <= found and found.isdisjoint(table.PRODUCTS)
