"""Tries the patterns on a jaxpr, and tells `explain` about the near misses."""

from typing import Any

from mp_core.casting import remarks
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.patterns import attention, graph, loss, norms
from mp_core.casting.patterns.match import Match, NearMiss


def find(flow: Dataflow) -> list[Match]:
    """Returns the norms, attention and losses in a jaxpr, not counting those in the jaxprs nested in it."""
    nodes = graph.build(flow)
    matches: dict[graph.Node, Match] = {}
    misses: dict[graph.Node, str] = {}
    replaced: set[graph.Node] = set()
    inputs: set[int] = set()

    def choose(match: Match) -> None:
        matches[match.anchor] = match
        replaced.update(match.results)
        inputs.update(map(id, match.inputs))

    for readers in loss.candidates(nodes):
        try:
            choose(loss.match(readers, nodes, flow, replaced))
        except NearMiss as miss:
            misses[miss.anchor] = str(miss)
    # Later nodes come first, so that a match takes in as much as it can. None stands for the jaxpr's results.
    remaining: set[Any] = {None}
    for node in reversed(nodes):
        # A replacement may have taken in this node, as attention does a factor after the queries' norm.
        if node in replaced or (id(node.atom) not in inputs and remaining.isdisjoint(node.readers)):
            continue
        is_visible = node.atom is not None and node.outer is node.eqn
        for pattern in (
            pattern for pattern in (norms, attention) if is_visible and node.name in pattern.ROOTS
        ):
            try:
                match = pattern.match(node)
            except NearMiss as miss:
                misses[miss.anchor] = str(miss)
                continue
            if match is not None and match.anchor not in matches and replaced.isdisjoint(match.results):
                choose(match)
        if node not in replaced:
            remaining.add(node)
    for anchor, reason in reversed(misses.items()):
        if anchor not in matches:
            remarks.add(anchor.outer, "near miss", reason)
    return list(matches.values())
