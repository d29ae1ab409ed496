"""Groups the steps between products into regions that the backward pass recomputes, and evaluates them.

Each region runs under its own `jax.checkpoint`. The backward pass therefore keeps a region's inputs, which
are mostly half-precision results of products, instead of the f32 values inside it. Products are never part of
a region, so none is computed twice.
"""

import collections
import contextlib
import dataclasses
import graphlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from mp_core.casting import choices, table
from mp_core.casting.equations import actual_dtype, convert
from mp_core.casting.table import dtype_of


@dataclasses.dataclass(eq=False)
class Step:
    """A function from some of a jaxpr's variables to others: an equation, a cast or a whole region."""

    inputs: Sequence[Any]
    outputs: Sequence[Var]
    run: Callable[[list[Any]], Sequence[Any]]
    eqn: JaxprEqn | None = None  # gives the source line, the named scope and the mesh
    takes_stored: bool = False  # it wants its operands in half precision if they are stored so
    recomputed: bool = False  # it may be part of a region
    linear: bool = False  # its derivative needs no saved values
    casts: Mapping[int, Any] = dataclasses.field(default_factory=dict)  # the inputs that it casts, by index

    @property
    def own_equation(self) -> JaxprEqn | None:
        """`eqn`, if the step computes just that equation."""
        return self.eqn if self.eqn is not None and self.inputs is self.eqn.invars else None


def evaluate(
    steps: Sequence[Step],
    inputs: Mapping[Var, Any],
    outputs: Sequence[Any],
    computed: dict[Var, Any] | None = None,
) -> list[Any]:
    """Runs the steps, and returns the values of `outputs` in the dtypes in which they are stored.

    If `computed` is given, every value is added to it as soon as it is known.
    """
    readers = _count_readers(steps, outputs)
    values: dict[Var, tuple[Any, Any]] = {}

    def write(var: Var, value: Any) -> None:
        if computed is not None:
            computed[var] = value
        if not readers[var]:
            return
        stored = actual_dtype(value) if readers[var] > 1 else None
        if table.is_half(stored) and not table.is_half(dtype_of(var)):
            # Readers share one widened copy, so that their cotangents are added up in f32. XLA removes the
            # round trip for those that narrow it again.
            values[var] = convert(value, dtype_of(var)), stored
        else:
            values[var] = value, None

    def read(atom: Any, takes_stored: bool) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        readers[atom] -= 1
        # Outside jit these are real arrays, so each is dropped after its last use.
        value, stored = values[atom] if readers[atom] else values.pop(atom)
        return convert(value, stored) if takes_stored else value

    for var, value in inputs.items():
        write(var, value)
    for step in steps:
        with _context(step.eqn):
            results = step.run([read(atom, step.takes_stored) for atom in step.inputs])
            for var, value in zip(step.outputs, results, strict=True):
                write(var, value)
    return [read(atom, True) for atom in outputs]


def without_dead_steps(steps: Mapping[JaxprEqn, Step], outputs: Sequence[Any]) -> dict[JaxprEqn, Step]:
    """Drops the steps that have no side effect and whose results nothing reads."""
    needed, live = set(_variables(outputs)), {}
    for eqn, step in reversed(list(steps.items())):
        if eqn.effects or needed.intersection(step.outputs):
            needed.update(_variables(step.inputs))
            live[eqn] = step
    return dict(reversed(live.items()))


def in_runnable_order(steps: Mapping[JaxprEqn, Step]) -> dict[JaxprEqn, Step]:
    """Delays each step until its inputs exist. Side effects keep their order."""
    position = {eqn: i for i, eqn in enumerate(steps)}
    producer = {var: eqn for eqn, step in steps.items() for var in step.outputs}
    before = {
        eqn: [producer[v] for v in _variables(step.inputs) if v in producer] for eqn, step in steps.items()
    }
    for first, second in itertools.pairwise(eqn for eqn in steps if eqn.effects):
        before[second].append(first)
    sorter, ready, ordered = graphlib.TopologicalSorter(before), list[tuple[int, JaxprEqn]](), {}
    sorter.prepare()
    while sorter.is_active():
        for eqn in sorter.get_ready():
            heapq.heappush(ready, (position[eqn], eqn))
        _, eqn = heapq.heappop(ready)
        ordered[eqn] = steps[eqn]
        sorter.done(eqn)
    return ordered


def group(steps: Sequence[Step], outputs: Sequence[Any], prevent_cse: bool) -> list[Step]:
    """Replaces the recomputed steps with regions. All other steps keep their order.

    A recomputed step waits until another kind of step needs its result, and then runs with all the waiting
    steps that it is connected to. That puts `silu(x @ a) * (x @ b)` in one region, although the second
    product is traced after the `silu`.
    """
    readers, position = _count_readers(steps, outputs), {step: i for i, step in enumerate(steps)}
    unread = readers.copy()
    waiting: dict[Var, list[Step]] = {}
    product_results = {var for step in steps if not step.recomputed for var in step.outputs}
    grouped: list[Step] = []

    def emit(atoms: Sequence[Any]) -> None:
        for var in _variables(atoms):
            if var in waiting:
                members = sorted(waiting[var], key=position.__getitem__)
                for member in members:
                    for output in member.outputs:
                        del waiting[output]
                grouped.extend(_region(members, readers, prevent_cse))

    for step in steps:
        unread.subtract(_variables(step.inputs))
        if not step.recomputed:
            emit(step.inputs)
            grouped.append(step)
            continue
        # In `x + layer(x)` the f32 sum is cheaper to keep than both terms, so it ends its region.
        extends_stream = any(
            var not in waiting and var not in product_results and not unread[var] for var in _summands(step)
        )
        connected = {id(waiting[var]): waiting[var] for var in _variables(step.inputs) if var in waiting}
        largest, *others = sorted([*connected.values(), [step]], key=len, reverse=True)
        for member in (member for other in others for member in other):
            largest.append(member)
            waiting.update(dict.fromkeys(member.outputs, largest))
        waiting.update(dict.fromkeys(step.outputs, largest))
        if extends_stream:
            emit(step.outputs)
    emit(outputs)
    return grouped


def _region(steps: list[Step], readers: Mapping[Var, int], prevent_cse: bool) -> list[Step]:
    if all(step.linear for step in steps):
        return steps
    inside = _count_readers(steps, ())
    defined = dict.fromkeys(var for step in steps for var in step.outputs)
    inputs = [var for var in inside if var not in defined]
    outputs = [var for var in defined if readers[var] > inside[var]]

    def autocast_region(values: list[Any]) -> list[Any]:
        return evaluate(steps, dict(zip(inputs, values, strict=True)), outputs)

    kept = choices.kept_by(
        [(step.own_equation, step.inputs, step.outputs) for step in steps], inputs, outputs
    )
    run = jax.checkpoint(autocast_region, prevent_cse=prevent_cse, policy=kept)
    return [Step(inputs, outputs, run, takes_stored=True)]


def _summands(step: Step) -> list[Var]:
    """Returns the operands of a step that adds two floating-point arrays of the same shape."""
    if step.eqn is None or step.eqn.primitive.name != "add" or len(step.inputs) != 2:
        return []
    left, right = map(table.shape_of, step.inputs)
    return (
        _variables(step.inputs)
        if left and left == right and table.is_floating(dtype_of(step.inputs[0]))
        else []
    )


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _count_readers(steps: Sequence[Step], outputs: Sequence[Any]) -> collections.Counter[Var]:
    return collections.Counter(_variables([*(atom for step in steps for atom in step.inputs), *outputs]))


@contextlib.contextmanager
def _context(eqn: JaxprEqn | None) -> Iterator[None]:
    if eqn is None:
        yield
        return
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield
