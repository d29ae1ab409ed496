"""What `auto` does without a timing: a kernel only where the compiled program is the smaller for it."""

from typing import Any

from mp_kernels.chips import Chip

_NVIDIA = {
    "rms_norm_bwd": ("triton", "mosaic_gpu"),
    "add_rms_norm_bwd": ("triton", "mosaic_gpu"),
    "unscale_and_check": ("triton", "mosaic_gpu"),
    "grad_stats": ("triton", "mosaic_gpu"),
    "all_finite": ("triton", "mosaic_gpu"),
}
_TPU = {
    "rms_norm": ("mosaic_tpu",),
    "rms_norm_bwd": ("mosaic_tpu",),
}

# Chip, then op: the backends to try, in order. Whatever is missing is left to XLA.
TABLE: dict[str, dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(("a100", "h100", "b200"), _NVIDIA),
    **dict.fromkeys(("v4", "v5e", "v5p", "v6e", "v7x"), _TPU),
}


def untuned(op_name: str, problem: Any, chip: Chip) -> tuple[str, ...]:
    """The kernel backends that `auto` tries for this problem, best first."""
    return TABLE.get(chip.name, {}).get(op_name, ())
