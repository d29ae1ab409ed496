"""The grouped product's kernels, and when `auto` uses them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.ops.matmul.family import FAMILY as MATMUL
from mp_kernels.ops.ragged_dot.problem import RaggedProblem


def _defaults(op_name: str, problem: RaggedProblem, chip: Chip) -> Sequence[str]:
    """On a GPU, XLA multiplies every row with every group's matrix. On a TPU it has a grouped product."""
    return ("mosaic_gpu",) if chip.platform == "cuda" else ()


def _tuning_operands(avals: Mapping[str, Any], generator: np.random.Generator) -> Mapping[str, np.ndarray]:
    """Sizes that share out the rows at random, as a balanced router does."""
    *batch, groups = avals["group_sizes"].shape
    # The first factor has rows in the product and in both of its gradients.
    rows = math.prod(avals["lhs"].shape[:-1]) // math.prod(batch)
    return {"group_sizes": generator.multinomial(rows, np.full(groups, 1 / groups), batch)}


FAMILY = Family(
    modules={"mosaic_gpu": "mp_kernels.ops.ragged_dot.mosaic_gpu.kernel"},
    defaults=_defaults,
    dtype_refusal=MATMUL.dtype_refusal,
    tuning_operands=_tuning_operands,
    cuts_large_arrays=True,  # The jnp form would hold several copies of the weights.
)
