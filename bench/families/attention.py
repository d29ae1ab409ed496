"""`dot_product_attention` against XLA's form of the same formula, and our GPU kernel against cuDNN."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.workload import TOLERANCES, Function, Workload, Workloads, differentiated, op_workload, shaped

ORDER = 26

Options = dict[str, Any]


def _lengths(batch: int, length: int) -> jax.Array:
    return length - jnp.arange(batch, dtype=jnp.int32) * (length // (2 * batch)) - 3


def _padding(batch: int, length: int) -> Options:
    return {"mask": (jnp.arange(length) < _lengths(batch, length)[:, None])[:, None, None]}


def _packing(batch: int, length: int) -> Options:
    return {
        "segment_ids": jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32) * 8 // length, (batch, length))
    }


def _dropout(batch: int, length: int) -> Options:
    """As in Flax, all sequences and heads share the mask."""
    kept = jax.random.bernoulli(jax.random.key(0), jnp.float32(0.9), (length, length))
    return {"dropout_mask": kept, "dropout_rate": 0.1}


_CAUSAL = {"is_causal": True}
# The keyword arguments of each variant, given the batch size and the length. The first five reach every way
# in which cuDNN is called. Under the mask of "masked", the first sequence has fully masked rows.
_VARIANTS: dict[str, Callable[[int, int], Options]] = {
    "causal": lambda *_: _CAUSAL,
    "window": lambda batch, length: _CAUSAL | {"local_window_size": (length // 4, 0)},
    "lengths": lambda *sizes: dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), _lengths(*sizes)),
    "padded": lambda *sizes: _CAUSAL | _padding(*sizes),
    "masked": lambda batch, length: {
        "is_causal": True,
        "bias": jnp.linspace(0, 4, length),
        "mask": (jnp.arange(length) >= jnp.arange(batch)[::-1, None] * 5)[:, None, None],
    },
    "dropout": lambda *sizes: _CAUSAL | _dropout(*sizes),
    "softcap": lambda *_: _CAUSAL | {"softcap": 30.0},
    "packed": lambda *sizes: _CAUSAL | _packing(*sizes),
    # Every option whose operands grow linearly with the length.
    "long": lambda *sizes: (
        _VARIANTS["window"](*sizes) | _packing(*sizes) | _padding(*sizes) | {"softcap": 3.0}
    ),
}
_ON_CUDNN = ("causal", "window", "lengths", "padded", "masked")


def for_compile() -> Workloads:
    sizes = {"causal": (1024, 8192), "long": (2048, 16384), "dropout": (2048,), "padded": (2048,)}
    return {
        f"attention-{name}-{length}": functools.partial(workload, name, 2, length)
        for name, lengths in sizes.items()
        for length in lengths
    } | {"attention-decoding": functools.partial(decoding, 4, 32768)}


def for_ops(platform: str, quick: bool) -> Workloads:
    return _named(["causal"], *((1, 512) if platform == "cpu" else (4, 2048)))


def for_chip_checks(tiny: bool) -> Workloads:
    if tiny:
        return _named(["masked"], 2, 8)
    return (
        _named(["causal", "window", "lengths", "padded"], 2, 330, backends=("mosaic_gpu",))
        | _named(["masked"], 2, 330, backends=("cudnn",))
        | _named(["packed"], 2, 1024)
        | {
            "attention-everything-bf16-2x333": functools.partial(everything, "bf16", 333, 128, 64),
            "attention-everything-f16-2x200": functools.partial(everything, "f16", 200, 256, 256),
            "attention-decoding-bf16-2x4000": functools.partial(decoding, 2, 4000),
        }
    )


def for_chip_timings(tiny: bool) -> Workloads:
    if tiny:
        return {}
    named = functools.partial(_named, batch=4, length=2048, heads=32, key_heads=32)
    return (
        ({"attention-causal-bf16-4x2048": beside_cudnn} if jax.default_backend() == "gpu" else {})
        | named(["softcap"], autotune=True)
        | named(["dropout", "packed"])
        | named(["padded"], backends=("mosaic_gpu",))
        | {"attention-decoding-bf16-4x32768": functools.partial(decoding, 4, 32768)}
    )


def _named(variants: list[str], batch: int, length: int, **options: Any) -> Workloads:
    return {
        f"attention-{name}-bf16-{batch}x{length}": functools.partial(workload, name, batch, length, **options)
        for name in variants
    }


def formula(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | float = 0.0,
    mask: jax.Array | bool = True,
    *,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
    segment_ids: jax.Array | None = None,
    softcap: float | None = None,
    sinks: jax.Array | None = None,
    dropout_mask: jax.Array | None = None,
    dropout_rate: float = 0.0,
) -> jax.Array:
    """Attention as a model writes it, for the options that `jax.nn` lacks. The softmax is in at least f32."""
    batch, length, heads, head_dim = query.shape
    wide = jnp.promote_types(query.dtype, jnp.float32)
    key, value = (x.repeat(heads // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("bthd,bshd->bhts", query, key, preferred_element_type=wide) * head_dim**-0.5
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    ahead = jnp.arange(length) - jnp.arange(length)[:, None]
    if is_causal:
        mask &= ahead <= 0
    if local_window_size is not None:
        mask &= (-local_window_size[0] <= ahead) & (ahead <= local_window_size[1])
    if segment_ids is not None:
        mask &= segment_ids[:, None, :, None] == segment_ids[:, None, None]
    scores = jnp.where(mask, scores + bias, -1e30)
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, None, None], (batch, heads, length, 1))
        scores = jnp.concatenate([scores, column], -1)
    weights = jax.nn.softmax(scores)[..., :length]
    if dropout_mask is not None:
        weights = jnp.where(dropout_mask, weights / (1 - dropout_rate), 0)
    return jnp.einsum("bhts,bshd->bthd", weights.astype(value.dtype), value)


def _with_options(attention: Function, variant: str) -> Function:
    def attend(query: jax.Array, *args: jax.Array, **options: Any) -> jax.Array:
        given = _VARIANTS[variant](*query.shape[:2])
        # As in a model, XLA must not know the masks' values, or draw the dropout mask again for each head.
        arrays = jax.lax.optimization_barrier(
            {name: x for name, x in given.items() if isinstance(x, jax.Array)}
        )
        return attention(query, *args, **given | arrays | options)

    return attend


def _workload(direction: str, args: list[Any], ours: Function, plain: Function, **fields: Any) -> Workload:
    # The weights and their gradient are rounded before the products that use them.
    tolerance = 2 * TOLERANCES["f16" if args[0].dtype == jnp.float16 else "bf16"]
    return op_workload(
        direction, args, ours=ours, plain=plain, exact=plain, tolerance=tolerance, per_backend=False, **fields
    )


def workload(
    variant: str, batch: int, length: int, heads: int = 16, key_heads: int = 4, **fields: Any
) -> Workload:
    key = shaped("bf16", batch, length, key_heads, 64)
    return _workload(
        "both",
        [shaped("bf16", batch, length, heads, 64), key, key],
        _with_options(mp.dot_product_attention, variant),
        _with_options(jax.nn.dot_product_attention if variant in _ON_CUDNN else formula, variant),
        title=f"{variant} attention, both, {batch} × {length} × {heads} × 64",
        **fields,
    )


def beside_cudnn() -> Workload:
    """The baseline is JAX's own call to cuDNN, so the row of `mosaic_gpu` is our speed against it."""
    ours = workload("causal", 4, 2048, 32, 32, backends=("mosaic_gpu",))
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", is_causal=True)
    return dataclasses.replace(ours, rivals={"cuDNN": differentiated("both", cudnn), **ours.rivals})


def everything(dtype: str, length: int, head_dim: int, value_dim: int) -> Workload:
    """All the options that cuDNN lacks, with the gradients of a bias and of sinks."""

    def with_learned(attention: Function) -> Function:
        def attend(*args: jax.Array, **options: Any) -> jax.Array:
            return attention(*args[:-1], sinks=args[-1], **_dropout(2, length), **options)

        return _with_options(attend, "long")

    heads = (8, head_dim), (2, head_dim), (2, value_dim)
    learned = shaped("f32", 8, length, length), shaped("f32", 8)
    args = [*(shaped(dtype, 2, length, *sizes) for sizes in heads), *learned]
    return _workload("both", args, with_learned(mp.dot_product_attention), with_learned(formula))


def decoding(batch: int, keys: int) -> Workload:
    """One query against a cache that is partly filled."""

    def with_lengths(attention: Function) -> Function:
        return lambda *args, **options: attention(
            *args, key_value_seq_lengths=jax.lax.optimization_barrier(_lengths(batch, keys)), **options
        )

    cache = shaped("bf16", batch, keys, 8, 128)
    return _workload(
        "forward",
        [shaped("bf16", batch, 1, 32, 128), cache, cache],
        with_lengths(mp.dot_product_attention),
        with_lengths(jax.nn.dot_product_attention),
        title=f"attention of one query, {batch} × {keys} × 8 × 128",
    )
