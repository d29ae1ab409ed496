"""Computes nodes of a graph again inside a replacement, such as the arithmetic on a loss's labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from mp_core.casting import table
from mp_core.casting.equations import run_as_traced
from mp_core.casting.patterns.graph import Node

_CHEAP = table.RECOMPUTED | table.names("dot_general")


def inputs_for(
    nodes: Iterable[Node], known: Collection[Node], changed: Collection[Node]
) -> list[Node] | None:
    """The variables of the searched jaxpr from which `nodes` can be computed, or None if there are none.

    The replacement computes the nodes in `known` by itself. Those in `changed` depend on them, and so cannot
    be read from their variables.
    """
    inputs, seen, pending = [], set(known), list(nodes)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.atom is not None and node not in changed:
            inputs.append(node)
        elif node.name in _CHEAP and not table.is_product(node.eqn):
            pending += node.operands
        elif node.literal is None:
            return None
    return inputs


class Evaluator:
    """Computes nodes on demand from the values that it was given, each only once."""

    def __init__(self, values: Mapping[Node, Any]) -> None:
        self.values = dict(values)

    def __call__(self, node: Node) -> Any:
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self.values:
                pending.pop()
            elif missing := [operand for operand in last.operands if operand not in self.values]:
                pending += reversed(missing)
            else:
                self.values[last] = self._computed(last, [self.values[operand] for operand in last.operands])
        return self.values[node]

    @staticmethod
    def _computed(node: Node, operands: Sequence[Any]) -> Any:
        if not node.name:
            return node.literal
        return operands[0] if node.name == "copy" else run_as_traced(node.eqn, operands, None)[0]


def are_the_same(a: Node, b: Node) -> bool:
    """Whether two nodes apply the same cheap operations to the same values."""
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.aval != b.aval or a.name != b.name:
            return False
        if not a.name:
            if a.literal is None or b.literal is None or a.aval.shape or str(a.literal) != str(b.literal):
                return False
        elif a.name not in _CHEAP or (a.name != "copy" and str(a.eqn.params) != str(b.eqn.params)):
            return False
        pending += zip(a.operands, b.operands, strict=True)
    return True
