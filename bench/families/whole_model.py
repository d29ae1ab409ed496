"""Whole training steps with AdamW: a GPT-2 and a model shaped like Llama 3.2 1B.

All variants have f32 weights and bf16 activations. The rivals are plain JAX with cuDNN's attention where
there is a GPU, and the same with each layer and the loss under `jax.checkpoint`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import model
from bench.workload import Function, Workload, Workloads, in_float32, shaped, under_use_backend

ORDER = 45
NEEDS = {"optax": "train"}

_LEARNING_RATE = 1e-4
# For gradients that have passed through many layers of bf16.
_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Shape:
    """A Llama has RMSNorm, rotary positions and a gated MLP. A GPT-2 has LayerNorm, biases and a GELU."""

    is_llama: bool
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    batch: int
    length: int


GPT2 = Shape(False, 12, 768, 12, 12, 3072, 50257, 8, 1024)
LLAMA = Shape(True, 16, 2048, 32, 8, 8192, 128256, 4, 2048)


def for_compile() -> Workloads:
    return {"gpt2-step": functools.partial(step, GPT2), "llama-step": functools.partial(step, LLAMA)}


def for_ops(platform: str, quick: bool) -> Workloads:
    small = {
        "layers": 2,
        "width": 128,
        "heads": 4,
        "hidden": 512,
        "vocabulary": 4096,
        "batch": 2,
        "length": 256,
    }
    if platform != "cpu":
        return _named(GPT2, dataclasses.replace(LLAMA, layers=4) if quick else LLAMA)
    return _named(*(_resized(shape, **small) for shape in (GPT2, LLAMA)))


def for_chip_timings(tiny: bool) -> Workloads:
    if tiny:
        return _named(
            _resized(LLAMA, layers=1, width=32, heads=2, hidden=32, vocabulary=256, batch=2, length=8)
        )
    # Four layers keep compiling within the time that `bench chip` has.
    return _named(*(dataclasses.replace(shape, layers=4) for shape in (GPT2, LLAMA)))


def _resized(shape: Shape, **sizes: Any) -> Shape:
    return dataclasses.replace(shape, key_heads=sizes["heads"] // (2 if shape.is_llama else 1), **sizes)


def _named(*shapes: Shape) -> Workloads:
    def name(shape: Shape) -> str:
        return f"{'llama' if shape.is_llama else 'gpt2'}_step-bf16-width{shape.width}-{shape.layers}-layers"

    return {name(shape): functools.partial(step, shape) for shape in shapes}


def step(shape: Shape) -> Workload:
    import optax

    optimizer = optax.adamw(_LEARNING_RATE)

    def training_step(loss: Function, params: Any, state: Any, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def adjust(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, ...]:
        def weight(path: Any, draw: jax.Array) -> jax.Array:
            return draw * 0.02 + ("scale" in path[-1].key)

        return jax.tree.map_with_path(weight, params), jax.tree.map(jnp.zeros_like, state), tokens

    def with_layers(layers: "_Plain") -> Function:
        return functools.partial(training_step, functools.partial(_loss, layers, shape))

    params = _parameters(shape)
    weights = sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.ndim == 2)
    return Workload(
        (
            params,
            jax.eval_shape(optimizer.init, params),
            jax.ShapeDtypeStruct((shape.batch, shape.length + 1), jnp.int32),
        ),
        under_use_backend(mp.use_policy("c=bf16")(with_layers(_Fused()))),
        {
            "plain bf16": with_layers(_Plain()),
            "plain bf16, checkpointed": with_layers(_Plain(checkpointed=True)),
        },
        title=f"{'Llama' if shape.is_llama else 'GPT-2'} step, {shape.layers} layers",
        reference=in_float32(with_layers(_Plain(jnp.float32, checkpointed=True))),
        tolerance=_TOLERANCE,
        compared=_loss_and_gradients,
        flops=6 * weights * shape.batch * shape.length,
        adjust=adjust,
        donated=2,
        vocabulary=shape.vocabulary,
        whole_model=True,
        per_backend=False,
    )


def _loss_and_gradients(results: Any) -> Any:
    """After a step from zero, Adam's first moment is a multiple of the gradient.

    The keys' bias is left out, because its exact gradient is zero and so has no relative error.
    """
    _, state, loss = results
    leaves = jax.tree.leaves_with_path(state[0].mu)
    return loss, [leaf for path, leaf in leaves if not jax.tree_util.keystr(path).endswith("['k']['bias']")]


def _parameters(shape: Shape) -> model.Params:
    width, hidden, key_width = shape.width, shape.hidden, shape.width // shape.heads * shape.key_heads

    def dense(rows: int, columns: int) -> model.Params:
        return {"w": shaped("f32", rows, columns)} | (
            {} if shape.is_llama else {"bias": shaped("f32", columns)}
        )

    norm = {name: shaped("f32", width) for name in (("scale",) if shape.is_llama else ("scale", "bias"))}
    layer = {"q": dense(width, width), "k": dense(width, key_width), "v": dense(width, key_width)}
    layer |= {"out": dense(width, width), "up": dense(width, hidden), "down": dense(hidden, width)}
    layer |= {"attention_norm": norm, "mlp_norm": norm} | (
        {"gate": dense(width, hidden)} if shape.is_llama else {}
    )
    params = {"embed": shaped("f32", shape.vocabulary, width), "layers": [layer] * shape.layers, "norm": norm}
    return params | ({} if shape.is_llama else {"positions": shaped("f32", shape.length, width)})


@dataclasses.dataclass(frozen=True)
class _Plain:
    """The layers as Flax computes them when it is given a `dtype`."""

    dtype: Any = jnp.bfloat16
    checkpointed: bool = False

    def dense(self, x: jax.Array, params: Any, activation: Any = None) -> jax.Array:
        y = x @ params["w"].astype(self.dtype)
        y = y + params["bias"].astype(self.dtype) if "bias" in params else y
        return y if activation is None else getattr(jax.nn, activation)(y)

    def norm(self, x: jax.Array, params: Any) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x - x.mean(-1, keepdims=True) if "bias" in params else x
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params["scale"]
        return (y + params["bias"] if "bias" in params else y).astype(self.dtype)

    def add_and_norm(self, x: jax.Array, residual: jax.Array, params: Any) -> tuple[jax.Array, jax.Array]:
        return self.norm(x + residual, params), x + residual

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        target = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
        has_cudnn = target.platform == "gpu" and self.dtype != jnp.float32
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn" if has_cudnn else "xla"
        )

    def gated_mlp(self, h: jax.Array, params: Any) -> jax.Array:
        return self.dense(self.dense(h, params["gate"], "silu") * self.dense(h, params["up"]), params["down"])

    def loss(self, x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
        import optax

        logits = (x @ table.astype(self.dtype).T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class _Fused(_Plain):
    """The same layers from this library's ops."""

    def dense(self, x: jax.Array, params: Any, activation: Any = None) -> jax.Array:
        return mp.linear(x, **params, activation=activation)

    def norm(self, x: jax.Array, params: Any) -> jax.Array:
        return mp.layer_norm(x, **params) if "bias" in params else mp.rms_norm(x, **params)

    def add_and_norm(self, x: jax.Array, residual: jax.Array, params: Any) -> tuple[jax.Array, jax.Array]:
        if "bias" in params:
            return super().add_and_norm(x, residual, params)
        return mp.add_rms_norm(x, residual, **params)

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return mp.dot_product_attention(query, key, value, is_causal=True)

    def gated_mlp(self, h: jax.Array, params: Any) -> jax.Array:
        return mp.gated_mlp(h, *(params[name]["w"] for name in ("gate", "up", "down")))

    def loss(self, x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
        return mp.linear_cross_entropy(x, table, labels, vocab_axis=0)


def _loss(layers: _Plain, shape: Shape, params: model.Params, tokens: jax.Array) -> jax.Array:
    def layer(x: jax.Array, params: model.Params) -> jax.Array:
        h = layers.norm(x, params["attention_norm"])
        q, k, v = (
            layers.dense(h, params[name]).reshape(*x.shape[:2], -1, shape.width // shape.heads)
            for name in "qkv"
        )
        if shape.is_llama:
            q, k = model.rotate(q), model.rotate(k)
        attended = layers.dense(layers.attention(q, k, v).reshape(x.shape), params["out"])
        h, x = layers.add_and_norm(attended, x, params["mlp_norm"])
        if shape.is_llama:
            return x + layers.gated_mlp(h, params)
        return x + layers.dense(layers.dense(h, params["up"], "gelu"), params["down"])

    wrapped: Function = jax.checkpoint if layers.checkpointed else lambda function: function
    x = params["embed"][tokens[:, :-1]]
    x = (x if shape.is_llama else x + params["positions"]).astype(layers.dtype)
    for own in params["layers"]:
        x = wrapped(layer)(x, own)
    return wrapped(layers.loss)(layers.norm(x, params["norm"]), params["embed"], tokens[:, 1:])
