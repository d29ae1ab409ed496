"""The default policy and backend of the ops. Both are part of `jit`'s cache key."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import jax

from mp_core.policy import Policy, PolicyLike, as_policy
from mp_kernels.backends.table import BACKENDS
from mp_kernels.runtime.dispatch import Request

Backend: TypeAlias = Literal["auto", "jnp", "triton", "mosaic_gpu", "mosaic_tpu", "cudnn"]

_policy = jax.make_user_context(None)
_backend = jax.make_user_context(Request())


@contextlib.contextmanager
def _setting(context: Any, value: Any) -> Iterator[None]:
    with context(value):
        yield


def use_policy(policy: PolicyLike | None) -> "contextlib._GeneratorContextManager[None]":
    """Sets the default policy of this library's ops, in the current thread.

    The policy does not affect plain jnp code: use `autocast` for that. A jitted function is traced again when
    it is called under another policy.

    Args:
        policy: The policy, or None to run without any policy, even if a global one is set.

    Returns:
        A context manager, which also works as a decorator.

    Raises:
        ValueError: If `policy` is a string that does not describe a policy.
        TypeError: If `policy` is neither a policy nor a string.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> with mp.use_policy("c=bf16"):
        ...     print(mp.matmul(jnp.eye(2), jnp.eye(2)).dtype)
        bfloat16
    """
    return _setting(_policy, None if policy is None else as_policy(policy))


def set_global_policy(policy: PolicyLike | None) -> None:
    """Sets the default policy of this library's ops in every thread. `use_policy` overrides it.

    Args:
        policy: The policy, or None to clear it.

    Raises:
        ValueError: If `policy` is a string that does not describe a policy.
        TypeError: If `policy` is neither a policy nor a string.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> mp.set_global_policy("mixed_float16")
        >>> print(mp.rms_norm(jnp.ones(4)).dtype)
        float16
        >>> mp.set_global_policy(None)
    """
    _policy.set_global(None if policy is None else as_policy(policy))


def current_policy() -> Policy | None:
    """Looks up the policy that an op would use if it were called now without `policy=`.

    Returns:
        The policy of the innermost `use_policy`, or else the global one, or else None.

    Example:
        >>> import mp_core as mp
        >>> with mp.use_policy("c=bf16"):
        ...     mp.current_policy() == mp.get_policy("c=bf16")
        True
    """
    return _policy.value


def use_backend(
    backend: Backend | None, *, interpret: bool = False
) -> "contextlib._GeneratorContextManager[None]":
    """Sets the default backend of this library's ops, in the current thread.

    An op that this backend cannot run falls back to jnp, and `explain` gives the reason. To get an error
    instead, pass `backend=` to the op.

    Args:
        backend: The backend's name. None is the same as "auto".
        interpret: Whether to run the kernels in Pallas's interpreter, which works on any machine.

    Returns:
        A context manager, which also works as a decorator.

    Raises:
        ValueError: If the backend is unknown, or if `interpret` is set for "auto" or "jnp".

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> with mp.use_backend("mosaic_tpu", interpret=True):
        ...     print(mp.explain(mp.rms_norm, jnp.ones((8, 128))).rows[0].backend)
        mosaic_tpu
    """
    backend = "auto" if backend is None else backend
    _check("use_backend", backend, interpret)
    return _setting(_backend, Request(backend, interpret=bool(interpret)))


def resolve_policy(policy: PolicyLike | None) -> Policy | None:
    """The policy for an op that was called with this `policy=` argument."""
    return current_policy() if policy is None else as_policy(policy)


def resolve_backend(op_name: str, backend: str | None, interpret: bool | None) -> Request:
    """The backend request for an op. A `backend=` argument overrides `use_backend`, and is required."""
    scope: Request = _backend.value
    name = scope.backend if backend is None else backend
    _check(op_name, name, interpret)
    if name not in BACKENDS:
        return Request(name)
    interpret = scope.interpret if interpret is None else bool(interpret)
    return Request(name, required=backend is not None, interpret=interpret)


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
