"""The one place that knows about meshes: how an op's labels are split, and how each shard gets run."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, ManualAxisType, NamedSharding, PartitionSpec

from mp_kernels.backend import widened
from mp_kernels.chips import Chip
from mp_kernels.dispatch import Site
from mp_kernels.op import Arrays, Avals, Axes, Call, Op

Spec = tuple[Axes, ...]  # the mesh axes of each dimension


class Mode(enum.Enum):
    ALONE = enum.auto()  # one device, or the body of a shard_map over every axis
    EXPLICIT = enum.auto()  # the operands' types say how they are split
    AUTO = enum.auto()  # XLA will decide


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one op is spread over a mesh. It is the `Shards` that the op sees."""

    operands: tuple[Spec, ...]
    results: tuple[Spec, ...]
    summed: tuple[Axes, ...]  # for each result, the mesh axes that it is partial over
    scattered: tuple[Spec, ...]  # those of them that end up splitting each of its dimensions
    sizes: Mapping[str, int]

    def axes(self, result: int) -> Axes:
        return self.summed[result]

    def copies(self, operand: int, result: int) -> int:
        own = {axis for entry in self.operands[operand] for axis in entry}
        return _count([axis for axis in self.summed[result] if axis not in own], self.sizes)

    def sum(self, value: jax.Array, result: int) -> jax.Array:
        rest = self.summed[result]
        for dimension, axes in enumerate(self.scattered[result]):
            if axes:
                value = lax.psum_scatter(value, axes, scatter_dimension=dimension, tiled=True)
                rest = tuple(axis for axis in rest if axis not in axes)
        return lax.psum(value, rest) if rest else value

    def shard_avals(self, avals: Avals) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                tuple(n // _count(axes, self.sizes) for n, axes in zip(aval.shape, spec, strict=True)),
                aval.dtype,
            )
            for aval, spec in zip(avals, self.operands, strict=True)
        ]


def plan(
    op: Op, avals: Avals, sizes: Mapping[str, int], wanted: Sequence[Any], *, for_kernel: bool = True
) -> Plan:
    """Gives each label the mesh axes that keep the most data where it already is."""
    labels = op.labels()
    extent = label_sizes(op, avals)
    arrays = (*labels.operands, *labels.results)
    holders: dict[str, list[int]] = {}
    for i, names in enumerate(arrays):
        for label in names:
            holders.setdefault(label, []).append(i)
    split: dict[str, Axes] = {}
    used: list[set[str]] = [set() for _ in arrays]
    for label, axes in _claims(op, avals, wanted, extent):
        free = all(used[i].isdisjoint(axes) for i in holders[label])
        allowed = not (for_kernel and label in labels.whole) and extent[label] % _count(axes, sizes) == 0
        if label not in split and free and allowed:
            split[label] = axes
            for i in holders[label]:
                used[i].update(axes)

    results, summed, scattered = [], [], []
    for j, (names, goal) in enumerate(zip(labels.results, wanted, strict=True)):
        sources = (label for i in op.sources(j, len(avals)) for label in labels.operands[i])
        partial = tuple(dict.fromkeys(a for s in sources if s not in names for a in split.get(s, ())))
        spec = tuple(split.get(label, ()) for label in names)
        extra: Spec = ((),) * len(names)
        if goal is not None and op.may_scatter():
            extra = tuple(
                want[len(have) :]
                if want[: len(have)] == have
                and set(want[len(have) :]) <= set(partial)
                and extent[label] % _count(want, sizes) == 0
                else ()
                for label, have, want in zip(names, spec, _entries(goal, len(names)), strict=True)
            )
        results.append(tuple(have + more for have, more in zip(spec, extra, strict=True)))
        summed.append(partial)
        scattered.append(extra)
    operands = tuple(tuple(split.get(label, ()) for label in names) for names in labels.operands)
    return Plan(operands, tuple(results), tuple(summed), tuple(scattered), sizes)


def _claims(op: Op, avals: Avals, wanted: Sequence[Any], extent: Mapping[str, int]) -> list[tuple[str, Axes]]:
    """The splits that the operands and the caller suggest, the cheapest to honour first."""
    labels = op.labels()
    kept = {label for names in labels.results for label in names}
    goals = [
        claim
        for names, goal in zip(labels.results, wanted, strict=True)
        if goal is not None
        for claim in zip(names, _entries(goal, len(names)), strict=True)
        if claim[1]
    ]
    held = [
        (claim, aval.size)
        for names, aval in zip(labels.operands, avals, strict=True)
        for claim in zip(names, _entries(aval.sharding.spec, len(names)), strict=True)
        if claim[1]
    ]
    claims = [claim for claim, _ in held]
    ordered = [claim for claim in goals if claim in claims] + [claim for claim in claims if claim[0] in kept]
    if op.as_dot() is not None:
        # Where one factor alone is split along the contraction, gathering it may move less than summing the
        # products would: an all-reduce moves its array twice.
        product = math.prod(extent[label] for label in labels.results[0])
        claims = [claim for claim, size in held if claims.count(claim) > 1 or size > 2 * product]
        return ordered + claims + goals
    return ordered + claims


def label_sizes(op: Op, avals: Avals) -> dict[str, int]:
    labels = op.labels()
    return dict(labels.fixed) | {
        label: size
        for names, aval in zip(labels.operands, avals, strict=True)
        for label, size in zip(names, aval.shape, strict=True)
    }


def mesh_of(avals: Avals) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def result_avals(op: Op, avals: Avals) -> list[jax.core.ShapedArray]:
    """The results' types, with the sharding and the varying axes that jnp's would have."""
    labels, extent, wanted = op.labels(), label_sizes(op, avals), op.wanted_specs()
    mesh = mesh_of(avals)
    specs = [PartitionSpec()] * len(labels.results)
    if mesh.explicit_axes:
        planned = plan(op, avals, mesh.shape, wanted, for_kernel=False).results
        specs = [
            _partition_spec(s) if goal is None else goal for s, goal in zip(planned, wanted, strict=True)
        ]
    return [
        jax.core.ShapedArray(
            tuple(extent[label] for label in names),
            dtype,
            sharding=NamedSharding(mesh, spec),
            manual_axis_type=ManualAxisType(varying=_varying([avals[i] for i in op.sources(j, len(avals))])),
        )
        for j, (names, dtype, spec) in enumerate(zip(labels.results, op.out_dtypes, specs, strict=True))
    ]


def vary_alike(op: Op, args: Arrays) -> Arrays:
    """Inside `shard_map`, casts the operands to their joint varying axes."""
    avals = [jax.typeof(arg) for arg in args]
    if op.independent_operands or not (joint := _varying(avals)):
        return args

    def cast(i: int, arg: jax.Array) -> jax.Array:
        missing = joint - avals[i].manual_axis_type.varying
        if not missing:
            return arg
        # The cast's transpose sums the operand's gradient across devices, in the operand's dtype.
        wide = arg.astype(widened(arg.dtype)) if op.may_widen(i) else arg
        return lax.pcast(wide, tuple(sorted(missing, key=str)), to="varying")

    return [cast(i, arg) for i, arg in enumerate(args)]


def has_pending_sums(op: Op, avals: Avals) -> bool:
    """Whether a type is `unreduced` or `reduced`. JAX's own rules for those are the only ones."""
    marks = [m for aval in avals for m in (aval.sharding.spec, aval.manual_axis_type)]
    return any(m is not None and (m.unreduced or m.reduced) for m in (*marks, *op.wanted_specs()))


def resharded(value: jax.Array, aval: Any) -> jax.Array:
    """A cotangent, sharded as the operand that it belongs to."""
    if jax.typeof(value).sharding.spec == aval.sharding.spec:
        return value
    return jax.sharding.reshard(value, aval.sharding)


def explicit_spec(aval: Any) -> PartitionSpec | None:
    return aval.sharding.spec if aval.sharding.mesh.explicit_axes else None


def aligned(value: jax.Array, model: Any) -> jax.Array:
    """`value`, sharded so that it broadcasts against an array of the type `model`."""
    if explicit_spec(model) is None:
        return value
    entries = zip(_entries(model.sharding.spec, model.ndim), value.shape, model.shape, strict=True)
    spec = _partition_spec(tuple(axes if size == full else () for axes, size, full in entries))
    return jax.sharding.reshard(value, NamedSharding(model.sharding.mesh, spec))


def broadcast_like(value: jax.Array, model: Any) -> jax.Array:
    sharding = None if explicit_spec(model) is None else model.sharding
    return jnp.broadcast_to(aligned(value, model), model.shape, out_sharding=sharding)


def mode_of(mesh: AbstractMesh, devices: int | None) -> Mode:
    """`devices` is the whole program's count; it is unknown inside a `shard_map`."""
    if devices == 1 or (not mesh.empty and len(mesh.manual_axes) == len(mesh.axis_names)):
        return Mode.ALONE
    if mesh.empty or _count(mesh.auto_axes, mesh.shape) > 1 or devices not in (None, mesh.size):
        return Mode.AUTO
    return Mode.EXPLICIT


@dataclasses.dataclass(frozen=True)
class Placement:
    """What is known, before XLA partitions the program, about where an op will run."""

    mode: Mode
    site: Site
    plan: Plan | None  # under Explicit axes
    op: Op  # one device's op and operands, as far as they are known
    avals: Avals
    split_sums: bool


def place(op: Op, avals: Avals, chip: Chip, mesh: AbstractMesh, devices: int | None) -> Placement:
    mode = mode_of(mesh, devices)
    if mode is not Mode.EXPLICIT:
        site = Site(chip, auto_axes=mode is Mode.AUTO, partly_manual=bool(mesh.manual_axes))
        return Placement(mode, site, None, op, avals, split_sums=mode is Mode.AUTO)
    labels = op.labels()
    kept = {label for names in labels.results for label in names}
    split = {
        label
        for names, aval in zip(labels.operands, avals, strict=True)
        for label, axes in zip(names, _entries(aval.sharding.spec, len(names)), strict=True)
        if _count(axes, mesh.shape) > 1
    }
    first = dict(zip(labels.operands[0], _entries(avals[0].sharding.spec, avals[0].ndim), strict=True))
    splits_rows = any(_count(first.get(label, ()), mesh.shape) > 1 for label in labels.whole)
    planned = plan(op, avals, mesh.shape, op.wanted_specs())
    site = Site(chip, splits_rows=splits_rows)
    local = op.partial(planned)
    shards = planned.shard_avals(avals)[: len(local.labels().operands)]
    return Placement(mode, site, planned, local, shards, split_sums=bool(split - kept))


def without_types(mesh: AbstractMesh) -> AbstractMesh:
    """The mesh under which code is traced that should not care how its operands are split."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def over_explicit_axes(op: Op, call: Call, mesh: AbstractMesh, planned: Plan) -> Callable[..., Arrays]:
    specs = [_partition_spec(spec) for spec in planned.operands]
    mapped = jax.shard_map(
        lambda *args: list(op.on_shard(call, planned, *args)),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=[_partition_spec(spec) for spec in planned.results],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def run(*args: jax.Array) -> Arrays:
        placed = zip(op.prepare(*args), specs, strict=True)
        return mapped(*[jax.sharding.reshard(arg, NamedSharding(mesh, spec)) for arg, spec in placed])

    return run


def over_auto_axes(op: Op, call: Call) -> Callable[..., Arrays]:
    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        planned = plan(op, operands, mesh.shape, [result.sharding.spec for result in results])

        def on_shard(*args: jax.Array) -> Arrays:
            # Pallas reads the chip from the ambient mesh.
            chip_only = AbstractMesh((), (), abstract_device=mesh.abstract_mesh.abstract_device)
            with jax.sharding.use_abstract_mesh(chip_only):
                return list(op.on_shard(call, planned, *args))

        def shardings(specs: Sequence[Spec]) -> list[NamedSharding]:
            return [NamedSharding(mesh, _partition_spec(spec)) for spec in specs]

        return mesh, on_shard, shardings(planned.results), tuple(shardings(planned.operands))

    # The function given here is traced for its result types only; what runs comes from `partition`.
    partitioned = custom_partitioning(lambda *args: list(op.reference(*args)))
    labels = op.labels()
    partitioned.def_partition(
        partition,
        sharding_rule=SdyShardingRule(
            tuple(ArrayMapping(*names) for names in labels.operands),
            tuple(ArrayMapping(*names) for names in labels.results),
            need_replication_factors=labels.whole,
        ),
    )
    return lambda *args: partitioned(*op.prepare(*args))


def _entries(spec: PartitionSpec, rank: int) -> Spec:
    entries = [() if e is None else e if isinstance(e, tuple) else (e,) for e in spec.partitions]
    return (*entries, *[()] * (rank - len(entries)))


def _partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*[axes or None for axes in spec])


def _count(axes: Sequence[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _varying(avals: Avals) -> frozenset[Any]:
    return functools.reduce(frozenset.union, (aval.manual_axis_type.varying for aval in avals), frozenset())
