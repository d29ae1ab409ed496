"""Runs one equation with f32 in place of every half-precision dtype."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from mp_core.casting import nesting, table
from mp_core.casting.equations import F32, actual_dtype, bind, convert, restore
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import is_op

# These hold functions that combine or compare two elements.
COMBINING = table.names(
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max reduce reduce_window "
    "select_and_scatter"
)

_DTYPE_PARAMETERS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")
# These depend on the bits of their operands, or pass them to code that was written for one dtype.
_NEED_THEIR_DTYPE = table.names("bitcast_convert_type nextafter pure_callback ffi_call")
_LOWEST_F16 = np.float32(np.finfo(np.float16).min)


def uses_half(eqn: JaxprEqn) -> bool:
    dtypes = [table.dtype_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    return any(map(table.is_half, dtypes)) or bool(inner_casts(eqn))


def inner_casts(eqn: JaxprEqn) -> dict[int, np.dtype]:
    """The operands that one of our ops casts to half precision by itself, by position."""
    if not is_op(eqn):
        return {}
    casts, names = eqn.params["op"].casts(), eqn.params["op"].labels().operands
    return {i: casts[name] for i, name in enumerate(names) if table.is_half(casts.get(name))}


def is_possible(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    has_function = name not in COMBINING and any(True for _ in jaxprs_in_params(eqn.params))
    # A collective's only effect is its use of a mesh axis.
    has_effect = eqn.effects and eqn.params.keys().isdisjoint(("axes", "axis_name"))
    return not (has_function or has_effect or name in _NEED_THEIR_DTYPE)


def changes_nothing(eqn: JaxprEqn) -> bool:
    """Whether an equation only keeps XLA from optimizing, as rounding a value to its own dtype does."""
    if eqn.primitive.name != "reduce_precision":
        return eqn.primitive.name == "optimization_barrier"
    info = jnp.finfo(table.dtype_of(eqn.invars[0]))
    return bool(eqn.params["exponent_bits"] >= info.nexp and eqn.params["mantissa_bits"] >= info.nmant)


def widened(value: Any) -> Any:
    is_half = not isinstance(value, jax.Ref) and table.is_half(actual_dtype(value))
    return convert(value, F32) if is_half else value


def widened_type(aval: Any) -> Any:
    is_half = isinstance(aval, jax.core.ShapedArray) and table.is_half(aval.dtype)
    return aval.update(dtype=F32) if is_half else aval


def parameters(eqn: JaxprEqn) -> dict[str, Any]:
    """The parameters that have to change for an equation to run in f32."""
    params, changed = eqn.params, dict[str, Any]()
    for name in _DTYPE_PARAMETERS:
        if isinstance(params.get(name), np.dtype | type) and table.is_half(np.dtype(params[name])):
            changed[name] = F32
    if is_op(eqn):
        changed = {"op": params["op"].in_f32(), "request": Request("jnp")}
    elif "precision" in params:
        changed["precision"] = (lax.Precision.HIGHEST,) * 2
    elif eqn.primitive.name in COMBINING and uses_half(eqn):
        changed = {
            name: _function_in_f32(function)
            for name, function in params.items()
            if name.endswith("jaxpr") and function is not None
        }
    return changed


def run(eqn: JaxprEqn, operands: Sequence[Any], changed: dict[str, Any]) -> list[Any]:
    """`changed` is `parameters(eqn)`, which a loop computes only once."""
    return bind(eqn, [widened(operand) for operand in operands], **changed)


def run_as_traced(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Rounds the operands to the dtypes that they were traced with, and runs the equation unchanged."""
    pairs = zip(operands, eqn.invars, strict=True)
    return bind(eqn, [x if isinstance(x, jax.Ref) else restore([x], [atom])[0] for x, atom in pairs])


def may_add_a_mask(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "add" and table.dtype_of(eqn.outvars[0]) == np.float16


@jax.jit
def masked_sum(a: jax.Array, b: jax.Array) -> jax.Array:
    """Adds two f16 operands as the f32 program would, if one of them may be the mask `finfo(dtype).min`.

    In f32 that mask is large enough to erase the score, so a fully masked row attends to all keys alike.
    """
    a, b = a.astype(F32), b.astype(F32)
    total = a + b
    return jnp.where(((a == _LOWEST_F16) | (b == _LOWEST_F16)) & (total < -6e4), _LOWEST_F16, total)


def _function_in_f32(function: Any) -> Any:
    """Traces a function of single elements again, because a jaxpr is fixed to its dtypes."""

    def evaluate(body: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = nesting.open_jaxpr(body)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*nesting.consts_of(body), *inputs], strict=True))

        def read(atom: Any) -> Any:
            return widened(atom.val if isinstance(atom, Literal) else values[atom])

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name in table.CALLS:
                results = evaluate(nesting.bodies(eqn)[0][0], operands)
            else:
                results = (
                    run(eqn, operands, parameters(eqn)) if is_possible(eqn) else run_as_traced(eqn, operands)
                )
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    jaxpr = nesting.open_jaxpr(function)
    closed = jax.make_jaxpr(lambda *xs: evaluate(function, xs))(*(widened_type(v.aval) for v in jaxpr.invars))
    return closed.jaxpr if function is jaxpr else closed
