"""Tries the patterns on a jaxpr, and tells `explain` about the near misses."""

from mp_core.casting import remarks
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.patterns import attention, graph, norms
from mp_core.casting.patterns.match import Match, NearMiss


def find(flow: Dataflow) -> list[Match]:
    """Returns the norms and the attention in a jaxpr, not counting those in the jaxprs nested in it."""
    matches: dict[graph.Node, Match] = {}
    misses: dict[graph.Node, str] = {}
    replaced: set[graph.Node] = set()
    # Later nodes come first, so that a match takes in as much as it can.
    for node in reversed(graph.build(flow)):
        if node.atom is None or node.outer is not node.eqn or node in replaced:
            continue
        for pattern in (pattern for pattern in (norms, attention) if node.name in pattern.ROOTS):
            try:
                match = pattern.match(node)
            except NearMiss as miss:
                misses[miss.anchor] = str(miss)
                continue
            if match is not None and match.anchor not in matches:
                matches[match.anchor] = match
                replaced.update(match.results)
    for anchor, reason in reversed(misses.items()):
        if anchor not in matches:
            remarks.add(anchor.outer, "near miss", reason)
    return list(matches.values())
