"""Attention's kernels, and when `auto` uses them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.arrays import F16, F32
from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family, Shortcut
from mp_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem

# With fewer keys than this, a copy of them costs little.
_LONG_CACHE = 1024


def _defaults(op_name: str, problem: AttentionProblem, chip: Chip) -> Sequence[str]:
    """cuDNN keeps what it takes as it is. It needs a bias or a mask expanded, and then skips no block."""
    if chip.platform == "tpu":
        return ("mosaic_tpu",)
    if problem.has_bias_or_mask or _is_padded_cache(problem):
        return "mosaic_gpu", "cudnn"
    return "cudnn", "mosaic_gpu"


def _is_padded_cache(problem: AttentionProblem) -> bool:
    """cuDNN gets a copy of the keys and values with zeros after their ends, which decoding can't afford."""
    return (
        "key_lengths" in problem.operands and problem.queries <= FEW_QUERIES and problem.keys >= _LONG_CACHE
    )


def _shortcut(problem: AttentionProblem) -> Shortcut | None:
    """A mask of the keys alone usually hides the end of each sequence, and cuDNN takes that as lengths."""
    if problem.mask_shape is None or problem.mask_shape[1:] != (1, 1, problem.keys):
        return None
    if problem.bias_shape is not None or "key_lengths" in problem.operands:
        return None
    place = problem.operands.index("mask")
    operands = (*problem.operands[:place], "key_lengths", *problem.operands[place + 1 :])
    with_lengths = dataclasses.replace(problem, operands=operands, mask_shape=None)
    if _is_padded_cache(with_lengths):
        return None

    def convert(*arrays: jax.Array) -> tuple[jax.Array, Sequence[jax.Array]]:
        mask = arrays[place].reshape(-1, problem.keys)
        # A fully masked sequence attends to all its keys, but one of length zero gives zeros.
        lengths = jnp.maximum(mask.sum(1, dtype=np.int32), 1)
        is_right_padding = (mask == (jnp.arange(problem.keys, dtype=np.int32) < lengths[:, None])).all()
        lengths = jnp.broadcast_to(lengths, (problem.batch,))
        return is_right_padding, (*arrays[:place], lengths, *arrays[place + 1 :])

    return Shortcut("cudnn", with_lengths, "the mask is right padding", convert)


def _auto_refusal(backend: str, problem: AttentionProblem) -> str | None:
    if backend != "cudnn" or problem.dtype != F16 or not problem.has_bias_or_mask:
        return None
    shapes = [shape for shape in (problem.bias_shape, problem.mask_shape) if shape is not None]
    varies = any(queries > 1 or (heads > 1 and problem.repeats > 1) for _, heads, queries, _ in shapes)
    if varies or problem.is_causal or problem.window is not None:
        return "lowers a masked score by only 32,768 in float16, and the bias or mask differs between queries"
    return None


def _dtype_refusal(problem: AttentionProblem, dtypes: Sequence[np.dtype]) -> Refusal | None:
    if problem.dtype != F32:
        return None
    halves = " or ".join(str(dtype) for dtype in dtypes if dtype != F32)
    return Refusal(f"multiplies {halves} operands, not float32", "policy='c=bf16'", about_operands=True)


def _tuning_operands(avals: Mapping[str, Any], generator: np.random.Generator) -> Mapping[str, np.ndarray]:
    """Full sequences of one segment each, so that the kernels have no blocks to skip at run time."""
    fills = {
        "query_lengths": avals["query"].shape[-4],
        "key_lengths": avals["key"].shape[-3],
        "query_segments": 0,
        "key_segments": 0,
        "mask": True,
    }
    return {name: np.full(avals[name].shape, fill) for name, fill in fills.items() if name in avals}


FAMILY = Family(
    modules={
        "cudnn": "mp_kernels.ops.attention.cudnn",
        "mosaic_gpu": "mp_kernels.ops.attention.mosaic_gpu.kernel",
        "mosaic_tpu": "mp_kernels.ops.attention.mosaic_tpu.kernel",
    },
    defaults=_defaults,
    auto_refusal=_auto_refusal,
    shortcut=_shortcut,
    dtype_refusal=_dtype_refusal,
    tuning_operands=_tuning_operands,
    # The two passes are timed separately, and a backward pass needs the `logsumexp` of its own backend.
    tunes_only_tiles=True,
)
