"""Hooks that make Flax's built-in layers call this library's ops. NNX and linen share them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from mp_core.modules import calls
from mp_core.modules.calls import Carry
from mp_core.ops import norms, products
from mp_core.policy import Policy

CARRY = Carry(0, ("carry",), 0)


def is_builtin_with_dtype(module: Any) -> bool:
    """True for a built-in layer with a `dtype`, where None means that the inputs' dtype is used."""
    packages = ("flax.nnx.nn.", "flax.linen.")
    is_layer = any(
        cls.__module__.startswith(packages)
        and cls.__module__ != "flax.linen.module"
        and "__call__" in vars(cls)
        for cls in type(module).__mro__
        if cls.__name__ != "RNNCellBase"
    )
    return is_layer and "dtype" in vars(module)


def has_default_product(layer: Any) -> bool:
    """False if the layer has a custom `dot_general`, such as a quantised one, which must be kept."""
    return layer.dot_general in (None, lax.dot_general) and getattr(layer, "dot_general_cls", None) is None


class DenseHooks:
    """A dense layer's `promote_dtype` and `dot_general`. The kernel reaches our op in its stored dtype."""

    def __init__(self, policy: Policy, fuse_bias: bool = False) -> None:
        self._policy = policy
        self._fuse_bias = fuse_bias
        self._bias = None

    def promote(self, inputs: Any, kernel: Any, bias: Any, **_: Any) -> tuple[Any, Any, Any]:
        self._bias = bias
        inputs = calls.dense_input(inputs, self._policy)
        return inputs, kernel, None if self._fuse_bias else calls.cast(bias, None)

    def dot_general(
        self, lhs: Any, rhs: Any, dimension_numbers: Any, precision: Any = None, **options: Any
    ) -> Any:
        if self._fuse_bias:
            return products.linear(lhs, rhs, self._bias, precision=precision, policy=self._policy, **options)
        product = products.dot_general(lhs, rhs, dimension_numbers, precision, policy=self._policy, **options)
        # The layer adds the bias next. Adding it in f32 makes its gradient a sum in f32.
        return product if self._bias is None else calls.cast(product, None)


def promote_all_but_bias(
    policy: Policy, inputs: Any, kernel: Any, bias: Any, **_: Any
) -> tuple[Any, Any, Any]:
    inputs, kernel = calls.cast((calls.dense_input(inputs, policy), kernel), policy.compute_dtype)
    return inputs, kernel, calls.cast(bias, None)


def can_fuse_norm(layer: Any, x: Any, mask: Any = None) -> bool:
    """True if this call of an RMSNorm or LayerNorm layer computes the same function as our op."""
    if mask is not None or layer.axis_name is not None or not calls.is_floating_array(x) or x.ndim == 0:
        return False
    chosen = (np.ravel(axes).tolist() for axes in (layer.reduction_axes, layer.feature_axes))
    return all(axes in ([-1], [x.ndim - 1]) for axes in chosen)


def rms_norm(layer: Any, policy: Policy, x: Any, scale: Any) -> jax.Array:
    return norms.rms_norm(x, scale, eps=layer.epsilon, policy=policy)


def layer_norm(layer: Any, policy: Policy, x: Any, scale: Any, bias: Any) -> jax.Array:
    return norms.layer_norm(x, scale, bias, eps=layer.epsilon, policy=policy)


def fused_attention(attention_fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """Wraps Flax's attention function. It keeps the signature, from which linen picks the arguments."""

    @functools.wraps(attention_fn)
    def attend(*args: Any, **kwargs: Any) -> Any:
        # With a module, attention sows its weights, and `autocast` can't write a new variable back.
        sows = kwargs.get("module") is not None
        return (attention_fn if sows else calls.with_fused_attention(attention_fn, policy))(*args, **kwargs)

    return attend
