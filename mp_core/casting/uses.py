"""Works out what each value of a jaxpr is used for later. That identifies heads, angles and routers."""

import enum
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from mp_core.casting import nesting, table
from mp_core.casting.table import dtype_of, shape_of
from mp_kernels.runtime.primitive import is_op

# A router has fewer experts than this.
MOST_EXPERTS = 1024

# Logits may pass through these on their way to a softmax.
_BEFORE_SOFTMAX = table.COPIES | table.names("add sub mul div neg tanh select_n")
# These move, add or multiply, so an error in an operand is an error in the angle. A `dot_general` gets here
# only if it is elementwise or a plain sum.
_BEFORE_ANGLE = (
    table.COPIES
    | table.SUMS
    | table.names("add add_any sub neg mul div rem square integer_pow select_n scatter complex dot_general")
)


class Use(enum.Flag):
    """What a value is used for later."""

    NOTHING = 0
    PRODUCT = enum.auto()  # Some later product depends on it.
    SOFTMAX = enum.auto()  # It is the operand of a softmax, apart from cheap ops.
    ANGLE = enum.auto()  # It reaches a sine or a cosine through data movement, sums and multiplications.
    SORT = enum.auto()  # It reaches the keys of a sort or a `top_k`, with no product between.
    SHORT_SORT = enum.auto()  # Likewise, and that sort is along an axis as short as a router's.


def uses_in(
    jaxpr: Any, output_uses: Sequence[Use]
) -> tuple[dict[Any, Use], dict[JaxprEqn, list[tuple[Use, ...]]]]:
    """Returns the uses of a jaxpr's variables, and of the outputs of each nested equation's bodies."""
    uses: dict[Any, Use] = {}
    nested = {}

    def add(atom: Any, use: Use) -> None:
        if not isinstance(atom, Literal):
            uses[atom] = uses.get(atom, Use.NOTHING) | use

    for atom, use in zip(jaxpr.outvars, output_uses, strict=True):
        add(atom, use)
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in table.NESTED:
            own, nested[eqn] = _nested_uses(eqn, uses)
        else:
            own = _operand_uses(eqn, uses)
        for atom, use in zip(eqn.invars, own, strict=True):
            add(atom, use)
    return uses, nested


def _nested_uses(eqn: JaxprEqn, uses: Mapping[Any, Use]) -> tuple[list[Use], list[tuple[Use, ...]]]:
    """Returns the uses of a nested equation's operands, and those of the outputs of each of its bodies."""
    results = [uses.get(var, Use.NOTHING) for var in eqn.outvars]
    bodies = [(nesting.open_jaxpr(body), sources) for body, sources in nesting.bodies(eqn)]
    operands = [Use.NOTHING] * len(eqn.invars)
    # A carry is also read by the next iteration, so a loop is followed until its carries gain no new use.
    while True:
        outputs, known = [tuple(results)] * len(bodies), list(results)
        if eqn.primitive.name == "while":
            outputs[0] = (Use.NOTHING,)
        for (body, sources), output_uses in zip(bodies, outputs, strict=True):
            inner, carries = uses_in(body, output_uses)[0], iter(range(len(results)))
            for var, source in zip(body.invars, sources, strict=True):
                if source is None:
                    results[next(carries)] |= inner.get(var, Use.NOTHING)
                else:
                    operands[source] |= inner.get(var, Use.NOTHING)
        if results == known:
            break
    if eqn.primitive.name in ("scan", "while"):
        read = {source for _, sources in bodies for source in sources}
        for carry, initial in enumerate(i for i in range(len(operands)) if i not in read):
            operands[initial] = results[carry]
    return operands, outputs


def _operand_uses(eqn: JaxprEqn, uses: Mapping[Any, Use]) -> list[Use]:
    name = eqn.primitive.name
    if table.is_product(eqn) or (is_op(eqn) and eqn.params["op"].has_products):
        return [Use.PRODUCT] * len(eqn.invars)
    use = functools.reduce(operator.or_, (uses.get(var, Use.NOTHING) for var in eqn.outvars), Use.NOTHING)
    if name not in _BEFORE_SOFTMAX:
        use &= ~Use.SOFTMAX
    if name not in _BEFORE_ANGLE:
        use &= ~Use.ANGLE
    if name == "reduce_max":
        use |= Use.SOFTMAX
    if name in ("sin", "cos") or (name == "exp" and _is_a(eqn.invars[0], jnp.complexfloating)):
        use |= Use.ANGLE
    own = [use if _is_a(atom, jnp.inexact) else use & ~Use.ANGLE for atom in eqn.invars]
    if name in ("sort", "top_k", "approx_top_k"):
        axis = next(
            (eqn.params[key] for key in ("dimension", "axis", "reduction_dimension") if key in eqn.params), -1
        )
        length = shape_of(eqn.invars[0])[axis]
        for key in range(eqn.params.get("num_keys", 1)):
            own[key] |= Use.SORT | Use.SHORT_SORT if is_few(length) else Use.SORT
    return own


def is_few(size: Any) -> bool:
    """Whether a size, which may be symbolic, could be a number of experts."""
    return isinstance(size, int) and size < MOST_EXPERTS


def _is_a(atom: Any, kind: Any) -> bool:
    return dtype_of(atom) is not None and jnp.issubdtype(dtype_of(atom), kind)
