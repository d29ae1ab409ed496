"""The norms' kernels, and when `auto` uses them.

An op that wins alone can lose in a model, because XLA cannot fuse across a kernel. So the defaults follow the
bytes that a whole transformer block's training step moves (`python -m bench compile --only block`).
"""

from collections.abc import Sequence

from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.ops.norm.problem import NormProblem

# On GPUs, XLA's forward pass of a plain norm is already one launch, and it fuses with its neighbors.
_ON_GPUS = ("rms_norm_bwd", "add_rms_norm", "add_rms_norm_bwd", "layer_norm_bwd")
# On TPUs, XLA fuses the sums of the backward pass into the products around it. LayerNorm is left out
# because its TPU kernels have not been through the TPU compiler.
_ON_TPUS = ("rms_norm", "add_rms_norm")
_TPU_LANES = 128


def _defaults(op_name: str, problem: NormProblem, chip: Chip) -> Sequence[str]:
    if chip.platform == "cuda":
        # Triton comes first because its backward pass writes fewer partial sums.
        return ("triton", "mosaic_gpu") if op_name in _ON_GPUS else ()
    # XLA may store rows of other widths by columns, and then has to copy them for a kernel. At width 576,
    # the copies move three times as many bytes as the kernel.
    return ("mosaic_tpu",) if op_name in _ON_TPUS and problem.width % _TPU_LANES == 0 else ()


FAMILY = Family(
    modules={name: f"mp_kernels.ops.norm.{name}.kernel" for name in ("triton", "mosaic_gpu", "mosaic_tpu")},
    defaults=_defaults,
)
