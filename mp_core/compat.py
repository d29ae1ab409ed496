"""Every use of private JAX, Haiku and Flax API in `mp_core`."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var, find_top_trace

_LOOPS = frozenset({"scan", "fori_loop", "while_body"})
_JAX = Path(jax.__file__).parent
_ROUTINES = frozenset({"linalg", "scipy", "polynomial", "ode"})
_SCOPE_ENTRY = type(source_info_util.new_name_stack("scope").stack[0])
# This attribute of an NNX module records the transformation under which it was made.
NNX_STATE = "_pytree__state"


def is_eager() -> bool:
    """Returns whether no JAX transformation is running around the caller."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def loop_depth() -> int:
    """Returns the number of `scan`, `fori_loop` and `while_loop` bodies being traced around the caller."""
    depth, trace = 0, find_top_trace(())
    while trace is not None:
        debug_info = getattr(getattr(trace, "frame", None), "debug_info", None)
        depth += getattr(debug_info, "traced_for", None) in _LOOPS
        trace = getattr(trace, "parent_trace", None)
    return depth


def jaxpr_atom(value: Any) -> Var | Literal | None:
    """Returns the variable or literal that stands for `value` in a jaxpr, if `value` is a jaxpr's tracer."""
    atom = getattr(value, "val", None) if isinstance(value, jax.core.Tracer) else None
    return atom if isinstance(atom, Var | Literal) else None


def named_scopes(eqn: JaxprEqn) -> list[str]:
    """Returns the `jax.named_scope` names around an equation, without transformations such as `vmap`."""
    return [entry.name for entry in eqn.source_info.name_stack.stack if type(entry) is _SCOPE_ENTRY]


def is_transposed(eqn: JaxprEqn) -> bool:
    """Returns whether an equation belongs to a backward pass, or to a recomputation inside one."""
    entries = eqn.source_info.name_stack.stack
    return any(entry.name == "transpose" and type(entry) is not _SCOPE_ENTRY for entry in entries)


def calling_files(eqn: JaxprEqn) -> Iterator[str]:
    """Yields the file of each Python frame that was running when an equation was traced, innermost first."""
    traceback = eqn.source_info.traceback
    codes: list[Any] = [] if traceback is None else traceback.raw_frames()[0]
    return (code.co_filename for code in codes)


@functools.cache
def holds_numerical_routines(file: str) -> bool:
    """Returns whether a file implements `linalg`, `jax.scipy`, `jnp.polyfit` or the ODE solver of JAX."""
    path = Path(file).with_suffix("")
    return path.is_relative_to(_JAX) and not _ROUTINES.isdisjoint(path.relative_to(_JAX).parts)


def is_softmax(eqn: JaxprEqn) -> bool:
    """Returns whether a `custom_jvp_call` is that of `jax.nn.softmax` or of `jax.nn.logsumexp`."""
    info = eqn.params["call_jaxpr"].jaxpr.debug_info
    public = {"_softmax": jax.nn.softmax, "_logsumexp_impl": jax.nn.logsumexp}.get(info.func_name)
    return public is not None and info.func_filename == public.__code__.co_filename


def allow_closures_in_forward_rule(eqn: JaxprEqn) -> None:
    """Lets a `custom_vjp` equation's forward rule close over tracers of the trace that made the equation.

    Newer JAX versions raise if they find one, by comparing its trace with the one that the rule remembers.
    Autocast substitutes live values for those tracers, so this makes the rule remember a stand-in.
    """

    def cell(function: Any, name: str) -> Any:
        names = getattr(getattr(function, "__code__", None), "co_freevars", ())
        return function.__closure__[names.index(name)] if name in names else None

    memoized = cell(getattr(eqn.params.get("fwd_jaxpr_thunk"), "f", None), "fn")
    if memoized and (trace := cell(memoized.cell_contents, "self")):
        trace.cell_contents = types.SimpleNamespace(requires_low=trace.cell_contents.requires_low)


def haiku_frames() -> list[int]:
    """Returns one id for each running `hk.transform`, outermost first."""
    from haiku._src.base import frame_stack

    return [frame.frame_id for frame in frame_stack][::-1]


def haiku_lift_prefix(module: Any) -> str | None:
    """Returns the prefix that `hk.lift` adds to parameter names, or None if `module` is not a lift."""
    from haiku._src.lift import LiftingModule

    return module.prefix_name if isinstance(module, LiftingModule) else None


def with_haiku_state(transform: Callable[..., Any], fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)` as `transform` runs it, with its changes to Haiku's parameters, state and keys."""
    from haiku._src import stateful

    def transformed(pure: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **state: transform(lambda: pure(**state))

    return stateful.thread_hk_state_in_kwargs(transformed)(lambda: fn(*args))()


# `jax.checkpoint` opens these named scopes by itself. The second holds what the backward pass computes again.
CHECKPOINT_SCOPES = ("checkpoint", "rematted_computation")


def is_recomputed(eqn: JaxprEqn) -> bool:
    """Returns whether an equation repeats part of the forward pass for a `jax.checkpoint`."""
    return CHECKPOINT_SCOPES[1] in named_scopes(eqn)


def calling_lines(eqn: JaxprEqn) -> Iterator[tuple[str, int, str]]:
    """Yields the file, line and function of each frame that `calling_files` yields."""
    traceback = eqn.source_info.traceback
    frames: list[Any] = [] if traceback is None else traceback.frames
    return ((frame.file_name, frame.line_num, frame.function_name) for frame in frames)


def calling_expression(eqn: JaxprEqn | None, skip: Callable[[str], bool]) -> tuple[Any, ...]:
    """Identifies the innermost expression that was running when an equation was traced, or now if it is None.

    The result is its file and its position there. Frames in the files that `skip` accepts are passed over.
    """
    traceback = (source_info_util.current() if eqn is None else eqn.source_info).traceback
    frames: Any = () if traceback is None else zip(*traceback.raw_frames(), strict=True)
    for code, offset in frames:
        if not skip(code.co_filename):
            # The offset is in bytes, and each instruction has two. A call's offset can vary once Python has
            # specialized it, but its position in the source does not.
            return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None), None)
    return ()


def is_defined_by_jax(jaxpr: Any) -> bool:
    """Returns whether a jaxpr is the trace of one of JAX's own functions, such as `jnp.where`."""
    return Path(jaxpr.debug_info.func_filename or "").is_relative_to(_JAX)
