"""Applies mixed-precision policies to Haiku functions."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from mp_core import compat
from mp_core.modules import calls, dtype_fields
from mp_core.modules.calls import Carry, Role
from mp_core.modules.extras import needs_extra
from mp_core.modules.session import Plan, Session, innermost_session
from mp_core.ops import norms, products
from mp_core.ops.attention import dot_product_attention
from mp_core.policy import Policy, PolicyLike, as_policy
from mp_core.rules import Path, Setting, parse_rules

with needs_extra("haiku"):
    import haiku as hk

__all__ = ["with_policy"]

P = ParamSpec("P")
R = TypeVar("R")

_CARRY = Carry(1, ("prev_state", "state"), 1)
_BIASED_CALLS = [cls.__call__ for cls in (hk.ConvND, hk.ConvNDTranspose, hk.DepthwiseConv2D)]
# These compute a long sum, in the forward or the backward pass, that would stop growing in half precision.
_SUMMING_CALLS = [hk.Bias.__call__, hk.AvgPool.__call__]


def with_policy(
    forward: Callable[P, R], policy: PolicyLike | None = None, rules: Mapping[Any, PolicyLike] | None = None
) -> Callable[P, R]:
    """Wraps a Haiku function so that its modules run under a mixed-precision policy.

    Apply it before `hk.transform`. Parameter names do not change, so the plain and the wrapped function can
    load each other's checkpoints.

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
        with (
            session.active(),
            hk.intercept_methods(session.intercept),
            hk.custom_creator(session.create),
            hk.custom_creator(session.create_state, params=False, state=True),
            hk.custom_getter(session.get),
        ):
            result = calls.call(forward, args, kwargs, session.setting(()).resolve())
        if hk.running_init():
            session.matcher.check_all_used()
        if len(matched) < len(plan.rules):
            stored = (tuple(name.split("/")) for name in hk.get_params())
            session.warn_of_unused_rules(matched, stored, ran_whole_model=True)
        return result

    return forward_with_policy


def _path_aliases(path: Path) -> list[Path]:
    """Returns the ways in which a rule may write a module's path.

    Haiku inserts "~" before a module created in `__init__`, and "~method" before one created in another
    method. A rule may leave those segments out.
    """
    if path and path[-1].startswith("~"):
        return []
    return [path, tuple(segment for segment in path if not segment.startswith("~"))]


class _HaikuSession(Session):
    """Applies the policies during one call, through Haiku's method interceptor, creator and getter hooks."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, _path_aliases)
        # Module names restart inside `hk.lift`, which `hk.layer_stack` uses. These prefixes restore them.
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
        # A fused op replaces the layer's body, which would bypass any interceptor installed after this one.
        if name == "__call__" and compat.is_innermost_haiku_interceptor(self.intercept):
            if type(module).__call__ is hk.Linear.__call__:
                role, method = Role.STORED, functools.partial(_linear, module, policy)
            elif type(module).__call__ is hk.RMSNorm.__call__ and _is_over_last_axis(module, *args, **kwargs):
                role, method = Role.FUSED_NORM, functools.partial(_rms_norm, module, policy)
            elif type(module).__call__ is hk.LayerNorm.__call__ and _is_over_last_axis(
                module, *args, **kwargs
            ):
                role, method = Role.FUSED_NORM, functools.partial(_layer_norm, module, policy)
        if name == "__call__" and type(module).__call__ is hk.MultiHeadAttention.__call__:
            can_fuse = compat.is_innermost_haiku_interceptor(self.intercept) and _is_plain_attention(
                module, *args, **kwargs
            )
            method = (
                functools.partial(_fused_attention, module, policy)
                if can_fuse
                else functools.partial(_attention, next_f)
            )
        if role is Role.BIASED and name == "__call__" and getattr(module, "mask", None) is not None:
            method = functools.partial(_masked_convolution, module, policy, next_f)
        carry = _CARRY if name == "__call__" and isinstance(module, hk.RNNCore) else None
        self._roles[id(module)] = role
        fields = dtype_fields.overrides(module, policy, role)
        with self.calling(id(module), setting), dtype_fields.overriding(module, fields):
            return calls.call(method, args, kwargs, policy, role, carry)

    def create(
        self, next_creator: Callable[..., Any], shape: Any, dtype: Any, init: Any, context: Any
    ) -> Any:
        if innermost_session() is not self or not jnp.issubdtype(dtype, jnp.floating):
            return next_creator(shape, dtype, init)

        # Sampling in f32 and then rounding gives the same weights as the plain model for the same seed.
        def init_then_round(shape: Sequence[int], dtype: Any) -> Any:
            return calls.cast(init(shape, dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32), dtype)

        return next_creator(shape, self._setting_of(context.module).resolve().param_dtype, init_then_round)

    def create_state(
        self, next_creator: Callable[..., Any], shape: Any, dtype: Any, init: Any, context: Any
    ) -> Any:
        # The dtype may come from an attribute that the policy overrode. Running statistics need f32.
        if innermost_session() is self and context.module and dtype_fields.declared(context.module):
            dtype = dtype_fields.widened(dtype)
        return next_creator(shape, dtype, init)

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
        self._prefixes[id(module)] = module, prefix  # The reference keeps the id from being reused.
        self._under_construction.append(module)
        try:
            result = init()
        finally:
            self._under_construction.pop()
        if hasattr(module, "module_name") and compat.haiku_lift_prefix(module) is None:
            self._register_module(module)
        return result

    def _register_module(self, module: Any) -> Path:
        _, prefix = self._prefixes.get(id(module), (module, ()))
        path = (*prefix, *module.module_name.split("/"))
        self.register(path, module)
        return path

    def _setting_of(self, module: Any) -> Setting:
        if module is None:
            return self.setting(None)
        # A constructor may already use its children, whose settings depend on its class.
        for parent in self._under_construction:
            if hasattr(parent, "module_name"):
                self._register_module(parent)
        return self.running(id(module)) or self.setting(self._register_module(module))


def _role(module: Any) -> Role:
    if isinstance(module, hk.ExponentialMovingAverage | hk.EMAParamsTree):
        return Role.STATISTIC
    method = inspect.getattr_static(module, "__call__", None)
    if calls.is_norm(module) or method in _SUMMING_CALLS:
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
    return products.linear(x, w, b, precision=precision, policy=policy)


def _is_over_last_axis(layer: Any, inputs: Any, scale: Any = None, offset: Any = None) -> bool:
    if scale is not None or offset is not None or not calls.is_floating_array(inputs) or inputs.ndim == 0:
        return False
    axes = range(inputs.ndim)
    chosen = [axes[spec] if isinstance(spec, slice) else spec for spec in (layer.axis, layer.param_axis)]
    return all(tuple(spec) in ((-1,), (inputs.ndim - 1,)) for spec in chosen)


def _rms_norm(layer: Any, policy: Policy, inputs: Any) -> jax.Array:
    scale = None
    if layer.create_scale:
        scale = hk.get_parameter("scale", inputs.shape[-1:], inputs.dtype, init=layer.scale_init)
    return norms.rms_norm(inputs, scale, eps=layer.eps, policy=policy)


def _layer_norm(layer: Any, policy: Policy, inputs: Any, scale: Any = None, offset: Any = None) -> jax.Array:
    if layer.create_scale:
        scale = hk.get_parameter("scale", inputs.shape[-1:], inputs.dtype, init=layer.scale_init)
    if layer.create_offset:
        offset = hk.get_parameter("offset", inputs.shape[-1:], inputs.dtype, init=layer.offset_init)
    return norms.layer_norm(inputs, scale, offset, eps=layer.eps, policy=policy)


def _masked_convolution(
    layer: Any, policy: Policy, convolve: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Casts the layer's mask for one call. An f32 mask would promote the kernel to f32, unlike the input."""
    mask, layer.mask = layer.mask, calls.cast(layer.mask, policy.compute_dtype)
    try:
        return convolve(*args, **kwargs)
    finally:
        layer.mask = mask


def _is_plain_attention(layer: Any, query: Any, key: Any, value: Any, mask: Any = None) -> bool:
    fits = jnp.shape(query)[:-2] == jnp.shape(key)[:-2] == jnp.shape(value)[:-2] and jnp.ndim(query) in (2, 3)
    has_full_rank = mask is None or jnp.ndim(mask) == jnp.ndim(query) + 1
    return fits and has_full_rank and layer.key_size == layer.value_size


def _fused_attention(layer: Any, policy: Policy, query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    given = {"query": query, "key": key, "value": value}
    q, k, v = (compat.haiku_attention_heads(layer, x, name) for name, x in given.items())
    y = dot_product_attention(q, k, v, mask=None if mask is None else jnp.asarray(mask, bool), policy=policy)
    options = {"w_init": layer.w_init, "with_bias": layer.with_bias, "b_init": layer.b_init}
    return hk.Linear(layer.model_size, **options)(jax.lax.collapse(y, y.ndim - 2))


def _attention(attend: Callable[..., Any], query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    if mask is not None and query.dtype == jnp.float16:
        # Haiku masks with -1e30, which is -inf in f16, so a row with nothing to attend to would be NaN.
        # Once unmasked, it attends to every position, as it does in f32, though not to all alike.
        mask = jnp.asarray(mask, bool)
        mask |= ~mask.any(axis=-1, keepdims=True)
    return attend(query, key, value, mask=mask)
