"""Fused mixed-precision ops, policies and loss scaling for JAX: `import mp_core as mp`."""

from mp_core.casting import autocast
from mp_core.inspection import autotune, explain
from mp_core.loss_scale import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale, select_tree
from mp_core.ops import (
    add_rms_norm,
    all_finite,
    dot_general,
    grad_stats,
    linear,
    matmul,
    rms_norm,
    unscale_and_check,
)
from mp_core.policy import Policy, cast_to_full, cast_to_half, get_policy, half_dtype
from mp_core.scope import current_policy, set_global_policy, use_backend, use_policy
from mp_kernels.dispatch import UnsupportedError

__all__ = [
    "DynamicLossScale",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "StaticLossScale",
    "UnsupportedError",
    "add_rms_norm",
    "all_finite",
    "autocast",
    "autotune",
    "cast_to_full",
    "cast_to_half",
    "current_policy",
    "dot_general",
    "explain",
    "get_policy",
    "grad_stats",
    "half_dtype",
    "linear",
    "matmul",
    "rms_norm",
    "select_tree",
    "set_global_policy",
    "unscale_and_check",
    "use_backend",
    "use_policy",
]
