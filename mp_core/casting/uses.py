"""Works out what each value of a jaxpr is used for later, which identifies a model's output head."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from mp_core.casting import nesting, table
from mp_kernels.runtime.primitive import is_op

# Logits may pass through these on their way to a softmax.
_BEFORE_SOFTMAX = table.COPIES | table.names("add sub mul div neg tanh select_n")


class Use(enum.Flag):
    """What a value is used for later."""

    NOTHING = 0
    PRODUCT = enum.auto()  # Some later product depends on it.
    SOFTMAX = enum.auto()  # It is the operand of a softmax, apart from cheap ops.


def uses_in(jaxpr: Any, output_uses: Sequence[Use]) -> dict[Any, Use]:
    """Returns the use of each of a jaxpr's variables, given those of its outputs."""
    uses: dict[Any, Use] = {}

    def add(atom: Any, use: Use) -> None:
        if not isinstance(atom, Literal):
            uses[atom] = uses.get(atom, Use.NOTHING) | use

    for atom, use in zip(jaxpr.outvars, output_uses, strict=True):
        add(atom, use)
    for eqn in reversed(jaxpr.eqns):
        name, later = eqn.primitive.name, Use.NOTHING
        for var in eqn.outvars:
            later |= uses.get(var, Use.NOTHING)
        if name in table.CALLS:
            body = nesting.open_jaxpr(nesting.bodies(eqn)[0][0])
            inner = uses_in(body, body_output_uses(eqn, body, uses))
            own = [inner.get(var, Use.NOTHING) for var in body.invars]
        elif _holds_product(eqn):
            own = [Use.PRODUCT] * len(eqn.invars)
        else:
            use = later if name in _BEFORE_SOFTMAX else later & Use.PRODUCT
            own = [use | Use.SOFTMAX if name == "reduce_max" else use] * len(eqn.invars)
        for atom, use in zip(eqn.invars, own, strict=True):
            add(atom, use)
    return uses


def body_output_uses(eqn: JaxprEqn, body: Any, uses: Mapping[Any, Use]) -> tuple[Use, ...]:
    """The uses of the outputs of a nested jaxpr. A loop's carry is read by the next iteration."""
    if eqn.primitive.name == "while":
        return (Use.PRODUCT,) * len(body.outvars)
    pairs = zip(eqn.outvars, nesting.carried_results(eqn), strict=True)
    return tuple(
        uses.get(var, Use.NOTHING) | (Use.PRODUCT if carried else Use.NOTHING) for var, carried in pairs
    )


def _holds_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in table.NESTED:
        return any(
            _holds_product(each) for body, _ in nesting.bodies(eqn) for each in nesting.open_jaxpr(body).eqns
        )
    return table.is_product(eqn) or (is_op(eqn) and hasattr(eqn.params["op"], "precision"))
