"""Policies for Equinox models."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mp_core import ops
from mp_core.modules import calls, subclasses
from mp_core.modules.calls import Carry, Role
from mp_core.modules.extras import needs_extra
from mp_core.policy import Policy, as_policy
from mp_core.rules import Matcher, Path, Setting, parse_rules

with needs_extra("equinox"):
    import equinox as eqx

__all__ = ["with_policy"]

M = TypeVar("M", bound=eqx.Module)

_OPAQUE = (eqx.Module, eqx.nn.State)
_CARRY = Carry(1, ("hidden",), None)


def with_policy(model: M, policy: Any = None, rules: Mapping[Any, Any] | None = None) -> M:
    """A copy of `model` that runs under `policy`, and whose modules named in `rules` run under theirs.

    `rules` maps classes, and paths such as `"blocks/*/down"`, to policies. With no `policy`, each call
    takes the ambient one. The copy has the same leaves at the same paths, so checkpoints load both ways.
    """
    if not isinstance(model, eqx.Module):
        raise TypeError(f"with_policy: model must be an equinox.Module, got {type(model).__name__}.")
    matcher = Matcher(parse_rules(rules, eqx.Module))
    keep_earlier = subclasses.setting_of(model) is None

    def rebuild(module: Any, path: Path, setting: Setting) -> Any:
        dtype = subclasses.storage_dtype(setting)

        def rebuild_child(keys: Any, child: Any) -> Any:
            if isinstance(child, eqx.nn.StateIndex | eqx.nn.State):
                return child
            if not isinstance(child, eqx.Module):
                return child if dtype is None else subclasses.stored(child, dtype)
            child_path = path + subclasses.path_of(keys)
            return rebuild(
                child, child_path, subclasses.settle(matcher, child_path, child, path, setting, keep_earlier)
            )

        rebuilt = jax.tree.map_with_path(rebuild_child, module, is_leaf=_is_child_of(module))
        cls = subclasses.original_class(module)
        return rebuilt if _is_plumbing(cls) else subclasses.instance(_subclass(cls, setting), vars(rebuilt))

    root = matcher.match([()], model) or Setting(None if policy is None else as_policy(policy))
    result: M = rebuild(model, (), root)
    matcher.check_all_used()
    return result


def _is_child_of(module: Any) -> Any:
    return lambda node: node is not module and isinstance(node, _OPAQUE)


def _is_plumbing(cls: type) -> bool:
    """`Shared`, `Partial`, `filter_vmap` and their like only hand on the modules that they hold."""
    return issubclass(cls, eqx.nn.Shared) or cls.__module__.startswith(("equinox._", "equinox.internal"))


@functools.cache
def _subclass(cls: type, setting: Setting) -> type:
    methods = (name for name in subclasses.public_methods(cls, eqx.Module) if name != "is_stateful")
    return subclasses.derive_with_setting(cls, setting, methods, _call, _blank)


def _blank(cls: type, setting: Setting) -> Any:
    return subclasses.instance(_subclass(cls, setting), {})


def _call(module: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    cls, policy = subclasses.original_class(module), subclasses.setting_of(module).resolve()
    function = getattr(cls, name)
    if function is eqx.nn.Linear.__call__:
        role, method = Role.STORED, functools.partial(_linear, module, policy)
    elif function is eqx.nn.RMSNorm.__call__:
        role, method = Role.FUSED_NORM, functools.partial(_rms_norm, module, policy)
    elif function in (eqx.nn.Conv.__call__, eqx.nn.ConvTranspose.__call__):
        own = {
            "weight": calls.cast(module.weight, policy.compute_dtype),
            "bias": calls.cast(module.bias, None),
        }
        role, method = Role.BIASED, subclasses.instance(cls, vars(module) | own)
    else:
        role = Role.NORM if calls.is_norm(module) or function is eqx.nn.PReLU.__call__ else Role.PLAIN
        role = Role.STORED if function is eqx.nn.Embedding.__call__ else role
        view = jax.tree.map(
            lambda node: calls.cast_parameters(node, policy, role, _OPAQUE),
            module,
            is_leaf=_is_child_of(module),
        )
        method = getattr(subclasses.instance(cls, vars(view)), name)
    is_cell = name == "__call__" and isinstance(module, eqx.nn.GRUCell | eqx.nn.LSTMCell)
    result = calls.call(method, args, kwargs, policy, role, _CARRY if is_cell else None, _OPAQUE)
    # A method that returns an edited copy of its module must start from the stored weights.
    if any(type(node) is cls for node in jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, _OPAQUE))):
        return function(module, *args, **kwargs)
    return result


def _linear(layer: Any, policy: Policy, x: Any, *, key: Any = None) -> jax.Array:
    if layer.in_features == "scalar":
        if jnp.shape(x) != ():
            raise ValueError(f"Linear: in_features is 'scalar', but x has shape {jnp.shape(x)}.")
        x = jnp.reshape(x, (1,))
    y = ops.matmul(layer.weight, calls.dense_input(x, policy), policy=policy)
    if layer.bias is not None:
        y = calls.add_bias(y, layer.bias)
    return jnp.squeeze(y) if layer.out_features == "scalar" else y


def _rms_norm(layer: Any, policy: Policy, x: Any, *state: Any, **kwargs: Any) -> Any:
    if x.shape != layer.shape or not calls.is_floating_array(x):
        return eqx.nn.RMSNorm.__call__(layer, calls.cast(x, None), *state, **kwargs)
    scale = layer.weight.reshape(-1) if layer.use_weight else None
    y = ops.rms_norm(x.reshape(-1), scale, eps=layer.eps, policy=policy).reshape(x.shape)
    if layer.use_bias:
        y = calls.add_bias(y, layer.bias)
    state = (kwargs["state"],) if "state" in kwargs else state
    return (y, *state) if state else y
