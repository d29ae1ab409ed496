"""Hugging Face's Flax models, unedited: the gradient under `autocast` against `dtype=bfloat16`."""

import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.families import _in_torch
from bench.workload import Function, Rival, Workload, Workloads, in_float32, under_use_backend

ORDER = 38
# Version 5 of transformers has no Flax models.
NEEDS = dict.fromkeys(("transformers.modeling_flax_utils", "flax", "optax"), "transformers")

LAYERS = 4
TOKENS = 8192  # on each device
# For gradients that have passed through several layers of bf16.
_TOLERANCE = 0.1
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 256}


@dataclasses.dataclass(frozen=True)
class Setting:
    title: str
    model_class: str  # without its prefix "Flax"
    length: int  # of a sequence
    config: dict[str, int] = dataclasses.field(default_factory=dict)  # what differs from the default
    dropout: bool = False  # at the default rate, which is 0.1
    devices: int = 1  # the batch is split over one Auto axis
    fsdp: bool = False  # so are the parameters and their gradients
    model_devices: int = 1  # a second Auto axis splits a Llama's heads, its MLPs and its vocabulary
    in_torch: bool = False

    def but(self, description: str, **changes: Any) -> "Setting":
        return dataclasses.replace(self, title=f"{self.title}, {description}", **changes)


_GPT2 = Setting("GPT-2", "GPT2LMHeadModel", 1024, in_torch=True)
_BERT = Setting("BERT", "BertForMaskedLM", 512)
# The shape of TinyLlama. The default configuration is that of the 7B model.
_LLAMA_CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
_LLAMA = Setting("Llama", "LlamaForCausalLM", 1024, _LLAMA_CONFIG, in_torch=True)
_LONG_LLAMA = _LLAMA.but("2,048 tokens a sequence", length=2048)
_T5 = Setting("T5", "T5ForConditionalGeneration", 512, {"num_decoder_layers": LAYERS})
SETTINGS = {
    "gpt2": _GPT2,
    "gpt2-dropout": _GPT2.but("dropout", dropout=True),
    "gpt2-data-parallel": _GPT2.but("4 devices", devices=4),
    "bert": _BERT,
    "bert-dropout": _BERT.but("dropout", dropout=True),
    "bert-classifier-dropout": _BERT.but(
        "classifier, dropout", model_class="BertForSequenceClassification", dropout=True
    ),
    "t5-dropout": _T5.but("dropout", dropout=True),
    "llama": _LLAMA,
    "llama-2048": _LONG_LLAMA,
    "llama-data-parallel": _LONG_LLAMA.but("4 devices", devices=4),
    "llama-fsdp": _LONG_LLAMA.but("4 devices, FSDP", devices=4, fsdp=True),
    "llama-two-axes": _LONG_LLAMA.but("2 × 2 devices, FSDP and heads", devices=2, fsdp=True, model_devices=2),
}


def for_compile() -> Workloads:
    return {f"hf-{name}": functools.partial(gradient, setting) for name, setting in SETTINGS.items()}


def for_chip_timings(tiny: bool) -> Workloads:
    names = (
        ["gpt2-dropout"] if tiny else ["gpt2-dropout", "llama", "gpt2", "bert-dropout", "t5-dropout", "bert"]
    )
    return {f"hf_{name}-gradient-bf16": functools.partial(gradient, SETTINGS[name], tiny) for name in names}


def gradient(setting: Setting, tiny: bool = False) -> Workload:
    in_f32, in_bf16 = (_model(setting, dtype, tiny) for dtype in (jnp.float32, jnp.bfloat16))
    config, params = in_f32.config, in_f32.params_shape_tree
    shape = (2, 8) if tiny else (setting.devices * TOKENS // setting.length, setting.length)
    is_classifier = "Classification" in setting.model_class
    tokens, labels, seed = (
        jax.ShapeDtypeStruct(each, jnp.int32) for each in (shape, shape[:1] if is_classifier else shape, ())
    )
    param_specs = jax.tree.map_with_path(functools.partial(_spec, setting), params)

    def differentiated(loss: Function) -> Function:
        if setting.devices == 1:
            return jax.grad(loss)
        return lambda *args: jax.lax.with_sharding_constraint(jax.grad(loss)(*args), param_specs)

    def as_initialized(params: Any, tokens: Any, mask: Any, labels: Any, seed: Any) -> tuple[Any, ...]:
        params = jax.tree.map_with_path(
            lambda path, x: x * 0.02 + (path[-1].key in ("scale", "weight")), params
        )
        return (
            params,
            tokens,
            jnp.ones_like(mask),
            labels % config.num_labels if is_classifier else labels,
            seed,
        )

    loss = _loss(in_f32, setting.dropout)
    rivals: dict[str, Function | Rival] = {
        "dtype=bfloat16": differentiated(_loss(in_bf16, setting.dropout)),
        "autocast, fuse=False": differentiated(mp.autocast(loss, "c=bf16", fuse=False)),
    }
    for name, compiles in (
        {"torch.autocast": False, "torch.compile": True}.items() if setting.in_torch else ()
    ):
        rivals[name] = Rival(
            functools.partial(_in_torch.gradient, setting.model_class, config, setting.dropout, compiles),
            needs="torch",
            torch=True,
            is_factory=True,
            # PyTorch drops other elements, so only the size of the gradient can agree.
            summary=jnp.linalg.norm if setting.dropout else None,
        )
    weights = sum(leaf.size for leaf in _dense(params))
    return Workload(
        (params, tokens, tokens, labels, seed),
        under_use_backend(differentiated(mp.autocast(loss, "c=bf16"))),
        rivals,
        title=setting.title,
        reference=in_float32(differentiated(loss)),
        tolerance=_TOLERANCE,
        compared=lambda grads: jnp.concatenate([leaf.ravel() for leaf in _dense(grads)]),
        flops=6 * weights * tokens.size,
        adjust=as_initialized,
        per_backend=False,
        vocabulary=config.vocab_size,
        whole_model=True,
        mesh={"data": setting.devices, "model": setting.model_devices} if setting.devices > 1 else None,
        specs=(param_specs, *[jax.P("data")] * 3, jax.P()),
    )


def _spec(setting: Setting, path: Any, leaf: Any) -> jax.P:
    data, model = "data" if setting.fsdp else None, "model" if setting.model_devices > 1 else None
    if leaf.ndim != 2:
        return jax.P()
    if model and path[-2].key == "embed_tokens":
        # If the table's columns were split, XLA would split the columns of every activation in the same way.
        return jax.P((model, data))
    return jax.P(model, data) if model and path[-2].key in ("o_proj", "down_proj") else jax.P(data, model)


def _clip(x: Any, min: Any = None, max: Any = None, *, a_max: Any = None, clip: Function = jnp.clip) -> Any:
    """The last Flax version of T5 passes `a_max=`, which JAX has renamed."""
    return clip(x, min, max if a_max is None else a_max)


@mock.patch.object(jnp, "clip", _clip)
def _model(setting: Setting, dtype: Any, tiny: bool) -> Any:
    """Returns the model without weights. Its parameters are f32 whatever `dtype` it computes in."""
    import transformers

    model_class = getattr(transformers, f"Flax{setting.model_class}")
    sizes = {"num_hidden_layers": LAYERS} | setting.config
    if tiny:
        sizes = dict.fromkeys(sizes, 2) | _TINY
    return model_class(model_class.config_class(**sizes), dtype=dtype, _do_init=False)


def _loss(model: Any, dropout: bool) -> Function:
    """Returns the model's loss: Optax's cross-entropy on f32 logits."""
    import optax

    @mock.patch.object(jnp, "clip", _clip)
    def loss(params: Any, tokens: jax.Array, mask: jax.Array, labels: jax.Array, seed: jax.Array) -> Any:
        options = {"train": True, "dropout_rng": jax.random.key(seed)} if dropout else {}
        if model.config.is_encoder_decoder:
            options["decoder_input_ids"] = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)))
        logits = model(tokens, attention_mask=mask, params=params, **options).logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss


def _dense(tree: Any) -> list[Any]:
    """The leaves of the dense layers' weights.

    Other gradients can't be held to a relative error: that of a key's bias is zero, and with `dtype=bfloat16`
    that of an embedding is summed in bf16.
    """
    return [leaf for path, leaf in jax.tree.leaves_with_path(tree) if path[-1].key == "kernel"]
