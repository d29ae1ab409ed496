"""The kernel of the cross-entropy, and when `auto` uses it."""

from collections.abc import Sequence

from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.ops.cross_entropy.problem import RowsProblem


def _defaults(op_name: str, problem: RowsProblem, chip: Chip) -> Sequence[str]:
    # XLA needs one launch for the sums and another for the gradient. Without the gradient, it also needs one.
    return ("mosaic_gpu",) if chip.platform == "cuda" and problem.dz_dtype is not None else ()


FAMILY = Family(modules={"mosaic_gpu": "mp_kernels.ops.cross_entropy.mosaic_gpu.kernel"}, defaults=_defaults)
