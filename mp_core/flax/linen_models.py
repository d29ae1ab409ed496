"""`with_policy` for Flax linen: a subclass of the model that runs it under a method interceptor."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax.core import freeze, lift

from mp_core.casting import marks
from mp_core.flax import linen_variables
from mp_core.modules import calls, session, subclasses
from mp_core.modules.session import Plan, Session
from mp_core.policy import Policy, PolicyLike
from mp_core.rules import Matcher, Path, parse_rules

# Interceptors are not part of jit's cache key. This value is, so that a jitted function is traced again when
# the policy or the rules change.
_cache_key = jax.make_user_context(None)


def with_policy(model: Any, policy: Policy | None, rules: Mapping[Any, PolicyLike] | None) -> Any:
    if model.scope is not None:
        raise ValueError(
            f"with_policy: this {type(model).__name__} is already bound. Wrap the model before init, apply "
            "or bind; to give one of its layers a policy, use a rule."
        )
    plan = Plan(policy, parse_rules(rules, nn.Module))
    return _build(subclasses.original_class(model), plan, _fields(model))


def _fields(model: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(model) if field.init and field.name != "parent")
    return {name: getattr(model, name) for name in names}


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
            outer, run = session.innermost.get(), _Run(plan, root_path)
            if not is_top_level and isinstance(outer, _Run) and outer.identity == run.identity:
                return original(self, *args, **kwargs)
            is_bound_call = name == "__call__" and self.scope is not None
            is_init = name == "init_with_output" or (is_bound_call and self.is_initializing())
            policy = run.setting(()).resolve()
            # `init` checks that every rule matches a module. A cached trace would hide its modules from that
            # check, so `init` gets a cache key of its own.
            key = object() if is_init and plan.rules else plan
            with run.active(), _cache_key(key), nn.intercept_methods(run.intercept):
                if is_top_level or self.scope is None or marks.is_tracing():
                    result = calls.under_autocast(lambda: original(self, *args, **kwargs), policy)
                else:
                    result = nn.transforms.lift_transform(_lifted, original, policy)(self, *args, **kwargs)
            if name == "init_with_output":
                result = result[0], linen_variables.in_created_dtypes(result[1], run.created)
            if is_init:
                run.matcher.check_all_used()
            if is_init or name in ("apply", "__call__"):
                run.matcher.warn_of_unused(matched, *_what_ran(self, name, args, kwargs))
            return result

        # Flax has already wrapped the original. Wrapping this too would show interceptors each call twice.
        return nn.nowrap(method)

    # Overriding `apply` covers a `method=` that calls a submodule directly. The other methods cover a model
    # that is used through `bind`, or as a submodule of another model.
    names = ["apply", "init_with_output", *subclasses.public_methods(cls, nn.Module)]
    fields = {field.name for field in dataclasses.fields(cls)}
    members = {name: entry_point(name) for name in names if name not in fields}
    members["__reduce__"] = nn.nowrap(lambda self: (_build, (cls, plan, _fields(self))))
    return subclasses.derive(cls, members)


def _lifted(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """Runs a bound module's method under autocast, as `nn.remat` does under `jax.checkpoint`."""

    def inner(scopes_of: Any, repack: Any, variables: Any, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        def body() -> Any:
            scopes = scopes_of(variables, rngs)
            return fn(scopes, *args, **kwargs), repack(scopes)

        return calls.under_autocast(body, policy)

    return lift.pack(inner, (True,), (True,), (True,), name="with_policy", enable_kwargs=True)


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
        super().__init__(plan, Matcher(plan.rules))
        self.root_path, self.identity = root_path, (plan, root_path)
        self.created: dict[Path, Any] = {}  # the dtype of each new parameter

    def intercept(self, next_fun: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if session.innermost.get() is not self or module.scope is None:
            return next_fun(*args, **kwargs)
        # The key can't be the module's identity, because a lifted transform runs the method on a clone.
        key = (module.path, type(module))
        running = self.running(key)
        setting = running or self.setting(self._register(module))
        # A bound module and its scope belong to one `apply`, so their methods can be replaced for good.
        linen_variables.apply_policy(module, setting.resolve(), self.created)
        if self.plan.rules:
            _put_paths_in_scope_flags(module)
        return next_fun(*args, **kwargs) if running else calls.call(next_fun, args, kwargs, setting, key)

    def _register(self, module: Any) -> Path | None:
        """Matches the rules to a module and its parents. Returns its path, or None outside the model."""
        if isinstance(module.parent, nn.Module) and module.parent.scope is not None:
            self._register(module.parent)
        depth = len(self.root_path)
        if module.path[:depth] != self.root_path:
            return None
        self.matcher.at(module.path[depth:], module)
        return module.path[depth:]


def _put_paths_in_scope_flags(module: Any) -> None:
    """Puts each child's path in its scope's flags.

    `nn.jit` traces identical layers only once, whatever their names, but a rule may give one of them another
    policy. The scope's flags are part of its cache key, so this makes it trace each layer separately.
    """

    def marked(scope: Any) -> Any:
        scope.flags = freeze({**scope.flags, "mp_path": "/".join(scope.path)})
        return scope

    def mark_bound_modules(value: Any) -> None:
        # `jax.tree.leaves` would fail on some fields, such as a dict whose keys can't be sorted.
        if isinstance(value, nn.Module) and value.scope is not None:
            marked(value.scope)
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                mark_bound_modules(item)

    mark_bound_modules(_fields(module))
    push, scope = type(module.scope).push, weakref.ref(module.scope)
    module.scope.push = lambda *args, **kwargs: marked(push(scope(), *args, **kwargs))
