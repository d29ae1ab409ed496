"""Attaches a policy to an NNX or Equinox module by replacing its class with a generated subclass.

The subclass adds no instance attribute, so checkpoint keys stay the same.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from mp_core import compat
from mp_core.modules import arrays, calls
from mp_core.rules import Matcher, Path, Setting
from mp_core.scope import use_policy

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class _HoldsWeights(Exception):
    """A traced method has returned something that must refer to the stored weights, and not to tracers."""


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
    cls: type, setting: Setting, methods: Iterator[str], caller: Any, blank: Any, **options: Any
) -> type:
    """Creates a subclass whose `methods` are routed through `caller(module, name, args, kwargs)`.

    `blank(cls, setting)` must return an empty instance of that subclass. Pickle uses it to restore a module.
    """

    def forwarding(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name), updated=())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return caller(self, name, args, kwargs)

        return method

    members: dict[str, Any] = {name: forwarding(name) for name in methods}
    # Pickle can't find the subclass by its name.
    members["__reduce__"] = lambda self: (blank, (cls, setting), dict(vars(self)))
    return derive(cls, {**members, "_mp_setting": setting}, **options)


def instance(cls: type, attributes: Mapping[str, Any]) -> Any:
    """Creates an instance of `cls` with these attributes, without running `__init__`."""
    module: Any = object.__new__(cls)
    vars(module).update(attributes)
    return module


def path_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def child_setting(
    rules: Matcher, path: Path, module: Any, depth: int, parent: Setting, keep: bool
) -> Setting:
    """Returns the setting of a module whose parent's path has the length `depth`.

    A rule for it comes first. Next, with `keep`, comes the policy of an earlier `with_policy` call.
    """
    earlier, inherited = setting_of(module), rules.above(path, depth) or parent.inherited()
    return rules.at(path, module) or (earlier if keep and earlier and earlier.named else inherited)


def call(
    module: Any, name: str, args: Any, kwargs: Any, opaque: arrays.Opaque, trace: Any, copied: Any = ()
) -> Any:
    """Calls the original class's method under the module's policy.

    `trace(run, args, kwargs, module)` must call `run` under autocast, with the module's weights widened.
    `copied` is the type of modules that `trace` cannot map back to the originals.
    """
    method, outer, setting = getattr(original_class(module), name), calls.caller.get(), setting_of(module)
    # A transformation runs a module's method on a copy, so the identity can't tell a module's own calls.
    key = type(module), name
    if outer is not None and isinstance(outer.key, tuple) and outer.key[0] is key[0] and outer.key != key:
        return method(module, *args, **kwargs)

    def checked(run: Callable[..., Any], *inputs: Any) -> Any:
        for x in jax.tree.leaves(y := run(*inputs), lambda x: isinstance(x, Iterator) or bool(setting_of(x))):
            if isinstance(x, (Iterator, copied)) or (callable(x) and not isinstance(x, (type, *opaque))):
                raise _HoldsWeights
        return y

    def enter(run: Callable[..., Any], *inputs: Any) -> Any:
        if outer is not None:
            return run(*inputs, module)
        with contextlib.suppress(_HoldsWeights, *(_NEEDS_VALUES if compat.is_eager() else ())):
            return trace(functools.partial(checked, run), *inputs, module)
        # It reads its results, as a generation loop does, or returns a closure. Its calls are traced alone.
        with use_policy(setting.resolve()):
            return method(module, *args, **kwargs)

    return calls.call(method, args, kwargs, setting, key, opaque, enter)
