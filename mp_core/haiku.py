"""Policies for Haiku functions."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mp_core import compat, ops
from mp_core.modules import calls
from mp_core.modules.calls import Carry, Role
from mp_core.modules.extras import needs_extra
from mp_core.modules.session import Plan, Session, innermost_session
from mp_core.policy import Policy, as_policy
from mp_core.rules import Path, Setting, parse_rules

with needs_extra("haiku"):
    import haiku as hk

__all__ = ["with_policy"]

_CARRY = Carry(1, ("prev_state", "state"), 1)
_BIASED_CALLS = [cls.__call__ for cls in (hk.ConvND, hk.ConvNDTranspose, hk.DepthwiseConv2D)]


def with_policy(
    forward: Callable[..., Any], policy: Any = None, rules: Mapping[Any, Any] | None = None
) -> Callable[..., Any]:
    """`forward` under `policy`, and the modules named in `rules` under theirs. Goes before `hk.transform`.

    `rules` maps classes, and module names such as `"block_*/down"`, to policies. With no `policy`, each call
    takes the ambient one. Parameter names stay the same, so checkpoints load both ways.
    """
    if not callable(forward):
        raise TypeError(
            f"with_policy: forward must be a function, got {type(forward).__name__}. Apply with_policy "
            "first, as in hk.transform(with_policy(forward, 'c=bf16'))."
        )
    plan = Plan(None if policy is None else as_policy(policy), parse_rules(rules, hk.Module))

    @functools.wraps(forward, updated=())
    def forward_with_policy(*args: Any, **kwargs: Any) -> Any:
        run = _Run(plan)
        with (
            run.active(),
            hk.intercept_methods(run.intercept),
            hk.custom_creator(run.create),
            hk.custom_getter(run.get),
        ):
            result = calls.call(forward, args, kwargs, run.setting(()).resolve())
        if hk.running_init():
            run.matcher.check_all_used()
        return result

    return forward_with_policy


def _spellings(path: Path) -> list[Path]:
    """Rules may leave out the "~" that Haiku puts before a module made in `__init__`, and "~method"."""
    if path and path[-1].startswith("~"):
        return []
    return [path, tuple(segment for segment in path if not segment.startswith("~"))]


class _Run(Session):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, _spellings)
        # Inside `hk.lift` (so in `hk.layer_stack`) names start afresh; we put the lift's name back in front.
        self._lifts: dict[int, Path] = {}
        self._prefixes: dict[int, tuple[Any, Path]] = {}
        self._roles: dict[int, Role] = {}
        self._under_construction: list[Any] = []

    def intercept(self, next_f: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if innermost_session() is not self or name == "initial_state" or self.running(id(module)):
            return next_f(*args, **kwargs)
        if name == "__init__":
            return self._construct(module, functools.partial(next_f, *args, **kwargs))
        if (prefix := compat.haiku_lift_prefix(module)) is not None:
            self._lifts[compat.haiku_frames()[-1]] = tuple(filter(None, prefix.split("/")))
            return next_f(*args, **kwargs)

        setting = self._setting_of(module)
        policy = setting.resolve()
        role, method = _role(module), next_f
        # Our ops replace the layer's body, which would cut off any interceptor that comes after ours.
        if name == "__call__" and compat.is_innermost_haiku_interceptor(self.intercept):
            if type(module).__call__ is hk.Linear.__call__:
                role, method = Role.STORED, functools.partial(_linear, module, policy)
            elif type(module).__call__ is hk.RMSNorm.__call__ and _is_over_last_axis(module, *args, **kwargs):
                role, method = Role.FUSED_NORM, functools.partial(_rms_norm, module, policy)
        if name == "__call__" and type(module).__call__ is hk.MultiHeadAttention.__call__:
            method = functools.partial(_attention, next_f)
        if role is Role.BIASED and name == "__call__" and getattr(module, "mask", None) is not None:
            method = functools.partial(_masked_convolution, module, policy, next_f)
        carry = _CARRY if name == "__call__" and isinstance(module, hk.RNNCore) else None
        self._roles[id(module)] = role
        with self.calling(id(module), setting):
            return calls.call(method, args, kwargs, policy, role, carry)

    def create(
        self, next_creator: Callable[..., Any], shape: Any, dtype: Any, init: Any, context: Any
    ) -> Any:
        if innermost_session() is not self or not jnp.issubdtype(dtype, jnp.floating):
            return next_creator(shape, dtype, init)

        # Drawn in f32 and then rounded, a seed gives the weights that it gives the plain model.
        def init_then_round(shape: Sequence[int], dtype: Any) -> Any:
            return calls.cast(init(shape, dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32), dtype)

        return next_creator(shape, self._setting_of(context.module).resolve().param_dtype, init_then_round)

    def get(self, next_getter: Callable[..., Any], value: Any, context: Any) -> Any:
        value, module = next_getter(value), context.module
        if innermost_session() is not self:
            return value
        role = self._roles[id(module)] if self.running(id(module)) else _role(module)
        if role is Role.BIASED:
            role = Role.NORM if context.full_name.endswith("/b") else Role.PLAIN
        return calls.cast_parameters(value, self._setting_of(module).resolve(), role)

    def _construct(self, module: Any, init: Callable[[], Any]) -> Any:
        prefix = sum((self._lifts.get(frame, ()) for frame in compat.haiku_frames()[:-1]), ())
        self._prefixes[id(module)] = module, prefix  # Holding the module keeps its id its own.
        self._under_construction.append(module)
        try:
            result = init()
        finally:
            self._under_construction.pop()
        if hasattr(module, "module_name") and compat.haiku_lift_prefix(module) is None:
            self._meet(module)
        return result

    def _meet(self, module: Any) -> Path:
        _, prefix = self._prefixes.get(id(module), (module, ()))
        path = (*prefix, *module.module_name.split("/"))
        self.meet(path, module)
        return path

    def _setting_of(self, module: Any) -> Setting:
        if module is None:
            return self.setting(None)
        # A constructor may already use its children, whose settings depend on its class.
        for parent in self._under_construction:
            if hasattr(parent, "module_name"):
                self._meet(parent)
        return self.running(id(module)) or self.setting(self._meet(module))


def _role(module: Any) -> Role:
    if isinstance(module, hk.ExponentialMovingAverage | hk.EMAParamsTree):
        return Role.STATISTIC
    method = inspect.getattr_static(module, "__call__", None)
    if calls.is_norm(module) or method is hk.Bias.__call__:
        return Role.NORM
    if method in _BIASED_CALLS:
        return Role.BIASED
    return Role.STORED if type(module) is hk.Embed else Role.PLAIN


def _linear(layer: Any, policy: Policy, inputs: Any, *, precision: Any = None) -> jax.Array:
    x = calls.dense_input(inputs, policy)
    if x.ndim == 0:
        raise ValueError(f"{layer.module_name}: the input of a Linear must have an axis, got a scalar.")
    layer.input_size = x.shape[-1]
    # hk.Linear's documented default.
    w_init = layer.w_init or hk.initializers.TruncatedNormal(stddev=1 / math.sqrt(layer.input_size))
    w = hk.get_parameter("w", [layer.input_size, layer.output_size], x.dtype, init=w_init)
    b = hk.get_parameter("b", [layer.output_size], x.dtype, init=layer.b_init) if layer.with_bias else None
    return ops.linear(x, w, b, precision=precision, policy=policy)


def _is_over_last_axis(layer: Any, inputs: Any) -> bool:
    if not calls.is_floating_array(inputs) or inputs.ndim == 0:
        return False
    axes = range(inputs.ndim)
    chosen = [axes[spec] if isinstance(spec, slice) else spec for spec in (layer.axis, layer.param_axis)]
    return all(tuple(spec) in ((-1,), (inputs.ndim - 1,)) for spec in chosen)


def _rms_norm(layer: Any, policy: Policy, inputs: Any) -> jax.Array:
    scale = None
    if layer.create_scale:
        scale = hk.get_parameter("scale", inputs.shape[-1:], inputs.dtype, init=layer.scale_init)
    return ops.rms_norm(inputs, scale, eps=layer.eps, policy=policy)


def _masked_convolution(
    layer: Any, policy: Policy, convolve: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Haiku multiplies the kernel by the mask, and an f32 mask would leave it wider than the input."""
    mask, layer.mask = layer.mask, calls.cast(layer.mask, policy.compute_dtype)
    try:
        return convolve(*args, **kwargs)
    finally:
        layer.mask = mask


def _attention(attend: Callable[..., Any], query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    if mask is not None and query.dtype == jnp.float16:
        # Haiku masks with -1e30, which is -inf in f16, so a row with nothing to attend to would be NaN.
        # In f32 such a row attends to everything.
        mask = jnp.asarray(mask, bool)
        mask |= ~mask.any(axis=-1, keepdims=True)
    return attend(query, key, value, mask=mask)
