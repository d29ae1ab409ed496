"""Runs an op on each device's shards under Auto mesh axes, where XLA chooses the shardings.

The op is lowered to a custom call that carries its labels, so that shardings propagate through it. When XLA
partitions the program, it calls back with the shardings that it chose, and gets the code for one device.

JAX's `custom_partitioning` works in the same way, but it puts the address of a Python object into the
program, so that the persistent compilation cache never hits. It also needs real devices at lowering, allows a
program only one mesh, and fails in a `shard_map` that leaves some axes to XLA.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from mp_kernels import compat
from mp_kernels.core import sharding
from mp_kernels.core.labels import Labels
from mp_kernels.core.op import Avals, Call, KernelOp, Named, Op
from mp_kernels.core.sharding import Plan, Spec
from mp_kernels.runtime import costs, device_grid, partition
from mp_kernels.runtime.dispatch import Choice, Request
from mp_kernels.runtime.partition import Placement

TARGET = "mp_partitioned"


@dataclasses.dataclass(frozen=True)
class Job:
    """All that the code for one device depends on, apart from the operands' types and shardings.

    Attributes:
        op: The whole op, and `backend` the one that was chosen for it.
        on_device: Applies one device's op to its shards. Its `repr` must show all that affects the result.
        needs_kernel: True to reshard an operand for the kernel even if jnp could leave it where it is.
        devices: The number of devices that XLA spreads the op over.
        enclosing: Inside a `shard_map`, its mesh. Its axes that are not manual make up those devices.
        default_device: The one that was set at lowering. Mosaic GPU reads the chip's architecture from it.
    """

    op: Op
    backend: str
    on_device: Call
    needs_kernel: bool
    devices: int
    enclosing: AbstractMesh | None
    platform: str
    abstract_device: Any
    x64: bool
    precision: str | None
    default_device: Any = dataclasses.field(repr=False)


# The jobs by the key in their custom call. A lowered program can be compiled at any later time.
_jobs: dict[str, Job] = {}


def apply(job: Job, args: Named) -> Named:
    """Applies the job's op as a custom call that XLA will ask us to partition."""
    op, labels = job.op, job.op.labels()
    args = op.cast_operands(args)
    operands = [args[name] for name in labels.operands]
    types = sharding.result_types(op, {name: jax.typeof(arg) for name, arg in args.items()})
    if job.enclosing is not None:
        operands.append(_marker(job.enclosing))
    # XLA gives all of a device's code the name of the call, and profiles show that name.
    with jax.named_scope(op.name):
        results = _call.bind(*operands, key=_key_of(job), types=tuple(types.values()))
    return dict(zip(labels.results, results, strict=True))


def _free_axes(mesh: AbstractMesh) -> dict[str, int]:
    return {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}


def _marker(mesh: AbstractMesh) -> jax.Array:
    """An unused operand with one dimension for each axis that is not manual, split over that axis.

    Inside a `shard_map`, XLA renumbers the devices before it calls back. The marker's sharding shows which
    number stands for which device, and the collectives need to know that.
    """
    axes = _free_axes(mesh)
    placed = NamedSharding(partition.without_explicit_axes(mesh), PartitionSpec(*axes))
    return lax.with_sharding_constraint(jnp.zeros(tuple(axes.values()), jnp.float32), placed)


def _key_of(job: Job) -> str:
    """A name for the job that is the same in every process, and changes whenever the job's code may change.

    The persistent compilation cache sees only this name, and not the code that it stands for.
    """
    _register()
    digest = hashlib.sha256(_source_digest() + repr(job).encode()).hexdigest()
    key = f"{job.op.name} on {job.backend}, {digest}"
    while _jobs.setdefault(key, job) != job:
        key += "+"
    return key


@functools.cache
def _source_digest() -> bytes:
    files = sorted(pathlib.Path(compat.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@functools.cache
def _register() -> None:
    compat.register_partitioner(TARGET, _partition)


def _lower(ctx: Any, *operands: Any, key: str, types: Any) -> Sequence[Any]:
    call = stablehlo.CustomCallOp(
        [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in types],
        list(operands),
        call_target_name=ir.StringAttr.get(TARGET),
        backend_config=ir.StringAttr.get(key),
        api_version=mlir.i32_attr(2),
    )
    call.attributes["sdy.sharding_rule"] = _sharding_rule(_jobs[key].op.labels(), ctx.avals_in, types)
    return call.results


def _sharding_rule(labels: Labels, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Tells Shardy, which propagates the shardings, which axes of the operands and results correspond."""
    named = list(labels.operands.values())
    named += [tuple(f"marker {axis}" for axis in range(aval.ndim)) for aval in operands[len(named) :]]
    named += labels.results.values()
    # A norm's scale is cheap to reshard. If FSDP splits it, that must not decide how the rows are split.
    apart = {(label,) for label in labels.unsplittable} if any(len(own) > 1 for own in named) else set()
    named = [(f"vector {i}",) if own in apart else own for i, own in enumerate(named)]
    arrays = list(zip(named, (*operands, *results), strict=True))
    sizes = {label: size for own, aval in arrays for label, size in zip(own, aval.shape, strict=True)}
    index = {label: i for i, label in enumerate(sizes)}
    mappings = [
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([index[label]]) for label in own])
        for own, _ in arrays
    ]
    return sdy.OpShardingRuleAttr.get(
        list(sizes.values()), mappings[: len(operands)], mappings[len(operands) :], is_custom=True
    )


_call = Primitive(TARGET)
_call.multiple_results = True
_call.def_abstract_eval(lambda *operands, key, types: types)
mlir.register_lowering(_call, _lower)


def _partition(key: str, operands: Sequence[Any], results: Sequence[Any]) -> tuple[bytes, Any, Any]:
    # XLA calls back wherever the program is compiled. A new thread has none of the caller's JAX contexts.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_partitioned, _jobs[key], tuple(operands), tuple(results)).result()


@functools.lru_cache(maxsize=256)
def _partitioned(job: Job, operands: Sequence[Any], results: Sequence[Any]) -> tuple[bytes, Any, Any]:
    """Returns one device's code, and the shardings that it needs for the operands and gives the results.

    Each operand and result is a pair of its type and XLA's sharding for it. XLA reshards where those differ.
    """
    labels = job.op.labels()
    grid = device_grid.fitting(job.devices, [(given, aval.ndim) for aval, given in (*operands, *results)])
    mesh = AbstractMesh(grid.sizes, tuple(grid.shape))

    def spec_of(aval: Any, given: Any) -> PartitionSpec:
        return sharding.partition_spec(grid.spec_of(given, aval.ndim) or ())

    with jax.enable_x64(job.x64), jax.default_matmul_precision(job.precision):
        avals = {
            name: jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=NamedSharding(mesh, spec_of(aval, given))
            )
            for name, (aval, given) in zip(labels.operands, operands, strict=False)
        }
        wanted = {name: spec_of(*result) for name, result in zip(labels.results, results, strict=True)}
        op, call, planned = _plan(job, avals, grid.shape, wanted)
        taken, shards = list(planned.operands.values()), list(planned.shard_types(avals).values())
        axes = grid.shape
        if job.enclosing is not None:
            marker, given = operands[-1]
            parts = grid.spec_of(given, marker.ndim)
            axes = _with_manual_axes(job.enclosing, grid, parts)
            taken.append(parts or ())
            shards.append(marker.update(shape=(1,) * marker.ndim))

        def on_shards(*arrays: jax.Array) -> Any:
            shapes = [aval.shape for aval in avals.values()]
            return partition.on_shards(op, call, planned, list(map(_without_padding, arrays, shapes, taken)))

        kinds = (AxisType.Manual,) * len(axes)
        manual = AbstractMesh(tuple(axes.values()), tuple(axes), kinds, abstract_device=job.abstract_device)
        with jax.default_device(job.default_device):
            module = compat.module_for_one_device(on_shards, shards, manual, job.platform)
    return module, [*map(grid.sharding_of, taken)], [*map(grid.sharding_of, planned.results.values())]


def _plan(
    job: Job, avals: Avals, mesh_shape: Mapping[str, int], wanted: Mapping[str, PartitionSpec]
) -> tuple[Op, Call, Plan]:
    """The op to spread over the devices, the way to run each device's share of it, and the plan."""
    if not job.needs_kernel and (found := _without_kernel(job.op, avals, mesh_shape, wanted)):
        return found[0], lambda op, args: op.reference(args), found[1]
    return job.op, job.on_device, costs.cheapest_plan(job.op, avals, mesh_shape, wanted)


def _without_kernel(
    op: Op, avals: Avals, mesh_shape: Mapping[str, int], wanted: Mapping[str, PartitionSpec]
) -> tuple[Op, Plan] | None:
    """If a kernel would need an operand resharded and the op's jnp form would not, that form and its plan."""
    if not isinstance(op, KernelOp) or not sharding.split_where_needed_whole(op, avals):
        return None
    planned = costs.cheapest_plan(op, avals, mesh_shape, wanted, for_kernel=False)
    spread = op.across_devices(planned.splits)
    return None if spread is None else (spread, planned)


def foreseen(
    choice: Choice, request: Request, placed: Placement, stated: Mapping[str, NamedSharding]
) -> Choice:
    """What can be said of a kernel's choice before XLA has partitioned the program. `explain` prints it."""
    op, known = placed.op, partition.as_stated(placed.op, placed.avals, placed.mesh, stated)
    may_leave_kernel = not request.required and isinstance(op, KernelOp) and op.across_devices({}) is not None
    if known is not None and may_leave_kernel and _without_kernel(op, known[1], known[0].shape, {}):
        return Choice("jnp", f"{choice.backend} needs all of an axis that is split between devices")
    reason = f"{choice.reason}; runs on each shard of {placed.devices} devices"
    if known is None:
        reason += ", but the sharding is unknown until XLA chooses it"
        reason += ", and jnp runs if that splits an axis which the kernel needs whole" * may_leave_kernel
    # The tiles depend on the shards' shapes.
    return Choice(choice.backend, reason)


def _without_padding(shard: jax.Array, shape: Sequence[int], spec: Spec) -> jax.Array:
    """Zeroes what lies beyond the end of an array that is split unevenly. XLA leaves any values there."""
    for axis, (size, axes) in enumerate(zip(shape, spec, strict=True)):
        if size != shard.shape[axis] * math.prod(map(lax.axis_size, axes)):
            positions = lax.broadcasted_iota(jnp.int32, shard.shape, axis)
            shard = jnp.where(positions + lax.axis_index(axes) * shard.shape[axis] < size, shard, 0)
    return shard


def _with_manual_axes(mesh: AbstractMesh, grid: device_grid.DeviceGrid, parts: Spec | None) -> dict[str, int]:
    """The axes of `mesh`, with the grid's axes that `parts` names in place of each one that is not manual."""
    free = _free_axes(mesh)
    if parts is None or [sharding.device_count(axes, grid.shape) for axes in parts] != list(free.values()):
        raise RuntimeError("XLA has lost the sharding that identifies the devices inside a shard_map.")
    replaced = {
        name: {axis: grid.shape[axis] for axis in axes} for name, axes in zip(free, parts, strict=True)
    }
    return {
        axis: size
        for i, (name, own) in enumerate(mesh.shape.items())
        for axis, size in replaced.get(name, {f"manual{i}": own}).items()
    }
