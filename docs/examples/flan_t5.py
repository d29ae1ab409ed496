"""Finds out why flan-t5-small's loss is NaN in f16, and fixes it with the rules that the audit suggests.

    python docs/examples/flan_t5.py [MODEL]

MODEL is a name on the Hugging Face Hub, or a folder with the same files. It needs the `examples` and
`transformers` extras.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import load_file
from smollm2 import PARAGRAPH, model_file
from tokenizers import Tokenizer
from transformers import FlaxT5ForConditionalGeneration, T5Config

import mp_core as mp

# The last Flax version of T5 passes `a_max=` to jnp.clip, and JAX has renamed that argument.
_clip = jnp.clip
jnp.clip = lambda x, *args, a_max=None, **kwargs: (
    _clip(x, *args, **kwargs) if a_max is None else _clip(x, max=a_max)
)


def load_params(path):
    """Reads PyTorch's weights into Flax's tree, which stores each kernel transposed."""
    params = {}
    for name, value in load_file(path).items():
        *modules, _ = name.split(".")
        if modules[-1] == "embed_tokens":
            continue  # This is a copy of the shared table.
        is_table = modules[-1] in ("shared", "relative_attention_bias")
        leaf = "embedding" if is_table else "weight" if value.ndim == 1 else "kernel"
        node = params
        for module in modules:
            node = node.setdefault(module, {})
        node[leaf] = jnp.asarray(value.T if leaf == "kernel" else value)
    return params


def audited(fn, *args):
    start = time.perf_counter()
    report = mp.audit(fn, *args)
    print(f"{report}\n\nThe audit took {time.perf_counter() - start:.0f} s.\n")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="google/flan-t5-small")
    name = parser.parse_args().model
    model = FlaxT5ForConditionalGeneration(
        T5Config.from_json_file(model_file(name, "config.json")), _do_init=False
    )
    tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
    prompt, answer = (
        np.array([tokenizer.encode(text).ids]) for text in (f"summarize: {PARAGRAPH}", PARAGRAPH[:60])
    )

    def loss(params, prompt, answer):
        shifted = jnp.pad(answer[:, :-1], ((0, 0), (1, 0)))
        logits = model(prompt, decoder_input_ids=shifted, params=params).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, answer).mean()

    args = load_params(model_file(name, "model.safetensors")), prompt, answer
    broken = mp.autocast(loss, "c=f16")
    expected = float(jax.jit(loss)(*args))
    print(f"The loss is {expected:.4f} in f32, and {jax.jit(broken)(*args):.4f} in f16.\n")
    report = audited(broken, *args)
    assert {f"encoder/block/{block}/layer/1/DenseReluDense/wo" for block in (6, 7)} <= set(report.rules)

    fixed = mp.autocast(loss, "c=f16", report.rules)
    assert audited(fixed, *args).ok
    value = float(jax.jit(fixed)(*args))
    products = [row.operands for row in mp.explain(fixed, *args).rows if row.op == "dot_general"]
    in_f16 = sum(operands.startswith("float16") for operands in products)
    print(
        f"With the rules the loss is {value:.4f}, and {in_f16} of {len(products)} dense products run in f16."
    )
    assert abs(value - expected) < 0.01 and in_f16 >= 0.8 * len(products)


if __name__ == "__main__":
    main()
