"""A policy as a subclass, for the frameworks whose modules are plain objects: NNX and Equinox.

The subclass adds no attribute, so checkpoint keys stay the same. Its methods run the original ones on a
view of the module: an instance of the original class with cast parameters. Calls that a module makes to
itself are therefore not cast a second time.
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
    """The Setting that `with_policy` gave this module, or None."""
    return vars(type(module)).get("_mp_setting")


def public_methods(cls: type, base: type) -> Iterator[str]:
    """`__call__` and the public methods of `cls` that the framework's `base` class doesn't have."""
    for name in dir(cls):
        if name == "__call__" or not (name.startswith("_") or hasattr(base, name)):
            member = inspect.getattr_static(cls, name)
            binds = callable(member) and hasattr(type(member), "__get__")
            if binds and not isinstance(member, staticmethod | classmethod):
                yield name


def derive(cls: type, members: Mapping[str, Any], **options: Any) -> type:
    """A subclass that goes by the name of `cls`, which linen's automatic names and every repr depend on."""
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
    """A subclass whose `methods` go through `caller`. `blank(cls, setting)` makes an empty instance of it."""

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
    module: Any = object.__new__(cls)
    vars(module).update(attributes)
    return module


def path_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def settle(
    matcher: Matcher, path: Path, module: Any, parent_path: Path, parent: Setting, keep_earlier: bool
) -> Setting:
    """The setting of a module below the root. The containers between it and its parent may have rules too."""
    setting = parent
    for length in range(len(parent_path) + 1, len(path)):
        setting = matcher.match([path[:length]]) or setting
    earlier = setting_of(module) if keep_earlier else None
    return matcher.match([path], module) or (earlier if earlier and earlier.named else setting.inherited())


def storage_dtype(setting: Setting) -> Any:
    """None if the policy is to be the ambient one and there is none yet."""
    policy = setting.policy or current_policy()
    return None if policy is None else policy.param_dtype


def stored(tree: Any, dtype: Any) -> Any:
    """Converts shapes as well as arrays: a model from `eval_shape` is what a checkpoint is restored into."""

    def convert(leaf: Any) -> Any:
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.update(dtype=dtype) if is_shape else calls.cast(leaf, dtype)

    return jax.tree.map(convert, tree)
