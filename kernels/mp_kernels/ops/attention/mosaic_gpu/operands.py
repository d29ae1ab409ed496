"""Puts the operands into the forms that the kernels read. This runs in XLA.

Queries, keys, values and their like become `[batch, length, heads × head size]`, which needs no copy unless a
size is ragged. Whatever is applied to the scores becomes `[batch, heads, queries, keys]`, and keeps a size of
1 where it is broadcast.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core.arrays import BF16, F16, F32, round_up
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.problem import MASKED_SCORE, AttentionProblem

WORD = 32  # A mask reaches the kernels as one bit for each key, in words of this many.


def padded(x: jax.Array, sizes: dict[int, int], fill: float = 0) -> jax.Array:
    """Extends the given axes to the given sizes."""
    widths = [(0, sizes.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    return lax.pad(x, np.asarray(fill, x.dtype), widths) if any(map(any, widths)) else x


def to_blocks(x: jax.Array, queries: int, keys: int, fill: float = 0) -> jax.Array:
    """Pads an array that broadcasts to the scores, except along the axes that it is broadcast along."""
    return padded(x, {axis: size for axis, size in ((2, queries), (3, keys)) if x.shape[axis] > 1}, fill)


def as_rows(x: jax.Array, length: int, width: int) -> jax.Array:
    return lax.collapse(padded(x, {1: length, x.ndim - 1: width}), 2)


def from_rows(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `as_rows`, for an array that had this shape."""
    return x.reshape(*x.shape[:2], *shape[2:-1], -1)[:, : shape[1], ..., : shape[-1]]


def tail(x: jax.Array, lengths: jax.Array | int, block: int) -> jax.Array:
    """The block of rows in which each sequence ends, with zeros after the end.

    The kernels load this in place of that block, because a weight of zero would not stop a NaN there.
    """
    if isinstance(lengths, int):
        return padded(x[:, lengths // block * block : lengths], {1: block})
    rows = ((lengths // block * block)[:, None] + jnp.arange(block, dtype=np.int32))[..., None]
    return jnp.where(rows < lengths[:, None, None], jnp.take_along_axis(x, rows, 1, mode="clip"), 0)


def with_clipped_lengths(problem: AttentionProblem, args: Named) -> Named:
    sizes = {"query_lengths": problem.queries, "key_lengths": problem.keys}
    return args | {name: jnp.clip(args[name], 0, size) for name, size in sizes.items() if name in args}


def for_scores(problem: AttentionProblem, args: Named, queries: int, keys: int) -> Named:
    """All that the kernels apply to the scores, padded to this many queries and keys."""

    whole = functools.partial(to_blocks, queries=queries, keys=keys)
    arrays: Named = {name: args[name] for name in ("query_lengths", "key_lengths") if name in args}
    for name in ("mask", "dropout_mask"):
        if name in args:
            arrays[name] = _words(whole(lax.collapse(args[name], 1, 3)))
    if "bias" in args:
        bias = lax.collapse(args["bias"], 1, 3)
        bias = bias if bias.dtype in (BF16, F16) else bias.astype(F32)
        arrays |= {"bias": whole(bias), "least_bias": whole(_least_bias(problem, bias, args))}
    if "key_segments" in args:
        arrays["query_segments"] = whole(args["query_segments"][:, None, :, None])
        arrays["key_segments"] = whole(args["key_segments"][:, None, None, :])
    if "sinks" in args:
        sinks = lax.collapse(args["sinks"], 1, 3).astype(F32)
        arrays["sinks"] = whole(sinks.reshape(*sinks.shape[:2], -1, 1))
    return arrays


def _words(mask: jax.Array) -> jax.Array:
    """Packs a mask into `[batch, heads, words, queries]`, so that neighbouring rows are read together."""
    if mask.shape[3] == 1:
        return -mask.astype(np.int32).swapaxes(2, 3)
    bits = mask.reshape(*mask.shape[:3], -1, WORD).astype(np.int32) << jnp.arange(WORD, dtype=np.int32)
    return bits.sum(-1, dtype=np.int32).swapaxes(2, 3)


def _least_bias(problem: AttentionProblem, bias: jax.Array, args: Named) -> jax.Array:
    """A lower limit for each row's bias. It is finite only where the bias is -inf for every real key."""
    columns = lax.broadcasted_iota(np.int32, bias.shape, 3)
    first_finite = jnp.where(bias == -jnp.inf, problem.keys, columns).min(-1, keepdims=True)
    lengths = args["key_lengths"].reshape(-1, 1, 1, 1) if "key_lengths" in args else problem.keys
    return jnp.where(first_finite >= lengths, np.float32(MASKED_SCORE), np.float32(-np.inf))


def streamed_length(length: int, block: int) -> int:
    """The length of an array whose last block comes from its `tail`. TMA sees rows in groups of eight."""
    return max(round_up(length, 8), block)
