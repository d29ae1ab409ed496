"""`with_policy` for Flax linen: a subclass of the model that runs it under a method interceptor."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import freeze

from mp_core.flax import layers, linen_variables
from mp_core.modules import calls, dtype_fields, subclasses
from mp_core.modules.calls import Role
from mp_core.modules.dtype_fields import overriding
from mp_core.modules.session import Plan, Session, innermost_session
from mp_core.policy import Policy, PolicyLike
from mp_core.rules import Path, parse_rules

# Interceptors are not part of jit's cache key. This value is, so that a jitted function is traced again when
# the policy or the rules change.
_cache_key = jax.make_user_context(None)
_BIASED_CALLS = [cls.__call__ for cls in (nn.Conv, nn.ConvLocal, nn.ConvTranspose, nn.Einsum)]
_REWRITES_A_WEIGHT = ("_l2_normalize", "_spectral_normalize")


def with_policy(model: Any, policy: Policy | None, rules: Mapping[Any, PolicyLike] | None) -> Any:
    if model.scope is not None:
        raise ValueError(
            f"with_policy: this {type(model).__name__} is already bound. Wrap the model before init, apply "
            "or bind; to give one of its layers a policy, use a rule."
        )
    plan = Plan(policy, parse_rules(rules, nn.Module))
    return _build(subclasses.original_class(model), plan, _fields(model))


def _fields(model: Any) -> dict[str, Any]:
    return {
        f.name: getattr(model, f.name) for f in dataclasses.fields(model) if f.init and f.name != "parent"
    }


def _build(cls: type, plan: Plan, fields: Mapping[str, Any]) -> Any:
    """Creates the wrapped model. Pickles refer to this function, so keep its name, module and arguments."""
    return _subclass(cls, plan)(**fields, parent=None)


@functools.cache
def _subclass(cls: type, plan: Plan) -> type:
    # The rules that any call has matched. A later call may reuse a cached trace, and then sees no modules.
    matched: set[int] = set()

    def entry_point(name: str) -> Callable[..., Any]:
        original = getattr(cls, name)

        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_top_level = name in ("apply", "init_with_output")
            root_path = () if is_top_level or self.scope is None else self.path
            outer = innermost_session()
            if (
                not is_top_level
                and isinstance(outer, _Run)
                and (outer.plan, outer.root_path) == (plan, root_path)
            ):
                return original(self, *args, **kwargs)
            is_init = name == "init_with_output" or (
                name == "__call__" and self.scope is not None and self.is_initializing()
            )
            run = _Run(plan, root_path)
            # `init` checks that every rule matches a module. A cached trace would hide its modules from that
            # check, so `init` gets a cache key of its own.
            key = object() if is_init and plan.rules else plan
            with run.active(), _cache_key(key), nn.intercept_methods(run.intercept):
                result = original(self, *args, **kwargs)
            if is_init:
                run.matcher.check_all_used()
            if len(matched) < len(plan.rules) and (is_init or name in ("apply", "__call__")):
                run.warn_of_unused_rules(matched, *_what_ran(self, name, args, kwargs))
            return result

        # Flax has already wrapped the original. Wrapping this too would show interceptors each call twice.
        return nn.nowrap(method)

    # Overriding `apply` covers a `method=` that calls a submodule directly. The other methods cover a model
    # that is used through `bind`, or as a submodule of another model.
    names = ["apply", "init_with_output", "setup", *subclasses.public_methods(cls, nn.Module)]
    fields = {field.name for field in dataclasses.fields(cls)}
    members = {name: entry_point(name) for name in names if name not in fields}
    return subclasses.derive(
        cls, {**members, "__reduce__": nn.nowrap(lambda self: (_build, (cls, plan, _fields(self))))}
    )


def _what_ran(model: Any, name: str, args: Any, kwargs: Any) -> tuple[Iterator[Path], bool]:
    """Returns the module paths in this call's variables, and whether it ran the whole model."""
    if name != "apply":
        return linen_variables.module_paths({} if model.scope is None else model.variables), True
    method = kwargs.get("method") or "__call__"
    paths = linen_variables.module_paths(args[0] if args else kwargs["variables"])
    return paths, getattr(method, "__name__", method) == "__call__"


class _Run(Session):
    """One call of the wrapped model. Its interceptor applies the policies to every module method."""

    def __init__(self, plan: Plan, root_path: Path) -> None:
        super().__init__(plan)
        self.root_path = root_path

    def intercept(self, next_fun: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if innermost_session() is not self or module.scope is None:
            return next_fun(*args, **kwargs)
        # The key can't be the module's identity, because a lifted transform runs the method on a clone.
        key = (module.path, type(module))
        running = self.running(key)
        setting = running or self.setting(self._register(module))
        policy = setting.resolve()
        role, hooks, method = _prepare_call(module, policy, next_fun, args, kwargs, context)
        hooks["param"] = functools.partial(linen_variables.param, module, policy, role)
        hooks["variable"] = functools.partial(linen_variables.variable, module, policy)
        marking = _paths_in_scope_flags(module) if self.plan.rules else contextlib.nullcontext()
        with overriding(module, hooks), marking, self.calling(key, setting):
            if running and name != "setup":
                return method(*args, **kwargs)
            carry = layers.CARRY if name == "__call__" and isinstance(module, nn.RNNCellBase) else None
            return calls.call(method, args, kwargs, policy, role, carry)

    def _register(self, module: Any) -> Path | None:
        """Matches the rules to a module and its parents. Returns its path, or None outside the model."""
        if isinstance(module.parent, nn.Module) and module.parent.scope is not None:
            self._register(module.parent)
        depth = len(self.root_path)
        if module.path[:depth] != self.root_path:
            return None
        self.register(module.path[depth:], module)
        return module.path[depth:]


def _prepare_call(
    module: Any, policy: Policy, next_fun: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> tuple[Role, dict[str, Any], Callable[..., Any]]:
    """Returns how to cast this call, the attributes to override during it, and the method to run."""
    function = getattr(subclasses.original_class(module), context.method_name, None)
    # Our norm replaces the layer's body, which would skip any interceptor that runs after ours.
    is_innermost = next_fun is context.orig_method
    if function is nn.RMSNorm.__call__ and is_innermost and layers.can_fuse_norm(module, *args, **kwargs):
        return Role.FUSED_NORM, {}, functools.partial(_rms_norm, module, policy)
    if function is nn.LayerNorm.__call__ and is_innermost and layers.can_fuse_norm(module, *args, **kwargs):
        return Role.FUSED_NORM, {}, functools.partial(_layer_norm, module, policy)
    if isinstance(module, nn.MultiHeadDotProductAttention) and _has_default_attention(module):
        attention_fn = layers.fused_attention(module.attention_fn, policy)
        return Role.PLAIN, {"dtype": policy.compute_dtype, "attention_fn": attention_fn}, next_fun
    if isinstance(module, nn.Dense | nn.DenseGeneral) and layers.has_default_product(module):
        dense = layers.DenseHooks(policy, fuse_bias=function is nn.Dense.__call__)
        return Role.STORED, {"promote_dtype": dense.promote, "dot_general": dense.dot_general}, next_fun
    if function in _BIASED_CALLS and module.promote_dtype is nn.dtypes.promote_dtype:
        return (
            Role.BIASED,
            {"promote_dtype": functools.partial(layers.promote_all_but_bias, policy)},
            next_fun,
        )
    if isinstance(module, nn.WeightNorm | nn.SpectralNorm) and context.method_name in _REWRITES_A_WEIGHT:
        # During `init` the result replaces the stored weight, so it must keep that weight's dtype.
        dtype = args[-1].dtype if module.is_initializing() else None
        return Role.NORM, {"dtype": dtype}, next_fun
    if isinstance(module, nn.Embed):
        return (
            Role.STORED,
            {"dtype": None if function is nn.Embed.__call__ else policy.compute_dtype},
            next_fun,
        )
    role = Role.NORM if calls.is_norm(module) or function is nn.PReLU.__call__ else Role.PLAIN
    if not layers.is_builtin_with_dtype(module):
        return role, dtype_fields.overrides(module, policy, role), next_fun
    return role, {"dtype": None if role is Role.NORM else policy.compute_dtype}, next_fun


def _has_default_attention(module: Any) -> bool:
    has_own_products = module.qk_attn_weights_einsum_cls or module.attn_weights_value_einsum_cls
    return module.attention_fn is nn.dot_product_attention and not has_own_products


def _paths_in_scope_flags(module: Any) -> contextlib.AbstractContextManager[None]:
    """Puts each child's path in its scope's flags.

    `nn.jit` traces identical layers only once, whatever their names, but a rule may give one of them another
    policy. The scope's flags are part of its cache key, so this makes it trace each layer separately.
    """

    def marked(scope: Any) -> Any:
        scope.flags = freeze({**scope.flags, "mp_path": "/".join(scope.path)})
        return scope

    for child in _bound_modules(_fields(module)):
        marked(child.scope)
    push = module.scope.push
    return overriding(module.scope, {"push": lambda *args, **kwargs: marked(push(*args, **kwargs))})


def _bound_modules(value: Any) -> Iterator[Any]:
    # `jax.tree.leaves` would fail on some fields, such as a dict whose keys can't be sorted.
    if isinstance(value, nn.Module) and value.scope is not None:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bound_modules(item)


def _norm_parameter(layer: Any, name: str, x: Any) -> Any:
    if not getattr(layer, f"use_{name}"):
        return None
    return layer.param(name, getattr(layer, f"{name}_init"), x.shape[-1:], layer.param_dtype)


def _rms_norm(layer: Any, policy: Policy, x: Any, *, mask: None = None) -> jax.Array:
    return layers.rms_norm(layer, policy, x, _norm_parameter(layer, "scale", x))


def _layer_norm(layer: Any, policy: Policy, x: Any, *, mask: None = None) -> jax.Array:
    return layers.layer_norm(
        layer, policy, x, *(_norm_parameter(layer, name, x) for name in ("scale", "bias"))
    )
