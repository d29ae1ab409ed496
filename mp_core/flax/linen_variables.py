"""Replacements for a linen module's `param` and `variable` methods, which apply a policy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core.scope import Variable

from mp_core.flax import layers
from mp_core.modules import calls, dtype_fields
from mp_core.modules.calls import Role
from mp_core.policy import Policy
from mp_core.rules import Path


def param(
    module: Any,
    policy: Policy,
    role: Role,
    /,
    name: str,
    init_fn: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def init_in_param_dtype(*init_args: Any, **init_kwargs: Any) -> Any:
        return calls.cast(init_fn(*init_args, **init_kwargs), policy.param_dtype)

    args, kwargs = _without_overridden_dtypes(module, args, kwargs)
    stored = type(module).param(module, name, init_in_param_dtype, *args, **kwargs)
    return calls.cast_parameters(stored, policy, role)


def variable(
    module: Any,
    policy: Policy,
    /,
    col: str,
    name: str,
    init_fn: Callable[..., Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if col != "cache":
        args, kwargs = _without_overridden_dtypes(module, args, kwargs)
    found = type(module).variable(module, col, name, init_fn, *args, **kwargs)
    holds_keys = col == "cache" and (dtype_fields.is_attention(type(module)) or name.startswith("cached_"))
    if not holds_keys or not calls.is_floating_array(found.value):
        return found
    wanted = policy.compute_dtype
    if init_fn is not None:
        options = {key: value for key, value in kwargs.items() if key != "unbox"}
        wanted = jax.eval_shape(lambda: nn.meta.unbox(init_fn(*args, **options))).dtype
    return found if found.value.dtype == wanted else _CastCache(found, wanted)


class _CastCache(Variable[Any]):
    """A decoding cache that was made in another dtype than that of the keys and values written to it now.

    It stays in its own dtype, because a generation loop's carry must not change type.
    """

    def __init__(self, stored: Any, dtype: Any) -> None:
        super().__init__(stored.scope, stored.collection, stored.name, stored.unbox)
        self._stored, self._dtype = stored, dtype

    @property
    def value(self) -> Any:
        return calls.cast(self._stored.value, self._dtype)

    @value.setter
    def value(self, new: Any) -> None:
        self._stored.value = calls.cast(new, self._stored.value.dtype)


def _without_overridden_dtypes(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Widens an initializer's dtype argument, which may come from a `dtype` field that the policy overrode.

    Weights would otherwise be sampled, and running statistics kept, in the compute dtype.
    """
    owner = module
    while isinstance(owner, nn.Module):
        if dtype_fields.declared(owner) and not layers.is_builtin_with_dtype(owner):
            widen = dtype_fields.widened
            return tuple(map(widen, args)), {key: widen(value) for key, value in kwargs.items()}
        owner = owner.parent
    return args, kwargs


def module_paths(variables: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the path of every module that has a variable in any collection."""

    def below(node: Any, path: Path) -> Iterator[Path]:
        if isinstance(node, Mapping):
            yield path
            for name, child in node.items():
                yield from below(child, (*path, str(name)))

    for collection in variables.values():
        yield from below(collection, ())
