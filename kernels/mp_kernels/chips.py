"""A chip's facts, as a value."""

import dataclasses
from typing import Any

import jax

KIB = 1024
MIB = 1024 * KIB


@dataclasses.dataclass(frozen=True)
class Chip:
    """What tile heuristics and refusals may know about the compile target."""

    name: str  # a key of CHIPS, or the device kind of a chip that isn't listed
    platform: str  # JAX's lowering platform: "cuda", "tpu", "cpu", ...
    kind: str = ""  # as in `jax.Device.device_kind`
    cores: int = 1  # SMs on a GPU, TensorCores a device on a TPU
    fast_memory: int = 0  # bytes of shared memory one GPU program may ask for, or of a TPU core's VMEM
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability; (0, 0) where unknown

    def abstract_mesh(self) -> jax.sharding.AbstractMesh:
        """A mesh without axes, under which CPU-only JAX lowers for this chip."""
        platform = "gpu" if self.platform == "cuda" else self.platform
        device = jax.sharding.AbstractDevice(device_kind=self.kind, num_cores=self.cores, platform=platform)
        return jax.sharding.AbstractMesh((), (), abstract_device=device)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("a100", "cuda", "NVIDIA A100-SXM4-80GB", 108, 163 * KIB, (8, 0)),
        Chip("h100", "cuda", "NVIDIA H100 80GB HBM3", 132, 227 * KIB, (9, 0)),
        Chip("b200", "cuda", "NVIDIA B200", 148, 227 * KIB, (10, 0)),
        Chip("v4", "tpu", "TPU v4", 2, 16 * MIB),
        Chip("v5e", "tpu", "TPU v5 lite", 1, 128 * MIB),
        Chip("v5p", "tpu", "TPU v5", 2, 64 * MIB),
        Chip("v6e", "tpu", "TPU v6 lite", 1, 128 * MIB),
        Chip("v7x", "tpu", "TPU7x", 1, 64 * MIB),
    )
}

# Boards that carry a listed GPU, by a word of their device kind.
_GPU_WORDS = {
    "A100": "a100",
    "A800": "a100",
    "H100": "h100",
    "H800": "h100",
    "H200": "h100",
    "GH200": "h100",
    "B200": "b200",
    "GB200": "b200",
}
_TPU_KINDS = {chip.kind: chip.name for chip in CHIPS.values() if chip.platform == "tpu"} | {
    "TPU v5e": "v5e",
    "TPU v5p": "v5p",
    "TPU v6e": "v6e",
}
# The least that any GPU of compute capability 8.0 or later grants a program.
_LEAST_SHARED_MEMORY = 99 * KIB


def identify(platform: str, device: Any = None) -> Chip:
    """The chip behind a real or abstract device, when lowering for `platform`."""
    if device is None or platform not in ("cuda", "tpu") or platform_of(device) != platform:
        return Chip(platform, platform)
    kind = device.device_kind
    if platform == "tpu":
        listed = _TPU_KINDS.get(kind)
        return dataclasses.replace(CHIPS[listed], kind=kind) if listed else Chip(kind, platform, kind)
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    for word in kind.replace("-", " ").split():
        if word in _GPU_WORDS:
            chip = CHIPS[_GPU_WORDS[word]]
            return dataclasses.replace(chip, kind=kind, cores=cores or chip.cores)
    # An abstract device has no compute capability, but the real one that it stands for may be here.
    device = next((d for d in (device, *jax.devices()) if d.device_kind == kind and hasattr(d, "id")), device)
    major, _, minor = str(getattr(device, "compute_capability", "0.0")).partition(".")
    capability = (int(major), int(minor[:1] or 0)) if major.isdigit() else (0, 0)
    return Chip(kind, platform, kind, cores or 1, _LEAST_SHARED_MEMORY, capability)


def of_device(device: Any) -> Chip:
    return identify(platform_of(device), device)


def platform_of(device: Any) -> str:
    """The lowering platform of a device. JAX calls both NVIDIA's and AMD's devices "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "AMD" in device.device_kind or "Radeon" in device.device_kind else "cuda"
