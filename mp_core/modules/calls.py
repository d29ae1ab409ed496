"""Runs one call of a module. The outermost runs under `autocast`, and each marks its policy in the trace."""

import contextlib
import contextvars
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from mp_core import compat
from mp_core.casting import autocast, marks, table
from mp_core.modules import arrays
from mp_core.policy import Policy, as_policy
from mp_core.rules import Setting
from mp_core.scope import use_policy

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Caller:
    """A module whose method is running. `key` tells its calls to itself from those to other modules."""

    key: Any
    setting: Setting
    loop_depth: int


caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


def under_autocast(body: Callable[[], R], policy: Policy) -> R:
    """Runs `body` under autocast. If autocast is tracing already, it joins that trace to fuse more."""
    return body() if marks.is_tracing() else autocast(body, policy.with_output_dtype(policy.compute_dtype))()


def initializing() -> contextlib.AbstractContextManager[None]:
    """Keeps an initializer's products in f32, so that a seed gives the plain model's weights."""
    return marks.products_under(as_policy("f32"), is_rule=True)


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
    outer, policy, depth = caller.get(), setting.resolve(), compat.loop_depth()

    def run(args: Sequence[Any], kwargs: Mapping[str, Any], *module: Any) -> Any:
        with _running(Caller(key, setting, compat.loop_depth()), policy, setting.named and outer is not None):
            named = {name: arrays.widened(value, opaque) for name, value in kwargs.items()}
            return method(*module, *(arrays.widened(value, opaque) for value in args), **named)

    result = enter(run, args, kwargs)
    is_in_loop = depth > (0 if outer is None else outer.loop_depth)
    given = arrays.floating_leaves([*args, *kwargs.values()], opaque) if is_in_loop else []
    cast = arrays.astype if outer is None else arrays.keeping_masks_finite

    def returned(x: Any) -> Any:
        # A loop rejects a carry that changes its dtype, and any result may be a carry or be added to one.
        alike = [y.dtype for y in given if y.shape == x.shape]
        if dtypes := alike or [y.dtype for y in given[:1] if outer is not None]:
            return cast(x, table.widest(dtypes))
        return cast(x, policy.output_dtype) if setting.named or outer is None else x

    return arrays.mapped(returned, result, opaque) if given or setting.named or outer is None else result


@contextlib.contextmanager
def _running(own: Caller, policy: Policy, is_rule: bool) -> Iterator[None]:
    # With "c=f32,o=f16" only the module's result is rounded, and with "c=bf16,o=f32" its products are not.
    stored = table.widest(map(np.dtype, (policy.compute_dtype, policy.output_dtype)))
    token = caller.set(own)
    try:
        with use_policy(policy), marks.products_under(policy.with_output_dtype(stored), is_rule):
            yield
    finally:
        caller.reset(token)
