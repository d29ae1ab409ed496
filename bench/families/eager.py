"""The time of one call outside `jit` on tiny arrays, which is all overhead, beside each op's twin in jnp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.workload import PLAIN, TOLERANCES, Function, Workload, Workloads, shaped

ORDER = 80

_MATRIX, _ROW, _HEADS = shaped("f32", 16, 16), shaped("f32", 16), shaped("f32", 1, 16, 2, 8)
_DIMENSIONS = (((1,), (0,)), ((), ()))


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def _all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[:, None], 1).mean()


# For each op: its arguments, its options, and its twin.
_OPS: dict[str, tuple[tuple[Any, ...], dict[str, Any], Function]] = {
    "matmul": ((_MATRIX,) * 2, {}, jnp.matmul),
    "dot_general": (
        (_MATRIX,) * 2,
        {"dimension_numbers": _DIMENSIONS},
        lambda a, b: jax.lax.dot_general(a, b, _DIMENSIONS),
    ),
    "linear": ((_MATRIX, _MATRIX, _ROW), {}, lambda x, w, bias: x @ w + bias),
    "ragged_dot": (
        (_MATRIX, shaped("f32", 2, 16, 16), jax.ShapeDtypeStruct((2,), jnp.int32)),
        {},
        jax.lax.ragged_dot,
    ),
    "rms_norm": ((_MATRIX, _ROW), {}, _rms_norm),
    "add_rms_norm": (
        (_MATRIX, _MATRIX, _ROW),
        {},
        lambda x, y, scale: (_rms_norm(total := x + y, scale), total),
    ),
    "layer_norm": ((_MATRIX,), {}, lambda x: jax.nn.standardize(x, epsilon=1e-6)),
    "gated_mlp": ((_MATRIX,) * 4, {}, lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down),
    "linear_cross_entropy": (
        (_MATRIX, shaped("f32", 16, 256), jax.ShapeDtypeStruct((16,), jnp.int32)),
        {},
        _cross_entropy,
    ),
    "dot_product_attention": ((_HEADS,) * 3, {}, jax.nn.dot_product_attention),
    "all_finite": ((_MATRIX,), {}, _all_finite),
    "unscale_and_check": (
        (_MATRIX,),
        {"loss_scale": 8.0},
        lambda x: (unscaled := x / 8.0, _all_finite(unscaled)),
    ),
    "grad_stats": ((_MATRIX,), {}, lambda x: (_all_finite(x), jnp.linalg.norm(x), jnp.abs(x).max())),
}


def for_ops(platform: str, quick: bool) -> Workloads:
    return {f"eager-{name}": functools.partial(_workload, name) for name in (["matmul"] if quick else _OPS)}


def _workload(name: str) -> Workload:
    args, options, twin = _OPS[name]
    op = getattr(mp, name)

    def ours(*args: Any, backend: str, interpret: bool) -> Any:
        """The backend is always `auto` here. It is the default, so the op is called without it, as usual."""
        return op(*args, **options)

    # On an accelerator, f32 products are not exact by default.
    return Workload(
        args, ours, {PLAIN: twin}, tolerance=3 * TOLERANCES["bf16"], per_backend=False, is_eager=True
    )
