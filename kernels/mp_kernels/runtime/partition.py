"""Works out how an op is spread over devices, and runs it on their shards where the shardings are known."""

import dataclasses
import enum
from collections.abc import Mapping

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from mp_kernels.core import sharding
from mp_kernels.core.arrays import widened
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import Arrays, Avals, Call, Named, Op
from mp_kernels.core.sharding import Plan, partition_spec
from mp_kernels.runtime.dispatch import Site


class Mode(enum.Enum):
    SINGLE_DEVICE = enum.auto()  # There is one device, or the op is inside a `shard_map` over every axis.
    EXPLICIT = enum.auto()  # The operands' types say how they are sharded.
    STATED = enum.auto()  # The axes are Auto, and a TPU kernel follows a sharding that the program states.
    AUTO = enum.auto()  # XLA decides later how the operands are sharded.


@dataclasses.dataclass(frozen=True)
class Placement:
    """What is known about where an op will run, before XLA partitions the program.

    Attributes:
        mode: How the operands are sharded.
        site: The facts that the choice of backend depends on.
        op: The op that each device runs. Where XLA decides the shardings, it is the whole op.
        avals: The types of that op's operands.
        devices: The number of devices that the op may be spread over.
        may_split_reductions: True if an axis that the op reduces is, or in XLA's code may be, split.
        mesh: The mesh that `plan` refers to.
        plan: Where the shardings are known, how the op is spread over the mesh.
    """

    mode: Mode
    site: Site
    op: Op
    avals: Avals
    devices: int
    may_split_reductions: bool
    mesh: AbstractMesh
    plan: Plan | None = None


def place(
    op: Op,
    avals: Avals,
    chip: Chip,
    mesh: AbstractMesh,
    devices: int | None,
    stated: Mapping[str, NamedSharding],
) -> Placement:
    """Places an op. `devices` counts those of the whole program, and is unknown inside a `shard_map`.

    `stated` holds the shardings of operands that are arguments of the program or results of constraints.
    Pass them only where the op could use a TPU kernel.
    """
    mode, count = (
        _mode(mesh, devices),
        devices or mesh.size // sharding.device_count(mesh.manual_axes, mesh.shape),
    )
    if mode is Mode.AUTO and (found := as_stated(op, avals, mesh, stated)) is not None:
        mode, (mesh, avals) = Mode.STATED, found
    if mode in (Mode.SINGLE_DEVICE, Mode.AUTO):
        site = Site(chip, auto_devices=count if mode is Mode.AUTO else 0)
        return Placement(mode, site, op, avals, count, mode is Mode.AUTO, mesh)
    labels = op.labels()
    in_results = {label for own in labels.results.values() for label in own}
    splits_reduction = any(
        label not in in_results and sharding.device_count(axes, mesh.shape) > 1
        for name, own in labels.operands.items()
        for label, axes in sharding.splits_of(own, avals[name].sharding.spec)
    )
    site = Site(chip, split_operand=sharding.split_where_needed_whole(op, avals))
    planned = sharding.plan(op, avals, mesh.shape, sharding.wanted_specs(op))
    local, shards = op.per_device(planned), planned.shard_types(avals)
    local_avals = {name: shards[name] for name in local.labels().operands}
    return Placement(
        mode, site, local, local_avals, count, splits_reduction or mode is Mode.STATED, mesh, planned
    )


def _mode(mesh: AbstractMesh, devices: int | None) -> Mode:
    if devices == 1 or (not mesh.empty and len(mesh.manual_axes) == len(mesh.axis_names)):
        return Mode.SINGLE_DEVICE
    has_auto_axes = sharding.device_count(mesh.auto_axes, mesh.shape) > 1
    return Mode.AUTO if mesh.empty or has_auto_axes or devices not in (None, mesh.size) else Mode.EXPLICIT


def as_stated(
    op: Op, avals: Avals, mesh: AbstractMesh, stated: Mapping[str, NamedSharding]
) -> tuple[AbstractMesh, Avals] | None:
    """The mesh, and the operands' types with the stated shardings, if those say how to split the op.

    They do if they are on one mesh and cover every label that a kernel could split.
    """
    labels, meshes = op.labels(), {each.mesh.shape_tuple for each in stated.values()}
    needed = {label for own in labels.operands.values() for label in own} - set(labels.never_split())
    covered = {label for name in stated for label in labels.operands[name]}
    if len(meshes) != 1 or not needed <= covered or not (mesh.empty or meshes == {mesh.shape_tuple}):
        return None
    mesh = next(iter(stated.values())).mesh.abstract_mesh if mesh.empty else mesh
    specs = {name: stated.get(name, aval.sharding).spec for name, aval in avals.items()}
    # A constraint may split an axis unevenly, which `shard_map` cannot do.
    for name, aval in avals.items():
        entries = zip(aval.shape, sharding.spec_of(specs[name], aval.ndim), strict=True)
        if any(size % sharding.device_count(axes, mesh.shape) for size, axes in entries):
            return None
    return mesh, {
        name: jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=NamedSharding(mesh, specs[name]))
        for name, aval in avals.items()
    }


def over_known_shardings(op: Op, call: Call, mesh: AbstractMesh, planned: Plan, args: Named) -> Named:
    """Reshards the operands as planned, and applies the op inside a `shard_map`."""
    mapped = jax.shard_map(
        lambda *shards: on_shards(op, call, planned, shards),
        mesh=mesh,
        in_specs=tuple(map(partition_spec, planned.operands.values())),
        out_specs=[partition_spec(spec) for spec in planned.results.values()],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def placed(arg: jax.Array, spec: sharding.Spec) -> jax.Array:
        # `shard_map` reshards along Auto axes by itself.
        explicit = tuple(tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in spec)
        return jax.sharding.reshard(arg, NamedSharding(mesh, partition_spec(explicit)))

    args = op.cast_operands(args)
    operands = [placed(args[name], spec) for name, spec in planned.operands.items()]
    return dict(zip(planned.results, mapped(*operands), strict=True))


def on_shards(op: Op, call: Call, planned: Plan, shards: Arrays) -> Arrays:
    """One device's work, followed by the collectives that combine it with the other devices'."""
    args, local = dict(zip(planned.operands, shards, strict=True)), op.per_device(planned)
    partial = call(local, {name: args[name] for name in local.labels().operands})
    results = op.combine(partial, planned, args)
    return [results[name] for name in planned.results]


def match_varying_axes(op: Op, args: Named) -> Named:
    """Inside `shard_map`, casts the operands so that they all vary along the same mesh axes."""
    avals = {name: jax.typeof(arg) for name, arg in args.items()}
    if op.leaves or not (joint := sharding.varying_axes(avals.values())):
        return args

    def cast(name: str, arg: jax.Array) -> jax.Array:
        missing = joint - avals[name].manual_axis_type.varying
        if not missing:
            return arg
        # The transpose of this cast sums the operand's gradient across devices, in the operand's dtype.
        wide = arg.astype(widened(arg.dtype)) if name in op.widenable else arg
        return lax.pcast(wide, tuple(sorted(missing, key=str)), to="varying")

    return {name: cast(name, arg) for name, arg in args.items()}


def has_unreduced_types(op: Op, avals: Avals) -> bool:
    """Whether any type is marked `unreduced` or `reduced`. Only JAX's own primitives have rules for those."""
    marks = [mark for aval in avals.values() for mark in (aval.sharding.spec, aval.manual_axis_type)]
    marks += sharding.wanted_specs(op).values()
    return any(mark is not None and (mark.unreduced or mark.reduced) for mark in marks)


def without_explicit_axes(mesh: AbstractMesh) -> AbstractMesh:
    """The same mesh with Auto axes in place of Explicit ones, for tracing code that ignores shardings."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
