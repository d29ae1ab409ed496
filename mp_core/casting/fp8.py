"""Decides which products `autocast` leaves in bf16 under an fp8 policy, although fp8 could run them."""

import math

from jax.extend.core import JaxprEqn

from mp_core.casting import table
from mp_core.casting.uses import Use

# Quantizing reads each operand twice more. In a narrower product, that moves more bytes than fp8 saves in
# time.
_LEAST_WIDTH = 512


def refusal(eqn: JaxprEqn, use: Use, has_rule: bool) -> str | None:
    """Why a product stays in bf16, or None. A rule that names it overrides the last two reasons."""
    if eqn.primitive.name != "dot_general":
        return "convolutions and ragged dots have no fp8 GEMM"
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    lhs, rhs = map(table.shape_of, eqn.invars)
    k, batches = (math.prod(lhs[axis] for axis in axes) for axes in (contracted, batch))
    if has_rule or batches != 1:
        return None  # The op refuses a batched product by itself.
    if Use.SOFTMAX in use or Use.PRODUCT not in use:
        return "it is the output head"
    if all(isinstance(size, int) for size in (*lhs, *rhs)):
        widest = max(math.prod(lhs), math.prod(rhs)) // max(k, 1)
        if min(k, widest) < _LEAST_WIDTH:
            return "it is too small to gain"
    return None
