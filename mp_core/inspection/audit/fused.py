"""Opens our fused ops, so that the audit can check the values that they round between their products."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from mp_core.inspection import program
from mp_core.inspection.audit import in_f32
from mp_kernels.core import chips
from mp_kernels.core.op import XlaTarget
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import by_name, inheriting, is_op


def rounds_inside(eqn: JaxprEqn) -> bool:
    """Whether an equation is one of our ops that has half-precision values besides its operands and results.

    Those are the factors of the products inside it. A single product, a norm and a gate compute in f32 from
    their operands to their results.
    """
    return is_op(eqn) and eqn.params["op"].rounds_inside() and in_f32.uses_half(eqn)


def can_open(eqn: JaxprEqn) -> bool:
    """The jnp forms are written for one device's operands, and not for types that carry a sharding."""
    return not any(any(aval.sharding.spec) for aval in program.operand_types(eqn).values())


def opened(eqn: JaxprEqn) -> Any:
    """The jaxpr of the op's jnp backend, which rounds where the kernels do and works on blocks as they do."""
    op, target = eqn.params["op"], XlaTarget(chips.of_device(program.default_device()))

    def inside(*operands: Any) -> Sequence[Any]:
        results = op.expand(inheriting(Request("jnp")), by_name(op, operands), target)
        return [results[name] for name in op.labels().results]

    return jax.make_jaxpr(inside)(*(atom.aval for atom in eqn.invars))
