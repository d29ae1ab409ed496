"""Runs an op on each device's shards, under Explicit mesh axes and under Auto mesh axes."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from mp_kernels.core import sharding
from mp_kernels.core.arrays import widened
from mp_kernels.core.chips import Chip
from mp_kernels.core.labels import Reduction
from mp_kernels.core.op import Arrays, Avals, Call, CustomShards, Dtypes, Named, Op, TreeOp, cast_operands
from mp_kernels.core.sharding import Plan, Spec, partition_spec
from mp_kernels.runtime.dispatch import Site


class Mode(enum.Enum):
    SINGLE_DEVICE = enum.auto()  # There is one device, or the op is inside a `shard_map` over every axis.
    EXPLICIT = enum.auto()  # The operands' types say how they are sharded.
    AUTO = enum.auto()  # XLA decides later how the operands are sharded.


@dataclasses.dataclass(frozen=True)
class Placement:
    """What is known about where an op will run, before XLA partitions the program.

    Attributes:
        mode: How the operands are sharded.
        site: The facts that the choice of backend depends on.
        op: The op that each device runs. Under Auto axes it is the whole op.
        avals: The types of that op's operands.
        may_split_reductions: True if an axis that the op reduces is, or may be, split between devices.
        plan: Under Explicit axes, how the op is spread over the mesh.
    """

    mode: Mode
    site: Site
    op: Op
    avals: Avals
    may_split_reductions: bool
    plan: Plan | None = None


def place(op: Op, avals: Avals, chip: Chip, mesh: AbstractMesh, devices: int | None) -> Placement:
    """`devices` is the number of devices in the whole program, which is unknown inside a `shard_map`."""
    mode = _mode(mesh, devices)
    if mode is not Mode.EXPLICIT:
        site = Site(chip, auto_axes=mode is Mode.AUTO, partly_manual=bool(mesh.manual_axes))
        return Placement(mode, site, op, avals, may_split_reductions=mode is Mode.AUTO)
    labels = op.labels()
    split = {
        name: {
            label
            for label, axes in sharding.splits_of(own, avals[name].sharding.spec)
            if sharding.device_count(axes, mesh.shape) > 1
        }
        for name, own in labels.operands.items()
    }
    # Gathering a vector, such as a norm's scale, costs little. Gathering a larger operand does not.
    never_split = labels.never_split()
    highest_rank = max(aval.ndim for aval in avals.values())
    large = [name for name, aval in avals.items() if aval.ndim >= min(highest_rank, 2)]
    site = Site(chip, must_gather=next((name for name in large if split[name] & set(never_split)), None))
    in_results = {label for own in labels.results.values() for label in own}
    planned = sharding.plan(op, avals, mesh.shape, sharding.wanted_specs(op))
    local, shards = _per_device(op, planned), planned.shard_types(avals)
    local_avals = {name: shards[name] for name in local.labels().operands}
    return Placement(mode, site, local, local_avals, any(own - in_results for own in split.values()), planned)


def _mode(mesh: AbstractMesh, devices: int | None) -> Mode:
    if devices == 1 or (not mesh.empty and len(mesh.manual_axes) == len(mesh.axis_names)):
        return Mode.SINGLE_DEVICE
    has_auto_axes = sharding.device_count(mesh.auto_axes, mesh.shape) > 1
    return Mode.AUTO if mesh.empty or has_auto_axes or devices not in (None, mesh.size) else Mode.EXPLICIT


def over_explicit_axes(op: Op, call: Call, mesh: AbstractMesh, planned: Plan, args: Named) -> Named:
    """Reshards the operands as planned, and applies the op inside a `shard_map`."""
    specs = {name: partition_spec(spec) for name, spec in planned.operands.items()}
    mapped = jax.shard_map(
        lambda *shards: _on_shards(op, call, planned, shards),
        mesh=mesh,
        in_specs=tuple(specs.values()),
        out_specs=[partition_spec(spec) for spec in planned.results.values()],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    args = cast_operands(op, args)
    placed = [jax.sharding.reshard(args[name], NamedSharding(mesh, spec)) for name, spec in specs.items()]
    return dict(zip(planned.results, mapped(*placed), strict=True))


def over_auto_axes(op: Op, call: Call, args: Named) -> Named:
    """Applies the op through `custom_partitioning`, which plans once XLA has chosen the shardings."""
    labels = op.labels()

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        avals = dict(zip(labels.operands, operands, strict=True))
        wanted = {name: result.sharding.spec for name, result in zip(labels.results, results, strict=True)}
        planned = sharding.plan(op, avals, mesh.shape, wanted)

        def on_shards(*shards: jax.Array) -> Arrays:
            # Pallas reads the chip from the ambient mesh.
            chip_only = AbstractMesh((), (), abstract_device=mesh.abstract_mesh.abstract_device)
            with jax.sharding.use_abstract_mesh(chip_only):
                return _on_shards(op, call, planned, shards)

        def shardings(specs: Mapping[str, Spec]) -> list[NamedSharding]:
            return [NamedSharding(mesh, partition_spec(spec)) for spec in specs.values()]

        return mesh, on_shards, shardings(planned.results), tuple(shardings(planned.operands))

    @custom_partitioning
    def partitioned(*operands: jax.Array) -> Arrays:
        # JAX traces this only to learn the result types. The code that runs comes from `partition`.
        results = op.reference(dict(zip(labels.operands, operands, strict=True)))
        return [results[name] for name in labels.results]

    partitioned.def_partition(
        partition,
        sharding_rule=SdyShardingRule(
            tuple(ArrayMapping(*own) for own in labels.operands.values()),
            tuple(ArrayMapping(*own) for own in labels.results.values()),
            need_replication_factors=labels.never_split(),
        ),
    )
    args = cast_operands(op, args)
    return dict(zip(labels.results, partitioned(*(args[name] for name in labels.operands)), strict=True))


def _per_device(op: Op, planned: Plan) -> Op:
    if isinstance(op, CustomShards):
        return op.per_device(planned)
    # Partial sums are added in f32, and are rounded once afterwards.
    sums = [name for name, kind in planned.reductions.items() if kind is Reduction.SUM and planned.axes(name)]
    wide = {name: widened(op.out_dtypes[name]) for name in sums}
    return dataclasses.replace(op, out_dtypes=Dtypes(op.out_dtypes | wide))


def _on_shards(op: Op, call: Call, planned: Plan, shards: Arrays) -> Arrays:
    """One device's work, followed by the collectives that combine it with the other devices'."""
    args, local = dict(zip(planned.operands, shards, strict=True)), _per_device(op, planned)
    partial = call(local, {name: args[name] for name in local.labels().operands})
    if isinstance(op, CustomShards):
        results = op.combine(partial, planned, args)
        return [results[name] for name in planned.results]
    return [planned.combine(partial[name], name).astype(op.out_dtypes[name]) for name in planned.results]


def match_varying_axes(op: Op, args: Named) -> Named:
    """Inside `shard_map`, casts the operands so that they all vary along the same mesh axes."""
    avals = {name: jax.typeof(arg) for name, arg in args.items()}
    if isinstance(op, TreeOp) or not (joint := sharding.varying_axes(avals.values())):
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
