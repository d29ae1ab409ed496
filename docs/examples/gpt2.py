"""Hugging Face's Flax GPT-2, unedited: its gradient's error under autocast and in bf16, and its audit.

    python docs/examples/gpt2.py [MODEL]

MODEL is a name on the Hugging Face Hub, or a folder with the same files. It needs the `examples` and
`transformers` extras.
"""

import argparse

import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import load_file
from smollm2 import PARAGRAPH, gradient_errors, model_file
from tokenizers import Tokenizer
from transformers import FlaxGPT2LMHeadModel, GPT2Config

import mp_core as mp


def load_params(path):
    """Reads PyTorch's weights into Flax's tree, which stores each kernel transposed."""
    params = {}
    for name, value in load_file(path).items():
        *modules, leaf = name.removeprefix("transformer.").split(".")
        if modules[-1] == "attn":
            continue  # This is the causal mask.
        if leaf == "weight":
            leaf = {"ln": "scale", "wt": "embedding", "wp": "embedding"}.get(modules[-1][:2], "kernel")
        node = params
        for module in modules:
            node = node.setdefault(module, {})
        node[leaf] = jnp.asarray(value.T if leaf == "kernel" else value)
    return {"transformer": params}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    name = parser.parse_args().model
    config = GPT2Config.from_json_file(model_file(name, "config.json"))
    tokens = np.array([Tokenizer.from_file(str(model_file(name, "tokenizer.json"))).encode(PARAGRAPH).ids])

    def loss_in(dtype):
        model = FlaxGPT2LMHeadModel(config, dtype=dtype, _do_init=False)

        def loss(params, tokens):
            logits = model(tokens[:, :-1], params=params).logits.astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        return loss

    params = load_params(model_file(name, "model.safetensors"))
    plain = loss_in(jnp.float32)
    variants = {
        "dtype=bfloat16": loss_in(jnp.bfloat16),
        "c=bf16, autocast": mp.autocast(plain, "c=bf16"),
        "c=bf16, autocast, head in f32": mp.autocast(plain, "c=bf16", {"**/lm_head": "f32"}),
    }
    rival, ours, with_exact_head = gradient_errors(plain, variants, params, tokens)
    assert max(ours, with_exact_head) < rival / 3
    for policy in ("c=bf16", "c=f16"):
        report = mp.audit(mp.autocast(plain, policy), params, tokens)
        print(f"{policy}: the audit has {len(report.findings)} findings")
        assert report.ok


if __name__ == "__main__":
    main()
