"""Attention's kernels, and when `auto` uses them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mp_kernels.core.arrays import F16, F32
from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family
from mp_kernels.ops.attention.problem import AttentionProblem


def _defaults(op_name: str, problem: AttentionProblem, chip: Chip) -> Sequence[str]:
    """cuDNN keeps what it takes as it is. It would need a bias or a mask expanded, and would skip no block."""
    if chip.platform == "tpu":
        return ("mosaic_tpu",)
    return ("mosaic_gpu", "cudnn") if problem.has_bias_or_mask else ("cudnn", "mosaic_gpu")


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
    dtype_refusal=_dtype_refusal,
    tuning_operands=_tuning_operands,
    # The two passes are timed separately, and a backward pass needs the `logsumexp` of its own backend.
    tunes_only_tiles=True,
)
