"""Hugging Face's Flax models, unedited: the gradient under `autocast` against `dtype=bfloat16`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.workload import Function, Workload, Workloads, in_float32, under_use_backend

ORDER = 90
NEEDS = {"transformers": "transformers", "flax": "transformers", "optax": "transformers"}

LAYERS = 4
TOKENS = 8192
# For gradients that have passed through several layers of bf16.
_TOLERANCE = 0.1
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 256}
# For each model: its title, its class, its sequence length, and how its configuration differs from the
# default.
MODELS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "gpt2": ("GPT-2", "FlaxGPT2LMHeadModel", 1024, {}),
    "bert": ("BERT", "FlaxBertForMaskedLM", 512, {}),
    # The shape of TinyLlama. The default configuration is that of the 7B model.
    "llama": (
        "Llama",
        "FlaxLlamaForCausalLM",
        1024,
        {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4},
    ),
}


def build_model(name: str, dtype: Any, **sizes: int) -> Any:
    """Returns the model without weights. Its parameters are f32 whatever `dtype` it computes in."""
    import transformers

    _, class_name, _, options = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**{"num_hidden_layers": LAYERS} | options | sizes)
    return model_class(config, dtype=dtype, _do_init=False)


def loss_of(model: Any) -> Function:
    """Returns the model's loss: Optax's cross-entropy on f32 logits."""
    import optax

    def loss(params: Any, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model(tokens, attention_mask=mask, params=params).logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss


def gradient(name: str, tiny: bool = False) -> Workload:
    title, _, length, _ = MODELS[name]
    in_f32, in_bf16 = (
        build_model(name, dtype, **_TINY if tiny else {}) for dtype in (jnp.float32, jnp.bfloat16)
    )
    tokens = jax.ShapeDtypeStruct((2, 8) if tiny else (TOKENS // length, length), jnp.int32)
    return Workload(
        (in_f32.params_shape_tree, tokens, tokens, tokens),
        under_use_backend(jax.grad(mp.autocast(loss_of(in_f32), "c=bf16"))),
        {
            "dtype=bfloat16": jax.grad(loss_of(in_bf16)),
            "autocast, fuse=False": jax.grad(mp.autocast(loss_of(in_f32), "c=bf16", fuse=False)),
        },
        title=f"{title} gradient, {in_f32.config.num_hidden_layers} layers, autocast",
        reference=in_float32(jax.grad(loss_of(in_f32))),
        tolerance=_TOLERANCE,
        compared=_dense_gradients,
        adjust=_as_initialized,
        per_backend=False,
    )


def _as_initialized(params: Any, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> tuple[Any, ...]:
    def weight(path: Any, draw: jax.Array) -> jax.Array:
        return draw * 0.02 + (path[-1].key in ("scale", "weight"))

    return jax.tree.map_with_path(weight, params), tokens, jnp.ones_like(mask), labels


def _dense_gradients(grads: Any) -> jax.Array:
    """Returns the gradients of all dense layers' weights as one vector.

    The others can't be held to a relative error: that of a key's bias is zero, and with `dtype=bfloat16` that
    of an embedding is summed in bf16.
    """
    leaves = jax.tree.leaves_with_path(grads)
    return jnp.concatenate([leaf.ravel() for path, leaf in leaves if path[-1].key == "kernel"])


def for_compile() -> Workloads:
    return {f"hf-{name}": functools.partial(gradient, name) for name in MODELS}


def for_chip_timings(tiny: bool) -> Workloads:
    names = ["gpt2"] if tiny else MODELS
    return {f"hf_{name}-gradient-bf16": functools.partial(gradient, name, tiny) for name in names}
