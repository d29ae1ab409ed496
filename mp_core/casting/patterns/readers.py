"""Matches the steps that turn a token's logits into one number, and writes each with the loss op's terms."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_core.casting.equations import F32, bind, convert
from mp_core.casting.patterns import logits as parsing
from mp_core.casting.patterns.evaluation import Evaluator
from mp_core.casting.patterns.graph import Labels, Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.logits import CLASSES, Logits, per_token
from mp_core.casting.patterns.match import arranged

# The op's results by name: its terms and "argmax". Each is shaped like the product with one class.
Terms = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Reader:
    """A node that reads logits and has no axis of classes.

    Attributes:
        terms: The results of the op that `value` uses.
        value: Computes the node.
        needs: The nodes that `value` and `labels` evaluate.
        labels: If the node picks classes, returns them as an array of the logits' shape with one class.
        axes: The labels of that array's axes.
    """

    node: Node
    logits: Logits
    terms: tuple[str, ...]
    value: Callable[[Terms, Evaluator], jax.Array]
    needs: Sequence[Node] = ()
    labels: Callable[[Evaluator], jax.Array] | None = None
    axes: Labels = ()


def match(node: Node) -> Reader | None:
    if node.name in ("add", "log"):
        return _logsumexp(node)
    if node.name == "gather":
        return _gather(node)
    if node.name in ("argmax", "reduce_sum"):
        along = _argmax if node.name == "argmax" else _sum_over_classes
        return next(filter(None, (along(node, axis) for axis in node.eqn.params["axes"])), None)
    return None


def _operand(node: Node, class_axis: int) -> tuple[Value, Labels, Any]:
    """The node's first operand, the labels of its axes, and its size."""
    aval = node.operands[0].aval
    labels = parsing.labelled(aval.ndim, class_axis)
    return value_of(node.operands[0], labels), labels, aval.size


def _logsumexp(node: Node) -> Reader | None:
    sizes = node.aval.shape
    labels = tuple(None if size == 1 else f"token{axis}" for axis, size in enumerate(sizes))
    x = parsing.logsumexp_of(Value(node, labels))
    if x is None or (logits := parsing.parse(x, x.node.aval.size)) is None or logits.normalized:
        return None
    return Reader(node, logits, ("logsumexp",), lambda terms, _: logits.arrange(terms["logsumexp"], labels))


def _argmax(node: Node, axis: int) -> Reader | None:
    operand, labels, size = _operand(node, axis)
    if (logits := parsing.parse(operand, size)) is None or logits.factor < 0:
        return None
    return Reader(
        node, logits, ("argmax",), lambda terms, _: logits.arrange(terms["argmax"], labels).squeeze(axis)
    )


def _at_label(logits: Logits, terms: Terms, term: str = "label") -> jax.Array:
    """The array's element at the label. With the term "uniform", its mean over the classes."""
    return -logits.factor * terms[term] if logits.normalized else terms["logsumexp"] - terms[term]


def _with_logsumexp(logits: Logits, *terms: str) -> tuple[str, ...]:
    return terms if logits.normalized else (*terms, "logsumexp")


def _gather(node: Node) -> Reader | None:
    """Matches `take_along_axis(logits, labels)` and `logits[arange(tokens), labels]`."""
    numbers, (source, indices) = node.eqn.params["dimension_numbers"], node.operands
    if any(size != 1 for size in node.eqn.params["slice_sizes"]) or not _has_static_shape(source):
        return None
    for axis in numbers.start_index_map:
        operand, labels, size = _operand(node, axis)
        if (logits := parsing.parse(operand, size)) is not None and _visits_tokens_in_order(node, axis):
            break
    else:
        return None
    column = numbers.start_index_map.index(axis)
    classes, shape = source.aval.shape[axis], parsing.token_type(source.aval, axis).shape

    def given_and_nearest(evaluate: Evaluator) -> tuple[jax.Array, jax.Array]:
        given = jnp.asarray(evaluate(indices))
        given = given.astype(np.int32) if given.dtype.itemsize < 4 else given
        is_class = lax.broadcasted_iota(np.int32, given.shape, given.ndim - 1) == column
        return given, jnp.where(is_class, jnp.clip(given, 0, classes - 1), 0)

    def value(terms: Terms, evaluate: Evaluator) -> jax.Array:
        # The same gather on the picked elements alone treats a label out of range as the original does.
        given, nearest = given_and_nearest(evaluate)
        picked = convert(logits.arrange(_at_label(logits, terms), labels), source.aval.dtype)
        return bind(node.eqn, [picked, given - nearest], indices_are_sorted=False)[0]

    def labels_of(evaluate: Evaluator) -> jax.Array:
        return given_and_nearest(evaluate)[1][..., column].reshape(shape)

    return Reader(node, logits, _with_logsumexp(logits, "label"), value, [indices], labels_of, labels)


def _has_static_shape(node: Node) -> bool:
    return not any(map(jax.export.is_symbolic_dim, node.aval.shape))


def _visits_tokens_in_order(gather: Node, class_axis: int) -> bool:
    """Whether the gather's n-th index reads the n-th token, and there are as many indices as tokens."""
    numbers, (source, indices) = gather.eqn.params["dimension_numbers"], gather.operands
    shape = indices.aval.shape[:-1]
    grid = np.indices(shape, sparse=True)
    positions: dict[int, Any] = {
        axis: grid[own]
        for axis, own in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    }
    columns = indices.operands if indices.name == "concatenate" else [indices]
    if len(columns) != len(numbers.start_index_map) or any(
        each.aval.shape != (*shape, 1) for each in columns
    ):
        return False
    for axis, column in zip(numbers.start_index_map, columns, strict=True):
        if axis != class_axis:
            if (
                column.static is None
                or not ((column.static >= 0) & (column.static < source.aval.shape[axis])).all()
            ):
                return False
            positions[axis] = column.static[..., 0]
    token, tokens = np.zeros(shape, np.int64), source.aval.size // source.aval.shape[class_axis]
    for axis, size in enumerate(source.aval.shape):
        token = token if axis == class_axis else token * size + positions.get(axis, 0)
    return np.array_equal(token.ravel(), np.arange(tokens))


@dataclasses.dataclass(frozen=True)
class _Target:
    """The array `on * one_hot(labels) + everywhere`."""

    labels: Value | None
    on: float = 1.0
    everywhere: float = 0.0


def _sum_over_classes(node: Node, axis: int) -> Reader | None:
    """Matches a sum of the logits times a one-hot, which may be smoothed, and times weights of the tokens."""
    operand, labels, size = _operand(node, axis)
    selects = operand.name == "select_n" and len(operand.operands) == 3 and operand.operands[1].constant == 0
    factors = operand.operands[::2] if selects else _factors(operand, size)
    wide = [factor for factor in factors if CLASSES in factor.labels]
    weights = [factor for factor in factors if CLASSES not in factor.labels]
    if not 1 <= len(wide) <= 2 or (selects and weights):
        return None
    for x, *other in (wide, wide[::-1]):
        target = _target(other[0]) if other else _Target(None, 0.0, 1.0)
        if target is not None and (logits := parsing.parse(x, size)) is not None:
            break
    else:
        return None
    classes = node.operands[0].aval.shape[axis]

    def token_values(x: Value, evaluate: Evaluator) -> jax.Array:
        return arranged(evaluate(x.node), x.labels, per_token(labels))

    def labels_of(evaluate: Evaluator) -> jax.Array:
        assert target.labels is not None
        return jnp.clip(token_values(target.labels, evaluate), 0, classes - 1)

    def value(terms: Terms, evaluate: Evaluator) -> jax.Array:
        parts = []
        if target.labels is not None:
            is_in_range = token_values(target.labels, evaluate) == labels_of(evaluate)
            parts.append(
                jnp.where(is_in_range, target.on * logits.arrange(_at_label(logits, terms), labels), 0)
            )
        if target.everywhere:
            parts.append(
                target.everywhere * classes * logits.arrange(_at_label(logits, terms, "uniform"), labels)
            )
        total = sum(parts[1:], parts[0])
        for weight in weights:
            total *= convert(token_values(weight, evaluate), F32)
        return total.sum(node.eqn.params["axes"])

    terms = ("label",) * (target.labels is not None) + ("uniform",) * bool(target.everywhere)
    needs = [x.node for x in (target.labels, *weights) if x is not None]
    picks = None if target.labels is None else labels_of
    return (
        Reader(node, logits, _with_logsumexp(logits, *terms), value, needs, picks, labels) if terms else None
    )


def _factors(value: Value, size: Any, depth: int = 0) -> list[Value]:
    """Splits a product of arrays, without taking logits or a one-hot apart."""
    is_whole = value.name != "mul" or CLASSES not in value.labels or depth > 3
    if is_whole or _target(value) is not None or parsing.parse(value, size) is not None:
        return [value]
    return [factor for operand in value.operands for factor in _factors(operand, size, depth + 1)]


def _target(value: Value, depth: int = 0) -> _Target | None:
    if depth > 6 or CLASSES not in value.labels:
        return None
    if value.name == "eq":
        for labels, classes in (value.operands, value.operands[::-1]):
            if (
                CLASSES not in labels.labels
                and jnp.issubdtype(labels.node.aval.dtype, jnp.integer)
                and _counts(classes)
            ):
                return _Target(labels)
        return None
    if value.name == "convert_element_type" and value.node.operands[0].aval.dtype == np.bool_:
        return _target(value.operands[0], depth + 1)
    factor, rest = (-1.0, value.operands[0]) if value.name == "neg" else without_constant_factor(value)
    shift: float | None = 0.0
    if not jnp.issubdtype(value.node.aval.dtype, jnp.floating):
        return None
    if value.name == "add":
        rest, shift = next(
            ((a, b.constant) for a, b in (value.operands, value.operands[::-1]) if b.constant is not None),
            (value, None),
        )
    elif value.name == "select_n" and len(value.operands) == 3:
        rest, shift, on = value.operands[0], *(case.constant for case in value.operands[1:])
        factor = np.nan if shift is None or on is None else on - shift
    if (
        rest == value
        or shift is None
        or not np.isfinite([factor, shift]).all()
        or not (inner := _target(rest, depth + 1))
    ):
        return None
    return _Target(inner.labels, inner.on * factor, inner.everywhere * factor + shift)


def _counts(value: Value) -> bool:
    """Whether `value` is 0, 1, 2 and so on along the classes."""
    static = value.node.static if set(value.labels) - {None} == {CLASSES} else None
    return static is not None and np.array_equal(static.ravel(), np.arange(value.node.aval.size))
