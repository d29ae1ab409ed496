"""Evaluates equations on NumPy arrays, to find constants and masks that depend on no input.

An array keeps size 1 along any axis on which it does not vary, so a constant is a single element and a causal
mask is one matrix, whatever shape they are broadcast to.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("copy", "pvary", "stop_gradient", "convert_element_type", "sharding_constraint"), lambda x: x
    ),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "pow": np.power, "log": np.log, "abs": np.abs},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{
        "gt": np.greater,
        "ge": np.greater_equal,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "not": np.invert,
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "div": lambda a, b: np.trunc(a / b) if a.dtype.kind in "iu" else a / b,
    "select_n": lambda which, *cases: np.choose(which.astype(np.int8), cases),
}
ELEMENTWISE = frozenset(_ELEMENTWISE)
PRIMITIVES = ELEMENTWISE | {"iota", "broadcast_in_dim", "transpose", "slice", "reshape", "squeeze"}


def elementwise(name: str, numbers: Sequence[Any], dtypes: Sequence[Any], result: Any) -> Any:
    """Applies an elementwise primitive to single numbers, which it first casts to `dtypes`."""
    with np.errstate(all="ignore"):
        operands = [np.reshape(x, ()).astype(dtype) for x, dtype in zip(numbers, dtypes, strict=True)]
        return np.asarray(_ELEMENTWISE[name](*operands)).astype(result)[()]


def evaluate(
    name: str, params: Mapping[str, Any], operands: Sequence[np.ndarray], first: Any, result: Any
) -> np.ndarray | None:
    """`first` and `result` are the types of the first operand and of the result."""
    shape = result.shape
    if name == "iota":
        sizes = [size if axis == params["dimension"] else 1 for axis, size in enumerate(shape)]
        return np.arange(shape[params["dimension"]]).reshape(sizes).astype(result.dtype)
    x = operands[0]
    if name == "broadcast_in_dim":
        own = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        return x.reshape([own.get(axis, 1) for axis in range(len(shape))])
    if name == "transpose":
        return x.transpose(params["permutation"])
    if name == "slice":
        bounds = zip(
            params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim, strict=True
        )
        return x[
            tuple(
                slice(*bound) if size > 1 else slice(None)
                for size, bound in zip(x.shape, bounds, strict=True)
            )
        ]
    if name in ("reshape", "squeeze"):
        sources = source_axes(first.shape, shape)
        if params.get("dimensions") is not None and name == "reshape":
            return None
        if sources is None:
            return (
                np.broadcast_to(x, first.shape).reshape(shape) if x.size > 1 else x.reshape([1] * len(shape))
            )
        return x.reshape([1 if axis is None else x.shape[axis] for axis in sources])
    with np.errstate(all="ignore"):
        values = np.asarray(_ELEMENTWISE[name](*operands)).astype(result.dtype)
    return values.reshape(values.shape or [1] * len(shape))


def source_axes(old: Sequence[Any], new: Sequence[Any]) -> list[int | None] | None:
    """If a reshape only adds or removes axes of size 1, returns the old axis behind each new one."""
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    remaining = (axis for axis, size in enumerate(old) if size != 1)
    return [None if size == 1 else next(remaining) for size in new]
