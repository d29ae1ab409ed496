"""Attaches a policy to an NNX or Equinox module by replacing its class with a generated subclass.

The subclass adds no instance attribute, so checkpoint keys stay the same. Its methods call the original ones
on a temporary instance of the original class that holds cast parameters. A module's calls to its own methods
are therefore not cast a second time.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mp_core.modules import calls
from mp_core.rules import Matcher, Path, Setting
from mp_core.scope import current_policy

# (module, method name, args, kwargs) -> result
Caller = Callable[[Any, str, tuple[Any, ...], Mapping[str, Any]], Any]


def original_class(module: Any) -> Any:
    return vars(type(module)).get("_mp_original", type(module))


def setting_of(module: Any) -> Any:
    """Returns the `Setting` that `with_policy` gave this module, or None."""
    return vars(type(module)).get("_mp_setting")


def public_methods(cls: type, base: type) -> Iterator[str]:
    """Yields `__call__` and the public methods of `cls` that the framework's `base` class doesn't have."""
    for name in dir(cls):
        if name == "__call__" or not (name.startswith("_") or hasattr(base, name)):
            member = inspect.getattr_static(cls, name)
            binds = callable(member) and hasattr(type(member), "__get__")
            if binds and not isinstance(member, staticmethod | classmethod):
                yield name


def derive(cls: type, members: Mapping[str, Any], **options: Any) -> type:
    """Creates a subclass with the same name as `cls`, so reprs and linen's automatic names don't change."""
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls)(cls.__name__, (cls,), {**namespace, "_mp_original": cls, **members}, **options)  # type: ignore[misc]


def derive_with_setting(
    cls: type,
    setting: Setting,
    methods: Iterator[str],
    caller: Caller,
    blank: Callable[[type, Setting], Any],
    **options: Any,
) -> type:
    """Creates a subclass whose `methods` are routed through `caller`.

    `blank(cls, setting)` must return an empty instance of that subclass. Pickle uses it to restore a module.
    """

    def forwarding(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name), updated=())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return caller(self, name, args, kwargs)

        return method

    # Pickle can't find the subclass by its name.
    def reduce(self: Any) -> tuple[Any, ...]:
        return blank, (cls, setting), dict(vars(self))

    members = {name: forwarding(name) for name in methods}
    return derive(cls, {**members, "_mp_setting": setting, "__reduce__": reduce}, **options)


def instance(cls: type, attributes: Mapping[str, Any]) -> Any:
    """Creates an instance of `cls` with these attributes, without running `__init__`."""
    module: Any = object.__new__(cls)
    vars(module).update(attributes)
    return module


def path_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def child_setting(
    matcher: Matcher, path: Path, module: Any, parent_path: Path, parent: Setting, keep_earlier: bool
) -> Setting:
    """Returns the setting of a module other than the root.

    A rule for the module itself comes first. Next, if `keep_earlier` is true, comes a policy that an earlier
    `with_policy` call gave it. Otherwise it inherits from the nearest container with a rule, or `parent`.
    """
    setting = parent
    for length in range(len(parent_path) + 1, len(path)):
        setting = matcher.match([path[:length]]) or setting
    earlier = setting_of(module) if keep_earlier else None
    return matcher.match([path], module) or (earlier if earlier and earlier.named else setting.inherited())


def storage_dtype(setting: Setting) -> Any:
    """Returns the parameter dtype, or None if the module uses the ambient policy and none is set yet."""
    policy = setting.policy or current_policy()
    return None if policy is None else policy.param_dtype


def stored(tree: Any, dtype: Any) -> Any:
    """Casts arrays and also `ShapeDtypeStruct`s, since checkpoints are restored into `eval_shape` models."""

    def convert(leaf: Any) -> Any:
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.update(dtype=dtype) if is_shape else calls.cast(leaf, dtype)

    return jax.tree.map(convert, tree)
