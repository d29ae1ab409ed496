"""The kernel backends, and the chips, JAX versions and dtypes that each one supports."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from mp_kernels import compat
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.chips import CHIPS, Chip
from mp_kernels.core.errors import Refusal


@dataclasses.dataclass(frozen=True)
class Backend:
    """The facts that hold for all of a backend's kernels.

    Attributes:
        name: What users pass as `backend=`.
        runs_on: The supported chips, as error messages describe them.
        model_chip: The chip whose tiles the interpreter uses on a machine that the backend does not run on.
        dtypes: The dtypes that its kernels read and write.
        capabilities: The lowest and the highest CUDA compute capability.
        least_jax: The oldest JAX version.
        takes_auto_axes: True if its chips' compiler can call back for one device's code under Auto axes.
        interpreted_on_host: True if its interpreter uses host callbacks, which that code cannot contain.
        is_pallas: False for a vendor's library, which has no interpreter.
    """

    name: str
    runs_on: str
    model_chip: Chip
    dtypes: tuple[np.dtype, ...] = (BF16, F16, F32)
    capabilities: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (99, 0))
    least_jax: tuple[int, ...] = ()
    takes_auto_axes: bool = True
    interpreted_on_host: bool = False
    is_pallas: bool = True

    def chip_refusal(self, chip: Chip) -> Refusal | None:
        """Why the backend does not run on this chip, or None if it does."""
        interpret = "interpret=True to run the kernel on any machine" if self.is_pallas else ""
        if chip.platform != self.model_chip.platform:
            return Refusal(f"runs on {self.runs_on}, not on {chip.name}", interpret)
        if not chip.kind:
            reason = f"needs to know which {chip.platform} chip it is lowered for"
            return Refusal(reason, "an abstract mesh that has an abstract_device")
        lowest, highest = self.capabilities
        if not lowest <= chip.capability <= highest or (chip.platform == "tpu" and chip.name not in CHIPS):
            return Refusal(f"runs on {self.runs_on}, not on {chip.kind}", interpret)
        if self.is_pallas and not chip.has_pallas:
            return Refusal(f"needs Pallas, which does not recognize a GPU named {chip.kind!r}", interpret)
        return None

    def version_refusal(self) -> Refusal | None:
        """Why the installed JAX lacks the backend, or None if it has it."""
        if self.least_jax > compat.JAX_VERSION:
            least = ".".join(map(str, self.least_jax))
            return Refusal(f"needs JAX {least} or later (this is {jax.__version__})", "a newer JAX")
        if self.name == "triton" and not compat.HAS_PALLAS_TRITON:
            return Refusal(
                f"needs Pallas Triton, which JAX {jax.__version__} no longer has",
                "backend='mosaic_gpu', or JAX 0.12.1 (the `triton` extra installs it)",
            )
        return None


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "triton",
            "NVIDIA GPUs of compute capability 8.0 and up",
            CHIPS["h100"],
            capabilities=((8, 0), (99, 0)),
        ),
        Backend(
            "mosaic_gpu",
            "NVIDIA Ampere, Hopper and Blackwell GPUs",
            CHIPS["h100"],
            capabilities=((8, 0), (12, 9)),
            least_jax=(0, 11, 2),
            interpreted_on_host=True,
        ),
        Backend("mosaic_tpu", "TPU v4 to v7x", CHIPS["v5e"], dtypes=(BF16, F32), takes_auto_axes=False),
        Backend(
            "cudnn",
            "NVIDIA Ampere, Hopper and Blackwell GPUs",
            CHIPS["h100"],
            dtypes=(BF16, F16),
            capabilities=((8, 0), (12, 9)),
            is_pallas=False,
        ),
    )
}


@contextlib.contextmanager
def without_deprecation_warning(backend: str) -> Iterator[None]:
    """Hides JAX's warning that Pallas Triton is deprecated, which a user of `auto` cannot act on."""
    if backend != "triton":
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton.*", DeprecationWarning)
        yield
