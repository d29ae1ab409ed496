"""Matches attention's weights: `softmax(where(mask, query · key * scale + bias, fill))`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mp_core.casting.patterns.graph import Node, Value, dot_operand_labels, value_of, without_constant_factor
from mp_core.casting.patterns.match import NearMiss
from mp_kernels.ops.attention.problem import ERASES_SCORES

PATTERN = "attention"
# The label of the axis that the softmax runs over.
KEYS = "keys"
# The masks in use add or fill in -1e4 or less. A higher value would leave a masked key some weight.
_HIGHEST_MASK = -9e3
# How many operations between the softmax and the second product are searched, to report a near miss.
_DEEPEST_CHANGE = 3


@dataclasses.dataclass
class Scores:
    """The parts of the scores.

    Attributes:
        product: The product of the queries and the keys, and `scale` its factor.
        biases: The terms that are added to it, each with its factor.
        masks: The conditions for keeping a score, each with True if it must hold and False if it must not.
        fill: The score that replaces the others.
    """

    product: Value
    scale: float = 1.0
    biases: list[tuple[Value, float]] = dataclasses.field(default_factory=list)
    masks: list[tuple[Value, bool]] = dataclasses.field(default_factory=list)
    fill: float | None = None


def softmax_of(weights: Value) -> tuple[Value, Node] | None:
    """If `weights` is a softmax along the keys, returns its operand and its sum."""
    if weights.name == "mul":
        pairs = [
            (a, b.operands[1]) for a, b in (weights.operands, weights.operands[::-1]) if _is_reciprocal(b)
        ]
    else:
        pairs = [(weights.operands[0], weights.operands[1])] if weights.name == "div" else []
    for exponentials, total in pairs:
        if exponentials.name == "exp" and total.reduced("reduce_sum", KEYS) == exponentials:
            (scores,) = exponentials.operands
            if scores.name == "sub" and _is_maximum(scores.operands[1], scores.operands[0]):
                scores = scores.operands[0]
            return scores, total.node
    return None


def _is_reciprocal(value: Value) -> bool:
    return value.name == "div" and value.operands[0].constant == 1


def _is_maximum(value: Value, scores: Value) -> bool:
    if value.name == "stop_gradient":
        return _is_maximum(value.operands[0], scores)
    if value.name == "max":
        return any(
            a.constant == -math.inf and _is_maximum(b, scores)
            for a, b in (value.operands, value.operands[::-1])
        )
    return value.reduced("reduce_max", KEYS) == scores


def refuse_changed_softmax(weights: Value, depth: int = 0) -> None:
    """Reports a near miss if `weights` is a softmax that something has changed, or one along another axis."""
    if weights.name not in ("mul", "div", "select_n") or depth > _DEEPEST_CHANGE:
        return
    if depth and (softmax := softmax_of(weights)) is not None:
        raise NearMiss(softmax[1], PATTERN, "the weights are changed after the softmax, as by dropout")
    if weights.name == "div" and [operand.name for operand in weights.operands] == ["exp", "reduce_sum"]:
        raise NearMiss(weights.operands[1].node, PATTERN, "the softmax does not run over just the keys")
    for operand in weights.operands:
        refuse_changed_softmax(operand, depth + 1)


def parse(scores: Value, anchor: Node) -> Scores:
    parts = Scores(scores)
    while True:
        factor, parts.product = without_constant_factor(parts.product)
        parts.scale *= factor
        name = parts.product.name
        if name == "dot_general":
            if masks_compete(parts) and parts.fill is not None and parts.fill > ERASES_SCORES:
                raise NearMiss(
                    anchor, PATTERN, f"its bias may outweigh its mask, which fills in {parts.fill:g}"
                )
            return parts
        if name == "select_n" and len(parts.product.node.operands) == 3:
            _take_mask(parts, anchor)
        elif name in ("add", "sub"):
            left, right = parts.product.operands
            if name == "add" and _distance_to_product(right) < _distance_to_product(left):
                left, right = right, left
            parts.product = left
            parts.biases.append((right, parts.scale * (1 if name == "add" else -1)))
        else:
            raise NearMiss(
                anchor,
                PATTERN,
                f"the scores come from {name or 'another computation'}, and not from a product",
            )


def _take_mask(parts: Scores, anchor: Node) -> None:
    condition, *cases = parts.product.operands
    kept = int(cases[0].constant is not None)
    fill = cases[1 - kept].constant
    if fill is None or not fill * parts.scale <= _HIGHEST_MASK or condition.node.aval.dtype != np.bool_:
        raise NearMiss(anchor, PATTERN, "the masked scores are not replaced by a large negative constant")
    # In these two cases, the keys of a fully masked row would not have equal weights.
    if parts.biases or parts.fill not in (None, fill * parts.scale):
        raise NearMiss(anchor, PATTERN, "the masked scores are changed again")
    parts.fill, parts.product = fill * parts.scale, cases[kept]
    parts.masks += _conditions(condition, bool(kept))


def _conditions(value: Value, holds: bool) -> Iterator[tuple[Value, bool]]:
    if value.name == "not":
        yield from _conditions(value.operands[0], not holds)
    elif value.name == ("and" if holds else "or") and all(operand.input for operand in value.operands):
        for operand in value.operands:
            yield from _conditions(operand, holds)
    elif value.constant != holds:
        yield value, holds


def _distance_to_product(value: Value, depth: int = 0) -> float:
    """How far away the nearest product is. One with more axes counts as nearer, as a bias may be one too."""
    if value.name == "dot_general":
        return depth - sum(label is not None for label in value.labels) * 100
    if depth > 5 or value.name not in ("add", "sub", "mul", "div", "select_n", "tanh"):
        return math.inf
    return min(_distance_to_product(operand, depth + 1) for operand in value.operands)


def take_causal_mask(parts: Scores, candidates: Sequence[str]) -> str | None:
    """Removes a constant causal mask from `parts`, if it has one, and returns the label of its queries."""
    for value, holds in parts.masks:
        if value.node.static is not None and (
            label := _causal_axis(value, value.node.static == holds, candidates)
        ):
            parts.masks.remove((value, holds))
            return label
    # Beside another mask, an additive one matters in fully masked rows.
    if len(parts.biases) == 1 and not parts.masks and (static := parts.biases[0][0].node.static) is not None:
        ((value, factor),) = parts.biases
        is_mask = ((static == 0) | (static.astype(np.float64) * factor <= _HIGHEST_MASK)).all()
        if is_mask and (label := _causal_axis(value, static == 0, candidates)):
            parts.biases.clear()
            return label
    return None


def _causal_axis(value: Value, allowed: np.ndarray, candidates: Sequence[str]) -> str | None:
    varying = [label for label, size in zip(value.labels, allowed.shape, strict=True) if size != 1]
    others = [label for label in varying if label != KEYS]
    if len(varying) != 2 or len(others) != 1 or others[0] not in candidates:
        return None
    matrix = allowed.squeeze() if varying[1] == KEYS else allowed.squeeze().T
    return others[0] if np.array_equal(matrix, np.tri(*matrix.shape, dtype=bool)) else None


def lowest_bias(parts: Scores) -> float:
    """A lower bound of the sum of the biases."""

    def lowest(bias: Value, factor: float) -> float:
        if (static := bias.node.static) is not None:
            return float((static.astype(np.float64) * factor).min(initial=0))
        if bias.name == "select_n":
            return min(lowest(case, factor) for case in bias.operands[1:])
        return -math.inf

    return sum(lowest(*bias) for bias in parts.biases)


def masks_compete(parts: Scores) -> bool:
    """Whether there is a mask and also a bias that may act as one, so that a masked key can be the best."""
    return parts.fill is not None and not lowest_bias(parts) > _HIGHEST_MASK


def factors_of(product: Value, contracted: str) -> list[Value] | None:
    """The two operands of a product that contracts one axis, which gets the label `contracted`."""
    node = product.node
    (summed, _), _ = node.eqn.params["dimension_numbers"]
    if sum(node.operands[0].aval.shape[axis] != 1 for axis in summed) != 1:
        return None
    labels = dot_operand_labels(node, product.labels, contracted)
    return [value_of(*pair, product.constraint) for pair in zip(node.operands, labels, strict=True)]
