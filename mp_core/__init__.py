"""Fused mixed-precision ops, policies and loss scaling for JAX: `import mp_core as mp`."""

from mp_core.casting import autocast
from mp_core.inspection.audit import audit
from mp_core.inspection.autotune import autotune
from mp_core.inspection.explain import explain
from mp_core.loss_scale import DynamicLossScale, LossScale, NoOpLossScale, StaticLossScale, select_tree
from mp_core.ops.attention import dot_product_attention
from mp_core.ops.experts import ragged_dot
from mp_core.ops.gradients import all_finite, grad_stats, unscale_and_check
from mp_core.ops.losses import linear_cross_entropy
from mp_core.ops.mlp import gated_mlp
from mp_core.ops.norms import add_rms_norm, layer_norm, rms_norm
from mp_core.ops.products import dot_general, linear, matmul
from mp_core.policy import Policy, cast_to_full, cast_to_half, get_policy, half_dtype
from mp_core.scope import current_policy, set_global_policy, use_backend, use_policy
from mp_kernels.core.errors import UnsupportedError

__version__ = "0.3.0"

__all__ = [
    "DynamicLossScale",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "StaticLossScale",
    "UnsupportedError",
    "add_rms_norm",
    "all_finite",
    "audit",
    "autocast",
    "autotune",
    "cast_to_full",
    "cast_to_half",
    "current_policy",
    "dot_general",
    "dot_product_attention",
    "explain",
    "gated_mlp",
    "get_policy",
    "grad_stats",
    "half_dtype",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "ragged_dot",
    "rms_norm",
    "select_tree",
    "set_global_policy",
    "unscale_and_check",
    "use_backend",
    "use_policy",
]
