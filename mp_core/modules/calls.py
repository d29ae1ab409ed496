"""Runs one call of a module. The outermost runs under `autocast`, and each marks its policy in the trace."""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mp_core import compat
from mp_core.casting import autocast, marks, table
from mp_core.modules import arrays
from mp_core.policy import Policy, as_policy
from mp_core.rules import Setting
from mp_core.scope import current_policy, use_policy


class Caller(NamedTuple):
    """A module whose method is running. `key` tells its calls to itself from those to other modules."""

    key: Any
    setting: Setting
    loop_depth: int


caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


def under_autocast(body: Callable[[], Any], policy: Policy) -> Any:
    """Runs `body` under autocast. If autocast is tracing already, it joins that trace to fuse more."""
    # Autocast must not cast the state that `body` returns, but `body` must see the policy's output dtype.
    uncast = policy.with_output_dtype(policy.compute_dtype)
    return body() if marks.is_tracing() else autocast(use_policy(policy)(body), uncast)()


def initialized(init: Callable[[], Any], dtype: Any) -> Any:
    """Runs an initializer with f32 products and then rounds, so a seed gives the plain model's weights."""
    with marks.products_under(as_policy("f32"), is_rule=True):
        return arrays.stored(init(), dtype)


def call(
    method: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    setting: Setting,
    key: Any,
    opaque: arrays.Opaque = (),
    enter: Callable[..., Any] = operator.call,
) -> Any:
    """Calls a module's method under its policy, and casts the arrays in its result, outside `opaque` types.

    `enter(run, args, kwargs)` makes the call, and may put it under autocast.
    """
    outer, policy, around = caller.get(), setting.resolve(), current_policy()
    is_outermost = outer is None and not marks.in_derivative_rule()
    # With "c=f32,o=f16" only the module's result is rounded, and with "c=bf16,o=f32" its products are not.
    stored = table.widest(map(np.dtype, (policy.compute_dtype, policy.output_dtype)))

    def run(args: Sequence[Any], kwargs: Mapping[str, Any], *module: Any) -> Any:
        marked = marks.products_under(policy.with_output_dtype(stored), setting.named and not is_outermost)
        with use_policy(policy), marked, contextlib.ExitStack() as stack:
            stack.callback(caller.reset, caller.set(Caller(key, setting, compat.loop_depth())))
            wide = [stack.enter_context(arrays.argument(x, opaque)) for x in (*args, *kwargs.values())]
            return method(*module, *wide[: len(args)], **dict(zip(kwargs, wide[len(args) :], strict=True)))

    is_in_loop = compat.loop_depth() > (0 if outer is None else outer.loop_depth)
    given = list(filter(arrays.is_floating, arrays.leaves([*args, *kwargs.values()] * is_in_loop, opaque)))
    cast = arrays.astype if is_outermost else arrays.keeping_masks_finite

    def returned(x: Any) -> Any:
        # A loop rejects a carry that changes its dtype, and any result may be a carry or be added to one.
        alike = [y.dtype for y in given if y.shape == x.shape]
        if dtypes := alike or [y.dtype for y in given[:1] if not is_outermost]:
            return cast(x, table.widest(dtypes))
        x = cast(x, policy.output_dtype) if setting.named or is_outermost else x
        # The caller sees its other values of this dtype as f32, and a `cond` or a cache needs them to agree.
        return arrays.widened(x) if not is_outermost and around and x.dtype == around.compute_dtype else x

    result = enter(run, args, kwargs)
    return arrays.mapped(returned, result, opaque) if given or setting.named or is_outermost else result
