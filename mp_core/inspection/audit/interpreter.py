"""Walks through a jaxpr, its loops and its fused ops, and hands each equation to `Checker`."""

import collections
import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from mp_core import compat
from mp_core.casting import nesting, table
from mp_core.inspection.audit import fused, in_f32, provenance, replay
from mp_core.inspection.audit.checker import Checker
from mp_core.inspection.audit.constants import Constants
from mp_core.inspection.audit.provenance import Origin, Place
from mp_core.inspection.audit.recorder import Recorder
from mp_core.inspection.audit.values import Stack, Value, candidates_of, following

_CALLS = table.CALLS - {"shard_map"}
_SECONDS_BETWEEN_REPORTS = 5


@dataclasses.dataclass(frozen=True)
class _Step:
    """What is the same each time that an equation runs, and so is worked out once for a loop."""

    eqn: JaxprEqn
    place: Place
    literals: dict[int, Value]
    opened: Any  # For a fused op that rounds inside, its jaxpr.


class Interpreter:
    def __init__(self, closed: Any, constants: Constants, recorder: Recorder) -> None:
        self._closed, self._recorder, self._checker = closed, recorder, Checker(constants, recorder)
        self._done, self._total, self._last_report = 0, _length(closed.jaxpr), time.monotonic()
        self._plans: dict[tuple[Any, Place], tuple[list[_Step], dict[Any, int]]] = {}

    def results(self, arguments: Sequence[tuple[Any, Origin]]) -> list[Any]:
        """Runs the program, and records its findings."""
        inputs = [Value(replay.private(x), origin) for x, origin in arguments]
        return [self._checker.settled(x).traced for x in self._run(self._closed, inputs, Place())]

    def _plan(self, jaxpr: Any, outer: Place) -> tuple[list[_Step], dict[Any, int]]:
        """The steps of a jaxpr, and how often each variable is read."""
        if (jaxpr, outer) not in self._plans:
            steps = [self._step(eqn, outer.inside(eqn)) for eqn in jaxpr.eqns]
            atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
            readers = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
            self._plans[jaxpr, outer] = steps, dict(readers)
        return self._plans[jaxpr, outer]

    def _step(self, eqn: JaxprEqn, place: Place) -> _Step:
        with eqn.ctx.manager:
            literals = {
                i: self._checker.literal(atom, eqn, place)
                for i, atom in enumerate(eqn.invars)
                if isinstance(atom, Literal)
            }
            opened = None
            if fused.rounds_inside(eqn):
                if fused.can_open(eqn):
                    opened = fused.opened(eqn)
                else:
                    self._recorder.skipped(f"sharded {eqn.params['op'].name}", place)
        return _Step(eqn, place, literals, opened)

    def _run(self, body: Any, inputs: Sequence[Value], place: Place) -> list[Value]:
        jaxpr = nesting.open_jaxpr(body)
        steps, readers = self._plan(jaxpr, place)
        consts = [self._checker.constant(replay.private(x), place) for x in nesting.consts_of(body)]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
        unread = readers.copy()
        del inputs, consts

        def read(var: Any) -> Value:
            unread[var] -= 1
            return values[var] if unread[var] else values.pop(var)

        for step in steps:
            with step.eqn.ctx.manager:
                results = self._equation(
                    step, [step.literals.get(i) or read(atom) for i, atom in enumerate(step.eqn.invars)]
                )
            values.update(
                (var, x) for var, x in zip(step.eqn.outvars, results, strict=True) if var in readers
            )
            del results
        return [
            self._checker.literal(atom, None, place) if isinstance(atom, Literal) else read(atom)
            for atom in jaxpr.outvars
        ]

    def _equation(self, step: _Step, operands: list[Value]) -> list[Value]:
        eqn, place, name = step.eqn, step.place, step.eqn.primitive.name
        if name in _CALLS:
            ((body, _),) = nesting.bodies(eqn)
            if name != "remat2" and compat.is_defined_by_jax(nesting.open_jaxpr(body)):
                place = dataclasses.replace(place, in_library=True)
            return self._run(body, operands, place)
        if name == "cond":
            branches, index = eqn.params["branches"], int(self._checker.settled(operands[0]).traced)
            return self._run(branches[min(max(index, 0), len(branches) - 1)], operands[1:], place)
        if name in ("scan", "while"):
            return (self._scan if name == "scan" else self._while)(eqn, operands, place)
        self._advance(place)
        if in_f32.changes_nothing(eqn):
            return operands
        if replay.only_reports(eqn):
            return []
        if step.opened is not None:
            return self._fused(step, operands)
        return self._checker.run(eqn, operands, place)

    def _fused(self, step: _Step, operands: list[Value]) -> list[Value]:
        op, path = step.eqn.params["op"], self._checker.product_path(step.eqn, operands, step.place)
        inputs = [
            dataclasses.replace(x, is_cotangent=name == "dy")
            for x, name in zip(operands, op.labels().operands, strict=True)
        ]
        place = dataclasses.replace(step.place, in_library=True, fused_op=op.name, fused_path=path)
        # The op counts as a product: its results start anew, and no later product takes over its findings.
        return [
            dataclasses.replace(x, origin=provenance.of_product(path), exact=None, cast=None)
            for x in self._run(step.opened, inputs, place)
        ]

    def _scan(self, eqn: JaxprEqn, operands: list[Value], place: Place) -> list[Value]:
        (fixed, carries), length = replay.scan_layout(eqn), eqn.params["length"]
        if not length:
            return self._checker.run_as_traced(eqn, operands)
        consts, carry = _widened(operands[:fixed]), operands[fixed : fixed + carries]
        scanned, stacks = operands[fixed + carries :], [Stack(length) for _ in eqn.outvars[carries:]]
        for index in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            with self._recorder.in_iteration(index, place):
                results = self._run(
                    eqn.params["jaxpr"], [*consts, *carry, *(x.row(index) for x in scanned)], place
                )
            carry = results[:carries]
            for stack, row in zip(stacks, results[carries:], strict=True):
                stack.write(index, row)
        return [*carry, *(stack.result() for stack in stacks)]

    def _while(self, eqn: JaxprEqn, operands: list[Value], place: Place) -> list[Value]:
        first, last = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        operands = _widened(operands)
        carry, index = operands[last:], 0
        while True:
            (condition,) = self._run(eqn.params["cond_jaxpr"], [*operands[:first], *carry], place)
            running = np.asarray(self._checker.settled(condition).traced)
            if not running.any():
                return carry
            with self._recorder.in_iteration(index, place):
                new = self._run(eqn.params["body_jaxpr"], [*operands[first:last], *carry], place)
            if not running.all():
                new = [
                    _where_running(running, *pair)
                    for pair in zip(_widened(new), _widened(carry), strict=True)
                ]
            carry, index = new, index + 1

    def _advance(self, place: Place) -> None:
        self._done += not place.fused_op
        if time.monotonic() - self._last_report > _SECONDS_BETWEEN_REPORTS:
            self._last_report = time.monotonic()
            print(
                f"audit: {self._done:,} of about {max(self._total, self._done):,} ops",
                file=sys.stderr,
                flush=True,
            )


def _widened(values: Sequence[Value]) -> list[Value]:
    """Casts a loop's operands once, where each step would otherwise cast the whole of them."""
    return [value.map(in_f32.widened) for value in values]


def _where_running(running: Any, new: Value, old: Value) -> Value:
    def select(a: Any, b: Any) -> Any:
        return replay.where_running(running, a, b)

    exact, candidates = select(new.exact_or_traced, old.exact_or_traced), candidates_of([new, old])
    return dataclasses.replace(
        following([new, old], select(new.traced, old.traced), new.origin),
        exact=None if new.exact is None and old.exact is None else exact,
        candidates=candidates,
        unrepaired=select(new.unrepaired_or_traced, old.unrepaired_or_traced) if candidates else None,
    )


def _length(jaxpr: Any) -> int:
    """The number of equations that will run, counting a while loop's body once."""
    return sum(
        max(eqn.params.get("length", 1) * sum(map(_length, jaxprs_in_params(eqn.params))), 1)
        if eqn.primitive.name in table.NESTED
        else 1
        for eqn in jaxpr.eqns
    )
