"""A Llama-style byte-level model that can be built from our fused ops or from plain jnp.

    config = Config(width=128, layers=2, heads=4, hidden=256)
    params = init_params(jax.random.key(0), config, "c=bf16")
    value = loss(fused_ops("c=bf16"), config, params, tokens)    # or plain_ops("c=bf16")

It runs on a mesh of Auto or Explicit axes, laid out by `param_specs` and `TOKENS_SPEC`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mp_core as mp

Params = dict[str, Any]

VOCABULARY = 256
DATA_AXIS, MODEL_AXIS = "data", "model"
TOKENS_SPEC = jax.P(DATA_AXIS, None)
# The shapes of a mid-sized model's parameters, for benchmarks that need only a pytree.
HUNDRED_LEAVES: list[tuple[int, ...]] = [(1024, 1024), (1024,), (1024, 4096), (4096,)] * 25
_NORM_EPS = 1e-6
_ROTARY_BASE = 10_000.0


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 128
    layers: int = 2
    heads: int = 4
    hidden: int = 256  # the feed-forward layer's width

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}.")
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width must be a multiple of twice the heads, since rotary embeddings rotate pairs; "
                f"got width {self.width} and {self.heads} heads."
            )


@dataclasses.dataclass(frozen=True)
class Ops:
    """What the model is built from. Each has the signature of the `mp` function of its name."""

    matmul: Callable[..., jax.Array]
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, jax.Array]]
    gated_mlp: Callable[..., jax.Array]
    linear_cross_entropy: Callable[..., jax.Array]
    dot_product_attention: Callable[..., jax.Array]


def fused_ops(policy: str | mp.Policy, backend: str | None = None, interpret: bool | None = None) -> Ops:
    """Our ops. They raise if a named `backend` can't run them. With None they follow `mp.use_backend`."""
    ops: tuple[Callable[..., Any], ...] = (
        mp.matmul,
        mp.rms_norm,
        mp.add_rms_norm,
        mp.gated_mlp,
        mp.linear_cross_entropy,
    )
    named = [functools.partial(op, policy=policy, backend=backend, interpret=interpret) for op in ops]
    # Attention has no Pallas kernel, so the only named backend that can run it is jnp.
    attention = functools.partial(
        mp.dot_product_attention, policy=policy, backend="jnp" if backend == "jnp" else None
    )
    return Ops(*named, attention)  # type: ignore[call-arg, misc]


def plain_ops(policy: str | mp.Policy) -> Ops:
    """The baseline: half-precision products, and norms and activations in f32, in jnp alone."""
    dtypes = mp.get_policy(policy)
    compute, output = dtypes.compute_dtype, dtypes.output_dtype

    # Asking for an f32 result and then rounding it would make both backward products f32 × f32, which
    # would be an unfairly slow baseline.
    def matmul(a: jax.Array, b: jax.Array, *, out_sharding: Any = None) -> jax.Array:
        return jnp.matmul(a.astype(compute), b.astype(compute), out_sharding=out_sharding).astype(output)

    def rms_norm(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
        x = x.astype(jnp.float32)
        inv_rms = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
        return (x * inv_rms * scale.astype(jnp.float32)).astype(output)

    def add_rms_norm(
        x: jax.Array, residual: jax.Array, scale: jax.Array, *, eps: float
    ) -> tuple[jax.Array, jax.Array]:
        total = x.astype(residual.dtype) + residual
        return rms_norm(total, scale, eps=eps), total

    def gated_mlp(x: jax.Array, w_gate: jax.Array, w_up: jax.Array, w_down: jax.Array) -> jax.Array:
        gate = jax.nn.silu(matmul(x, w_gate).astype(jnp.float32)).astype(output)
        return matmul(gate * matmul(x, w_up), w_down, out_sharding=_explicit_sharding(x))

    def linear_cross_entropy(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(matmul(x, w).astype(jnp.float32))
        return -jnp.mean(jnp.sum(log_probs * jax.nn.one_hot(labels, w.shape[1], dtype=jnp.float32), axis=-1))

    def dot_product_attention(
        query: jax.Array, key: jax.Array, value: jax.Array, *, is_causal: bool
    ) -> jax.Array:
        # Scaled before the product, which could otherwise overflow f16.
        scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key).astype(jnp.float32)
        if is_causal:
            scores = jnp.where(jnp.tri(query.shape[1], dtype=bool)[None, None], scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value)

    return Ops(matmul, rms_norm, add_rms_norm, gated_mlp, linear_cross_entropy, dot_product_attention)


def init_block(key: jax.Array, config: Config, policy: str | mp.Policy = "f32") -> Params:
    width, hidden = config.width, config.hidden
    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    weights = _dense_weights(key, shapes)
    norms = {name: jnp.ones(width, jnp.float32) for name in ("attention_norm", "mlp_norm")}
    return mp.get_policy(policy).cast_to_param(weights | norms)


def init_params(key: jax.Array, config: Config, policy: str | mp.Policy = "f32") -> Params:
    outer_key, *block_keys = jax.random.split(key, 1 + config.layers)
    outer = _dense_weights(
        outer_key, {"embed": (VOCABULARY, config.width), "head": (config.width, VOCABULARY)}
    )
    params = {
        # A one-hot input picks a single row, so each row should have the variance of a whole product.
        "embed": outer["embed"] * VOCABULARY**0.5,
        "blocks": [init_block(block_key, config) for block_key in block_keys],
        "final_norm": jnp.ones(config.width, jnp.float32),
        "head": outer["head"],
    }
    return mp.get_policy(policy).cast_to_param(params)


def block_specs() -> Params:
    """Megatron-style sharding: input projections are split by columns, and output projections by rows."""
    columns, rows, replicated = jax.P(None, MODEL_AXIS), jax.P(MODEL_AXIS, None), jax.P()
    weights = {"qkv": columns, "out": rows, "gate": columns, "up": columns, "down": rows}
    return weights | {"attention_norm": replicated, "mlp_norm": replicated}


def param_specs(config: Config) -> Params:
    blocks = [block_specs() for _ in range(config.layers)]
    return {"embed": jax.P(), "blocks": blocks, "final_norm": jax.P(), "head": jax.P()}


def block(
    ops: Ops, config: Config, params: Params, x: jax.Array, residual: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """One layer over `[batch, length, width]`, whose input is `x + residual`, or `x` in the first layer.

    It returns its output as such a pair too, which leaves the addition to be fused into the next norm.
    """
    if residual is None:
        normed, residual = ops.rms_norm(x, params["attention_norm"], eps=_NORM_EPS), x
    else:
        normed, residual = ops.add_rms_norm(x, residual, params["attention_norm"], eps=_NORM_EPS)
    stream_sharding = _explicit_sharding(residual)
    attended = _attention(ops, ops.matmul(normed, params["qkv"]), config.heads)
    x = ops.matmul(attended, params["out"], out_sharding=stream_sharding)

    normed, residual = ops.add_rms_norm(x, residual, params["mlp_norm"], eps=_NORM_EPS)
    return ops.gated_mlp(normed, params["gate"], params["up"], params["down"]), residual


def loss(ops: Ops, config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Mean cross-entropy of each next byte, in nats and f32. `tokens` is `[batch, length + 1]`."""
    one_hot = jax.nn.one_hot(tokens[:, :-1], VOCABULARY, dtype=jnp.float32)
    # A product rather than a gather: on a GPU a gather's gradient is summed with atomics, in an order that
    # differs from run to run.
    x, residual = ops.matmul(one_hot, params["embed"]), None
    for block_params in params["blocks"]:
        x, residual = block(ops, config, block_params, x, residual)
    normed, _ = ops.add_rms_norm(x, residual, params["final_norm"], eps=_NORM_EPS)
    return ops.linear_cross_entropy(normed, params["head"], tokens[:, 1:])


def _dense_weights(key: jax.Array, shapes: dict[str, tuple[int, int]]) -> Params:
    """Weights with a variance of 1 / rows, cut from one random array because each is slow to compile."""
    sizes = [rows * columns for rows, columns in shapes.values()]
    pieces = jnp.split(jax.random.normal(key, (sum(sizes),), jnp.float32), np.cumsum(sizes[:-1]))
    return {
        name: piece.reshape(shape) * shape[0] ** -0.5
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def _explicit_sharding(x: jax.Array) -> jax.NamedSharding | None:
    """Under Explicit axes, a product whose contraction is split needs an explicit `out_sharding`."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _attention(ops: Ops, qkv: jax.Array, heads: int) -> jax.Array:
    """Causal attention. The columns of `qkv` are grouped by head, so sharding never splits a head."""
    batch, length, _ = qkv.shape
    query, key, value = jnp.split(qkv.reshape(batch, length, heads, -1), 3, axis=-1)
    return ops.dot_product_attention(rotate(query), rotate(key), value, is_causal=True).reshape(
        batch, length, -1
    )


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions for `[batch, length, heads, features]`, in f32."""
    length, pairs = x.shape[1], x.shape[-1] // 2
    angles = np.outer(np.arange(length), _ROTARY_BASE ** (-np.arange(pairs) / pairs))[None, :, None]
    cos, sin = (wave(angles).astype(np.float32) for wave in (np.cos, np.sin))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)
