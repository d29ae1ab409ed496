"""Divides the leaves of a large pytree among GPU launches, so that most launches share one kernel.

A kernel holds code for each of its leaves, so compile time grows with the number of leaves in distinct
kernels. A model repeats its layers. If each kind of leaf is dealt out evenly, the launches are identical, and
only one of them and the remainder are compiled.
"""

import collections
import math

from mp_kernels.core.arrays import ceil_div
from mp_kernels.ops.unscale.problem import TreeProblem, UnscaleProblem

# One more launch is accepted if it saves compiling this many leaves, which take about a second.
_LEAVES_PER_EXTRA_LAUNCH = 16


def leaves_by_launch(problem: TreeProblem, most: int) -> list[list[int]]:
    """Returns the indices of the leaves in each launch. A launch has at most `most` leaves."""
    count = len(problem.shapes)
    if count <= most:
        return [list(range(count))]
    by_kind = collections.defaultdict(list)
    for leaf, (shape, dtype) in enumerate(zip(problem.shapes, problem.dtypes, strict=True)):
        kind: tuple[object, ...] = (math.prod(shape), dtype.name)
        if isinstance(problem, UnscaleProblem):
            kind += (problem.out_dtypes[leaf].name, problem.in_place[leaf])
        by_kind[kind].append(leaf)
    kinds = [by_kind[kind] for kind in sorted(by_kind)]

    def deal(copies: int) -> tuple[int, list[list[int]]]:
        """Returns a cost and the launches, of which `copies` are identical."""
        ends = [(leaves, len(leaves) - len(leaves) % copies) for leaves in kinds]
        identical = [[leaf for leaves, end in ends for leaf in leaves[i:end:copies]] for i in range(copies)]
        rest = [leaf for leaves, end in ends for leaf in leaves[end:]]
        launches = [*filter(None, identical), *(rest[i : i + most] for i in range(0, len(rest), most))]
        return len(identical[0]) + len(rest) + _LEAVES_PER_EXTRA_LAUNCH * len(launches), launches

    fewest = ceil_div(count, most)
    return min(map(deal, range(fewest, 2 * fewest + 1)))[1]
