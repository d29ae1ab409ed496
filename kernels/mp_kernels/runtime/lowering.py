"""Lowers an op to MLIR: reads the chip and the operands, chooses the backend, and traces its code."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from mp_kernels import compat
from mp_kernels.backends.table import BACKENDS, without_deprecation_warning
from mp_kernels.core import chips, sharding
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import Arrays, Call, KernelOp, Named, Op, XlaTarget
from mp_kernels.runtime import auto_axes, dispatch, partition
from mp_kernels.runtime.dispatch import Choice, Request, Site
from mp_kernels.runtime.partition import Mode, Placement

# Where we partition the ops that gain from it, even if they run in jnp.
_PARTITIONED_PLATFORMS = ("cuda",)


def lower(
    inheriting: Callable[[Request], Call], ctx: Any, *operands: Any, op: Op, request: Request
) -> Sequence[Any]:
    """The primitive's lowering rule. `inheriting(request)` applies the parts of a composite op."""
    labels = op.labels()
    values = dict(zip(labels.operands, operands, strict=True))
    # The varying axes were needed only for type checking, and the Pallas interpreter rejects them.
    avals = {
        name: aval.update(manual_axis_type=ManualAxisType())
        for name, aval in zip(labels.operands, ctx.avals_in, strict=True)
    }
    mesh, devices = sharding.mesh_of(ctx.avals_in), compat.lowering_devices(ctx)
    abstract_device = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    platforms = compat.lowering_platforms(ctx)
    platform = platforms[0] if len(platforms) == 1 else "several platforms at once"
    chip = chips.identify(platform, abstract_device, devices)
    stated = _stated_shardings(values) if follows_stated_shardings(op, request, platform == "tpu") else {}
    if isinstance(op, KernelOp):
        op = op.with_donated([leaf for leaf in op.leaves if compat.is_donated(values[leaf])])
    # XLA fuses a cast to f32 into its own code, but it would have to write the f32 copy for a GPU kernel.
    widened = op.leaves if platform == "cuda" else ()
    narrow = {leaf: source for leaf in widened if (source := compat.before_widening(values[leaf]))}

    # The backend is chosen for the traced dtypes, because `explain` and `autotune` can see only those.
    placement = partition.place(op, avals, chip, mesh, compat.device_count(ctx), stated)
    site = dataclasses.replace(placement.site, exporting=compat.is_exporting(ctx))
    placement = dataclasses.replace(placement, site=site)
    choice = dispatch.choose(placement.op, placement.avals, request, site)

    narrow = narrow if choice.backend != "jnp" else {}
    for leaf, (value, dtype) in narrow.items():
        values[leaf], avals[leaf] = value, avals[leaf].update(dtype=dtype)
    # Only `auto` puts a shortcut in front of a kernel.
    backend = "auto" if choice.otherwise else choice.backend
    fitted = None if narrow or placement.mode is Mode.AUTO else choice
    runner = _OnDevice(inheriting, request, backend, fitted, chip, devices)

    def traced(*args: jax.Array) -> Arrays:
        results = _apply(op, runner, placement, choice, dict(zip(labels.operands, args, strict=True)))
        return [results[name] for name in labels.results]

    ambient = placement.mesh
    if placement.plan is None or not _runs_on_shards(op, request, placement, choice):
        ambient = partition.without_explicit_axes(mesh)
        unsharded = NamedSharding(ambient, PartitionSpec())
        avals = {name: aval.update(sharding=unsharded) for name, aval in avals.items()}
    with jax.sharding.use_abstract_mesh(ambient), _kernel_context(choice.backend, chip, devices):
        results = mlir.lower_fun(traced)(ctx.replace(avals_in=list(avals.values())), *values.values())
    return [lower_with_sharding_in_types(ctx, *pair) for pair in zip(results, ctx.avals_out, strict=True)]


def follows_stated_shardings(op: Op, request: Request, on_tpu: bool) -> bool:
    """Whether an op may run a TPU kernel, which under Auto axes needs the program to state the shardings."""
    if not isinstance(op, KernelOp) or "mosaic_tpu" not in op.family.modules:
        return False
    return request.backend == "mosaic_tpu" or (on_tpu and request.backend == "auto")


def _stated_shardings(values: Mapping[str, Any]) -> dict[str, NamedSharding]:
    found = {name: stated for name, value in values.items() if (stated := compat.stated_sharding(value))}
    return {
        name: NamedSharding(AbstractMesh(tuple(mesh.values()), tuple(mesh)), sharding.partition_spec(spec))
        for name, (mesh, spec) in found.items()
    }


@dataclasses.dataclass(frozen=True)
class _OnDevice:
    """Applies an op to one device's operands, with the backend that was chosen for the whole op.

    Attributes:
        fitted: The choice with its tiles, or None if the kernel's operands are not those that it was made
            for: XLA has yet to split them, or their casts are skipped. The tiles are then picked here.
    """

    inheriting: Callable[[Request], Call] = dataclasses.field(repr=False)
    request: Request
    backend: str
    fitted: Choice | None
    chip: Chip
    devices: Sequence[Any] = dataclasses.field(repr=False, compare=False)

    def __call__(self, op: Op, args: Named) -> Named:
        chosen = dataclasses.replace(self.request, backend=self.backend)
        choice = self.fitted or dispatch.choose(op, args, chosen, Site(self.chip))
        if choice.backend == "jnp":
            return op.expand(self.inheriting(self.request), args, XlaTarget(self.chip))
        with _kernel_context(choice.backend, self.chip, self.devices):
            return dispatch.run(op, choice, self.request, args)


def _runs_on_shards(op: Op, request: Request, placement: Placement, choice: Choice) -> bool:
    """Whether we give each device its code. Otherwise XLA partitions the op's jnp form."""
    if choice.backend != "jnp":
        return True
    if placement.mode is not Mode.AUTO:
        return op.needs_shards()
    site = placement.site
    # Other programs stay free of our custom call, so that they can be exported or compiled elsewhere.
    is_plain = request.backend == "jnp" or request.interpret or site.exporting
    is_possible = site.chip.platform in _PARTITIONED_PLATFORMS and not dispatch.auto_axes_refusal()
    return op.gains_from_shards() and is_possible and not is_plain


def _apply(op: Op, runner: _OnDevice, placement: Placement, choice: Choice, args: Named) -> Named:
    """Traces the op with the chosen backend, on one device or across a mesh."""
    request, mesh = runner.request, placement.mesh
    if placement.mode is Mode.SINGLE_DEVICE:
        return runner(op, args)
    if not _runs_on_shards(op, request, placement, choice):
        target = XlaTarget(runner.chip, False, placement.may_split_reductions, placement.devices)
        return op.expand(runner.inheriting(request), args, target)
    if placement.plan is not None:
        return partition.over_known_shardings(op, runner, mesh, placement.plan, args)
    if request.interpret and BACKENDS[choice.backend].interpreted_on_host:
        return runner(op, args)
    job = auto_axes.Job(
        op=op,
        backend=choice.backend,
        on_device=runner,
        needs_kernel=request.required and choice.backend != "jnp",
        devices=placement.devices,
        enclosing=mesh if mesh.manual_axes else None,
        platform=runner.chip.platform,
        abstract_device=runner.chip.abstract_mesh().abstract_device if runner.chip.kind else None,
        x64=jax.enable_x64.value,
        precision=jax.default_matmul_precision.value,
        default_device=jax.default_device.value,
    )
    return auto_axes.apply(job, args)


@contextlib.contextmanager
def _kernel_context(backend: str, chip: Chip, devices: Sequence[Any]) -> Iterator[None]:
    """Tells Pallas the target chip.

    Pallas reads the chip from the ambient mesh and from the default device. Neither has to be the device that
    the program is compiled for: the default device of a GPU host can be its CPU.
    """
    with contextlib.ExitStack() as stack:
        if backend != "jnp":
            stack.enter_context(without_deprecation_warning(backend))
            if device := next((d for d in devices if d.device_kind == chip.kind), None):
                stack.enter_context(jax.default_device(device))
            if chip.kind and jax.sharding.get_abstract_mesh().empty:
                stack.enter_context(jax.sharding.use_abstract_mesh(chip.abstract_mesh()))
        yield
