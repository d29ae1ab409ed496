"""What `auto` does without a timing: a kernel only where the compiled program is the smaller for it.

The figures are MiB moved by the training step of `python -m bench compile --only block`, compiled with
JAX 0.12.1 and this table set each way. An op that wins alone can lose there, since XLA can't fuse across it.
"""

from typing import Any

from mp_kernels.chips import Chip

# Triton first: its norm backward leaves fewer partial sums than Mosaic GPU's.
_GPU_KERNELS = ("triton", "mosaic_gpu")
# H100: 6,722 for plain jnp, 6,715 with the backward kernel, 6,523 with `add_rms_norm`'s forward too.
# `rms_norm`'s forward is one launch in XLA as well; as a kernel it makes a block of separate additions and
# norms worse, 6,571 against 6,539. The tree ops move as much as XLA, in a few launches for all the leaves.
_NVIDIA: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("rms_norm_bwd", "add_rms_norm", "add_rms_norm_bwd", "unscale_and_check", "grad_stats", "all_finite"),
    _GPU_KERNELS,
)
# v5e: 7,408 for plain jnp, 7,128 with the forward kernel, 7,295 with the backward too. v6e: 8,089, 7,960
# and 8,128. XLA fuses the backward's sums into the products around it, and already takes one pass a leaf.
_TPU: dict[str, tuple[str, ...]] = dict.fromkeys(("rms_norm", "add_rms_norm"), ("mosaic_tpu",))
_TPU_LANES = 128

# Chip, then op: the backends to try, in order. Whatever is missing is left to XLA.
TABLE: dict[str, dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(("a100", "h100", "b200"), _NVIDIA),
    **dict.fromkeys(("v4", "v5e", "v5p", "v6e", "v7x"), _TPU),
}


def untuned(op_name: str, problem: Any, chip: Chip) -> tuple[str, ...]:
    """The kernel backends that `auto` tries for this problem, best first."""
    backends = TABLE.get(chip.name, {}).get(op_name, ())
    return () if backends and _xla_is_smaller(op_name, problem, chip) else backends


def _xla_is_smaller(op_name: str, problem: Any, chip: Chip) -> bool:
    """The shapes that are exceptions to the table."""
    if op_name in ("unscale_and_check", "all_finite"):
        return len(problem.shapes) == 1  # 3 launches against 4; two leaves are 5 against 4
    if op_name in _TPU and chip.platform == "tpu":
        # XLA may store such rows by columns, and then copies them for a kernel: at width 576, three times
        # the kernel's own bytes.
        return bool(problem.width % _TPU_LANES)
    return False
