"""Running one equation with operands whose dtypes may no longer be the traced ones."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mp_core import ops
from mp_core.casting import table
from mp_core.casting.dataflow import Dataflow, dtype_of
from mp_core.casting.table import Kind
from mp_core.policy import Policy

_HALF_ALGORITHMS = (lax.DotAlgorithmPreset.F16_F16_F32, lax.DotAlgorithmPreset.BF16_BF16_F32)


def actual_dtype(value: Any) -> Any:
    return getattr(jax.typeof(value), "dtype", None)


def convert(value: Any, dtype: Any) -> Any:
    if not table.is_floating(dtype) or actual_dtype(value) == dtype:
        return value
    return lax.convert_element_type(value, dtype)


def restore(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    """`values`, in the dtypes that `atoms` were traced with."""
    return [convert(value, dtype_of(atom)) for value, atom in zip(values, atoms, strict=True)]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
    return list(results) if eqn.primitive.multiple_results else [results]


def run_as_traced(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    return bind(eqn, restore(operands, eqn.invars))


def run_our_op(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Our ops take half-precision operands as they come, but a residual's dtype is also that of the sum."""
    names = getattr(eqn.params["op"], "operands", ())
    operands = list(operands)
    if "residual" in names:
        position = names.index("residual")
        operands[position] = convert(operands[position], dtype_of(eqn.invars[position]))
    return bind(eqn, operands)


def run_dot(eqn: JaxprEqn, operands: Sequence[Any], policy: Policy) -> list[Any]:
    params = eqn.params
    # A dot algorithm spells out the dtypes that its author wants. These two are what our op does anyway.
    precision = None if params["precision"] in _HALF_ALGORITHMS else params["precision"]
    has_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if has_algorithm or not _all_floating(eqn) or not table.is_matrix_product(eqn):
        return run_as_traced(eqn, operands)
    lhs, rhs = operands
    result = ops.dot_general(
        lhs,
        rhs,
        params["dimension_numbers"],
        precision,
        _product_dtype(eqn, policy),
        out_sharding=params["out_sharding"],
        policy=policy,
    )
    return [result]


def run_convolution(eqn: JaxprEqn, operands: Sequence[Any], policy: Policy) -> list[Any]:
    if not _all_floating(eqn):
        return run_as_traced(eqn, operands)
    compute_dtype = np.dtype(policy.compute_dtype)
    result_dtype = table.widest([compute_dtype, _product_dtype(eqn, policy)])
    operands = [convert(operand, compute_dtype) for operand in operands]
    return bind(eqn, operands, preferred_element_type=result_dtype)


def run_allow_listed(eqn: JaxprEqn, operands: Sequence[Any], flow: Dataflow) -> list[Any]:
    if eqn.primitive.name == "convert_element_type":
        return _run_conversion(eqn, *operands)
    floating = [i for i, atom in enumerate(eqn.invars) if table.is_floating(dtype_of(atom))]
    traced = {dtype_of(eqn.invars[i]) for i in floating}
    if len(traced) != 1 or eqn.params.get("out_dtype") is not None:
        return run_as_traced(eqn, operands)

    literals = [flow.literal(atom) for atom in eqn.invars]
    array_dtypes = {actual_dtype(operands[i]) for i in floating if literals[i] is None}
    values = [literals[i] for i in floating] + [eqn.params.get("fill_value")]
    dtype = table.widest(array_dtypes | traced)
    if len(array_dtypes) == 1 and not flow.needs_range(eqn):
        (own,) = array_dtypes
        if table.is_half(own) and all(value is None or table.literal_fits(value, own) for value in values):
            dtype = own
    operands = [convert(x, dtype) if i in floating else x for i, x in enumerate(operands)]
    if any(literals[i] is None and _repeats(eqn, i) for i in floating):
        # That operand's gradient is a sum, and a half-precision sum stalls. No value changes.
        wide = table.widest({dtype, *traced})
        (result,) = bind(eqn, [convert(x, wide) if i in floating else x for i, x in enumerate(operands)])
        return [convert(result, dtype)]
    return bind(eqn, operands)


def _repeats(eqn: JaxprEqn, position: int) -> bool:
    """Whether an element of this operand may go into many elements of a floating result."""
    name, result = eqn.primitive.name, eqn.outvars[0]
    if name == "gather":
        return not eqn.params["unique_indices"]
    broadcasts = name in ("broadcast_in_dim", "tile") or table.kind_of(eqn) in (
        Kind.PRODUCT,
        Kind.ELEMENTWISE,
    )
    if not broadcasts or not table.is_floating(dtype_of(result)):
        return False
    return bool(eqn.invars[position].aval.size != result.aval.size)  # type: ignore[attr-defined]


def _run_conversion(eqn: JaxprEqn, operand: Any) -> list[Any]:
    # From a dtype to itself, it only changes the weak type or the sharding.
    if dtype_of(eqn.invars[0]) == eqn.params["new_dtype"]:
        return bind(eqn, [operand], new_dtype=actual_dtype(operand))
    return bind(eqn, [operand])


def _all_floating(eqn: JaxprEqn) -> bool:
    return all(table.is_floating(dtype_of(atom)) for atom in (*eqn.invars, *eqn.outvars))


def _product_dtype(eqn: JaxprEqn, policy: Policy) -> np.dtype:
    """The compute dtype, unless the function asked for a result wider than its operands."""
    traced = dtype_of(eqn.outvars[0])
    asked_for_more = all(traced.itemsize > dtype_of(atom).itemsize for atom in eqn.invars)
    return traced if asked_for_more else np.dtype(policy.compute_dtype)
