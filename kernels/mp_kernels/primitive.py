"""The JAX primitive behind every op and direction: autodiff, batching, rematerialisation and lowering.

Its parameters are two frozen values, the op and the backend request. No kernel is traced before lowering,
when the chip and the mesh are known.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.core.primitives import dot_general_p
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from mp_kernels import chips, compat, dispatch, partition
from mp_kernels.dispatch import Request
from mp_kernels.op import Arrays, Op
from mp_kernels.partition import Mode


def call(op: Op, request: Request, *args: jax.Array) -> Arrays:
    """Applies an op."""
    avals = [jax.typeof(arg) for arg in args]
    if partition.has_pending_sums(op, avals):
        if request.insist and request.backend != "jnp":
            raise dispatch.UnsupportedError(
                f"{op.name}: backend {request.backend!r} takes no unreduced or reduced shardings.\n"
                "Reshard the operands first, or use backend='auto' to fall back to XLA."
            )
        return op.with_jax_types(*args)
    dispatch.check_early(op, avals, request)
    return _bind(op, request, *partition.vary_alike(op, args))


def is_op(eqn: JaxprEqn) -> bool:
    return eqn.primitive in _PRIMITIVES.values()


def _bind(op: Op, request: Request, *args: jax.Array) -> Arrays:
    mesh = partition.mesh_of([jax.typeof(arg) for arg in args])
    device = mesh.abstract_device
    may_be_gpu = request.interpret or (mesh.empty if device is None else device.platform == "gpu")
    needs_devices = request.backend != "jnp" and may_be_gpu and (mesh.empty or bool(mesh.auto_axes))
    return _PRIMITIVES[needs_devices, op.independent_operands].bind(*args, op=op, request=request)


def _caller(request: Request) -> Callable[..., Arrays]:
    return lambda op, *args: call(op, request, *args)


@functools.lru_cache(maxsize=1024)
def _compiled(op: Op, request: Request) -> Callable[..., Arrays]:
    return compat.jit_for_primitive(lambda *args: _bind(op, request, *args), op.name)


def _impl(*args: jax.Array, op: Op, request: Request) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(op, request)(*args)


def _jvp(primals: Arrays, tangents: Sequence[Any], *, op: Op, request: Request) -> Any:
    return op.jvp(_caller(request), primals, tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, op: Op, request: Request) -> list[Any]:
    results = op.transpose(_caller(request), cotangents, args)
    return [
        partition.resharded(result, arg.aval) if result is not None and ad.is_undefined_primal(arg) else None
        for result, arg in zip(results, args, strict=True)
    ]


def _batch(axis: Any, args: Arrays, dims: Sequence[int | None], *, op: Op, request: Request) -> Any:
    mapped = [dim is not None for dim in dims]
    if not any(mapped):
        return _bind(op, request, *args), [None] * len(op.out_dtypes)
    batched = op.batched(mapped, axis.explicit_mesh_axis)
    if batched is None:
        return jax.vmap(op.with_jax_types, tuple(dims))(*args), [0] * len(op.out_dtypes)
    batched_op, needed = batched
    args = [
        jnp.moveaxis(arg, dim, 0)
        if dim is not None
        else jax.lax.broadcast(arg, (axis.size,))
        if need
        else arg
        for arg, dim, need in zip(args, dims, needed, strict=True)
    ]
    return call(batched_op, request, *args), [0] * len(op.out_dtypes)


def _save_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], recomputed: Sequence[bool], eqn: JaxprEqn
) -> tuple[Any, ...]:
    """What `jax.checkpoint` does with any equation, except that its policy sees our products as dots."""
    no, yes = [False] * len(eqn.outvars), [True] * len(eqn.outvars)
    needed = [v for v, have in zip(eqn.invars, recomputed, strict=True) if isinstance(v, Var) and not have]
    if any(unknown):
        return None, eqn, yes, yes, needed
    avals = [v.aval for v in eqn.invars]
    if (dimension_numbers := eqn.params["op"].as_dot()) is None:
        verdict = policy(eqn.primitive, *avals, **eqn.params)
    else:
        unset = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        verdict = policy(dot_general_p, *avals[:2], dimension_numbers=dimension_numbers, **unset)
    if verdict is True or verdict is jax.ad_checkpoint.Saveable:
        return eqn, None, no, no, []
    return eqn, eqn, no, yes, needed


def _lower(ctx: Any, *values: Any, op: Op, request: Request) -> Sequence[Any]:
    platforms = ctx.platforms or ctx.module_context.platforms
    platform = platforms[0] if len(platforms) == 1 else "several platforms at once"
    mesh = partition.mesh_of(ctx.avals_in)
    axis_context = ctx.module_context.axis_context
    assigned = getattr(axis_context, "device_assignment", None)
    device = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    chip = chips.identify(platform, device or (assigned[0] if assigned else None))
    if op.independent_operands:
        op = op.with_donated([compat.is_donated(value) for value in values])
    # Types have done their job. Below this line nothing varies, which the Pallas interpreter needs.
    avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
    placement = partition.place(op, avals, chip, mesh, getattr(axis_context, "num_devices", None))
    choice = dispatch.choose(placement.op, placement.avals, request, placement.site)

    def on_device(op: Op, *args: jax.Array) -> Arrays:
        local = choice
        if placement.mode is Mode.AUTO:  # only now is a shard's shape known
            local = dispatch.choose(
                op, args, dataclasses.replace(request, backend=choice.backend), placement.site
            )
        if local.backend == "jnp":
            return op.in_xla(*args, platform=platform, alone=True, split_sums=False)
        return dispatch.run(op, local, request, *args)

    lowered: Callable[..., Arrays]
    if placement.mode is Mode.ALONE:
        lowered = functools.partial(on_device, op)
    elif choice.backend == "jnp":
        lowered = functools.partial(
            op.in_xla, platform=platform, alone=False, split_sums=placement.split_sums
        )
    elif placement.plan is not None:
        lowered = partition.over_explicit_axes(op, on_device, mesh, placement.plan)
    elif request.interpret and dispatch.BACKENDS[choice.backend].interpreted_on_host:
        lowered = functools.partial(on_device, op)
    else:
        lowered = partition.over_auto_axes(op, on_device)

    if choice.backend == "jnp" or placement.plan is None:
        mesh = partition.without_types(mesh)
        avals = [aval.update(sharding=NamedSharding(mesh, PartitionSpec())) for aval in avals]
    if mesh.empty and device is None and chip.kind and chips.platform_of(jax.devices()[0]) != platform:
        mesh = chip.abstract_mesh()  # Pallas reads the chip from the ambient mesh, else the default device
    with jax.sharding.use_abstract_mesh(mesh), dispatch.quietly(choice.backend):
        results = mlir.lower_fun(lambda *args: list(lowered(*args)))(ctx.replace(avals_in=avals), *values)
    return [
        lower_with_sharding_in_types(ctx, r, aval) for r, aval in zip(results, ctx.avals_out, strict=True)
    ]


def _define(needs_devices: bool, sees_donation: bool) -> Primitive:
    primitive = Primitive("mp_op" + "_tree" * sees_donation + "_auto" * needs_devices)
    primitive.multiple_results = True
    primitive.def_impl(_impl)
    primitive.def_abstract_eval(lambda *avals, op, request: partition.result_avals(op, avals))
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _save_or_recompute
    mlir.register_lowering(primitive, _lower, cacheable=not sees_donation)
    if needs_devices:
        compat.require_devices_for_lowering(primitive)
    return primitive


# One set of rules under four names, because JAX keeps two switches by primitive and not by equation. A
# primitive that asks for real devices can't be lowered for an abstract mesh alone, so that is asked only
# where `custom_partitioning` may need it. And a cached lowering, which keeps deep models quick to compile,
# can't see which operands were donated.
_PRIMITIVES = {key: _define(*key) for key in itertools.product((False, True), repeat=2)}
