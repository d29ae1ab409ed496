"""Works out from an op's labels how its operands and results are split over a mesh."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import Avals, Contraction, Op

# For each dimension of an array, the mesh axes that split it.
Spec = tuple[Axes, ...]
# A proposal to split a label over some mesh axes.
Split = tuple[str, Axes]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one op is spread over a mesh. It implements `op.Shards`.

    Attributes:
        operands: How each operand is split while the op runs.
        results: How each result is split afterwards.
        partial: For each result, the mesh axes along which devices hold partial values.
        scattered: For each result, which of those mesh axes split each dimension after a reduce-scatter.
        reductions: How each result's partial values combine.
        splits: The mesh axes of each label that is split while the op runs.
        mesh_shape: The size of each mesh axis.
    """

    operands: Mapping[str, Spec]
    results: Mapping[str, Spec]
    partial: Mapping[str, Axes]
    scattered: Mapping[str, Spec]
    reductions: Mapping[str, Reduction]
    splits: Mapping[str, Axes]
    mesh_shape: Mapping[str, int]

    def axes(self, result: str) -> Axes:
        return self.partial[result]

    def splitting(self, operand: str, axis: int) -> Axes:
        return self.operands[operand][axis]

    def copies(self, operand: str, result: str) -> int:
        own = {axis for entry in self.operands[operand] for axis in entry}
        return device_count([axis for axis in self.partial[result] if axis not in own], self.mesh_shape)

    def combine(self, value: jax.Array, result: str) -> jax.Array:
        remaining = self.partial[result]
        for dimension, axes in enumerate(self.scattered[result]):
            if axes:
                value = lax.psum_scatter(value, axes, scatter_dimension=dimension, tiled=True)
                remaining = tuple(axis for axis in remaining if axis not in axes)
        if not remaining:
            return value
        return (lax.psum if self.reductions[result] is Reduction.SUM else lax.pmax)(value, remaining)

    def shard_types(self, avals: Avals) -> dict[str, jax.ShapeDtypeStruct]:
        """The types of one device's operands."""

        def shard(aval: Any, spec: Spec) -> jax.ShapeDtypeStruct:
            sizes = zip(aval.shape, spec, strict=True)
            shape = tuple(-(-size // device_count(axes, self.mesh_shape)) for size, axes in sizes)
            return jax.ShapeDtypeStruct(shape, aval.dtype)

        return {name: shard(avals[name], spec) for name, spec in self.operands.items()}


def plan(
    op: Op,
    avals: Avals,
    mesh_shape: Mapping[str, int],
    wanted: Mapping[str, PartitionSpec],
    *,
    for_kernel: bool = True,
) -> Plan:
    """Assigns mesh axes to labels so that as much data as possible stays where it is.

    `wanted` holds the shardings that some of the results should have. With `for_kernel=False`, any label may
    be split, as XLA would split it.
    """
    labels = op.labels()
    sizes = labels.label_sizes(avals)
    forbidden = set(labels.never_split() if for_kernel else ())
    # A mesh axis splits one label. If it split both the tokens and the vocabulary of a loss, each token would
    # meet only a part of the vocabulary. The leaves of a pytree never meet, so each has the mesh to itself.
    groups = labels.operands.values() if op.leaves else [tuple(sizes)]
    mesh_axes_in_use: dict[str, list[set[str]]] = {}
    for group in groups:
        in_use: set[str] = set()
        for label in group:
            mesh_axes_in_use.setdefault(label, []).append(in_use)
    split: dict[str, Axes] = {}

    def try_split(label: str, axes: Axes) -> None:
        free = label not in forbidden and all(used.isdisjoint(axes) for used in mesh_axes_in_use[label])
        together = split.get(label, ()) + axes
        if free and sizes[label] % device_count(together, mesh_shape) == 0:
            split[label] = together
            for used in mesh_axes_in_use[label]:
                used.update(axes)

    for label, axes in _proposed_splits(op, labels, avals, wanted):
        if label not in split:
            try_split(label, axes)
    # Devices that split an axis which a kernel needs whole, such as attention's sequence, split another axis
    # instead. Gathering the operand would move more data, and would have them all do the same work.
    for name, axis in _axes_to_move(labels, avals, forbidden):
        for label in labels.operands[name]:
            try_split(label, (axis,))
    return plan_of(op, split, sizes, mesh_shape, wanted)


def plan_of(
    op: Op,
    split: Mapping[str, Axes],
    sizes: Mapping[str, int],
    mesh_shape: Mapping[str, int],
    wanted: Mapping[str, PartitionSpec],
) -> Plan:
    """The plan that splits each label of `split` over those mesh axes."""
    labels = op.labels()

    def scatter_axes(label: str, goal: Axes, partial: Axes) -> Axes:
        """The mesh axes that a reduce-scatter can add to this label's split, to reach `goal`."""
        have = split.get(label, ())
        more = goal[len(have) :]
        reachable = goal[: len(have)] == have and set(more) <= set(partial)
        return more if reachable and sizes[label] % device_count(goal, mesh_shape) == 0 else ()

    can_scatter = isinstance(op, Contraction) and op.can_reduce_scatter()
    results, partial, scattered = {}, {}, {}
    for name, own in labels.results.items():
        partial[name] = tuple(
            dict.fromkeys(a for label in labels.reduced(name) for a in split.get(label, ()))
        )
        goals = spec_of(wanted[name] if can_scatter and name in wanted else PartitionSpec(), len(own))
        scattered[name] = tuple(scatter_axes(*pair, partial[name]) for pair in zip(own, goals, strict=True))
        results[name] = tuple(split.get(a, ()) + more for a, more in zip(own, scattered[name], strict=True))
    operands = {name: tuple(split.get(label, ()) for label in own) for name, own in labels.operands.items()}
    return Plan(operands, results, partial, scattered, labels.reductions, split, mesh_shape)


def _proposed_splits(
    op: Op, labels: Labels, avals: Avals, wanted: Mapping[str, PartitionSpec]
) -> list[Split]:
    """The splits that the operands have and that the results should have, the cheapest to keep first."""
    in_results = {label for own in labels.results.values() for label in own}
    goals = [split for name, spec in wanted.items() for split in splits_of(labels.results[name], spec)]
    with_sizes = [
        (split, avals[name].size)
        for name, own in labels.operands.items()
        for split in splits_of(own, avals[name].sharding.spec)
    ]
    present = [split for split, _ in with_sizes]
    free_of_cost = [split for split in goals if split in present]
    free_of_cost += [split for split in present if split[0] in in_results]
    if not isinstance(op, Contraction):
        return free_of_cost + present + goals
    # If only one factor is split along the contraction, gathering that factor can move less data than
    # summing partial products, because an all-reduce moves its array twice.
    sizes = labels.label_sizes(avals)
    result_size = math.prod(sizes[label] for label in in_results)
    worth_keeping = [
        split for split, size in with_sizes if present.count(split) > 1 or size > 2 * result_size
    ]
    return free_of_cost + worth_keeping + goals


def _axes_to_move(labels: Labels, avals: Avals, forbidden: Collection[str]) -> list[tuple[str, str]]:
    """The mesh axes that split a forbidden label of a large operand, each with that operand's name."""
    # Gathering a vector, such as a norm's scale, costs little.
    least_rank = min(max(aval.ndim for aval in avals.values()), 2)
    return [
        (name, axis)
        for name, own in labels.operands.items()
        for label, axes in splits_of(own, avals[name].sharding.spec)
        for axis in axes
        if label in forbidden and avals[name].ndim >= least_rank and avals[name].sharding.mesh.shape[axis] > 1
    ]


def split_where_needed_whole(op: Op, avals: Avals) -> str | None:
    """The name of a large operand that is split along an axis which a kernel must see in full, or None."""
    labels = op.labels()
    return next((name for name, _ in _axes_to_move(labels, avals, labels.never_split())), None)


def splits_of(labels: Axes, spec: PartitionSpec) -> list[Split]:
    """The labels that `spec` splits, each with its mesh axes."""
    return [(label, axes) for label, axes in zip(labels, spec_of(spec, len(labels)), strict=True) if axes]


def wanted_specs(op: Op) -> dict[str, PartitionSpec]:
    """The shardings that the caller has named for the op's results."""
    spec = op.result_spec()
    return {} if spec is None else dict.fromkeys(op.out_dtypes, spec)


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    """The mesh of the first type that has one, or else the ambient mesh."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def result_types(op: Op, avals: Avals) -> dict[str, jax.core.ShapedArray]:
    """The results' types, with the sharding and the varying mesh axes that jnp would give them."""
    labels, mesh = op.labels(), mesh_of(avals.values())
    sizes = labels.label_sizes(avals)
    specs = dict.fromkeys(labels.results, PartitionSpec())
    if mesh.explicit_axes:
        wanted = wanted_specs(op)
        planned = plan(op, avals, mesh.shape, wanted, for_kernel=False).results
        specs = {name: partition_spec(spec) for name, spec in planned.items()} | wanted
    return {
        name: jax.core.ShapedArray(
            tuple(sizes[label] for label in own),
            op.out_dtypes[name],
            sharding=NamedSharding(mesh, specs[name]),
            manual_axis_type=ManualAxisType(varying=varying_axes(avals[s] for s in labels.sources_of(name))),
        )
        for name, own in labels.results.items()
    }


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The type's sharding, or None if its mesh has no Explicit axes. That is what `out_sharding` takes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def explicit_spec(aval: Any) -> PartitionSpec | None:
    """The type's partition spec, or None if its mesh has no Explicit axes."""
    return aval.sharding.spec if aval.sharding.mesh.explicit_axes else None


def reshard_to_broadcast(value: jax.Array, other: Any) -> jax.Array:
    """Reshards `value` so that it broadcasts against an array of the type `other`."""
    if explicit_spec(other) is None:
        return value
    entries = zip(spec_of(other.sharding.spec, other.ndim), value.shape, other.shape, strict=True)
    spec = partition_spec(tuple(axes if size == full else () for axes, size, full in entries))
    return jax.sharding.reshard(value, NamedSharding(other.sharding.mesh, spec))


def broadcast_like(value: jax.Array, other: Any) -> jax.Array:
    """Broadcasts `value` to the shape and the sharding of the type `other`."""
    sharding = None if explicit_spec(other) is None else other.sharding
    return jnp.broadcast_to(reshard_to_broadcast(value, other), other.shape, out_sharding=sharding)


def spec_of(spec: PartitionSpec, rank: int) -> Spec:
    entries = [() if e is None else e if isinstance(e, tuple) else (e,) for e in spec.partitions]
    return (*entries, *[()] * (rank - len(entries)))


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*[axes or None for axes in spec])


def device_count(axes: Sequence[str], mesh_shape: Mapping[str, int]) -> int:
    return math.prod(mesh_shape[axis] for axis in axes)


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which any of these values differs between devices."""
    return functools.reduce(frozenset.union, (aval.manual_axis_type.varying for aval in avals), frozenset())
