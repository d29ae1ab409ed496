"""The JAX primitive behind every op, with its rules for autodiff, batching and rematerialization.

The primitive has two parameters: the op and the backend request. No kernel is traced until the primitive is
lowered, because only then are the chip and the mesh known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import ad, batching, mlir, partial_eval

from mp_kernels.backends.table import BACKENDS
from mp_kernels.core import sharding
from mp_kernels.core.errors import Refusal
from mp_kernels.core.op import (
    Arrays,
    Call,
    Contraction,
    Named,
    Op,
)
from mp_kernels.runtime import dispatch, lowering, partition
from mp_kernels.runtime.dispatch import Request


def call(op: Op, request: Request, args: Named) -> Named:
    """Applies an op to its operands, and returns its results by name."""
    dispatch.check_at_call(op, args, request)
    return _apply(op, request, args)


def _apply(op: Op, request: Request, args: Named) -> Named:
    avals = {name: jax.typeof(arg) for name, arg in args.items()}
    if partition.has_unreduced_types(op, avals):
        if request.required and request.backend in BACKENDS:
            refusal = Refusal("takes no unreduced or reduced shardings", "jax.reshard on the operands first")
            raise refusal.error(op.name, request.backend)
        return op.sharded_reference(args)
    labels, args = op.labels(), partition.match_varying_axes(op, args)
    results = _bind(op, request, *(args[name] for name in labels.operands))
    return dict(zip(labels.results, results, strict=True))


def is_op(eqn: JaxprEqn) -> bool:
    """Whether an equation applies one of our ops. Its parameters are then `op` and `request`."""
    return eqn.primitive in _PRIMITIVES.values()


def by_name(op: Op, operands: Sequence[Any]) -> dict[str, Any]:
    """Names the positional operands of an equation."""
    return dict(zip(op.labels().operands, operands, strict=True))


def _bind(op: Op, request: Request, *args: jax.Array) -> Arrays:
    return _PRIMITIVES[_reads_its_operands(op, request, args)].bind(*args, op=op, request=request)


def _reads_its_operands(op: Op, request: Request, args: Arrays) -> bool:
    """Whether lowering the op has to look at where its operands come from."""
    if op.leaves:
        return True
    mesh = sharding.mesh_of(map(jax.typeof, args))
    device = mesh.abstract_device
    on_tpu = jax.default_backend() == "tpu" if device is None else device.platform == "tpu"
    return lowering.follows_stated_shardings(op, request, on_tpu) and (mesh.empty or bool(mesh.auto_axes))


def inheriting(request: Request) -> Call:
    """Applies the ops that derivative rules and composite ops create. One without a kernel runs in jnp."""
    return lambda op, args: _apply(op, request, args)


@functools.lru_cache(maxsize=1024)
def _compiled(op: Op, request: Request) -> Callable[..., Arrays]:
    def apply(*args: jax.Array) -> Arrays:
        return _bind(op, request, *args)

    apply.__name__ = apply.__qualname__ = op.name
    return jax.jit(apply)


def _impl(*args: jax.Array, op: Op, request: Request) -> Arrays:
    # On finding a NaN, `jit` would run its function again op by op, and so come back here forever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(op, request)(*args)
    for kind, flag, is_invalid in (("nan", jax.debug_nans, jnp.isnan), ("inf", jax.debug_infs, jnp.isinf)):
        if flag.value and any(is_invalid(result).any() for result in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {op.name}")
    return results


def _abstract_eval(*avals: Any, op: Op, request: Request) -> list[Any]:
    return list(sharding.result_types(op, by_name(op, avals)).values())


def _jvp(primals: Arrays, tangents: Sequence[Any], *, op: Op, request: Request) -> Any:
    nonzero = {name: t for name, t in by_name(op, tangents).items() if type(t) is not ad.Zero}
    results, out = op.jvp(inheriting(request), by_name(op, primals), nonzero)
    names = op.labels().results
    return [results[name] for name in names], [
        out[name] if name in out else ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in names
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, op: Op, request: Request) -> list[Any]:
    named, results = by_name(op, args), zip(op.labels().results, cotangents, strict=True)
    nonzero = {name: cotangent for name, cotangent in results if type(cotangent) is not ad.Zero}
    if not nonzero:
        return [None] * len(args)
    linear = {name: arg.aval for name, arg in named.items() if ad.is_undefined_primal(arg)}
    known = {name: arg for name, arg in named.items() if name not in linear}
    out = op.transpose(inheriting(request), nonzero, known, linear)
    return [_sharded_like(out[name], linear[name]) if name in out else None for name in named]


def _sharded_like(cotangent: jax.Array, operand: Any) -> jax.Array:
    if jax.typeof(cotangent).sharding.spec == operand.sharding.spec:
        return cotangent
    # An operand that was never placed on a mesh has none in its type.
    return jax.sharding.reshard(cotangent, jax.typeof(cotangent).sharding.update(spec=operand.sharding.spec))


def _batch(axis: Any, args: Arrays, dims: Sequence[int | None], *, op: Op, request: Request) -> Any:
    names, named = op.labels().results, by_name(op, args)
    mapped = {name: dim for name, dim in by_name(op, dims).items() if dim is not None}
    if not mapped:
        return _bind(op, request, *args), [None] * len(names)
    if batched := op.batched(mapped, axis.explicit_mesh_axis):
        batched_op, needs_axis = batched
        for name in needs_axis:
            if name in mapped:
                named[name] = jnp.moveaxis(named[name], mapped[name], 0)
            else:
                named[name] = jax.lax.broadcast(named[name], (axis.size,))
        results = _apply(batched_op, request, named)
    else:
        results = jax.vmap(lambda *xs: op.sharded_reference(by_name(op, xs)), tuple(dims))(*args)
    return [results[name] for name in names], [0] * len(names)


def _save_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], recomputed: Sequence[bool], eqn: JaxprEqn
) -> tuple[Any, ...]:
    """What `jax.checkpoint` does with any equation, except that its policy sees our products as dots."""
    no, yes = [False] * len(eqn.outvars), [True] * len(eqn.outvars)
    needed = [v for v, have in zip(eqn.invars, recomputed, strict=True) if isinstance(v, Var) and not have]
    if any(unknown):
        return None, eqn, yes, yes, needed
    op, avals = eqn.params["op"], [v.aval for v in eqn.invars]
    if isinstance(op, Contraction):
        unset = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
        verdict = policy(dot_general_p, *avals[:2], dimension_numbers=op.dimension_numbers(), **unset)
    else:
        verdict = policy(eqn.primitive, *avals, **eqn.params)
    if verdict is True or verdict is jax.ad_checkpoint.Saveable:
        return eqn, None, no, no, []
    return eqn, eqn, no, yes, needed


def _define(reads_operands: bool) -> Primitive:
    primitive = Primitive("mp_op_uncached" if reads_operands else "mp_op")
    primitive.multiple_results = True
    primitive.def_impl(_impl)
    primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _save_or_recompute
    rule = functools.partial(lowering.lower, inheriting)
    mlir.register_lowering(primitive, rule, cacheable=not reads_operands)
    return primitive


# A cached lowering keeps deep models quick to compile, but it cannot see where its operands come from. Pytree
# ops need that to find donated buffers and casts, and TPU kernels to find shardings under Auto axes. Caching
# is a setting of a primitive and not of an equation, so the same rules are registered for two primitives.
_PRIMITIVES = {reads_operands: _define(reads_operands) for reads_operands in (False, True)}
