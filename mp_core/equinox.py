"""Applies mixed-precision policies to Equinox models."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mp_core.modules import calls, dtype_fields, subclasses
from mp_core.modules.calls import Carry, Role
from mp_core.modules.extras import needs_extra
from mp_core.ops import norms, products
from mp_core.policy import Policy, PolicyLike, as_policy
from mp_core.rules import Matcher, Path, Setting, parse_rules

with needs_extra("equinox"):
    import equinox as eqx

__all__ = ["with_policy"]

M = TypeVar("M", bound=eqx.Module)

_OPAQUE = (eqx.Module, eqx.nn.State)
_CARRY = Carry(1, ("hidden",), None)
# These compute a long sum, in the forward or the backward pass, that would stop growing in half precision.
_SUMMING_CALLS = [
    cls.__call__ for cls in (eqx.nn.PReLU, eqx.nn.AvgPool1d, eqx.nn.AvgPool2d, eqx.nn.AvgPool3d)
]


def with_policy(
    model: M, policy: PolicyLike | None = None, rules: Mapping[Any, PolicyLike] | None = None
) -> M:
    """Returns a copy of an Equinox model that runs under a mixed-precision policy.

    The copy has the same leaves at the same paths, so the two models can load each other's checkpoints. Wrap
    the model before you create its optimizer state, because parameters are cast to the parameter dtype.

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
        dtype = subclasses.storage_dtype(setting)

        def rebuild_child(keys: Any, child: Any) -> Any:
            if isinstance(child, eqx.nn.StateIndex | eqx.nn.State):
                return child
            if not isinstance(child, eqx.Module):
                return child if dtype is None else subclasses.stored(child, dtype)
            child_path = path + subclasses.path_of(keys)
            return rebuild(
                child,
                child_path,
                subclasses.child_setting(matcher, child_path, child, path, setting, keep_earlier),
            )

        rebuilt = jax.tree.map_with_path(rebuild_child, module, is_leaf=_is_child_of(module))
        cls = subclasses.original_class(module)
        return rebuilt if _is_wrapper(cls) else subclasses.instance(_subclass(cls, setting), vars(rebuilt))

    root = matcher.match([()], model) or Setting(None if policy is None else as_policy(policy))
    result: M = rebuild(model, (), root)
    matcher.check_all_used()
    return result


def _is_child_of(module: Any) -> Any:
    return lambda node: node is not module and isinstance(node, _OPAQUE)


def _is_wrapper(cls: type) -> bool:
    """Returns whether `cls` only forwards to other modules, as `Shared`, `Partial` and `filter_vmap` do."""
    return issubclass(cls, eqx.nn.Shared) or cls.__module__.startswith(("equinox._", "equinox.internal"))


@functools.cache
def _subclass(cls: type, setting: Setting) -> type:
    methods = (name for name in subclasses.public_methods(cls, eqx.Module) if name != "is_stateful")
    return subclasses.derive_with_setting(cls, setting, methods, _call, _blank)


def _blank(cls: type, setting: Setting) -> Any:
    """Creates an empty module for pickle to fill in. Pickles name this function, so it must not move."""
    return subclasses.instance(_subclass(cls, setting), {})


def _call(module: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    cls, policy = subclasses.original_class(module), subclasses.setting_of(module).resolve()
    function = getattr(cls, name)
    method: Callable[..., Any]
    if function is eqx.nn.Linear.__call__:
        role, method = Role.STORED, functools.partial(_linear, module, policy)
    elif function in (eqx.nn.RMSNorm.__call__, eqx.nn.LayerNorm.__call__):
        role, method = Role.FUSED_NORM, functools.partial(_norm, function, module, policy)
    elif function in (eqx.nn.Conv.__call__, eqx.nn.ConvTranspose.__call__):
        own = {
            "weight": calls.cast(module.weight, policy.compute_dtype),
            "bias": calls.cast(module.bias, None),
        }
        role, method = Role.BIASED, subclasses.instance(cls, vars(module) | own)
    else:
        role = Role.NORM if calls.is_norm(module) or function in _SUMMING_CALLS else Role.PLAIN
        role = Role.STORED if function is eqx.nn.Embedding.__call__ else role
        view = jax.tree.map(
            lambda node: calls.cast_parameters(node, policy, role, _OPAQUE),
            module,
            is_leaf=_is_child_of(module),
        )
        fields = dtype_fields.overrides(module, policy, role)
        method = getattr(subclasses.instance(cls, vars(view) | fields), name)
        if function is eqx.nn.MultiheadAttention.__call__:
            method = calls.with_fused_attention(method, policy)
    is_cell = name == "__call__" and isinstance(module, eqx.nn.GRUCell | eqx.nn.LSTMCell)
    result = calls.call(method, args, kwargs, policy, role, _CARRY if is_cell else None, _OPAQUE)
    # If the method returned a modified copy of its module, that copy holds cast weights. Run the method again
    # on the stored weights.
    if any(type(node) is cls for node in jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, _OPAQUE))):
        return function(module, *args, **kwargs)
    return result


def _linear(layer: Any, policy: Policy, x: Any, *, key: Any = None) -> jax.Array:
    if layer.in_features == "scalar":
        if jnp.shape(x) != ():
            raise ValueError(f"Linear: in_features is 'scalar', but x has shape {jnp.shape(x)}.")
        x = jnp.reshape(x, (1,))
    y = products.matmul(layer.weight, calls.dense_input(x, policy), policy=policy)
    if layer.bias is not None:
        y = calls.add_bias(y, layer.bias)
    return jnp.squeeze(y) if layer.out_features == "scalar" else y


def _norm(function: Any, layer: Any, policy: Policy, x: Any, *state: Any, **kwargs: Any) -> Any:
    if x.shape != layer.shape or not calls.is_floating_array(x):
        return function(layer, calls.cast(x, None), *state, **kwargs)
    scale = layer.weight.reshape(-1) if layer.use_weight else None
    bias = layer.bias.reshape(-1) if layer.use_bias else None
    if function is eqx.nn.LayerNorm.__call__:
        y = norms.layer_norm(x.reshape(-1), scale, bias, eps=layer.eps, policy=policy)
    else:
        y = norms.rms_norm(x.reshape(-1), scale, eps=layer.eps, policy=policy)
        y = y if bias is None else calls.add_bias(y, bias)
    y = y.reshape(x.shape)
    state = (kwargs["state"],) if "state" in kwargs else state
    return (y, *state) if state else y
