"""The ambient policy and backend. Both are part of `jit`'s cache key, so compiled functions follow them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from mp_core.policy import Policy, as_policy
from mp_kernels.dispatch import BACKENDS, Request

_policy = jax.make_user_context(None)
_backend = jax.make_user_context(Request())


@contextlib.contextmanager
def _setting(context: Any, value: Any) -> Iterator[None]:
    with context(value):
        yield


def use_policy(policy: Any) -> "contextlib._GeneratorContextManager[None]":
    """Sets the policy of our ops, as a context manager or a decorator. None lifts it, the global one too."""
    return _setting(_policy, None if policy is None else as_policy(policy))


def set_global_policy(policy: Any) -> None:
    """Sets the policy that holds, in every thread, outside any `use_policy`. None clears it."""
    _policy.set_global(None if policy is None else as_policy(policy))


def current_policy() -> Policy | None:
    """The policy that an op called now would take."""
    return _policy.value


def use_backend(
    backend: str | None, *, interpret: bool = False
) -> "contextlib._GeneratorContextManager[None]":
    """Prefers a backend, as a context manager or a decorator. What it can't take falls back to `jnp`."""
    backend = "auto" if backend is None else backend
    _check("use_backend", backend, interpret)
    return _setting(_backend, Request(backend, interpret=bool(interpret)))


def settle_policy(policy: Any) -> Policy | None:
    return current_policy() if policy is None else as_policy(policy)


def settle_backend(op: str, backend: str | None, interpret: bool | None) -> Request:
    """An argument insists, and beats the scope, which only prefers."""
    scope: Request = _backend.value
    name = scope.backend if backend is None else backend
    _check(op, name, interpret)
    if name not in BACKENDS:
        return Request(name)
    return Request(name, backend is not None, scope.interpret if interpret is None else bool(interpret))


def _check(caller: str, backend: Any, interpret: Any) -> None:
    kernels = ", ".join(map(repr, BACKENDS))
    if backend not in ("auto", "jnp", *BACKENDS):
        raise ValueError(f"{caller}: backend must be 'auto', 'jnp' or one of {kernels}, not {backend!r}.")
    if interpret not in (None, False, True):
        raise TypeError(f"{caller}: interpret must be True, False or None, not {interpret!r}.")
    if interpret and backend not in BACKENDS:
        raise ValueError(
            f"{caller}: interpret=True needs a kernel backend, but the backend is {backend!r}. "
            f"Name one of {kernels}."
        )
