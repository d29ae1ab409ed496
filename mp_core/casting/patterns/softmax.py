"""Recognizes the maximum that a softmax or a log-sum-exp subtracts."""

import math

from mp_core.casting.patterns.graph import Value


def is_maximum(value: Value, x: Value, label: str, at_least: Value | float | None = None) -> bool:
    """Whether `value` is the maximum of `x` along an axis. `at_least` may take part in that maximum."""
    if value.name == "stop_gradient":
        return is_maximum(value.operands[0], x, label, at_least)
    if value.name == "max":
        bound = at_least.constant if isinstance(at_least, Value) else at_least
        return any(
            (a == at_least or a.constant in (-math.inf, -math.inf if bound is None else bound))
            and is_maximum(b, x, label, at_least)
            for a, b in (value.operands, value.operands[::-1])
        )
    if value.name == "select_n" and len(value.operands) == 3:
        # JAX replaces a maximum that is not finite with 0.
        condition, other, maximum = value.operands
        is_guard = condition.name == "is_finite" and condition.operands == [maximum] and other.constant == 0
        return is_guard and is_maximum(maximum, x, label, at_least)
    return (reduced := value.reduced("reduce_max", label)) is not None and are_equal(reduced, x)


def are_equal(a: Value, b: Value) -> bool:
    """Also true of two selections between the same arrays, which `softmax(where=)` makes."""
    if a == b or (a.constant is not None and a.constant == b.constant):
        return True
    is_selection = a.name == b.name == "select_n" and len(a.operands) == len(b.operands)
    return is_selection and all(map(are_equal, a.operands, b.operands))
