"""Applies mixed-precision policies to Equinox models."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from mp_core.extras import needs_extra
from mp_core.modules import arrays, calls, subclasses
from mp_core.policy import PolicyLike, as_policy
from mp_core.rules import Matcher, Path, Setting, parse_rules

with needs_extra("equinox"):
    import equinox as eqx

__all__ = ["with_policy"]

M = TypeVar("M", bound=eqx.Module)

_OPAQUE = (eqx.Module, eqx.nn.State)


def with_policy(
    model: M, policy: PolicyLike | None = None, rules: Mapping[Any, PolicyLike] | None = None
) -> M:
    """Returns a copy of an Equinox model that runs under a mixed-precision policy.

    The copy has the same leaves at the same paths, so the two models can load each other's checkpoints. Its
    calls run under `autocast`. Parameters are cast, so wrap the model before you create its optimizer state.

    Args:
        model: The model. It is not modified.
        policy: The policy of every module that no rule covers. None uses the ambient policy at each call.
        rules: A dict from module classes, or paths such as `"blocks/*/down"`, to policies. A rule also
            applies to the children of the modules that it matches.

    Returns:
        An instance of a subclass of `type(model)`.

    Raises:
        TypeError: If `model` is not an `equinox.Module`, or a rule's key is neither a class nor a string.
        ValueError: If a policy string is invalid or a rule matches no module. Calling the returned model
            raises it if `policy` is None and there is no ambient policy.

    Example:
        >>> import equinox as eqx
        >>> import jax
        >>> from mp_core.equinox import with_policy
        >>> plain = eqx.filter_eval_shape(eqx.nn.MLP, 4, 2, 8, depth=1, key=jax.random.key(0))
        >>> model = with_policy(plain, "bf16", {"layers/1": "f32"})
        >>> [layer.weight.dtype.name for layer in model.layers]
        ['bfloat16', 'float32']
    """
    if not isinstance(model, eqx.Module):
        raise TypeError(f"with_policy: model must be an equinox.Module, got {type(model).__name__}.")
    matcher = Matcher(parse_rules(rules, eqx.Module))
    keep_earlier = subclasses.setting_of(model) is None

    def rebuild(module: Any, path: Path, setting: Setting) -> Any:
        dtype = setting.param_dtype()

        def rebuild_child(keys: Any, child: Any) -> Any:
            if isinstance(child, eqx.nn.StateIndex | eqx.nn.State):
                return child
            if not isinstance(child, eqx.Module):
                return child if dtype is None else arrays.stored(child, dtype)
            below = path + subclasses.path_of(keys)
            own = subclasses.child_setting(matcher, below, child, len(path), setting, keep_earlier)
            return rebuild(child, below, own)

        rebuilt = jax.tree.map_with_path(rebuild_child, module, is_leaf=lambda x: _is_child(x, module))
        cls = subclasses.original_class(module)
        return rebuilt if _is_wrapper(cls) else subclasses.instance(_subclass(cls, setting), vars(rebuilt))

    root = matcher.match([()], model) or Setting(None if policy is None else as_policy(policy))
    result: M = rebuild(model, (), root)
    matcher.check_all_used()
    return result


def _is_child(node: Any, module: Any) -> bool:
    return node is not module and isinstance(node, _OPAQUE)


def _is_wrapper(cls: type) -> bool:
    """Returns whether `cls` only forwards to other modules, as `Shared`, `Partial` and `filter_vmap` do."""
    return issubclass(cls, eqx.nn.Shared) or cls.__module__.startswith(("equinox._", "equinox.internal"))


@functools.cache
def _subclass(cls: type, setting: Setting) -> type:
    methods = (name for name in subclasses.public_methods(cls, eqx.Module) if name != "is_stateful")
    call = functools.partial(subclasses.call, opaque=_OPAQUE, trace=_trace, copied=eqx.Module)
    return subclasses.derive_with_setting(cls, setting, methods, call, _blank)


def _blank(cls: type, setting: Setting) -> Any:
    """Creates an empty module for pickle to fill in. Pickles name this function, so it must not move."""
    return subclasses.instance(_subclass(cls, setting), {})


def _trace(run: Callable[..., Any], args: Any, kwargs: Any, module: Any) -> Any:
    def unused(x: Any) -> Any:
        # A `State` can be used only once, and the method may have to run again.
        return copy.copy(x) if isinstance(x, eqx.nn.State) else x

    inputs = [*map(unused, args)], {name: unused(x) for name, x in kwargs.items()}
    policy = subclasses.setting_of(module).resolve()
    return calls.under_autocast(lambda: run(*inputs, arrays.widened(module)), policy)
