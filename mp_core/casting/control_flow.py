"""Autocast inside the primitives that hold a jaxpr.

Each is bound again with a recast jaxpr and its other parameters untouched, which keeps shardings, checkpoint
policies and unrolling without our knowing how any JAX version spells them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from mp_core.casting.dataflow import Boundary, Use, body_uses, dtype_of, open_jaxpr, same_rank
from mp_core.casting.equations import actual_dtype, bind, convert, restore

if TYPE_CHECKING:
    from mp_core.casting.interpreter import Interpreter

# JAX's caches go by a function's identity. Keeping one function for each way of recasting a jaxpr means that
# repeated layers are traced once, and that a second call outside jit compiles nothing.
_functions: weakref.WeakKeyDictionary[Any, dict[Any, Callable[..., Any]]] = weakref.WeakKeyDictionary()


def recast(
    interpreter: "Interpreter",
    body: Any,
    boundary: Boundary,
    operands: Sequence[Any] | None = None,
    pinned: Sequence[bool] | None = None,
) -> Any:
    """`body` under autocast, as a jaxpr.

    Its inputs have the dtypes of `operands`, if given. `pinned` outputs keep their traced dtype.
    """
    jaxpr = open_jaxpr(body)
    avals = [var.aval for var in jaxpr.invars]
    for i, operand in enumerate(operands or ()):
        if actual_dtype(operand) != dtype_of(jaxpr.invars[i]):
            avals[i] = avals[i].update(dtype=actual_dtype(operand), weak_type=False)
    pinned = pinned or [False] * len(jaxpr.outvars)
    dtypes = tuple(dtype_of(atom) if pin else None for atom, pin in zip(jaxpr.outvars, pinned, strict=True))
    weak_body = weakref.ref(body)

    def autocast_body(*args: Any) -> list[Any]:
        return list(map(convert, interpreter.run(weak_body(), boundary, args), dtypes))

    function = _functions.setdefault(body, {}).setdefault((interpreter, boundary, dtypes), autocast_body)
    closed = jax.make_jaxpr(function)(*avals)
    return closed if isinstance(body, ClosedJaxpr) else closed.jaxpr


def run_jit(interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary) -> list[Any]:
    jaxpr = recast(interpreter, eqn.params["jaxpr"], boundary, operands)
    # A traced jit donates nothing, so later equations may still read its operands.
    return bind(eqn, operands, jaxpr=jaxpr, donated_invars=(False,) * len(operands))


def run_call(interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary) -> list[Any]:
    key = "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"
    return bind(eqn, operands, **{key: recast(interpreter, eqn.params[key], boundary, operands)})


def run_scan(interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary) -> list[Any]:
    body = eqn.params["jaxpr"]
    unscanned = same_rank(eqn.invars, open_jaxpr(body).invars)
    carried = same_rank(eqn.outvars, open_jaxpr(body).outvars)
    carries = range(sum(unscanned) - sum(carried), sum(unscanned))
    # Constants go back to their traced dtype along with the carries: their gradient is a sum over all steps.
    operands = [
        convert(operand, dtype_of(atom)) if whole else operand
        for operand, atom, whole in zip(operands, eqn.invars, unscanned, strict=True)
    ]
    boundary = _loop_boundary(eqn, boundary, [None if i in carries else i for i in range(len(operands))])
    return bind(eqn, operands, jaxpr=recast(interpreter, body, boundary, operands, pinned=carried))


def run_while(
    interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary
) -> list[Any]:
    params = eqn.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carries = [None] * len(eqn.outvars)
    inputs = boundary.with_inputs([*range(first), *carries])
    condition = recast(
        interpreter, params["cond_jaxpr"], Boundary(inputs.literals, inputs.origins, (Use.NONE,))
    )
    boundary = _loop_boundary(eqn, boundary, [*range(first, last), *carries])
    body = recast(interpreter, params["body_jaxpr"], boundary, pinned=[True] * len(carries))
    return bind(eqn, restore(operands, eqn.invars), cond_jaxpr=condition, body_jaxpr=body)


def run_cond(interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary) -> list[Any]:
    boundary = boundary.with_inputs(range(1, len(operands)))
    pinned = [True] * len(eqn.outvars)
    branches = tuple(
        recast(interpreter, branch, boundary, operands[1:], pinned) for branch in eqn.params["branches"]
    )
    return bind(eqn, operands, branches=branches)


def run_shard_map(
    interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary
) -> Sequence[Any]:
    # Only shard_map itself can set up the manual axes that its body is traced under.
    params = eqn.params
    return jax.shard_map(
        lambda *shards: tuple(interpreter.run(params["jaxpr"], boundary, shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)


def _loop_boundary(eqn: JaxprEqn, boundary: Boundary, sources: Sequence[int | None]) -> Boundary:
    """A carry may start as a literal, but it doesn't stay one: its source is None."""
    inputs = boundary.with_inputs(sources)
    return Boundary(inputs.literals, inputs.origins, body_uses(eqn, boundary.uses))
