"""Finds the jaxprs inside an equation, and relates their inputs and outputs to the equation's own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from mp_core.casting.table import shape_of


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Any) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> list[bool]:
    """Marks the operands or results of a scan that are not scanned over. JAX's parameters for this vary."""
    return [len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner, strict=True)]


def carried_results(eqn: JaxprEqn) -> list[bool]:
    """Marks the results of a nested equation that are loop carries."""
    if eqn.primitive.name == "scan":
        return same_rank(eqn.outvars, open_jaxpr(eqn.params["jaxpr"]).outvars)
    return [eqn.primitive.name == "while"] * len(eqn.outvars)


def bodies(eqn: JaxprEqn) -> list[tuple[Any, Sequence[int | None]]]:
    """Returns each jaxpr of a nested equation, with the operand behind each input, or None for a carry."""
    params, operands = eqn.params, range(len(eqn.invars))
    carries = [None] * sum(carried_results(eqn))
    if eqn.primitive.name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if eqn.primitive.name == "while":
        first, last = params["cond_nconsts"], len(operands) - len(carries)
        return [
            (params["cond_jaxpr"], [*operands[:first], *carries]),
            (params["body_jaxpr"], [*operands[first:last], *carries]),
        ]
    body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    if eqn.primitive.name == "scan":
        last = sum(same_rank(eqn.invars, open_jaxpr(body).invars))
        return [(body, [*operands[: last - len(carries)], *carries, *operands[last:]])]
    return [(body, operands)]


def all_equations(jaxprs: Iterable[Any]) -> Iterator[JaxprEqn]:
    """Every equation of these jaxprs, including those inside any primitive that holds a function."""
    for jaxpr in jaxprs:
        for eqn in jaxpr.eqns:
            yield eqn
            yield from all_equations(jaxprs_in_params(eqn.params))
