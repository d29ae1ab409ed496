"""How autocast classifies primitives. docs/autocast.md prints this table.

Only `PRODUCTS` decides where values are rounded. A primitive that is in none of these sets runs as it was
traced and keeps its own residuals, so an omission costs memory but never accuracy.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = names("dot_general ragged_dot_general conv_general_dilated")
SUMS = names("reduce_sum cumsum reduce_window_sum scatter-add psum psum_invariant reduce_scatter")
CALLS = names("jit closed_call remat2 shard_map custom_jvp_call custom_vjp_call")
NESTED = CALLS | names("scan while cond")

# These rearrange one array, so they can take a product's result in the dtype in which it is stored.
COLLECTIVE_MOVEMENT = names("all_gather all_to_all ppermute device_put")
MOVEMENT = COLLECTIVE_MOVEMENT | names(
    "reshape squeeze transpose slice split unstack rev copy stop_gradient name sharding_constraint reshard"
)
# These also only copy elements, but they may join several arrays or repeat an element.
COPIES = MOVEMENT | names(
    "convert_element_type broadcast_in_dim tile pvary gather dynamic_slice dynamic_update_slice concatenate "
    "stack pad"
)
# Every element of the result is an element of the only operand, so a constant stays a constant.
VIEWS = names(
    "broadcast_in_dim reshape squeeze transpose tile copy stop_gradient name convert_element_type "
    "sharding_constraint reshard pvary"
)

REDUCTIONS = names("reduce_sum reduce_max reduce_min reduce_and reduce_or argmax argmin")
# The derivatives of these need no saved floating-point values.
LINEAR = (COPIES - COLLECTIVE_MOVEMENT) | names(
    "add add_any sub neg iota reduce_sum reduce_window_sum cumsum"
)
# These are cheap enough to run again in the backward pass.
RECOMPUTED = (
    LINEAR
    | REDUCTIONS
    | names(
        "mul div rem abs sign max min clamp select_n eq ne lt le gt ge and or xor not is_finite floor ceil "
        "round square integer_pow pow sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic tanh erf erfc "
        "erf_inv sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh lgamma digamma "
        "reduce_precision reduce_window_max reduce_window_min"
    )
)


def dtype_of(atom: Var | Literal) -> Any:
    """Returns the dtype that a variable was traced with, or None for a token."""
    return getattr(atom.aval, "dtype", None)


def shape_of(atom: Var | Literal) -> tuple[Any, ...]:
    return getattr(atom.aval, "shape", ())


def size_of(atom: Var | Literal) -> Any:
    return math.prod(shape_of(atom))


def is_floating(dtype: np.dtype | None) -> bool:
    """Whether autocast may change this dtype. It leaves 8-bit floats alone, since they need scaling."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def is_half(dtype: np.dtype | None) -> bool:
    return dtype is not None and is_floating(dtype) and dtype.itemsize == 2


def widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Returns the narrowest dtype that holds them all. It works under strict dtype promotion too."""
    distinct = set(dtypes)
    if len(distinct) > 1:
        distinct.add(np.dtype(np.float32))
    return max(distinct, key=lambda dtype: dtype.itemsize)


def is_product(eqn: JaxprEqn) -> bool:
    """Whether an equation is a floating-point matrix product or convolution.

    A dot that contracts one element (rotary angles) or has no free axis (a sum of squares) is not: a matrix
    unit does not speed those up, and half precision ruins them.
    """
    if eqn.primitive.name not in PRODUCTS:
        return False
    if not all(is_floating(dtype_of(atom)) for atom in (*eqn.invars[:2], *eqn.outvars)):
        return False
    if eqn.primitive.name != "dot_general":
        return True
    contracted = [shape_of(eqn.invars[0])[axis] for axis in eqn.params["dimension_numbers"][0][0]]
    return math.prod(contracted) != 1 and any(size != 1 for sizes in free_sizes(eqn) for size in sizes)


def is_update(eqn: JaxprEqn) -> bool:
    """Whether an equation overwrites a part of its first operand."""
    return eqn.primitive.name in ("dynamic_update_slice", "scatter") and not eqn.params.get("update_jaxpr")


def free_sizes(dot: JaxprEqn) -> list[list[Any]]:
    """For each operand of a `dot_general`, the sizes of the axes that only it has."""
    contracting, batch = dot.params["dimension_numbers"]
    return [
        [size for axis, size in enumerate(shape_of(atom)) if axis not in (*contracting[side], *batch[side])]
        for side, atom in enumerate(dot.invars)
    ]
