"""Overrides the `dtype` attribute that many user-written modules, such as Hugging Face's, compute in.

Such a module casts its inputs and parameters to `self.dtype`, which would undo the policy's casts.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mp_core.modules.calls import Role
from mp_core.policy import Policy

_NAMES = ("dtype", "compute_dtype")
_ATTENTION_NAME = re.compile("Attention|Attn")


def declared(module: Any) -> dict[str, Any]:
    """Returns the module's dtype attributes that hold a floating dtype."""
    return {name: value for name in _NAMES if as_floating_dtype(value := vars(module).get(name)) is not None}


def overrides(module: Any, policy: Policy, role: Role) -> dict[str, Any]:
    """Returns the values that the module's dtype attributes should have during a call."""
    if not (fields := declared(module)):
        return {}
    # Hand-written attention adds `finfo(self.dtype).min` to masked scores. In f16 the sum is -inf for any
    # score below -16, and a fully masked row then becomes NaN.
    is_fragile = policy.compute_dtype == jnp.float16 and _is_masked_attention(module.__class__)
    if is_fragile or role in (Role.NORM, Role.STATISTIC):
        return {name: jnp.float32 for name, value in fields.items() if np.dtype(value).itemsize < 4}
    return dict.fromkeys(fields, policy.compute_dtype)


def as_floating_dtype(value: Any) -> np.dtype | None:
    if not isinstance(value, np.dtype | type | str):
        return None
    try:
        return np.dtype(value) if jnp.issubdtype(np.dtype(value), jnp.floating) else None
    except (TypeError, ValueError, SyntaxError):
        return None


def widened(value: Any) -> Any:
    """Returns f32 in place of a half-precision dtype, and any other value unchanged."""
    dtype = None if isinstance(value, str) else as_floating_dtype(value)
    return jnp.float32 if dtype is not None and dtype.itemsize < 4 else value


def is_attention(cls: type) -> bool:
    return any(_ATTENTION_NAME.search(base.__name__) for base in cls.__mro__)


@functools.lru_cache(maxsize=256)
def _is_masked_attention(cls: type) -> bool:
    call = inspect.getattr_static(cls, "__call__", None)
    parameters = inspect.signature(call).parameters if inspect.isfunction(call) else ()
    return is_attention(cls) and any("mask" in name for name in parameters)


@contextlib.contextmanager
def overriding(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes temporarily. That is safe for a linen or Haiku module, which belongs to one `apply`."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
