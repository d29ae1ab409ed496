"""Attention on cuDNN's fused kernels, which never write the scores to memory.

cuDNN applies a causal mask, a causal window and sequence lengths by itself. A bias or a boolean mask has to
reach it as one half-precision array with a value for every query and key, and then that array holds the other
masks too, so that fully masked rows can be found in one place.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels import compat
from mp_kernels.core.arrays import F16, F32
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.centering import centered
from mp_kernels.ops.attention.problem import (
    ERASES_SCORES,
    MASKED_SCORE,
    AttentionProblem,
    without_padding,
    zero_beyond,
)

# The lowest bias that JAX itself gives to cuDNN. Lower ones can overflow inside its softmax.
_LOWEST_BF16_BIAS, _LOWEST_F16_BIAS = -(2.0**41), -(2.0**15)
# With more sequences or heads than this, cuDNN builds its kernel and then fails to launch it.
_LARGEST_GRID = 65_535
# cuDNN's backward pass works on tiles of this many keys.
_KEY_TILE = 128


@dataclasses.dataclass(frozen=True)
class NoTiles:
    """cuDNN chooses its own tiles."""


def refusal(problem: AttentionProblem, chip: Chip) -> str | None:
    if not compat.HAS_CUDNN_ATTENTION:
        compat.warn_unavailable("cuDNN's attention", "Attention runs on another backend")
        return f"is unavailable in JAX {jax.__version__}"
    if reason := _version_refusal(compat.cudnn_version(), chip):
        return reason
    if max(problem.batch, problem.heads) > _LARGEST_GRID:
        return f"takes at most {_LARGEST_GRID:,} heads and as many sequences, counting the axes of vmap"
    if lacking := _lacking_option(problem):
        return f"does not take {lacking}"
    widest = 256 if chip.capability[0] == 9 else 128
    if problem.head_dim % 8 or problem.head_dim > widest:
        return f"needs a head size that is a multiple of 8 and at most {widest}"
    if problem.keys == 1 or problem.queries == 1:
        return "needs more than one query and more than one key"
    if "dbias" in problem.gradients:
        return "is not used for the gradient of a bias"
    if problem.bias_may_mask and problem.masked_score > MASKED_SCORE:
        return "can only add a mask, and this one replaces scores with a value that the bias may reach"
    if problem.has_bias_or_mask:
        if math.prod(_combined_shape(problem)) >= 2**31:
            return "needs the bias and the masks as one dense array, and takes arrays of under 2³¹ elements"
        return (
            "needs even sequence lengths with a bias or a mask"
            if problem.queries % 2 or problem.keys % 2
            else None
        )
    if problem.window is not None:
        looks_back = problem.is_causal or problem.window[1] == 0
        if not looks_back or problem.queries > problem.keys or "key_lengths" in problem.operands:
            return "takes a window only if it is causal and leaves every query a key"
    return None


def _lacking_option(problem: AttentionProblem) -> str | None:
    uses = {
        "segment ids": "key_segments" in problem.operands,
        "a soft cap": problem.softcap is not None,
        "sinks": "sinks" in problem.operands,
        "a dropout mask": problem.dropout_shape is not None,
        "values with another head size": problem.value_dim != problem.head_dim,
    }
    return next((option for option, is_used in uses.items() if is_used), None)


def _combined_shape(problem: AttentionProblem) -> tuple[int, int, int, int]:
    """The shape of the one array that holds the bias and all the masks."""
    shapes = [shape for shape in (problem.bias_shape, problem.mask_shape) if shape is not None]
    batch, heads = np.max(shapes, 0)[:2].tolist()
    return problem.batch if "key_lengths" in problem.operands else batch, heads, problem.queries, problem.keys


def _version_refusal(version: tuple[int, int, int] | None, chip: Chip) -> str | None:
    if version is None:
        return None  # The program is being lowered for another machine.
    installed = ".".join(map(str, version))
    if version in ((9, 10, 0), (9, 10, 1)):
        return f"has no working attention in cuDNN {installed}, and needs 9.10.2 or later"
    if chip.capability == (10, 3) and version < (9, 11, 0):
        return f"needs cuDNN 9.11 or later on compute capability 10.3, not {installed}"
    return None


def candidates(problem: AttentionProblem, chip: Chip) -> Sequence[NoTiles]:
    return [NoTiles()]


def run(problem: AttentionProblem, tiles: NoTiles, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
    given = dict(zip(problem.operands, arrays, strict=True))
    args = without_padding(given, given)
    options: dict[str, Any] = {"scale": problem.scale}
    is_empty = is_seen = None
    if problem.has_bias_or_mask:
        options["bias"], is_empty, is_seen = _combined_bias(problem, args)
        if problem.keys % _KEY_TILE == _KEY_TILE // 2:
            # Without lengths, cuDNN gives the missing half of the last tile a score of zero. Where the real
            # scores are below -89, the weights of that half overflow, and the query's gradient is NaN.
            options["lengths"] = _lengths(problem, {})
    else:
        options["is_causal"] = problem.is_causal or problem.window is not None
        if problem.window is not None and problem.window[0] + 1 < problem.queries:
            options["window"] = problem.window[0] + 1
        if "query_lengths" in args or "key_lengths" in args:
            options["lengths"] = _lengths(problem, args)
        if "key_lengths" in args:
            positions = jnp.arange(problem.keys, dtype=np.int32).reshape(1, -1, 1, 1)
            is_seen = positions < args["key_lengths"].reshape(-1, 1, 1, 1)

    def without_empty_rows(values: jax.Array) -> jax.Array:
        # A row without a key attends to every key alike. Zeroing its query and unmasking it has that effect.
        return values if is_empty is None else jnp.where(is_empty, 0, values)

    shape = args["query"].shape
    query = jax.lax.collapse(without_empty_rows(args["query"]), 2, 4)
    if not problem.gradients:
        key = _prepared_keys(problem, given["key"], is_seen)
        y, logsumexp = compat.cudnn_attention(query, key, args["value"], **options)
        logsumexp = logsumexp.reshape(problem.batch, problem.groups, problem.repeats, problem.queries)
        y = zero_beyond(y.reshape(shape), args.get("query_lengths"))
        return (y, logsumexp, key) if problem.centers_keys else (y, logsumexp)
    y, dy = (jax.lax.collapse(args[name], 2, 4) for name in ("y", "dy"))
    saved = jax.lax.collapse(args["logsumexp"], 1, 3), y, dy
    # The keys are those that the forward pass returned, so they are prepared already.
    dquery, dkey, dvalue = compat.cudnn_attention(query, given["key"], args["value"], saved=saved, **options)
    gradients = {"dquery": without_empty_rows(dquery.reshape(shape)), "dkey": dkey, "dvalue": dvalue}
    return list(without_padding({name: gradients[name] for name in problem.gradients}, args).values())


def _prepared_keys(problem: AttentionProblem, key: jax.Array, is_seen: jax.Array | None) -> jax.Array:
    """Replaces the keys that no query sees, and centers the others if a backward pass will follow."""
    if is_seen is not None:
        # cuDNN only lowers a masked score, which does not stop a large one or a NaN.
        key = jnp.where(is_seen, key, 0)
    if problem.centers_keys:
        key = centered(key, is_seen)
    if is_seen is not None and problem.has_bias_or_mask and problem.dtype == F16:
        # Real scores can lie below f16's lowest bias, and a key of zeros would then beat them. A masked copy
        # of a real key always loses to the original.
        first_seen = jax.lax.argmax(is_seen, 1, np.int32)[:, None]
        key = jnp.where(is_seen, key, jnp.take_along_axis(key, first_seen, 1))
    return key


def _lengths(problem: AttentionProblem, args: Named) -> list[jax.Array]:
    """The lengths of the queries and of the keys. An empty sequence gets one position, which holds zeros."""
    return [
        jnp.clip(args[name], 1, size) if name in args else jnp.full(problem.batch, size, np.int32)
        for name, size in (("query_lengths", problem.queries), ("key_lengths", problem.keys))
    ]


def _combined_bias(problem: AttentionProblem, args: Named) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns cuDNN's bias, which rows are fully masked, and which keys some other row attends to.

    The last two have shapes that broadcast against the query and against the key.
    """
    bias = args["bias"].astype(F32) if "bias" in args else jnp.zeros((1,) * 5, F32)
    if (allowed := problem.allowed(args, jnp.arange(problem.queries, dtype=np.int32))) is not None:
        bias = jnp.where(allowed, bias, problem.replaced_score + (bias if problem.adds_masks else 0))
    padding = problem.padding(args)

    def lowest_at_padding(values: jax.Array) -> jax.Array:
        return values if padding is None else jnp.where(padding, -jnp.inf, values)

    # A softmax ignores a shift, and after this one the keys that matter have the smallest rounding errors.
    peak = lowest_at_padding(bias).max(-1, keepdims=True)
    lowest = _LOWEST_F16_BIAS if problem.dtype == F16 else _LOWEST_BF16_BIAS
    shifted = lowest_at_padding(jnp.where(bias == peak, 0, bias - peak))
    shifted = jnp.maximum(shifted, lowest).astype(problem.dtype)
    is_empty = peak <= ERASES_SCORES
    is_seen = ((shifted != lowest) & ~is_empty).any((2, 3))
    batch, heads, queries, keys = _combined_shape(problem)
    split_heads = (1, 1) if heads == 1 else (problem.groups, problem.repeats)
    shifted = jnp.broadcast_to(shifted, (batch, *split_heads, queries, keys))
    return (
        shifted.reshape(batch, heads, queries, keys),
        jnp.moveaxis(is_empty, 3, 1),
        is_seen.swapaxes(1, 2)[..., None],
    )
