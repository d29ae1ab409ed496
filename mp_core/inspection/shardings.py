"""Reads from a traced program how many devices it has, and which shardings it states.

Types show shardings only along Explicit mesh axes. Under Auto axes, lowering learns them from the compiled
function's arguments and from constraints, and this module finds the same ones in the jaxpr.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec, Sharding

Stated = Mapping[Var, NamedSharding]


def device_count(closed: Any, arrays: Sequence[Any]) -> int:
    """The number of devices that `jit` would compile the program for."""
    given = [getattr(array, "sharding", None) for array in (*arrays, *closed.consts)]
    counts = [each.num_devices for each in (*given, *_mentioned(closed.jaxpr)) if isinstance(each, Sharding)]
    return max(1, jax.sharding.get_abstract_mesh().size, *counts)


def _mentioned(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        params = eqn.params
        yield from (params.get("sharding"), *params.get("in_shardings", ()), *params.get("out_shardings", ()))
        if eqn.primitive.name == "shard_map":
            yield NamedSharding(params["mesh"], PartitionSpec())
        for inner in jaxprs_in_params(params):
            yield from _mentioned(inner)


def of_arguments(variables: Sequence[Var], shardings: Sequence[Any]) -> dict[Var, NamedSharding]:
    """The variables whose sharding leaves no choice to XLA."""
    return {
        var: each
        for var, each in zip(variables, shardings, strict=True)
        if isinstance(each, NamedSharding) and PartitionSpec.UNCONSTRAINED not in tuple(each.spec)
    }


def of_results(eqn: JaxprEqn, stated: Stated) -> Stated:
    if eqn.primitive.name == "sharding_constraint":
        return of_arguments(eqn.outvars, [eqn.params["sharding"]])
    if eqn.primitive.name == "convert_element_type":
        return of_arguments(eqn.outvars, of_operands(eqn, stated))
    return {}


def of_operands(eqn: JaxprEqn, stated: Stated) -> list[NamedSharding | None]:
    return [stated.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]


def inside(eqn: JaxprEqn, inner: Any, stated: Stated, is_whole_program: bool) -> Stated:
    """What is stated about the inputs of a nested jaxpr. A nested function does not see its caller's."""
    if eqn.primitive.name != "jit":
        return {}
    outer = of_arguments(inner.invars, of_operands(eqn, stated)) if is_whole_program else {}
    return outer | of_arguments(inner.invars, eqn.params["in_shardings"])
