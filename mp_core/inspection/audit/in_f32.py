"""Runs one equation with f32 in place of every half-precision dtype."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from mp_core.casting import table
from mp_core.casting.equations import F32, actual_dtype, bind, convert
from mp_kernels.core.op import Dtypes
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import is_op

_DTYPE_PARAMETERS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")
# These depend on the bits of their operands.
_NEED_THEIR_DTYPE = table.names("bitcast_convert_type nextafter")
# The operands that our ops cast to their compute dtype.
_FACTORS = ("lhs", "rhs", "dlhs", "drhs", "x", "w")


def uses_half(eqn: JaxprEqn) -> bool:
    dtypes = [table.dtype_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    return any(map(table.is_half, [*dtypes, inner_casts(eqn)[0]]))


def inner_casts(eqn: JaxprEqn) -> tuple[Any, list[int]]:
    """For one of our ops that casts operands by itself, returns the dtype and their positions."""
    op = eqn.params["op"] if is_op(eqn) else None
    compute = getattr(getattr(op, "dot", op), "compute", None)
    if op is None or not table.is_half(compute):
        return None, []
    return compute, [i for i, name in enumerate(op.labels().operands) if name in _FACTORS]


def is_possible(eqn: JaxprEqn) -> bool:
    has_function = any(True for _ in jaxprs_in_params(eqn.params)) and not eqn.primitive.name.startswith(
        "scatter"
    )
    return not (has_function or eqn.effects or eqn.primitive.name in _NEED_THEIR_DTYPE)


def widened(value: Any) -> Any:
    return convert(value, F32) if table.is_half(actual_dtype(value)) else value


def run(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    params, changed = eqn.params, dict[str, Any]()
    for name in _DTYPE_PARAMETERS:
        if (
            params.get(name) is not None
            and isinstance(params[name], np.dtype | type)
            and table.is_half(np.dtype(params[name]))
        ):
            changed[name] = F32
    if is_op(eqn):
        changed = {"op": _op_in_f32(params["op"]), "request": Request("jnp")}
    elif "precision" in params:
        changed["precision"] = (lax.Precision.HIGHEST,) * 2
    elif params.get("update_jaxpr") is not None and table.is_half(table.dtype_of(eqn.outvars[0])):
        # A scatter holds the function that combines two elements, which was traced for one dtype.
        (combine,) = params["update_jaxpr"].eqns
        changed["update_jaxpr"] = jax.make_jaxpr(lambda *xs: bind(combine, xs))(*[np.float32(0)] * 2).jaxpr
    return bind(eqn, [widened(operand) for operand in operands], **changed)


def _op_in_f32(op: Any) -> Any:
    changed: dict[str, Any] = {
        "out_dtypes": Dtypes(
            {name: F32 if table.is_half(dtype) else dtype for name, dtype in op.out_dtypes.items()}
        )
    }
    if table.is_half(getattr(op, "compute", None)):
        changed["compute"] = F32
    if hasattr(op, "fp8"):
        changed["fp8"] = None
    if hasattr(op, "precision"):
        changed["precision"] = lax.Precision.HIGHEST
    changed |= {name: _op_in_f32(getattr(op, name)) for name in ("dot", "op") if hasattr(op, name)}
    return dataclasses.replace(op, **changed)
