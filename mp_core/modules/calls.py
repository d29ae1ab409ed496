"""The casts around one call of one module."""

import contextlib
import contextvars
import dataclasses
import enum
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core import compat
from mp_core.loss_scale import is_loss_scale
from mp_core.policy import Policy
from mp_core.scope import use_policy


class Role(enum.Enum):
    """How a module's inputs, parameters and results are cast."""

    PLAIN = enum.auto()  # inputs and parameters in the compute dtype
    STORED = (
        enum.auto()
    )  # parameters as stored, for our ops or a lookup: their gradients never pass through f16
    # A framework's convolution: as PLAIN, but its adapter leaves the bias in at least f32, because the bias's
    # gradient is a sum over every position, and a bf16 sum stalls.
    BIASED = enum.auto()
    FUSED_NORM = enum.auto()  # inputs and parameters as they are, for `rms_norm`
    NORM = enum.auto()  # inputs and parameters in at least f32, whatever the module's own code would do
    STATISTIC = enum.auto()  # as NORM, and the result is not cast either


@dataclasses.dataclass(frozen=True)
class Carry:
    """Where a recurrent cell takes its carry, and its place in the result (None: the whole result)."""

    position: int
    keywords: tuple[str, ...]
    result: int | None


_NARROWS_INPUTS = (Role.PLAIN, Role.STORED, Role.BIASED)
_NORM_NAME = re.compile(r"Norm(ali[sz]ation)?(\d[dD])?$")
_callers_loop_depth: contextvars.ContextVar[int | None] = contextvars.ContextVar("loop_depth", default=None)


def is_norm(module: Any) -> bool:
    """Goes by name, since no framework has a base class for norms and many models bring their own."""
    return any(_NORM_NAME.search(base.__name__) for base in type(module).__mro__)


def is_floating_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def cast(tree: Any, dtype: Any, opaque: tuple[type, ...] = ()) -> Any:
    """Converts floating arrays, except inside `opaque` types. A dtype of None widens half precision to f32.

    A tree that needs nothing is returned itself, so a list or dict that the callee fills stays the caller's.
    """

    def convert(leaf: Any) -> Any:
        if not is_floating_array(leaf):
            return leaf
        target = dtype if dtype is not None else jnp.float32 if leaf.dtype.itemsize < 4 else leaf.dtype
        return leaf if leaf.dtype == target else jnp.asarray(leaf).astype(target)

    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, opaque) or is_loss_scale(x))
    converted = [convert(leaf) for leaf in leaves]
    return (
        tree
        if all(a is b for a, b in zip(leaves, converted, strict=True))
        else jax.tree.unflatten(treedef, converted)
    )


def cast_parameters(tree: Any, policy: Policy, role: Role, opaque: tuple[type, ...] = ()) -> Any:
    """A module's stored parameters, as its code is to see them."""
    if role in (Role.STORED, Role.BIASED, Role.FUSED_NORM):
        return tree
    return cast(tree, policy.compute_dtype if role is Role.PLAIN else None, opaque)


def call(
    method: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    policy: Policy,
    role: Role = Role.PLAIN,
    carry: Carry | None = None,
    opaque: tuple[type, ...] = (),
) -> Any:
    """Calls a module's method under `policy`, with its inputs and its result cast."""

    def cast_input(value: Any) -> Any:
        if role is Role.FUSED_NORM:
            return value
        return cast(value, policy.compute_dtype if role in _NARROWS_INPUTS else None, opaque)

    # The layer's own code adds the f32 bias to a half-precision product.
    promotion = jax.numpy_dtype_promotion("standard") if role is Role.BIASED else contextlib.nullcontext()
    depth, callers_depth = compat.loop_depth(), _callers_loop_depth.get()
    token = _callers_loop_depth.set(depth)
    try:
        with use_policy(policy), promotion:
            result = method(*map(cast_input, args), **{key: cast_input(x) for key, x in kwargs.items()})
    finally:
        _callers_loop_depth.reset(token)

    if role is Role.STATISTIC:
        return result
    output = cast(result, policy.output_dtype, opaque)
    if carry is not None:
        given = [
            *args[carry.position : carry.position + 1],
            *(kwargs[k] for k in carry.keywords if k in kwargs),
        ]
        return _keep_carry(given[0], result, output, carry.result) if given else output
    is_in_callers_loop = callers_depth is not None and depth > callers_depth
    if is_in_callers_loop and role in _NARROWS_INPUTS and args and _is_loop_carry(args[0]):
        # A scanned layer is a cell in all but name: scan refuses a carry whose dtype changes.
        return _keep_carry(args[0], result, output, None if _is_like(args[0], result) else 0)
    return output


def _is_loop_carry(tree: Any) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if is_floating_array(leaf)]
    return bool(arrays) and all(map(compat.is_traced_argument, arrays))


def _is_like(a: Any, b: Any) -> bool:
    def outline(tree: Any) -> tuple[Any, list[Any]]:
        return jax.tree.structure(tree), [getattr(leaf, "shape", None) for leaf in jax.tree.leaves(tree)]

    return outline(a) == outline(b)


def _keep_carry(given: Any, result: Any, output: Any, position: int | None) -> Any:
    """`output`, with the new carry taken from the uncast `result`, in the dtypes of the `given` one."""
    if position is not None and not (type(result) in (tuple, list) and position < len(result)):
        return output
    new = result if position is None else result[position]
    if not _is_like(given, new):
        return output
    new = jax.tree.map(lambda old, x: cast(x, old.dtype) if is_floating_array(old) else x, given, new)
    return new if position is None else type(output)([*output[:position], new, *output[position + 1 :]])


def dense_input(x: Any, policy: Policy) -> jax.Array:
    """Integers and booleans, such as one-hot rows, go to the compute dtype, as they do in a dense layer."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(policy.compute_dtype)


def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """In at least f32, so that the bias's gradient is summed in f32. The caller casts the result."""
    return cast(y, None) + cast(bias, None)
