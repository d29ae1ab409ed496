"""Chooses how to spread an op over devices under Auto mesh axes, by estimating the bytes that they exchange.

Under Explicit axes the user has chosen shardings that fit together. Those that XLA propagates can contradict
each other, so here every combination of them is considered.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from jax.sharding import PartitionSpec

from mp_kernels.core import sharding
from mp_kernels.core.labels import Axes
from mp_kernels.core.op import Avals, Op
from mp_kernels.core.sharding import Plan, Spec, device_count

# An H100 does about this many multiply-adds in the time that it receives one byte over NVLink.
_MULTIPLY_ADDS_PER_BYTE = 1000
_F32_BYTES = 4


def cheapest_plan(
    op: Op,
    avals: Avals,
    mesh_shape: Mapping[str, int],
    wanted: Mapping[str, PartitionSpec],
    *,
    for_kernel: bool = True,
) -> Plan:
    """Takes the arguments of `sharding.plan`. A result that is missing from `wanted` is to be replicated."""
    first = sharding.plan(op, avals, mesh_shape, wanted, for_kernel=for_kernel)
    if op.leaves:
        return first  # Every leaf stays where it is.
    labels = op.labels()
    sizes = labels.label_sizes(avals)
    have = {name: sharding.spec_of(aval.sharding.spec, aval.ndim) for name, aval in avals.items()}
    want = {
        n: sharding.spec_of(wanted.get(n, PartitionSpec()), len(own)) for n, own in labels.results.items()
    }
    # For each label, how each of the arrays that have it splits it.
    given: dict[str, list[Axes]] = {label: [] for label in sizes}
    for names, specs in ((labels.operands, have), (labels.results, want)):
        for name, own in names.items():
            for label, axes in zip(own, specs[name], strict=True):
                given[label].append(axes)

    def fits(label: str, axes: Axes) -> bool:
        return sizes[label] % device_count(axes, mesh_shape) == 0 or op.may_pad(label)

    # A constraint can split a vocabulary of 50,257 unevenly. If the op can't, those devices may share another
    # axis, so that they don't repeat each other's work.
    spare = [axes for label, own in given.items() for axes in own if not fits(label, axes)]

    def options(label: str) -> list[Axes]:
        prefixes = [axes[:count] for axes in given[label] for count in range(len(axes), 0, -1)]
        extended = [axes + more for axes in (*prefixes, ()) for more in spare]
        found = [axes for axes in dict.fromkeys((*prefixes, *extended)) if fits(label, axes)]
        return [()] if for_kernel and label in labels.never_split() else [*found, ()]

    def cost(plan: Plan) -> tuple[int, float]:
        # Like XLA, we first keep the splits on which all arrays agree, even where a gather would be cheaper.
        agreed = [axis for label, axes in plan.splits.items() for axis in _common_prefix(axes, *given[label])]
        work = math.prod(sizes.values()) / device_count(sum(plan.splits.values(), ()), mesh_shape)
        total = work / _MULTIPLY_ADDS_PER_BYTE
        for name, aval in avals.items():
            total += aval.size * aval.dtype.itemsize * _received(have[name], plan.operands[name], mesh_shape)
        for name, own in labels.results.items():
            moved = op.out_dtypes[name].itemsize * _received(plan.results[name], want[name], mesh_shape)
            total += math.prod(sizes[label] for label in own) * (
                moved + _F32_BYTES * _received_in_sums(plan, name)
            )
        return -device_count(agreed, mesh_shape), total

    splits = _combinations({label: options(label) for label in sizes})
    return min((first, *(sharding.plan_of(op, each, sizes, mesh_shape, wanted) for each in splits)), key=cost)


def _common_prefix(*splits: Axes) -> Axes:
    shared = itertools.takewhile(lambda axes: len(set(axes)) == 1, zip(*splits, strict=False))
    return tuple(axes[0] for axes in shared)


def _combinations(options: Mapping[str, list[Axes]]) -> Iterator[dict[str, Axes]]:
    """Every choice of one option for each label in which no mesh axis is used twice."""
    for choice in itertools.product(*options.values()):
        used = sum(choice, ())
        if len(set(used)) == len(used):
            yield {label: axes for label, axes in zip(options, choice, strict=True) if axes}


def _received(before: Spec, after: Spec, mesh_shape: Mapping[str, int]) -> float:
    """The fraction of an array that each device receives when it is resharded."""
    held = 1.0
    for old, new in zip(before, after, strict=True):
        # Where the axes differ, some device holds nothing of its new shard.
        held *= (_common_prefix(old, new) in (old, new)) / device_count(old[len(new) :], mesh_shape)
    return (1 - held) / device_count(sum(after, ()), mesh_shape)


def _received_in_sums(plan: Plan, result: str) -> float:
    """The fraction of a result that each device receives while the partial results are combined."""
    scattered = device_count(sum(plan.scattered[result], ()), plan.mesh_shape)
    remaining = device_count(plan.partial[result], plan.mesh_shape) // scattered
    own = 1 / device_count(sum(plan.results[result], ()), plan.mesh_shape)
    # An all-reduce moves its array twice.
    return own * (scattered - 1) + own * 2 * (1 - 1 / remaining)
