"""`with_policy` for Flax linen: a subclass of the model that runs it under a method interceptor."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import freeze

from mp_core.flax import layers
from mp_core.modules import calls, subclasses
from mp_core.modules.calls import Role
from mp_core.modules.session import Plan, Session, innermost_session
from mp_core.policy import Policy
from mp_core.rules import Path, parse_rules

# jit knows nothing of interceptors, and a function traced under other rules must be traced again.
_cache_key = jax.make_user_context(None)
_BIASED_CALLS = [cls.__call__ for cls in (nn.Conv, nn.ConvLocal, nn.ConvTranspose, nn.Einsum)]
_REWRITES_A_WEIGHT = ("_l2_normalize", "_spectral_normalize")


def with_policy(model: Any, policy: Policy | None, rules: Mapping[Any, Any] | None) -> Any:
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
    return _subclass(cls, plan)(**fields, parent=None)


@functools.cache
def _subclass(cls: type, plan: Plan) -> type:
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
            # At init nothing may come from a cache, or the rules would miss the modules in it.
            key = object() if is_init and plan.rules else plan
            with run.active(), _cache_key(key), nn.intercept_methods(run.intercept):
                result = original(self, *args, **kwargs)
            if is_init:
                run.matcher.check_all_used()
            return result

        # The original is wrapped already, and interceptors must not see each call twice.
        return nn.nowrap(method)

    # `apply` covers a `method=` that starts at a child; the others cover `bind` and being a child.
    names = ["apply", "init_with_output", "setup", *subclasses.public_methods(cls, nn.Module)]
    fields = {field.name for field in dataclasses.fields(cls)}
    members = {name: entry_point(name) for name in names if name not in fields}
    return subclasses.derive(
        cls, {**members, "__reduce__": nn.nowrap(lambda self: (_build, (cls, plan, _fields(self))))}
    )


class _Run(Session):
    def __init__(self, plan: Plan, root_path: Path) -> None:
        super().__init__(plan)
        self.root_path = root_path

    def intercept(self, next_fun: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if innermost_session() is not self or module.scope is None:
            return next_fun(*args, **kwargs)
        # Not the module's identity: a lifted transform runs its method on a clone.
        key = (module.path, type(module))
        running = self.running(key)
        setting = running or self.setting(self._meet(module))
        policy = setting.resolve()
        role, hooks, method = _treatment(module, policy, next_fun, args, kwargs, context)
        hooks["param"] = functools.partial(_param, module, policy, role)
        marking = _marking_children(module) if self.plan.rules else contextlib.nullcontext()
        with _overriding(module, hooks), marking, self.calling(key, setting):
            if running and name != "setup":
                return method(*args, **kwargs)
            carry = layers.CARRY if name == "__call__" and isinstance(module, nn.RNNCellBase) else None
            return calls.call(method, args, kwargs, policy, role, carry)

    def _meet(self, module: Any) -> Path | None:
        """The module's path from our root; None for one that was handed in from outside."""
        if isinstance(module.parent, nn.Module) and module.parent.scope is not None:
            self._meet(module.parent)
        depth = len(self.root_path)
        if module.path[:depth] != self.root_path:
            return None
        self.meet(module.path[depth:], module)
        return module.path[depth:]


def _treatment(
    module: Any, policy: Policy, next_fun: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> tuple[Role, dict[str, Any], Callable[..., Any]]:
    """The role of this call, the attributes to override during it, and the method to run."""
    function = getattr(subclasses.original_class(module), context.method_name, None)
    # Our norm replaces the layer's body, which would cut off any interceptor that comes after ours.
    is_innermost = next_fun is context.orig_method
    if function is nn.RMSNorm.__call__ and is_innermost and layers.can_fuse_norm(module, *args, **kwargs):
        return Role.FUSED_NORM, {}, functools.partial(_rms_norm, module, policy)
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
        # At init, what this returns is stored in the weight's place.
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
        return role, {}, next_fun
    return role, {"dtype": None if role is Role.NORM else policy.compute_dtype}, next_fun


@contextlib.contextmanager
def _overriding(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """A bound module and its scope belong to one `apply`, so nobody else sees this."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _marking_children(module: Any) -> contextlib.AbstractContextManager[None]:
    """Puts each child's path in its scope's flags.

    `nn.jit` traces like layers once, whatever their names, but a rule may set one of them apart. Its cache
    does go by the flags.
    """

    def marked(scope: Any) -> Any:
        scope.flags = freeze({**scope.flags, "mp_path": "/".join(scope.path)})
        return scope

    for child in _bound_modules(_fields(module)):
        marked(child.scope)
    push = module.scope.push
    return _overriding(module.scope, {"push": lambda *args, **kwargs: marked(push(*args, **kwargs))})


def _bound_modules(value: Any) -> Iterator[Any]:
    # Not jax.tree.leaves: a field may hold anything, such as a dict whose keys can't be sorted.
    if isinstance(value, nn.Module) and value.scope is not None:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bound_modules(item)


def _param(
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

    return calls.cast_parameters(
        type(module).param(module, name, init_in_param_dtype, *args, **kwargs), policy, role
    )


def _rms_norm(layer: Any, policy: Policy, x: Any, *, mask: None = None) -> jax.Array:
    scale = (
        layer.param("scale", layer.scale_init, x.shape[-1:], layer.param_dtype) if layer.use_scale else None
    )
    return layers.rms_norm(layer, policy, x, scale)
