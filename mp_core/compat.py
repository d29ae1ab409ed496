"""The private parts of JAX and Haiku that `mp_core` can't do without."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import find_top_trace

_LOOPS = frozenset({"scan", "fori_loop", "while_body"})


def loop_depth() -> int:
    """How many loop bodies are being traced around the caller."""
    depth, trace = 0, find_top_trace(())
    while trace is not None:
        debug_info = getattr(getattr(trace, "frame", None), "debug_info", None)
        depth += getattr(debug_info, "traced_for", None) in _LOOPS
        trace = getattr(trace, "parent_trace", None)
    return depth


def is_traced_argument(value: Any) -> bool:
    """Whether `value` is an argument of the function being traced, as opposed to something computed in it."""
    # Under vmap, `val` is the batch; in a jaxpr's trace, it is the variable.
    while isinstance(getattr(value, "val", None), jax.core.Tracer):
        value = value.val
    frame = getattr(getattr(value, "_trace", None), "frame", None)
    return frame is not None and any(var is getattr(value, "val", None) for var in frame.invars)


def haiku_frames() -> list[int]:
    """One id for each running `hk.transform`, outermost first."""
    from haiku._src.base import frame_stack

    return [frame.frame_id for frame in frame_stack][::-1]


def haiku_lift_prefix(module: Any) -> str | None:
    """If `module` is the one behind an `hk.lift`, the name that it files the inner parameters under."""
    from haiku._src.lift import LiftingModule

    return module.prefix_name if isinstance(module, LiftingModule) else None


def is_innermost_haiku_interceptor(interceptor: Callable[..., Any]) -> bool:
    from haiku._src.module import interceptor_stack

    return bool(interceptor_stack.peek() == interceptor)
