"""SmolLM2's loss on a paragraph: a plain f32 forward pass, the same under autocast, and with the fused ops.

    python docs/examples/smollm2.py [MODEL] [--backend triton]

MODEL is a name on the Hugging Face Hub, or a folder with config.json, tokenizer.json and model.safetensors.
Needs the `examples` extra. The model is a sharp test of f16: its residual stream is far too large to
square in f16, and a norm that tries gives a finite and wrong loss.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import mp_core as mp

PARAGRAPH = (
    "The lighthouse keeper climbed the stairs every evening before the sun went down. He cleaned the glass, "
    "filled the lamp with oil, and wrote the state of the sea in a small black book. On most nights no ship "
    "passed at all, but he lit the lamp just the same, because he could never know which night would matter."
)
TOLERANCES = {"c=f16": 0.01, "c=bf16": 0.05}


def load(model):
    def file(name):
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    config = json.loads(file("config.json").read_text())
    tensors = load_file(file("model.safetensors"))
    first = "model.layers.0."
    names = [name.removeprefix(first) for name in tensors if name.startswith(first)]
    # One array for each kind of weight, with the layers on its first axis and inputs before outputs.
    layers = {
        name.split(".")[-2]: np.stack(
            [tensors[f"model.layers.{i}.{name}"].T for i in range(config["num_hidden_layers"])]
        )
        for name in names
    }
    params = {"embed": tensors["model.embed_tokens.weight"], "norm": tensors["model.norm.weight"], **layers}
    params = {name: jnp.asarray(value.astype(np.float32)) for name, value in params.items()}
    return config, params, Tokenizer.from_file(str(file("tokenizer.json")))


def plain_rms_norm(x, scale, eps):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale


def rotate(x, theta):
    length, half = x.shape[-2], x.shape[-1] // 2
    frequencies = theta ** (-jnp.arange(half) / half)
    angles = jnp.arange(length, dtype=jnp.float32)[:, None] @ frequencies[None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def loss(params, tokens, config, matmul=jnp.matmul, rms_norm=plain_rms_norm):
    """A Llama forward pass, with no word about dtypes."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_width, length = config["hidden_size"] // heads, len(tokens) - 1
    norm = functools.partial(rms_norm, eps=config["rms_norm_eps"])

    def split_heads(x):
        x = x.reshape(length, -1, head_width).swapaxes(0, 1)
        return x if len(x) == heads else jnp.repeat(x, heads // kv_heads, axis=0)

    def block(x, w):
        h = norm(x, w["input_layernorm"])
        q, k, v = (split_heads(matmul(h, w[f"{name}_proj"])) for name in "qkv")
        q, k = rotate(q, config["rope_theta"]), rotate(k, config["rope_theta"])
        scores = matmul(q, k.swapaxes(1, 2)) / jnp.sqrt(head_width)
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        x += matmul(matmul(weights, v).swapaxes(0, 1).reshape(length, -1), w["o_proj"])
        h = norm(x, w["post_attention_layernorm"])
        hidden = jax.nn.silu(matmul(h, w["gate_proj"])) * matmul(h, w["up_proj"])
        return x + matmul(hidden, w["down_proj"]), None

    layers = {name: value for name, value in params.items() if name not in ("embed", "norm")}
    x, _ = jax.lax.scan(block, params["embed"][tokens[:-1]], layers)
    log_probs = jax.nn.log_softmax(matmul(norm(x, params["norm"]), params["embed"].T))
    return -jnp.take_along_axis(log_probs, tokens[1:, None], axis=1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--backend", choices=["triton", "mosaic_tpu"], default="triton", help="whose kernels to interpret"
    )
    args = parser.parse_args()

    config, params, tokenizer = load(args.model)
    tokens = np.array(tokenizer.encode(PARAGRAPH).ids)
    plain = functools.partial(loss, config=config)
    expected = float(jax.jit(plain)(params, tokens))
    print(f"{len(tokens)} tokens\n{'f32':38} {expected:.4f}")

    for policy, tolerance in TOLERANCES.items():
        runs = {f"{policy}, autocast": mp.autocast(plain, policy)}
        # TPU kernels have no f16.
        if (args.backend, policy) != ("mosaic_tpu", "c=f16"):
            # Naming the backend insists on its kernels. With f32 results, the code between them is f32.
            options = {"policy": f"{policy},o=f32", "backend": args.backend, "interpret": True}
            fused = {op.__name__: functools.partial(op, **options) for op in (mp.matmul, mp.rms_norm)}
            runs[f"{policy}, {args.backend} kernels"] = functools.partial(plain, **fused)
        for label, fn in runs.items():
            value = float(jax.jit(fn)(params, tokens))
            print(f"{label:38} {value:.4f}  ({value - expected:+.4f})", flush=True)
            assert abs(value - expected) < tolerance


if __name__ == "__main__":
    main()
