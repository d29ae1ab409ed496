"""The pytree ops' kernels, and when `auto` uses them."""

from collections.abc import Sequence

import numpy as np

from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.ops.unscale.problem import TreeProblem


def _defaults(op_name: str, problem: TreeProblem, chip: Chip) -> Sequence[str]:
    """On GPUs the kernels move as many bytes as XLA, in a few launches for all the leaves together."""
    # For a single leaf, XLA needs 3 launches and the kernel needs 4. For two leaves it is 5 against 4.
    xla_needs_fewer = len(problem.shapes) == 1 and op_name != "grad_stats"
    return ("triton", "mosaic_gpu") if chip.platform == "cuda" and not xla_needs_fewer else ()


FAMILY = Family(
    modules={
        name: f"mp_kernels.ops.unscale.{name}.kernel" for name in ("triton", "mosaic_gpu", "mosaic_tpu")
    },
    defaults=_defaults,
    tuning_operands=lambda avals, generator: {"inv_scale": np.ones(avals["inv_scale"].shape)},
)
