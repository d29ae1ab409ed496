"""Autocast inside `custom_jvp` and `custom_vjp`.

The user's rule was written for the traced dtypes. So we differentiate the original equation at those dtypes,
which traces the rule, and autocast the jaxpr that this gives.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters.ad import zeros_like_aval
from jax.tree_util import Partial

from mp_core.casting.control_flow import recast
from mp_core.casting.dataflow import Boundary, Use
from mp_core.casting.equations import actual_dtype, bind, convert, restore

if TYPE_CHECKING:
    from mp_core.casting.interpreter import Interpreter


def run_custom_jvp(
    interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary
) -> Sequence[Any]:
    primal = recast(interpreter, eqn.params["call_jaxpr"], boundary, operands)
    avals, inexact = [atom.aval for atom in eqn.invars], _inexact_results(eqn)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def original_rule(args: Sequence[Any], directions: list[Any]) -> Any:
            chosen = [args[i] for i in moving]
            _, result_tangents, results = jax.jvp(
                _function_of(eqn, args, moving), chosen, directions, has_aux=True
            )
            return results, result_tangents

        traced = interpreter.trace(original_rule, avals, [avals[i].to_tangent_aval() for i in moving])
        inputs = boundary.with_inputs([*range(len(primals)), *[None] * len(moving)])
        uses = boundary.uses + tuple(boundary.uses[i] for i in inexact)
        args = [*primals, *(tangents[i] for i in moving)]
        flat = interpreter.run(traced, Boundary(inputs.literals, inputs.origins, uses), args)

        results = restore(flat[: len(eqn.outvars)], primal.jaxpr.outvars)
        result_tangents = [zero_from_primal(result, symbolic_zeros=True) for result in results]
        for i, tangent in zip(inexact, flat[len(results) :], strict=True):
            result_tangents[i] = convert(tangent, actual_dtype(results[i]))
        return results, result_tangents

    function = jax.custom_jvp(_as_function(primal))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*operands)


def run_custom_vjp(
    interpreter: "Interpreter", eqn: JaxprEqn, operands: list[Any], boundary: Boundary
) -> Sequence[Any]:
    primal = recast(interpreter, eqn.params["call_jaxpr"], boundary, operands)
    avals, inexact = [atom.aval for atom in eqn.invars], _inexact_results(eqn)
    operand_dtypes = [actual_dtype(operand) for operand in operands]
    num_results = len(eqn.outvars)

    def forward(*primals: Any) -> tuple[list[Any], Partial]:
        moving = [i for i, arg in enumerate(primals) if arg.perturbed]
        pullback_trees = []

        def original_forward(*args: Any) -> Any:
            chosen = [args[i] for i in moving]
            _, pullback, results = jax.vjp(_function_of(eqn, args, moving), *chosen, has_aux=True)
            residuals, tree = jax.tree.flatten(pullback)
            pullback_trees.append(tree)
            return results, residuals

        traced = interpreter.trace(original_forward, *avals)
        residual_avals = traced.out_avals[num_results:]
        uses = boundary.uses + (Use.NONE,) * len(residual_avals)
        args = [arg.value for arg in primals]
        flat = interpreter.run(traced, Boundary(boundary.literals, boundary.origins, uses), args)

        def original_backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(pullback_trees[0], residuals)(cotangents)

        def backward(residuals: list[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            cotangent_avals = [eqn.outvars[i].aval.to_ct_aval() for i in inexact]
            traced = interpreter.trace(original_backward, list(residual_avals), cotangent_avals)
            args = [*residuals, *(_instantiated(cotangents[i]) for i in inexact)]
            found = interpreter.run(traced, Boundary.unknown(len(args), [Use.NONE] * len(moving)), args)
            gradients = dict(zip(moving, found, strict=True))
            return tuple(
                convert(gradients[i], dtype) if i in gradients else None
                for i, dtype in enumerate(operand_dtypes)
            )

        return restore(flat[:num_results], primal.jaxpr.outvars), Partial(backward, flat[num_results:])

    function = jax.custom_vjp(_as_function(primal))
    function.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
    return function(*operands)


def _as_function(closed: Any) -> Callable[..., list[Any]]:
    def autocast_primal(*args: Any) -> list[Any]:
        return list(jaxpr_as_fun(closed)(*args))

    return autocast_primal


def _inexact_results(eqn: JaxprEqn) -> list[int]:
    return [i for i, var in enumerate(eqn.outvars) if jnp.issubdtype(var.aval.dtype, jnp.inexact)]  # type: ignore[attr-defined]


def _function_of(eqn: JaxprEqn, args: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """The equation as a function of its `moving` operands: its inexact results, and then all of them."""

    def function(*chosen: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(moving, chosen, strict=True))
        with eqn.ctx.manager:
            results = bind(eqn, [replaced.get(i, arg) for i, arg in enumerate(args)])
        return [results[i] for i in _inexact_results(eqn)], results

    return function


def _instantiated(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    return zeros_like_aval(cotangent.aval)
