"""Tries the patterns on a jaxpr, and tells `explain` about the near misses."""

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
    for readers in loss.candidates(nodes):
        try:
            found = loss.match(readers, nodes, flow, replaced)
        except NearMiss as miss:
            misses[miss.anchor] = str(miss)
            continue
        matches[found.anchor] = found
        replaced.update(found.results)
    # Later nodes come first, so that a match takes in as much as it can.
    for node in reversed(nodes):
        if node.atom is None or node.outer is not node.eqn or node in replaced:
            continue
        for pattern in (pattern for pattern in (norms, attention) if node.name in pattern.ROOTS):
            try:
                match = pattern.match(node)
            except NearMiss as miss:
                misses[miss.anchor] = str(miss)
                continue
            if match is not None and match.anchor not in matches and replaced.isdisjoint(match.results):
                matches[match.anchor] = match
                replaced.update(match.results)
    for anchor, reason in reversed(misses.items()):
        if anchor not in matches:
            remarks.add(anchor.outer, "near miss", reason)
    return list(matches.values())
