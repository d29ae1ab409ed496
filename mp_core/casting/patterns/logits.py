"""Follows logits, or their log-probabilities, back to the product of the output head."""

import dataclasses
from typing import Any

import jax
from jax import lax

from mp_core.casting import table
from mp_core.casting.patterns.graph import Labels, Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.match import arranged
from mp_core.casting.patterns.softmax import is_maximum

# The label of the axis that the softmax runs over.
CLASSES = "classes"
# Logits are no more steps than this from their product.
_DEEPEST = 16


@dataclasses.dataclass(frozen=True)
class Head:
    """The logits `scale * z` or `softcap * tanh(scale * z / softcap)`, where `z` is a product plus biases."""

    product: Node
    class_axis: int
    biases: tuple[tuple[Node, float], ...]
    scale: float
    softcap: float | None


@dataclasses.dataclass(frozen=True)
class _Move:
    """A slice, a reshape or a reshard. `operand` labels its operand, and `before` the last result."""

    node: Node
    before: Labels
    operand: Labels

    def applied(self, tokens: jax.Array) -> jax.Array:
        tokens, params = (
            arranged(tokens, per_token(self.before), per_token(self.operand)),
            self.node.eqn.params,
        )
        if self.node.name == "slice":
            limits = [
                1 if a == CLASSES else n for a, n in zip(self.operand, params["limit_indices"], strict=True)
            ]
            return lax.slice(tokens, params["start_indices"], limits, params["strides"])
        if self.node.name == "reshard":
            return jax.sharding.reshard(
                tokens, token_type(self.node.aval, self.operand.index(CLASSES)).sharding
            )
        result = token_type(self.node.aval, self.node.aval.ndim - 1)
        return tokens.reshape(result.shape, out_sharding=params["sharding"] and result.sharding)


@dataclasses.dataclass(frozen=True)
class Logits:
    """An array that is `factor` times a head's logits or log-probabilities, with its tokens rearranged.

    Attributes:
        product: The head's product.
        moved: The result of the last move, or else the product.
        before_cap: The factor of `z` inside the `tanh`, if there is one.
        normalized: If the array holds log-probabilities, the head that they belong to.
    """

    product: Value
    moved: Value
    moves: tuple[_Move, ...] = ()
    biases: tuple[tuple[Node, float], ...] = ()
    before_cap: float | None = None
    factor: float = 1.0
    normalized: Head | None = None

    @property
    def head(self) -> Head:
        if self.normalized is not None:
            return self.normalized
        scale, cap = (
            (self.factor, None) if self.before_cap is None else (self.before_cap * self.factor, self.factor)
        )
        return Head(self.product.node, self.product.labels.index(CLASSES), self.biases, scale, cap)

    def arrange(self, tokens: jax.Array, labels: Labels) -> jax.Array:
        """Rearranges an array that is shaped like the product with one class, as the logits were."""
        for move in self.moves:
            tokens = move.applied(tokens)
        return arranged(tokens, per_token(self.moved.labels), per_token(labels))


def per_token(labels: Labels) -> Labels:
    """The labels of an array that has size 1 in place of the classes."""
    return tuple(None if label == CLASSES else label for label in labels)


def token_type(aval: Any, class_axis: int) -> Any:
    """The type of an f32 array that has size 1 in place of the classes."""
    shape, spec = list(aval.shape), list(aval.sharding.spec.partitions)
    shape[class_axis], spec[class_axis] = 1, None
    sharding = aval.sharding.update(spec=jax.P(*spec))
    return aval.update(shape=tuple(shape), dtype=jax.numpy.float32, weak_type=False, sharding=sharding)


def labelled(rank: int, class_axis: int) -> Labels:
    return tuple(CLASSES if axis == class_axis else f"token{axis}" for axis in range(rank))


def parse(value: Value, size: Any, depth: int = 0) -> Logits | None:
    """Matches logits or log-probabilities. `size` is that of their reader, so that no token is repeated."""
    if CLASSES not in value.labels or value.node.aval.size != size or depth > _DEEPEST:
        return None
    if value.name == "dot_general":
        return Logits(value, value) if table.is_product(value.node.eqn) else None
    if value.name in ("slice", "reshape", "reshard"):
        return _moved(value, depth)
    factor, rest = (-1.0, value.operands[0]) if value.name == "neg" else without_constant_factor(value)
    if rest != value:
        inner = parse(rest, size, depth + 1)
        return inner and dataclasses.replace(inner, factor=inner.factor * factor)
    if (logits := _normalized(value)) is not None:
        inner = parse(logits, size, depth + 1)
        return (
            None
            if not inner or inner.normalized
            else dataclasses.replace(inner, normalized=inner.head, factor=1.0)
        )
    if value.name == "tanh":
        inner = _uncapped(value.operands[0], size, depth)
        return inner and dataclasses.replace(inner, before_cap=inner.factor, factor=1.0)
    for logits, bias in (value.operands, value.operands[::-1]) if value.name == "add" else ():
        if set(bias.labels) - {None} == {CLASSES} and (inner := _uncapped(logits, size, depth)):
            return dataclasses.replace(inner, biases=(*inner.biases, (bias.node, 1 / inner.factor)))
    return None


def _uncapped(value: Value, size: Any, depth: int) -> Logits | None:
    inner = parse(value, size, depth + 1)
    return inner if inner and inner.normalized is None and inner.before_cap is None else None


def _moved(value: Value, depth: int) -> Logits | None:
    (operand,), axis, shape = value.node.operands[:1], value.labels.index(CLASSES), value.node.aval.shape
    if value.name == "reshape":
        is_plain = value.node.eqn.params["dimensions"] is None and axis == len(shape) - 1
        axis = operand.aval.ndim - 1
    else:
        is_plain = True
    if not is_plain or operand.aval.shape[axis] != shape[value.labels.index(CLASSES)]:
        return None
    labels = labelled(operand.aval.ndim, axis)
    if (inner := parse(value_of(operand, labels), operand.aval.size, depth + 1)) is None:
        return None
    return dataclasses.replace(
        inner, moved=value, moves=(*inner.moves, _Move(value.node, inner.moved.labels, labels))
    )


def logsumexp_of(value: Value) -> Value | None:
    """If `value` is `log(sum(exp(x)))` or `log(sum(exp(x - max))) + max`, returns `x`."""
    if value.name == "log":
        (total,) = value.operands
        exponentials = (total.operands[0] if total.name == "abs" else total).reduced("reduce_sum", CLASSES)
        return exponentials.operands[0] if exponentials is not None and exponentials.name == "exp" else None
    for logarithm, shift in (value.operands, value.operands[::-1]) if value.name == "add" else ():
        shifted = logsumexp_of(logarithm) if logarithm.name == "log" else None
        if shifted is not None and _is_shifted(shifted) and shifted.operands[1] == shift:
            return shifted.operands[0]
    return None


def _normalized(value: Value) -> Value | None:
    """If `value` is `x - logsumexp(x)`, returns `x` without the maximum that may have been subtracted."""
    if value.name != "sub" or CLASSES in value.operands[1].labels:
        return None
    x, total = value.operands
    if logsumexp_of(total) != x:
        return None
    return x.operands[0] if _is_shifted(x) else x


def _is_shifted(value: Value) -> bool:
    return value.name == "sub" and is_maximum(value.operands[1], value.operands[0], CLASSES)
