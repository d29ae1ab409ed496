"""Matches attention's scores: `where(mask, cap(query · key * scale) + bias, fill)`."""

import dataclasses
import math

import numpy as np

from mp_core.casting.patterns.conditions import Condition, TwoValued, conditions_of, readings_of
from mp_core.casting.patterns.graph import Node, Value, dot_operand_labels, value_of, without_constant_factor
from mp_core.casting.patterns.match import INSIDE_A_CALL, NearMiss
from mp_core.casting.patterns.regrouping import Regrouping
from mp_core.casting.patterns.weights import PATTERN
from mp_kernels.ops.attention.problem import ERASES_SCORES

# The masks in use add or fill in -1e4 or less. A higher value would leave a masked key some weight.
_HIGHEST_MASK = -9e3


@dataclasses.dataclass
class Scores:
    """The parts of the scores.

    Attributes:
        product: The product of the queries and the keys, and `scale` its factor.
        biases: The terms that are added to it, each with its factor.
        masks: The conditions for keeping a score.
        fill: The number that replaces the other scores, or with `adds_fill` is added to them.
    """

    product: Value
    scale: float = 1.0
    softcap: float | None = None
    biases: list[tuple[Value, float]] = dataclasses.field(default_factory=list)
    masks: list[Condition] = dataclasses.field(default_factory=list)
    fill: float | None = None
    adds_fill: bool = False

    @property
    def lowest_bias(self) -> float:
        """A lower bound of the sum of the biases."""
        return sum(_lowest(*bias) for bias in self.biases)

    @property
    def masks_compete(self) -> bool:
        """Whether there is a mask and a bias that may act as one, so that a masked key can be the best."""
        return self.fill is not None and not self.lowest_bias > _HIGHEST_MASK


def parse(scores: Value, anchor: Node, regrouping: Regrouping) -> Scores:
    parts = Scores(scores)
    while (value := parts.product).name != "dot_general":
        factor, parts.product = without_constant_factor(regrouping.behind(value))
        parts.scale *= factor
        if parts.product != value:
            continue
        if parts.softcap is not None:
            raise NearMiss(anchor, PATTERN, f"its scores come from {_origin(value)} before the soft cap")
        if value.name == "select_n" and len(value.operands) == 3:
            _take_mask(parts, anchor)
        elif value.name in ("add", "sub"):
            left, right = value.operands
            if value.name == "add" and _distance_to_product(right) < _distance_to_product(left):
                left, right = right, left
            parts.product = left
            parts.biases += _summands(right, parts.scale * (1 if value.name == "add" else -1))
        elif value.name == "tanh":
            parts.softcap, (parts.product,) = abs(parts.scale), value.operands
        else:
            raise NearMiss(anchor, PATTERN, f"the scores come from {_origin(value)}, and not from a product")
    if parts.fill is None:
        _take_additive_mask(parts)
    elif parts.masks_compete and parts.fill > ERASES_SCORES:
        raise NearMiss(anchor, PATTERN, f"its bias may outweigh its mask, which fills in {parts.fill:g}")
    return parts


def _origin(value: Value) -> str:
    return value.node.eqn.primitive.name if value.node.eqn else "outside the function"


def _take_mask(parts: Scores, anchor: Node) -> None:
    condition, *cases = parts.product.operands
    kept = cases[0].constant is not None
    fill = cases[not kept].constant
    if fill is None or not fill * parts.scale <= _HIGHEST_MASK or condition.node.aval.dtype != np.bool_:
        raise NearMiss(anchor, PATTERN, "the masked scores are not replaced by a large negative constant")
    # In these two cases, the keys of a fully masked row would not have equal weights.
    if (parts.biases and fill * parts.scale != -math.inf) or parts.fill not in (None, fill * parts.scale):
        raise NearMiss(anchor, PATTERN, "the masked scores are changed again")
    if (conditions := conditions_of(condition, kept)) is None:
        raise NearMiss(anchor, PATTERN, INSIDE_A_CALL)
    parts.fill, parts.product = fill * parts.scale, cases[kept]
    parts.masks += conditions


def _summands(bias: Value, factor: float, depth: int = 3) -> list[tuple[Value, float]]:
    """Takes a sum apart if one of its terms is a mask, as when T5 adds its mask to its learned bias."""
    if bias.name == "add" and depth and _additive_mask(bias, factor) is None:
        terms = [term for operand in bias.operands for term in _summands(operand, factor, depth - 1)]
        if any(_additive_mask(*term) for term in terms):
            return terms
    return [(bias, factor)]


def _additive_mask(bias: Value, factor: float) -> TwoValued | None:
    readings = readings_of(bias)
    return next((x for x in readings if x.inside == 0 and float(x.outside) * factor <= _HIGHEST_MASK), None)


def _take_additive_mask(parts: Scores) -> None:
    """Turns the largest additive mask into conditions.

    Any others remain biases, because a key that two of them mask loses to a key that only one masks.
    """
    found = [(mask, bias) for bias in parts.biases if (mask := _additive_mask(*bias))]
    if found:
        mask, bias = max(found, key=lambda pair: len({a for x in pair[0].conditions for a in x.term.labels}))
        parts.biases.remove(bias)
        parts.masks, parts.fill = list(mask.conditions), float(mask.outside) * bias[1]
        parts.adds_fill = parts.fill > -math.inf


def _distance_to_product(value: Value, depth: int = 0) -> float:
    """How far away the nearest product is. One with more axes counts as nearer, as a bias may be one too."""
    if value.name == "dot_general":
        return depth - sum(label is not None for label in value.labels) * 100
    if depth > 7 or value.name not in ("add", "sub", "mul", "div", "select_n", "tanh", "reshape"):
        return math.inf
    if value.name == "reshape":
        source = value.node.operands[0]
        return _distance_to_product(value_of(source, ["any"] * source.aval.ndim), depth + 1)
    return min(_distance_to_product(operand, depth + 1) for operand in value.operands)


def _lowest(bias: Value, factor: float) -> float:
    if (static := bias.node.static) is not None:
        return float((static.astype(np.float64) * factor).min(initial=0))
    for reading in readings_of(bias):
        return min(0, float(reading.inside) * factor, float(reading.outside) * factor)
    if bias.name == "select_n":
        return min(_lowest(case, factor) for case in bias.operands[1:])
    return -math.inf


def factors_of(product: Value, contracted: str) -> list[Value] | None:
    """The two operands of a product that contracts one axis, which gets the label `contracted`."""
    node = product.node
    (summed, _), _ = node.eqn.params["dimension_numbers"]
    if sum(node.operands[0].aval.shape[axis] != 1 for axis in summed) != 1:
        return None
    labels = dot_operand_labels(node, product.labels, contracted)
    return [value_of(*pair, product.constraint) for pair in zip(node.operands, labels, strict=True)]
