"""Casts the inputs, parameters and results of one call to a module."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_core import compat
from mp_core.casting import autocast
from mp_core.loss_scale import is_loss_scale
from mp_core.policy import Policy
from mp_core.scope import use_policy


class Role(enum.Enum):
    """How a module's inputs, parameters and results are cast."""

    # Inputs and parameters are cast to the compute dtype.
    PLAIN = enum.auto()
    # Inputs are cast, but parameters stay as stored, so that their gradients never pass through f16. This is
    # for layers that run on this library's ops, and for embedding lookups.
    STORED = enum.auto()
    # Like PLAIN, but the adapter keeps the bias in at least f32. This is for convolutions: the bias's
    # gradient is a sum over every position, and a long sum in bf16 stops growing.
    BIASED = enum.auto()
    # Inputs and parameters are not cast, because our norms take them in any dtype.
    FUSED_NORM = enum.auto()
    # Inputs and parameters are cast to at least f32, whatever the module's own code would do.
    NORM = enum.auto()
    # Like NORM, but the result is not cast back. This is for running statistics.
    STATISTIC = enum.auto()


@dataclasses.dataclass(frozen=True)
class Carry:
    """Where a recurrent cell receives and returns its carry.

    Attributes:
        position: The carry's index among the positional arguments.
        keywords: The names under which it may be passed by keyword.
        result: Its index in the returned tuple, or None if it is the whole result.
    """

    position: int
    keywords: tuple[str, ...]
    result: int | None


_NARROWS_INPUTS = (Role.PLAIN, Role.STORED, Role.BIASED)
# Masks use -1e9 or less. This is that value rounded to bf16.
_HIGHEST_MASK = -998244352.0
_NORM_NAME = re.compile(r"Norm(ali[sz]ation)?(\d[dD])?$")
_callers_loop_depth: contextvars.ContextVar[int | None] = contextvars.ContextVar("loop_depth", default=None)


def is_norm(module: Any) -> bool:
    """Recognises a normalisation layer by its class name, because no framework has a base class for them."""
    return any(_NORM_NAME.search(base.__name__) for base in type(module).__mro__)


def is_floating_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def cast(tree: Any, dtype: Any, opaque: tuple[type, ...] = (), *, may_be_mask: bool = False) -> Any:
    """Casts floating-point arrays, except inside `opaque` types. A dtype of None means "at least f32".

    If nothing needs a cast, `tree` itself is returned, so a callee can still fill the caller's list or dict.
    With `may_be_mask`, the values that additive attention masks use stay finite.
    """

    def convert(leaf: Any) -> Any:
        if not is_floating_array(leaf):
            return leaf
        target = dtype if dtype is not None else jnp.float32 if leaf.dtype.itemsize < 4 else leaf.dtype
        if leaf.dtype == target:
            return leaf
        if may_be_mask and np.dtype(target).itemsize == 2 and leaf.dtype != jnp.float16:
            # Half of the lowest value leaves room for the scores that are added to it.
            # The copy is free under jit. Without it, `custom_jvp` fails on a NumPy array that `vmap` maps.
            leaf = _limit_mask(jnp.copy(leaf), float(jnp.finfo(target).min) / 2)
        return jnp.asarray(leaf).astype(target)

    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, opaque) or is_loss_scale(x))
    converted = [convert(leaf) for leaf in leaves]
    return (
        tree
        if all(a is b for a, b in zip(leaves, converted, strict=True))
        else jax.tree.unflatten(treedef, converted)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _limit_mask(x: jax.Array, floor: float) -> jax.Array:
    """Raises mask values to `floor`. As -inf, they would make the softmax of a fully masked row NaN.

    Any other value that is out of range still overflows, so that it is noticed.
    """
    return jnp.where((x <= min(floor, _HIGHEST_MASK)) & (x > -jnp.inf), floor, x)


# The exact derivative would make the backward pass keep one more array for each cast.
_limit_mask.defjvp(lambda floor, primals, tangents: (_limit_mask(primals[0], floor), tangents[0]))


def cast_parameters(tree: Any, policy: Policy, role: Role, opaque: tuple[type, ...] = ()) -> Any:
    """Casts a module's stored parameters to the dtype in which its code should receive them."""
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
        dtype = policy.compute_dtype if role in _NARROWS_INPUTS else None
        return cast(value, dtype, opaque, may_be_mask=role is Role.PLAIN)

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
    output = cast(result, policy.output_dtype, opaque, may_be_mask=role is Role.PLAIN)
    if carry is not None:
        given = [
            *args[carry.position : carry.position + 1],
            *(kwargs[k] for k in carry.keywords if k in kwargs),
        ]
        return _keep_carry(given[0], result, output, carry.result) if given else output
    is_in_callers_loop = callers_depth is not None and depth > callers_depth
    if is_in_callers_loop and role in _NARROWS_INPUTS and args and _is_loop_carry(args[0]):
        # A scanned layer is treated like a recurrent cell, because `scan` rejects a carry that changes dtype.
        return _keep_carry(args[0], result, output, None if _same_shapes(args[0], result) else 0)
    return output


def _is_loop_carry(tree: Any) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if is_floating_array(leaf)]
    return bool(arrays) and all(map(compat.is_traced_argument, arrays))


def _same_shapes(a: Any, b: Any) -> bool:
    def structure_and_shapes(tree: Any) -> tuple[Any, list[Any]]:
        return jax.tree.structure(tree), [getattr(leaf, "shape", None) for leaf in jax.tree.leaves(tree)]

    return structure_and_shapes(a) == structure_and_shapes(b)


def _keep_carry(given: Any, result: Any, output: Any, position: int | None) -> Any:
    """Returns `output` with its carry replaced by that of the uncast `result`, in the dtypes of `given`."""
    if position is not None and not (type(result) in (tuple, list) and position < len(result)):
        return output
    new = result if position is None else result[position]
    if not _same_shapes(given, new):
        return output
    new = jax.tree.map(lambda old, x: cast(x, old.dtype) if is_floating_array(old) else x, given, new)
    return new if position is None else type(output)([*output[:position], new, *output[position + 1 :]])


def with_fused_attention(attend: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """Runs a framework's attention under `autocast`, which uses our op wherever that means the same.

    Elsewhere, as with dropout, it still computes the softmax in f32 and all products in the compute dtype.
    """
    return autocast(attend, policy.with_output_dtype(policy.compute_dtype))


def dense_input(x: Any, policy: Policy) -> jax.Array:
    """Casts an integer or boolean input, such as one-hot rows, to the compute dtype, as dense layers do."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(policy.compute_dtype)


def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """Adds in at least f32, so that the bias's gradient is summed in f32. The caller casts the result."""
    return cast(y, None) + cast(bias, None)
