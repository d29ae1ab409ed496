"""Autocast inside the primitives that hold a jaxpr.

Each is bound again with a new jaxpr and its other parameters untouched. That keeps shardings, checkpoint
policies and unrolling, however a JAX version spells them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from mp_core.casting import derivatives
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.equations import bind, bind_shard_map, convert, restore
from mp_core.casting.interpreter import Interpreter
from mp_core.casting.nesting import carried_results, same_rank
from mp_core.casting.table import dtype_of


def run_nested(
    interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> Sequence[Any]:
    """Runs an equation of `table.NESTED`, given the dataflow of each of its bodies."""
    return _RULES[eqn.primitive.name](interpreter, eqn, flows, operands)


def _jit(interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]) -> list[Any]:
    # A traced jit donates nothing, so later equations may still read its operands.
    jaxpr = interpreter.recast(flows[0], operands)
    return bind(eqn, operands, jaxpr=jaxpr, donated_invars=(False,) * len(operands))


def _call(interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]) -> list[Any]:
    key = "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"
    return bind(eqn, operands, **{key: interpreter.recast(flows[0], operands)})


def _checkpoint(
    interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> list[Any]:
    return _call(interpreter.without_recomputation(), eqn, flows, operands)


def _scan(interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]) -> list[Any]:
    # Constants get their traced dtype along with the carries, since their gradient is a sum over all steps.
    unscanned = same_rank(eqn.invars, flows[0].jaxpr.invars)
    operands = [
        convert(operand, dtype_of(atom)) if whole else operand
        for operand, atom, whole in zip(operands, eqn.invars, unscanned, strict=True)
    ]
    inner = dataclasses.replace(interpreter, in_scan=True)
    return bind(eqn, operands, jaxpr=inner.recast(flows[0], operands, carried_results(eqn)))


def _while(interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]) -> list[Any]:
    # A while loop has no backward pass, so its constants can stay in the dtypes in which they are stored.
    count = len(operands) - len(eqn.outvars)
    constants, carries = operands[:count], restore(operands[count:], eqn.invars[count:])
    split, inner = eqn.params["cond_nconsts"], interpreter.without_recomputation()
    condition = inner.recast(flows[0], constants[:split], keeps_dtype=True)
    body = inner.recast(flows[1], constants[split:], keeps_dtype=True)
    return bind(eqn, [*constants, *carries], cond_jaxpr=condition, body_jaxpr=body)


def _cond(interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]) -> list[Any]:
    # Half-precision weights stay so, or the program would copy them to f32 before every branch.
    index, *rest = operands
    rest = [
        operand if facts.is_widened else convert(operand, dtype_of(atom))
        for operand, atom, facts in zip(rest, eqn.invars[1:], flows[0].inputs, strict=True)
    ]
    branches = tuple(interpreter.recast(flow, rest, keeps_dtype=True) for flow in flows)
    return bind(eqn, [index, *rest], branches=branches)


def _shard_map(
    interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> Sequence[Any]:
    return bind_shard_map(eqn, restore(operands, eqn.invars), functools.partial(interpreter.run, flows[0]))


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "jit": _jit,
    "closed_call": _call,
    "remat2": _checkpoint,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": derivatives.run_custom_jvp,
    "custom_vjp_call": derivatives.run_custom_vjp,
}
