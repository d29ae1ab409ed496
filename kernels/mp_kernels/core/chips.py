"""The facts about a chip that kernels depend on, and how a device is recognized as that chip."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

KIB = 1024
MIB = 1024 * KIB


@dataclasses.dataclass(frozen=True)
class Chip:
    """The target of a compilation.

    Attributes:
        name: A key of `CHIPS`, or the device kind of a chip that is not listed there.
        platform: JAX's lowering platform, such as "cuda", "tpu" or "cpu".
        kind: The value of `jax.Device.device_kind`, or "" if the device is unknown.
        cores: The number of SMs of a GPU, or of TensorCores of a TPU device.
        fast_memory: The bytes of shared memory that one GPU program may use, or of a TPU core's VMEM.
        capability: The CUDA compute capability, or (0, 0) if it is unknown.
    """

    name: str
    platform: str
    kind: str = ""
    cores: int = 1
    fast_memory: int = 0
    capability: tuple[int, int] = (0, 0)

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

# Products that contain a listed GPU, by a word in their device kind.
_GPU_WORDS = {
    "A100": "a100",
    "H100": "h100",
    "H200": "h100",
    "GH200": "h100",
    "B200": "b200",
    "GB200": "b200",
}
# Pallas does not know these names, and can lower for them only by asking a real device.
_GPU_WORDS_OF_REAL_DEVICES = _GPU_WORDS | {"A800": "a100", "H800": "h100"}
_TPU_KINDS = {chip.kind: chip.name for chip in CHIPS.values() if chip.platform == "tpu"} | {
    "TPU v5e": "v5e",
    "TPU v5p": "v5p",
    "TPU v6e": "v6e",
}
# Every GPU of compute capability 8.0 or later gives a program at least this much shared memory.
_LEAST_SHARED_MEMORY = 99 * KIB


def identify(platform: str, device: Any = None, devices: Sequence[Any] = ()) -> Chip:
    """The chip that a program is lowered for.

    Args:
        platform: JAX's lowering platform.
        device: The real or abstract device, if the program names one.
        devices: The real devices that the program may run on. If they are of several kinds and `device` is
            None, the chip is unknown.
    """
    if device is None and len({d.device_kind for d in devices}) == 1:
        device = devices[0]
    if device is None or platform not in ("cuda", "tpu") or platform_of(device) != platform:
        return Chip(platform, platform)
    kind = device.device_kind
    if platform == "tpu":
        listed = _TPU_KINDS.get(kind)
        return dataclasses.replace(CHIPS[listed], kind=kind) if listed else Chip(kind, platform, kind)
    if not kind.startswith("NVIDIA"):
        # Pallas cannot lower for a name such as "GRID A100-4C", which belongs to a virtual GPU.
        return Chip(kind, platform, kind)
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    # An abstract device has no compute capability, but the real one that it stands for may be present.
    real = next((d for d in (device, *devices) if d.device_kind == kind and hasattr(d, "id")), None)
    words = _GPU_WORDS if real is None else _GPU_WORDS_OF_REAL_DEVICES
    for word in kind.replace("-", " ").split():
        if word in words:
            chip = CHIPS[words[word]]
            return dataclasses.replace(chip, kind=kind, cores=cores or chip.cores)
    major, _, minor = str(getattr(real, "compute_capability", "0.0")).partition(".")
    capability = (int(major), int(minor[:1] or 0)) if major.isdigit() else (0, 0)
    return Chip(kind, platform, kind, cores or 1, _LEAST_SHARED_MEMORY, capability)


def of_device(device: Any) -> Chip:
    return identify(platform_of(device), device)


def platform_of(device: Any) -> str:
    """The lowering platform of a device. JAX calls both NVIDIA's and AMD's devices "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "AMD" in device.device_kind or "Radeon" in device.device_kind else "cuda"
