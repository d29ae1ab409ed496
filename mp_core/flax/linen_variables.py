"""Replacements for a linen module's `param` and `variable` methods, which apply a policy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core.scope import Variable

from mp_core.casting.table import is_half
from mp_core.modules import arrays, calls
from mp_core.policy import Policy
from mp_core.rules import Path


def apply_policy(module: Any, policy: Policy, created: dict[Path, Any]) -> None:
    """Replaces the module's two methods. `created` receives the dtype of each new parameter."""

    def param(name: str, init_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def in_param_dtype(*args: Any, **kwargs: Any) -> Any:
            created["params", *module.path, name] = policy.param_dtype
            with calls.initializing():
                return arrays.stored(init_fn(*args, **kwargs), policy.param_dtype)

        return arrays.widened(type(module).param(module, name, in_param_dtype, *args, **kwargs))

    def variable(col: str, name: str, init_fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        def in_compute_dtype(*args: Any, **kwargs: Any) -> Any:
            return arrays.stored(init_fn(*args, **kwargs), policy.compute_dtype)

        init = in_compute_dtype if init_fn and col == "cache" and arrays.is_kv_cache(name) else init_fn
        found = type(module).variable(module, col, name, init, *args, **kwargs)
        return _Widened(found) if arrays.is_floating(found.value) and is_half(found.value.dtype) else found

    vars(module).update(param=param, variable=variable)


def in_created_dtypes(variables: Any, created: Mapping[Path, Any]) -> Any:
    """Casts the parameters that a module, such as `WeightNorm`, has replaced after they were created."""

    def convert(keys: Any, value: Any) -> Any:
        dtype = created.get(tuple(getattr(key, "key", "") for key in keys))
        return value if dtype is None else arrays.stored(value, dtype)

    return jax.tree.map_with_path(convert, variables, is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata))


class _Widened(Variable[Any]):
    """Shows a half-precision variable as f32. It keeps its dtype, because a generation loop's carry must."""

    def __init__(self, stored: Any) -> None:
        super().__init__(stored.scope, stored.collection, stored.name, stored.unbox)
        self._stored = stored

    @property
    def value(self) -> Any:
        return arrays.widened(self._stored.value)

    @value.setter
    def value(self, new: Any) -> None:
        self._stored.value = arrays.stored(new, self._stored.value.dtype)


def module_paths(variables: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the path of every module that has a variable in any collection."""

    def below(node: Any, path: Path) -> Iterator[Path]:
        if isinstance(node, Mapping):
            yield path
            for name, child in node.items():
                yield from below(child, (*path, str(name)))

    for collection in variables.values():
        yield from below(collection, ())
