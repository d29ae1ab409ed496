"""Autocast inside `custom_jvp` and `custom_vjp`.

The user's rule was written for the traced dtypes. So we differentiate the original equation at those dtypes,
which traces the rule, and autocast the jaxpr that this gives.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters.ad import zeros_like_aval
from jax.tree_util import Partial

from mp_core.casting import closures
from mp_core.casting.dataflow import Dataflow, Facts
from mp_core.casting.equations import bind, restore
from mp_core.casting.interpreter import Interpreter
from mp_core.casting.table import dtype_of
from mp_core.casting.uses import Use


def run_custom_jvp(
    interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> Sequence[Any]:
    interpreter, (flow,) = interpreter.inside_custom_derivative(), flows
    avals, inexact = [atom.aval for atom in eqn.invars], _inexact_results(eqn)
    # A tangent is put to the same use as its result.
    uses = (*flow.output_uses, *(flow.output_uses[i] for i in inexact))
    inputs, context = flow.inputs, (flow.policy, flow.rules, flow.scope, uses)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        differentiated = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def original_rule(args: Sequence[Any], directions: list[Any]) -> Any:
            chosen = [args[i] for i in differentiated]
            _, result_tangents, results = jax.jvp(
                _function_of(eqn, args, differentiated), chosen, directions, has_aux=True
            )
            return results, result_tangents

        traced = interpreter.trace(original_rule, avals, [avals[i].to_tangent_aval() for i in differentiated])
        facts = [*inputs, *(dataclasses.replace(inputs[i], constant=None) for i in differentiated)]
        flat = interpreter.run(
            _rule_flow(traced, facts, *context), [*primals, *(tangents[i] for i in differentiated)]
        )
        flat = restore(flat, traced.jaxpr.outvars)

        results = flat[: len(eqn.outvars)]
        result_tangents = [zero_from_primal(result, symbolic_zeros=True) for result in results]
        for i, tangent in zip(inexact, flat[len(results) :], strict=True):
            result_tangents[i] = tangent
        return results, result_tangents

    function = jax.custom_jvp(_primal(interpreter, flow))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*restore(operands, eqn.invars))


def run_custom_vjp(
    interpreter: Interpreter, eqn: JaxprEqn, flows: list[Dataflow], operands: list[Any]
) -> Sequence[Any]:
    interpreter, (flow,) = interpreter.inside_custom_derivative(), flows
    avals, inexact = [atom.aval for atom in eqn.invars], _inexact_results(eqn)
    num_results = len(eqn.outvars)
    # A backward rule's products read residuals instead of parameters, so they follow the forward products.
    backward_policy = max(
        flow.all_policies(), key=lambda policy: np.dtype(policy.compute_dtype).itemsize, default=flow.policy
    )

    def forward(*primals: Any) -> tuple[list[Any], Partial]:
        differentiated = [i for i, arg in enumerate(primals) if arg.perturbed]
        pullback_trees = []

        def original_forward(*args: Any) -> Any:
            chosen = [args[i] for i in differentiated]
            _, pullback, results = jax.vjp(_function_of(eqn, args, differentiated), *chosen, has_aux=True)
            residuals, tree = jax.tree.flatten(pullback)
            pullback_trees.append(tree)
            return results, residuals

        def original_backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(pullback_trees[0], residuals)(cotangents)

        traced = interpreter.trace(original_forward, *avals)
        uses = (*flow.output_uses, *[Use.PRODUCT] * (len(traced.out_avals) - num_results))
        forward_flow = _rule_flow(traced, flow.inputs, flow.policy, flow.rules, flow.scope, uses)
        flat = interpreter.run(forward_flow, [arg.value for arg in primals])

        # The backward rule is traced now, while the values that it may close over can still be found.
        cotangent_avals = [eqn.outvars[i].aval.to_ct_aval() for i in inexact]
        traced = interpreter.trace(original_backward, list(traced.out_avals[num_results:]), cotangent_avals)
        backward_flow = _rule_flow(traced, [Facts()] * len(traced.in_avals), backward_policy, (), ())

        def backward(residuals: list[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            found = interpreter.run(
                backward_flow, [*residuals, *(_instantiated(cotangents[i]) for i in inexact)]
            )
            gradients = dict(zip(differentiated, restore(found, backward_flow.jaxpr.outvars), strict=True))
            return tuple(gradients.get(i) for i in range(len(avals)))

        return restore(flat[:num_results], eqn.outvars), Partial(backward, flat[num_results:])

    function = jax.custom_vjp(_primal(interpreter, flow))
    function.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
    return function(*restore(operands, eqn.invars))


def _rule_flow(traced: Any, *context: Any) -> Dataflow:
    flow = Dataflow(traced, *context)
    flow.consts = [closures.live_value(const) for const in flow.consts]
    return flow


def _primal(interpreter: Interpreter, flow: Dataflow) -> Callable[..., list[Any]]:
    closed = interpreter.recast(flow, keeps_dtype=True)

    def autocast_primal(*args: Any) -> list[Any]:
        return list(jaxpr_as_fun(closed)(*args))

    return autocast_primal


def _inexact_results(eqn: JaxprEqn) -> list[int]:
    return [i for i, var in enumerate(eqn.outvars) if jnp.issubdtype(dtype_of(var), jnp.inexact)]


def _function_of(eqn: JaxprEqn, args: Sequence[Any], differentiated: Sequence[int]) -> Callable[..., Any]:
    """The equation as a function from those operands to its inexact results and all its results."""

    def function(*chosen: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(differentiated, chosen, strict=True))
        with eqn.ctx.manager:
            results = bind(eqn, [replaced.get(i, arg) for i, arg in enumerate(args)])
        return [results[i] for i in _inexact_results(eqn)], results

    return function


def _instantiated(cotangent: Any) -> Any:
    return zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
