"""Which primitives autocast runs in half precision. docs/autocast.md prints this table.

A primitive that is not in it keeps the dtypes that it was traced with.
"""

import enum
import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn


class Kind(enum.Enum):
    DOT = "dot"  # compute-dtype operands, through mp.dot_general
    CONVOLUTION = "convolution"  # compute-dtype operands
    # The next five are the allow-list: half precision if all their arrays are, and their literals fit.
    PRODUCT = "product"  # unless it is a square, divides by an array, or feeds a sum or a pole
    SQUASH = "squash"  # unless it feeds a pole
    ELEMENTWISE = "elementwise"
    VIEW = "view"  # every element is one of its only operand's, so a literal stays a literal
    MOVEMENT = "movement"
    NESTED = "nested"  # autocast reaches inside


_NAMES = {
    Kind.DOT: "dot_general",
    Kind.CONVOLUTION: "conv_general_dilated",
    Kind.PRODUCT: "mul div",
    Kind.SQUASH: "tanh logistic",
    Kind.ELEMENTWISE: "add add_any sub neg abs sign max min clamp select_n eq ne lt le gt ge",
    Kind.VIEW: (
        "broadcast_in_dim reshape squeeze transpose tile copy stop_gradient name convert_element_type "
        "sharding_constraint reshard pvary"
    ),
    Kind.MOVEMENT: (
        "slice dynamic_slice dynamic_update_slice gather scatter concatenate stack split unstack pad rev "
        "reduce_window_max reduce_window_min device_put all_gather all_to_all ppermute"
    ),
    Kind.NESTED: "jit closed_call scan while cond remat2 shard_map custom_jvp_call custom_vjp_call",
}
OP_TABLE: dict[str, Kind] = {name: kind for kind, names in _NAMES.items() for name in names.split()}
ALLOW_LIST = frozenset({Kind.PRODUCT, Kind.SQUASH, Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVEMENT})

SUMS = frozenset({"reduce_sum", "cumsum", "reduce_window_sum", "scatter-add", "psum", "psum_invariant"})
# Like a division, these turn an operand that was rounded onto 0 or 1 into an infinity.
POLES = frozenset({"log", "log1p", "log2", "rsqrt", "atanh", "erf_inv"})

# A literal this far inside the normal range leaves room for the arithmetic that it takes part in. In f16 that
# is about 1e-3 to 4e3: attention's 1/8 follows its operand, an epsilon of 1e-5 or a mask of -1e4 does not.
LITERAL_MARGIN = 16.0


def kind_of(eqn: JaxprEqn) -> Kind | None:
    # `x.at[i].apply(f)` is a scatter too, with arithmetic inside that was traced for one dtype.
    if eqn.params.get("update_jaxpr") is not None:
        return None
    return OP_TABLE.get(eqn.primitive.name)


def is_floating(dtype: np.dtype | None) -> bool:
    """Whether autocast may change this dtype. Eight-bit floats are somebody's deliberate choice."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def is_half(dtype: np.dtype | None) -> bool:
    return dtype is not None and is_floating(dtype) and dtype.itemsize == 2


def widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The narrowest dtype that holds them all. Unlike `jnp.result_type`, it works under strict promotion."""
    distinct = set(dtypes)
    if len(distinct) > 1:
        distinct.add(np.dtype(np.float32))
    return max(distinct, key=lambda dtype: dtype.itemsize)


def literal_fits(value: float, dtype: np.dtype) -> bool:
    if value == 0 or not math.isfinite(value):
        return True
    info = jnp.finfo(dtype)
    return float(info.tiny) * LITERAL_MARGIN <= abs(value) <= float(info.max) / LITERAL_MARGIN


def is_matrix_product(eqn: JaxprEqn) -> bool:
    """False for the dots that are really an outer product (rotary angles) or a sum (of squares).

    A matrix unit does nothing for those, and half precision ruins them.
    """
    contracting, batch = eqn.params["dimension_numbers"]
    shapes = [var.aval.shape for var in eqn.invars]  # type: ignore[attr-defined]
    contracted = [shapes[0][axis] for axis in contracting[0]]
    free = [
        size
        for side, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if axis not in (*contracting[side], *batch[side])
    ]
    return math.prod(contracted) != 1 and math.prod(free) != 1
