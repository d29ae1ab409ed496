"""Takes a mask apart into the conditions that it combines, whether it holds booleans or numbers."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mp_core.casting.patterns import constants
from mp_core.casting.patterns.graph import Value
from mp_core.casting.patterns.terms import Read, Term, term_of

_DEEPEST = 12


@dataclasses.dataclass(frozen=True)
class Condition:
    """It holds where an array is `true`. Everywhere else the array is `false`."""

    term: Term
    true: Any = True
    false: Any = False

    def negated(self) -> "Condition":
        return Condition(self.term, self.false, self.true)

    def compute(self, read: Read) -> Any:
        values = self.term.compute(read)
        return values == np.asarray(self.true).astype(values.dtype)


@dataclasses.dataclass(frozen=True)
class TwoValued:
    """An array that is `inside` where all the conditions hold, and `outside` elsewhere."""

    conditions: tuple[Condition, ...]
    inside: Any
    outside: Any

    def inverted(self) -> "TwoValued | None":
        """The same array with the roles of its values swapped, which takes a single condition."""
        if len(self.conditions) != 1:
            return None
        return TwoValued((self.conditions[0].negated(),), self.outside, self.inside)

    def readings(self) -> list["TwoValued"]:
        return list(filter(None, (self, self.inverted())))


def conditions_of(value: Value, holds: bool) -> list[Condition] | None:
    """The conditions under which a boolean array equals `holds`, or None if they are not available."""
    if value.constant == holds:
        return []
    for reading in readings_of(value):
        if reading.inside == holds:
            return list(reading.conditions)
    term = term_of(value)
    return None if term is None else [Condition(term, holds, not holds)]


def readings_of(value: Value) -> list[TwoValued]:
    """The ways to describe an array that is known to hold only two values. Any other array has none."""
    found = _two_valued(value, _DEEPEST, {})
    return [] if found is None else found.readings()


def _two_valued(value: Value, depth: int, known: dict[Value, TwoValued | None]) -> TwoValued | None:
    if value not in known:
        is_operation = depth and value.name in constants.ELEMENTWISE
        known[value] = (_combined(value, depth, known) if is_operation else None) or _single(value)
    return known[value]


def _single(value: Value) -> TwoValued | None:
    dtype = value.node.aval.dtype
    if dtype == np.bool_:
        true, false = np.True_, np.False_
    elif (static := value.node.static) is not None and static.size and dtype.kind != "c":
        true, false = static.max(), static.min()
        if true == false or not ((static == true) | (static == false)).all():
            return None
    else:
        return None
    term = term_of(value)
    return None if term is None else TwoValued((Condition(term, true, false),), true, false)


def _combined(value: Value, depth: int, known: dict[Value, TwoValued | None]) -> TwoValued | None:
    """Tries the operation on all its operands' values, and looks for one case that differs from the rest."""
    operands = value.operands
    varying: dict[int, TwoValued] = {}
    for i, operand in enumerate(operands):
        if operand.constant is None:
            if (found := _two_valued(operand, depth - 1, known)) is None:
                return None
            varying[i] = found

    def result(are_inside: Sequence[bool]) -> Any:
        numbers: list[Any] = [None if i in varying else x.node.static for i, x in enumerate(operands)]
        for (i, operand), is_inside in zip(varying.items(), are_inside, strict=True):
            numbers[i] = operand.inside if is_inside else operand.outside
        dtypes = [source.aval.dtype for source in value.node.operands]
        return constants.elementwise(value.name, numbers, dtypes, value.node.aval.dtype)

    results = {case: result(case) for case in itertools.product((True, False), repeat=len(varying))}
    for case, inside in results.items():
        rest = [other for key, other in results.items() if key != case]
        chosen = [
            x if is_inside else x.inverted() for x, is_inside in zip(varying.values(), case, strict=True)
        ]
        if rest and all(other == rest[0] != inside for other in rest) and all(chosen):
            return TwoValued(tuple(c for x in filter(None, chosen) for c in x.conditions), inside, rest[0])
    return None
