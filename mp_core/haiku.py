"""Applies mixed-precision policies to Haiku functions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp

from mp_core import compat
from mp_core.casting import marks
from mp_core.casting.table import widest
from mp_core.extras import needs_extra
from mp_core.modules import arrays, calls
from mp_core.modules.session import Plan, Session, innermost
from mp_core.policy import PolicyLike, as_policy
from mp_core.rules import Matcher, Path, Setting, parse_rules

with needs_extra("haiku"):
    import haiku as hk

__all__ = ["with_policy"]

P = ParamSpec("P")
R = TypeVar("R")


def with_policy(
    forward: Callable[P, R], policy: PolicyLike | None = None, rules: Mapping[Any, PolicyLike] | None = None
) -> Callable[P, R]:
    """Wraps a Haiku function so that its modules run under a mixed-precision policy.

    Apply it before `hk.transform`. The function runs under `autocast`. Parameter names do not change, so the
    plain and the wrapped function can load each other's checkpoints.

    Args:
        forward: A function that builds and calls Haiku modules.
        policy: The policy of every module that no rule covers. None uses the ambient policy at each call.
        rules: A dict from module classes, or module names such as `"block_*/down"`, to policies. A rule also
            applies to the children of the modules that it matches.

    Returns:
        A function with the same signature as `forward`.

    Raises:
        TypeError: If `forward` is not callable, or a rule's key is neither a class nor a string.
        ValueError: If a policy string is invalid. The returned function raises it during `init` if a rule
            matches no module, and at any call if `policy` is None and there is no ambient policy.

    Warns:
        UserWarning: From the returned function during `apply`, if a rule matches no module.

    Example:
        >>> import haiku as hk
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from mp_core.haiku import with_policy
        >>> forward = with_policy(lambda x: hk.nets.MLP([8, 2])(x), "bf16", {"mlp/linear_1": "f32"})
        >>> params = jax.eval_shape(hk.transform(forward).init, jax.random.key(0), jnp.ones((1, 4)))
        >>> {name: layer["w"].dtype.name for name, layer in params.items()}
        {'mlp/~/linear_0': 'bfloat16', 'mlp/~/linear_1': 'float32'}
    """
    if not callable(forward):
        raise TypeError(
            f"with_policy: forward must be a function, got {type(forward).__name__}. Apply with_policy "
            "first, as in hk.transform(with_policy(forward, 'c=bf16'))."
        )
    plan = Plan(None if policy is None else as_policy(policy), parse_rules(rules, hk.Module))
    matched: set[int] = set()

    @functools.wraps(forward, updated=())
    def forward_with_policy(*args: Any, **kwargs: Any) -> Any:
        session = _HaikuSession(plan)
        setting = session.setting(())

        def enter(run: Callable[..., Any], *inputs: Any) -> Any:
            trace = functools.partial(calls.under_autocast, policy=setting.resolve())
            return run(*inputs) if marks.is_tracing() else compat.with_haiku_state(trace, run, *inputs)

        with (
            session.active(),
            hk.intercept_methods(session.intercept),
            hk.custom_creator(session.create),
            hk.custom_getter(lambda next_getter, value, _: arrays.widened(next_getter(value))),
        ):
            result = calls.call(forward, args, kwargs, setting, session, enter=enter)
        if hk.running_init():
            session.matcher.check_all_used()
        if len(matched) < len(plan.rules):
            stored = (tuple(name.split("/")) for name in hk.get_params())
            session.matcher.warn_of_unused(matched, stored, ran_whole_model=True)
        return result

    return forward_with_policy


def _path_aliases(path: Path) -> list[Path]:
    """Returns the ways in which a rule may write a module's path.

    Haiku inserts "~" before a module created in `__init__`, and "~method" before one created in another
    method. A rule may leave those segments out.
    """
    short = tuple(segment for segment in path if not segment.startswith("~"))
    return [] if path and path[-1].startswith("~") else [path, short]


class _HaikuSession(Session):
    """Applies the policies during one call, through Haiku's method interceptor, creator and getter hooks."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, Matcher(plan.rules, _path_aliases))
        # Module names restart inside `hk.lift`, which `hk.layer_stack` uses. These prefixes restore them.
        self._lifts: dict[int, Path] = {}
        self._prefixes: dict[int, Path] = {}
        self._under_construction: list[Any] = []

    def intercept(self, next_f: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if innermost.get() is not self or name == "initial_state" or self.running(id(module)):
            return next_f(*args, **kwargs)
        if name == "__init__":
            return self._construct(module, functools.partial(next_f, *args, **kwargs))
        if (prefix := compat.haiku_lift_prefix(module)) is not None:
            self._lifts[compat.haiku_frames()[-1]] = tuple(filter(None, prefix.split("/")))
            return next_f(*args, **kwargs)
        return calls.call(next_f, args, kwargs, self._setting_of(module), id(module))

    def create(self, next_creator: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
        if innermost.get() is not self or not jnp.issubdtype(dtype, jnp.floating):
            return next_creator(shape, dtype, init)

        def init_then_round(shape: Sequence[int], dtype: Any) -> Any:
            return calls.initialized(lambda: init(shape, widest(map(jnp.dtype, (dtype, "float32")))), dtype)

        return next_creator(shape, self._setting_of(context.module).resolve().param_dtype, init_then_round)

    def _construct(self, module: Any, init: Callable[[], Any]) -> Any:
        # If an id is reused, the new module's entry replaces the old one.
        self._prefixes[id(module)] = sum((self._lifts.get(x, ()) for x in compat.haiku_frames()[:-1]), ())
        self._under_construction.append(module)
        try:
            result = init()
        finally:
            self._under_construction.pop()
        if hasattr(module, "module_name") and compat.haiku_lift_prefix(module) is None:
            self._register_module(module)
        return result

    def _register_module(self, module: Any) -> Path:
        path = (*self._prefixes.get(id(module), ()), *module.module_name.split("/"))
        self.matcher.at(path, module)
        return path

    def _setting_of(self, module: Any) -> Setting:
        if module is None:
            return self.setting(None)
        # A constructor may already use its children, whose settings depend on its class.
        for parent in self._under_construction:
            if hasattr(parent, "module_name"):
                self._register_module(parent)
        return self.running(id(module)) or self.setting(self._register_module(module))
