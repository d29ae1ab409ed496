"""A Llama-style byte-level model, written once over a set of four ops: ours, or the plain jnp they replace.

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
                f"width must be a multiple of twice the heads, since rotary angles turn pairs of features; "
                f"got width {self.width} and {self.heads} heads."
            )


@dataclasses.dataclass(frozen=True)
class Ops:
    """What the model is built from. Each has the signature of the `mp` function of its name."""

    matmul: Callable[..., jax.Array]
    linear: Callable[..., jax.Array]
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, jax.Array]]


def fused_ops(policy: str | mp.Policy, backend: str | None = None, interpret: bool | None = None) -> Ops:
    """Our ops. A backend named here insists; with None they follow `mp.use_backend`, else `auto`."""
    ops: tuple[Callable[..., Any], ...] = (mp.matmul, mp.linear, mp.rms_norm, mp.add_rms_norm)
    return Ops(*(functools.partial(op, policy=policy, backend=backend, interpret=interpret) for op in ops))


def plain_ops(policy: str | mp.Policy) -> Ops:
    """The baseline: half-precision products, and norms and activations in f32, in jnp alone."""
    dtypes = mp.get_policy(policy)
    compute, output = dtypes.compute_dtype, dtypes.output_dtype

    # Asking for an f32 result and narrowing it would make both backward products f32 × f32, which would
    # flatter our ops.
    def matmul(a: jax.Array, b: jax.Array, *, out_sharding: Any = None) -> jax.Array:
        return jnp.matmul(a.astype(compute), b.astype(compute), out_sharding=out_sharding).astype(output)

    def linear(x: jax.Array, w: jax.Array, *, activation: str) -> jax.Array:
        return getattr(jax.nn, activation)(matmul(x, w).astype(jnp.float32)).astype(output)

    def rms_norm(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
        x = x.astype(jnp.float32)
        inv_rms = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
        return (x * inv_rms * scale.astype(jnp.float32)).astype(output)

    def add_rms_norm(
        x: jax.Array, residual: jax.Array, scale: jax.Array, *, eps: float
    ) -> tuple[jax.Array, jax.Array]:
        total = x.astype(residual.dtype) + residual
        return rms_norm(total, scale, eps=eps), total

    return Ops(matmul, linear, rms_norm, add_rms_norm)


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
    """Megatron's split: by columns into attention and the feed-forward layer, and by rows out of them."""
    columns, rows, whole = jax.P(None, MODEL_AXIS), jax.P(MODEL_AXIS, None), jax.P()
    weights = {"qkv": columns, "out": rows, "gate": columns, "up": columns, "down": rows}
    return weights | {"attention_norm": whole, "mlp_norm": whole}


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
    attended = _attention(ops.matmul(normed, params["qkv"]), config.heads)
    x = ops.matmul(attended, params["out"], out_sharding=stream_sharding)

    normed, residual = ops.add_rms_norm(x, residual, params["mlp_norm"], eps=_NORM_EPS)
    gated = ops.linear(normed, params["gate"], activation="silu") * ops.matmul(normed, params["up"])
    return ops.matmul(gated, params["down"], out_sharding=stream_sharding), residual


def loss(ops: Ops, config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Mean cross-entropy of each next byte, in nats and f32. `tokens` is `[batch, length + 1]`."""
    one_hot = jax.nn.one_hot(tokens, VOCABULARY, dtype=jnp.float32)
    # A product rather than a gather: on a GPU a gather's gradient is summed with atomics, in an order that
    # differs from run to run.
    x, residual = ops.matmul(one_hot[:, :-1], params["embed"]), None
    for block_params in params["blocks"]:
        x, residual = block(ops, config, block_params, x, residual)
    normed, _ = ops.add_rms_norm(x, residual, params["final_norm"], eps=_NORM_EPS)
    log_probs = jax.nn.log_softmax(ops.matmul(normed, params["head"]).astype(jnp.float32))
    return -jnp.mean(jnp.sum(log_probs * one_hot[:, 1:], axis=-1))


def _dense_weights(key: jax.Array, shapes: dict[str, tuple[int, int]]) -> Params:
    """Each with a variance of 1 / rows. They are cut from one draw, because every draw is slow to compile."""
    sizes = [rows * columns for rows, columns in shapes.values()]
    pieces = jnp.split(jax.random.normal(key, (sum(sizes),), jnp.float32), np.cumsum(sizes[:-1]))
    return {
        name: piece.reshape(shape) * shape[0] ** -0.5
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def _explicit_sharding(x: jax.Array) -> jax.NamedSharding | None:
    """Under Explicit axes, a product whose contraction is split has to be told where its result goes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _attention(qkv: jax.Array, heads: int) -> jax.Array:
    """Causal attention. The columns of `qkv` go head by head, so a split of them keeps each head whole."""
    batch, length, _ = qkv.shape
    query, key, value = jnp.split(qkv.reshape(batch, length, heads, -1), 3, axis=-1)
    # Scaled before the product, which could otherwise overflow f16.
    query = _rotate(query, gain=query.shape[-1] ** -0.5)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, _rotate(key, gain=1.0)).astype(jnp.float32)
    causal = jnp.tri(length, dtype=bool)[None, None]
    weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(batch, length, -1)


def _rotate(x: jax.Array, gain: float) -> jax.Array:
    """Rotary positions for `[batch, length, heads, features]`, in f32."""
    length, pairs = x.shape[1], x.shape[-1] // 2
    angles = np.outer(np.arange(length), _ROTARY_BASE ** (-np.arange(pairs) / pairs))[None, :, None]
    cos, sin = ((gain * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)
