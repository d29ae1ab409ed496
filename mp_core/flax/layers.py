"""The hooks that send Flax's own layers through our ops. NNX and linen spell them almost alike."""

from typing import Any

import jax
import numpy as np
from jax import lax

from mp_core import ops
from mp_core.modules import calls
from mp_core.modules.calls import Carry
from mp_core.policy import Policy

CARRY = Carry(0, ("carry",), 0)


def is_builtin_with_dtype(module: Any) -> bool:
    """Whether `module.dtype` has Flax's meaning. In a user's own module it could have any."""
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
    """A layer that was given a product of its own, such as a quantised one, keeps it."""
    return layer.dot_general in (None, lax.dot_general) and getattr(layer, "dot_general_cls", None) is None


class DenseHooks:
    """A `promote_dtype` that leaves the kernel as stored, and the `dot_general` that goes with it."""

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
            return ops.linear(lhs, rhs, self._bias, precision=precision, policy=self._policy, **options)
        product = ops.dot_general(lhs, rhs, dimension_numbers, precision, policy=self._policy, **options)
        # The layer adds the bias next. In f32, the bias's gradient is summed in f32.
        return product if self._bias is None else calls.cast(product, None)


def promote_all_but_bias(
    policy: Policy, inputs: Any, kernel: Any, bias: Any, **_: Any
) -> tuple[Any, Any, Any]:
    inputs, kernel = calls.cast((calls.dense_input(inputs, policy), kernel), policy.compute_dtype)
    return inputs, kernel, calls.cast(bias, None)


def can_fuse_norm(layer: Any, x: Any, mask: Any = None) -> bool:
    """Whether this call of an RMSNorm is the one that `rms_norm` computes."""
    if mask is not None or layer.axis_name is not None or not calls.is_floating_array(x) or x.ndim == 0:
        return False
    chosen = (np.ravel(axes).tolist() for axes in (layer.reduction_axes, layer.feature_axes))
    return all(axes in ([-1], [x.ndim - 1]) for axes in chosen)


def rms_norm(layer: Any, policy: Policy, x: Any, scale: Any) -> jax.Array:
    return ops.rms_norm(x, scale, eps=layer.epsilon, policy=policy)
