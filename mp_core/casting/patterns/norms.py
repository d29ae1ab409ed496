"""Matches `(x - mean) * rsqrt(variance + eps) * scale + bias`, and the same with parts left out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from mp_core.casting import table
from mp_core.casting.equations import F32, actual_dtype, convert
from mp_core.casting.patterns import graph
from mp_core.casting.patterns.graph import Node, Value, value_of, without_constant_factor
from mp_core.casting.patterns.match import Match, NearMiss, arranged, inputs_of, typed_like
from mp_core.ops import norms

ROOTS = table.names("mul div add")
_PATTERN = "a norm"
# The label of the last axis.
_WIDTH = "width"
_ROOT_POWERS = {"rsqrt": -0.5, "sqrt": 0.5}
# A norm's factors are no more multiplications apart than this.
_DEEPEST_FACTOR = 5
# The op multiplies in another order than the traced code, which shows if a factor is extreme.
_LEAST_GAIN = 2.0**-40


@dataclasses.dataclass(frozen=True)
class _Statistics:
    """The rows whose variance or mean square is taken, and the sums that it is made of."""

    x: Value
    eps: float
    centred: bool
    sums: tuple[Node, ...]


def match(root: Node) -> Match | None:
    """Matches a norm that ends at `root`."""
    if not root.aval.ndim or not graph.is_at_most_f32(root.aval.dtype):
        return None
    whole = value_of(root, [*(f"row{axis}" for axis in range(root.aval.ndim - 1)), _WIDTH])
    if whole.name == "add":
        pairs = (whole.operands, whole.operands[::-1])
        found = next(
            (
                pair
                for pair in pairs
                if set(pair[1].labels) - {None} == {_WIDTH} and pair[0].name in ("mul", "div")
            ),
            None,
        )
        if found is None:
            return None
        product, bias = found
    else:
        product, bias = whole, None
    for factor, power in _factors(product) if product.name in ("mul", "div") else ():
        if power == -0.5 and (statistics := _statistics(factor)) is not None:
            if bias is not None and not statistics.centred:
                return None
            return _replacement(root, whole, product, bias, factor, statistics)
        if power == -1 and factor.name == "add":
            _refuse_eps_outside_root(factor)
    return None


def _factors(
    value: Value, is_leaf: Callable[[Value], bool] = lambda value: False, power: float = 1, depth: int = 0
) -> Iterator[tuple[Value, float]]:
    """Yields the factors of a product, each with its power. A root is the last step of its branch."""
    if is_leaf(value) or value.constant is not None or depth > _DEEPEST_FACTOR:
        yield value, power
    elif value.name in ("mul", "div"):
        left, right = value.operands
        # The factors of `x` itself come last, so that the nearest norm is found first.
        sides = [(left, power), (right, power if value.name == "mul" else -power)]
        for side, own in sorted(
            sides, key=lambda side: side[0].node.aval.size if isinstance(side[0].node.aval.size, int) else 0
        ):
            yield from _factors(side, is_leaf, own, depth + 1)
    elif (raised := _as_power(value)) is not None and abs(raised[1]) == 0.5:
        yield raised[0], power * raised[1]
    elif raised is not None and raised[1] == -1:
        yield from _factors(raised[0], is_leaf, -power, depth + 1)
    else:
        yield value, power


def _as_power(value: Value) -> tuple[Value, float] | None:
    if value.name in ("rsqrt", "sqrt", "square", "integer_pow"):
        return value.operands[0], (_ROOT_POWERS | {"square": 2}).get(value.name) or value.node.eqn.params["y"]
    if value.name == "pow" and (exponent := value.operands[1].constant) is not None:
        return value.operands[0], exponent
    if value.name == "mul" and value.operands[0] == value.operands[1]:
        return value.operands[0], 2
    return None


def _square_of(value: Value | None) -> Value | None:
    raised = None if value is None else _as_power(value)
    return raised[0] if raised is not None and raised[1] == 2 else None


def _constant_and_other(value: Value, name: str) -> tuple[float, Value] | None:
    pairs = (value.operands, value.operands[::-1]) if value.name == name else ()
    return next(((a.constant, b) for a, b in pairs if a.constant is not None), None)


def _mean_of(value: Value) -> tuple[Value, Node] | None:
    """If `value` is the mean along the last axis, returns what is averaged, and the sum."""
    factor, total = without_constant_factor(value)
    terms = total.reduced("reduce_sum", _WIDTH)
    if terms is None:
        return None
    (operand,) = total.node.operands
    count = math.prod(operand.aval.shape[axis] for axis in total.node.eqn.params["axes"])
    return (terms, total.node) if isinstance(count, int) and abs(factor * count - 1) < 2e-7 else None


def _centred(value: Value) -> tuple[Value, Node] | None:
    """If `value` is `x - mean(x)`, returns `x` and the sum."""
    if value.name != "sub":
        return None
    mean = _mean_of(value.operands[1])
    return mean if mean is not None and mean[0] == value.operands[0] else None


def _statistics(value: Value) -> _Statistics | None:
    """Matches `variance + eps`."""
    eps, value = _constant_and_other(value, "add") or (0.0, value)
    # A variance that rounding has made negative is often clipped.
    floor, clipped = _constant_and_other(value, "max") or (None, value)
    value = clipped if floor == 0 else value
    if not 0 <= eps < math.inf:
        return None
    if value.name == "sub":
        squares, mean_squared = _mean_of(value.operands[0]), _square_of(value.operands[1])
        mean = None if mean_squared is None else _mean_of(mean_squared)
        if squares is not None and mean is not None and _square_of(squares[0]) == mean[0]:
            return _Statistics(mean[0], eps, True, (squares[1], mean[1]))
        value = value.operands[0]
    elif (squares := _mean_of(value)) is not None and (x := _square_of(squares[0])) is not None:
        if (centred := _centred(x)) is not None:
            return _Statistics(centred[0], eps, True, (squares[1], centred[1]))
        return _Statistics(x, eps, False, (squares[1],))
    if (total := _sum_of_squares(value)) is not None:
        if _WIDTH in total.labels or total.reduced("reduce_sum", _WIDTH) is None:
            raise NearMiss(total.node, _PATTERN, "it does not run over just the last axis")
        raise NearMiss(total.node, _PATTERN, "its variance is not the plain mean of the squares")
    return None


def _sum_of_squares(value: Value) -> Value | None:
    """Returns the sum, if `value` is any multiple of a sum of squares along any axes."""
    total = without_constant_factor(value)[1]
    if total.name != "reduce_sum":
        return None
    (terms,) = total.node.operands
    return total if _square_of(value_of(terms, list(map(str, range(terms.aval.ndim))))) is not None else None


def _refuse_eps_outside_root(divisor: Value) -> None:
    _, root = _constant_and_other(divisor, "add") or (None, divisor)
    raised = _as_power(root)
    if raised is not None and raised[1] == 0.5 and (statistics := _statistics(raised[0])) is not None:
        raise NearMiss(statistics.sums[0], _PATTERN, "eps is added outside the square root")


def _replacement(
    root: Node, whole: Value, product: Value, bias: Value | None, variance: Value, statistics: _Statistics
) -> Match | None:
    x, anchor = statistics.x, statistics.sums[0]

    def is_rows(value: Value) -> bool:
        return (_centred(value) or [None])[0] == x if statistics.centred else value == x

    factors = list(_factors(product, is_rows))
    rows = next((value for value, power in factors if power == 1 and is_rows(value)), None)
    if rows is None or (variance, -0.5) not in factors:
        if (x, 1) in _factors(product, lambda value: value == x):
            raise NearMiss(anchor, _PATTERN, "the mean is subtracted in the variance only")
        return None
    factors.remove((rows, 1))
    factors.remove((variance, -0.5))
    axes = set(x.labels) - {None}
    # A factor of the full size, such as a gate, is not part of the norm.
    if any(
        power != 1 or (axes <= set(value.labels) and len(axes) > 1)
        for value, power in factors
        if value.constant is None
    ):
        return None
    if x.labels[-1:] != (_WIDTH,):
        raise NearMiss(anchor, _PATTERN, "it does not run over just the last axis")
    centre = _centred(rows) if statistics.centred else None
    if graph.is_used_outside([*statistics.sums, *([centre[1]] if centre else [])], root):
        raise NearMiss(anchor, _PATTERN, "one of its intermediate values is used elsewhere")

    with np.errstate(all="ignore"):
        constants = [np.float32(v.constant) ** power for v, power in factors if v.constant is not None]
        gain = float(np.prod(constants))
    if not _LEAST_GAIN <= abs(gain) <= 1 / _LEAST_GAIN:
        raise NearMiss(anchor, _PATTERN, f"it is multiplied by {gain:g}")
    scales = [value for value, _ in factors if value.constant is None]
    rest = [*scales, *([] if bias is None else [bias])]
    # The op computes a residual sum together with the norm, so that sum is not yet there for a scale to read.
    needs_x = not graph.computed_from(x.node, root).isdisjoint(value.node for value in rest)
    addition = None if statistics.centred or needs_x else _addition(x, root, anchor)
    inputs = inputs_of([*rest, *(addition or [x])], anchor, _PATTERN)
    # The op takes one value for each column. Other factors, such as one for each example, are applied after
    # it.
    scale_is_fused = all(set(value.labels) <= {_WIDTH, None} for value in scales)
    out_dtype = _dtype_for_readers(root) if scale_is_fused else F32

    def run(arrays: list[Any]) -> list[Any]:
        operands = [
            arranged(own.constrained(array), own.labels, whole.labels)
            for array, own in zip(arrays, inputs, strict=True)
        ]
        wide = [convert(operand, F32) for operand in operands[: len(rest)]]
        first, *second = sorted(operands[len(rest) :], key=lambda operand: actual_dtype(operand).itemsize)
        multipliers = wide[: len(scales)] + [jnp.full((1,) * first.ndim, gain, F32)] * (gain != 1)
        scale = functools.reduce(jnp.multiply, multipliers) if multipliers else None
        offset = None if bias is None else wide[-1]
        vectors = [
            None if v is None or not scale_is_fused else jnp.broadcast_to(v.reshape(-1), first.shape[-1:])
            for v in (scale, offset)
        ]
        options: dict[str, Any] = {"eps": statistics.eps, "out_dtype": out_dtype}
        sums = []
        if second:
            y, total = norms.add_rms_norm(first, convert(second[0], x.node.aval.dtype), vectors[0], **options)
            sums.append(typed_like(arranged(total, whole.labels, x.labels), x.node.aval))
        elif statistics.centred:
            y = norms.layer_norm(first, *vectors, **options)
        else:
            y = norms.rms_norm(first, vectors[0], **options)
        if not scale_is_fused and scale is not None:
            y = convert(y * scale if offset is None else y * scale + offset, root.aval.dtype)
        return [typed_like(y, root.aval), *sums]

    return Match(anchor, [own.atom for own in inputs], [root, *[x.node] * bool(addition)], run)


def _addition(x: Value, root: Node, anchor: Node) -> list[Value] | None:
    """Returns the terms of `x`, if it is a residual sum that nothing but the norm needs before `root`."""
    if x.name != "add" or x.node.atom is None or not graph.is_at_most_f32(x.node.aval.dtype):
        return None
    if any(term.labels != x.labels or term.input is None for term in x.operands):
        return None
    pending, seen = [x.node], {root, anchor}
    while pending:
        node = pending.pop()
        for reader in node.readers:
            if node is x.node and (reader is None or reader.position > root.position):
                continue
            if reader is None or reader.position > root.position or reader.name not in _BEFORE_THE_SUM:
                if reader not in seen:
                    return None
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return x.operands


_BEFORE_THE_SUM = table.names("convert_element_type copy sharding_constraint square integer_pow pow mul div")
_VIEWS = table.names("convert_element_type copy sharding_constraint reshape transpose")


def _dtype_for_readers(root: Node) -> np.dtype:
    """The compute dtype if only products read the norm, since they would round it anyway. Else as traced."""
    dtypes, pending = set(), [root]
    while pending:
        for reader in pending.pop().readers:
            if reader is not None and reader.name in _VIEWS:
                pending.append(reader)
            else:
                policy = None if reader is None else reader.flow.products.get(reader.eqn)
                dtypes.add(np.dtype(root.aval.dtype if policy is None else policy.compute_dtype))
    only = dtypes.pop()
    return (
        only if not dtypes and table.is_half(only) and not table.is_half(root.aval.dtype) else root.aval.dtype
    )
