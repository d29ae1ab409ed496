"""Autocast inside the primitives that hold a jaxpr.

Each is bound again with a new jaxpr and its other parameters untouched. That keeps shardings, checkpoint
policies and unrolling, however a JAX version spells them.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from mp_core.casting.dataflow import Dataflow
from mp_core.casting.equations import actual_dtype, bind, convert, restore
from mp_core.casting.nesting import carried_results, same_rank
from mp_core.casting.table import dtype_of

if TYPE_CHECKING:
    from mp_core.casting.interpreter import Interpreter

# JAX's caches are keyed on a function's identity. With one function for each way of running a jaxpr, repeated
# layers are traced once, and a second call outside jit compiles nothing.
_functions: weakref.WeakKeyDictionary[Any, dict[Any, Callable[..., Any]]] = weakref.WeakKeyDictionary()


def recast(
    interpreter: "Interpreter",
    flow: Dataflow,
    operands: Sequence[Any] = (),
    keeps_dtype: Sequence[bool] | bool = False,
) -> Any:
    """Returns `flow.body` under autocast, as a jaxpr.

    Its inputs have the dtypes of `operands`, if they are given. The outputs that `keeps_dtype` marks have
    their traced dtypes, and the others have the dtypes in which they are stored.
    """
    jaxpr = flow.jaxpr
    avals = [var.aval for var in jaxpr.invars]
    for i, operand in enumerate(operands):
        if actual_dtype(operand) != dtype_of(jaxpr.invars[i]):
            avals[i] = avals[i].update(dtype=actual_dtype(operand), weak_type=False)
    keeps = [keeps_dtype] * len(jaxpr.outvars) if isinstance(keeps_dtype, bool) else keeps_dtype
    dtypes = tuple(dtype_of(atom) if keep else None for atom, keep in zip(jaxpr.outvars, keeps, strict=True))
    # The function must not refer to the body strongly, or the cache would keep the body alive.
    body, context = (
        weakref.ref(flow.body),
        (flow.inputs, flow.policy, flow.rules, flow.scope, flow.output_uses),
    )

    def autocast_body(*args: Any) -> list[Any]:
        return list(map(convert, interpreter.run(Dataflow(body(), *context), args), dtypes))

    function = _functions.setdefault(flow.body, {}).setdefault((interpreter, context, dtypes), autocast_body)
    closed = jax.make_jaxpr(function)(*avals)
    return closed if isinstance(flow.body, ClosedJaxpr) else closed.jaxpr


def run_jit(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    # A traced jit donates nothing, so later equations may still read its operands.
    jaxpr = recast(interpreter, flows[0], operands)
    return bind(eqn, operands, jaxpr=jaxpr, donated_invars=(False,) * len(operands))


def run_call(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    key = "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"
    return bind(eqn, operands, **{key: recast(interpreter, flows[0], operands)})


def run_checkpoint(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    return run_call(interpreter.without_recomputation(), eqn, flows, operands)


def run_scan(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    # Constants get their traced dtype along with the carries, since their gradient is a sum over all steps.
    unscanned = same_rank(eqn.invars, flows[0].jaxpr.invars)
    operands = [
        convert(operand, dtype_of(atom)) if whole else operand
        for operand, atom, whole in zip(operands, eqn.invars, unscanned, strict=True)
    ]
    inner = dataclasses.replace(interpreter, in_scan=True)
    return bind(eqn, operands, jaxpr=recast(inner, flows[0], operands, carried_results(eqn)))


def run_while(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    # A while loop has no backward pass.
    condition, body = (recast(interpreter.without_recomputation(), flow, keeps_dtype=True) for flow in flows)
    return bind(eqn, restore(operands, eqn.invars), cond_jaxpr=condition, body_jaxpr=body)


def run_cond(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    branches = tuple(recast(interpreter, flow, keeps_dtype=True) for flow in flows)
    return bind(eqn, restore(operands, eqn.invars), branches=branches)


def run_shard_map(
    interpreter: "Interpreter", eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> Sequence[Any]:
    # Only shard_map itself can set up the manual axes that its body is traced under.
    params = eqn.params
    return jax.shard_map(
        lambda *shards: tuple(interpreter.run(flows[0], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*restore(operands, eqn.invars))
