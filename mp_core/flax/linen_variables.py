"""Replacements for a linen module's methods that create, read and write variables."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core.scope import Variable

from mp_core.modules import arrays, calls, subclasses
from mp_core.policy import Policy
from mp_core.rules import Path


def apply_policy(module: Any, policy: Policy, created: dict[Path, Any]) -> None:
    """Replaces the module's methods. `created` receives the dtype of each new parameter."""
    # A strong reference would be a cycle, which keeps the module's tracers alive after their trace.
    cls, module = type(module), weakref.proxy(module)

    def param(name: str, init_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def in_param_dtype(*args: Any, **kwargs: Any) -> Any:
            created["params", *module.path, name] = policy.param_dtype
            return calls.initialized(lambda: init_fn(*args, **kwargs), policy.param_dtype)

        return arrays.widened(cls.param(module, name, in_param_dtype, *args, **kwargs))

    def variable(col: str, name: str, init_fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        def in_compute_dtype(*args: Any, **kwargs: Any) -> Any:
            return arrays.stored(init_fn(*args, **kwargs), policy.compute_dtype)

        init = in_compute_dtype if init_fn and col == "cache" and arrays.is_kv_cache(name) else init_fn
        found = cls.variable(module, col, name, init, *args, **kwargs)
        return _Widened(found.scope, col, name, found.unbox)

    def get_variable(col: str, name: str, default: Any = None) -> Any:
        return arrays.widened(cls.get_variable(module, col, name, default))

    def put_variable(col: str, name: str, value: Any) -> None:
        cls.put_variable(module, col, name, arrays.narrowed(value, cls.get_variable(module, col, name)))

    vars(module).update(param=param, variable=variable, get_variable=get_variable, put_variable=put_variable)


def in_created_dtypes(variables: Any, created: Mapping[Path, Any]) -> Any:
    """Casts the parameters that a module, such as `WeightNorm`, has replaced after they were created."""

    def convert(keys: Any, value: Any) -> Any:
        dtype = created.get(tuple(getattr(key, "key", "") for key in keys))
        return value if dtype is None else arrays.stored(value, dtype)

    return jax.tree.map_with_path(convert, variables, is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata))


class _Widened(Variable[Any]):
    """Shows a half-precision variable as f32. It keeps its dtype, because a generation loop's carry must."""

    @property
    def value(self) -> Any:
        return arrays.widened(super().value)

    @value.setter
    def value(self, new: Any) -> None:
        stored = Variable[Any](self.scope, self.collection, self.name, self.unbox)
        stored.value = arrays.narrowed(new, stored.value)


def module_paths(variables: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the path of every module that has a variable in any collection."""

    for keys, _ in jax.tree.leaves_with_path(variables, is_leaf=lambda x: not isinstance(x, Mapping)):
        yield subclasses.path_of(keys[1:-1])
