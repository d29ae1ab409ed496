"""Runs a function on one backend and checks that the program holds that backend's kernels.

A backend is compiled if the default device is one of its chips, and is otherwise interpreted on the CPU.
"""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

import mp_core as mp
from mp_kernels.compat import HAS_PALLAS_TRITON
from mp_kernels.core import chips

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)
_KERNEL = re.compile(
    r"\b(matmul|ragged_dot|(?:rms|layer)_norm(?:_bwd)?|unscale|grad_stats|cross_entropy)"
    r"_(triton|mosaic_gpu|mosaic_tpu)"
)

NO_TRITON = "JAX 0.12.2 removed Pallas Triton"
NO_NNX = "flax.nnx does not import on this JAX"
# CI permits skips by their reason, so a test skips only through one of these markers.
needs_mosaic_gpu = pytest.mark.skipif(not HAS_MOSAIC_GPU, reason="mosaic_gpu needs JAX 0.11.2")
# These two are resolved in skips.py. They have names, so that CI can select their tests on an older JAX.
needs_triton, needs_nnx = pytest.mark.needs_triton, pytest.mark.needs_nnx
_REQUIREMENTS = {"triton": [needs_triton], "mosaic_gpu": [needs_mosaic_gpu]}

# A backend for tests that need any GPU kernel. Every supported JAX has at least one of the two.
GPU_BACKEND = "triton" if HAS_PALLAS_TRITON else "mosaic_gpu"


def requirements(name):
    """The markers that skip a test where this JAX lacks the backend `name`."""
    return list(_REQUIREMENTS.get(name, []))


def native_backends(chip):
    """The kernel backends that this chip runs without an interpreter."""
    if chip.platform == "cuda" and chip.capability >= (8, 0) and chip.has_pallas:
        return {"triton", "mosaic_gpu"}
    return {"mosaic_tpu"} if chip.platform == "tpu" else set()


def kernels_in(text):
    """The (op, backend) pairs that a lowered or compiled program names."""
    return set(_KERNEL.findall(text))


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    interpret: bool

    @classmethod
    def on(cls, chip, name):
        return cls(name, name != "jnp" and name not in native_backends(chip))

    @property
    def options(self):
        """An op's keyword arguments. With `backend=`, an unsupported input raises and can't fall back."""
        return {"backend": self.name, "interpret": self.interpret}

    @property
    def halves(self):
        return (BF16,) if self.name == "mosaic_tpu" else (BF16, F16)

    def expect(self, kernels):
        return set() if self.name == "jnp" else {(kernel, self.name) for kernel in kernels.split()}

    def lower(self, kernels, fn, *args, **jit_options):
        """The program of `fn(*args)`, which must hold just these kernels."""
        lowered = jax.jit(fn, **jit_options).lower(*args)
        assert kernels_in(lowered.as_text(debug_info=True)) == self.expect(kernels)
        return lowered

    def run(self, kernels, fn, *args, **jit_options):
        """`fn(*args)`, through just these kernels, and with no leaf left to jnp."""
        lowered = self.lower(kernels, fn, *args, **jit_options)
        if "unscale" in kernels or "grad_stats" in kernels:
            assert not any("go to jnp" in row.reason for row in mp.explain(fn, *args).rows)
        return lowered.compile()(*args)

    def __str__(self):
        return self.name + ("-interpreted" if self.interpret else "")


def over(*names, dtypes=None, slow=()):
    """Parametrises `backend`, and `dtype` over those of `dtypes` that each backend has.

    A case whose backend or dtype is in `slow` runs only with --slow, unless its kernels run on their chip.
    """
    chip = chips.of_device(jax.devices()[0])
    cases = []
    for name in names or ("jnp", "triton", "mosaic_tpu", "mosaic_gpu"):
        backend = Backend.on(chip, name)
        on_chip = name in native_backends(chip)
        for dtype in [d for d in dtypes if d == F32 or d in backend.halves] if dtypes else [None]:
            marks = requirements(name)
            if not on_chip and {name, getattr(dtype, "__name__", None)} & set(slow):
                marks.append(pytest.mark.slow)
            values = (backend, dtype) if dtypes else (backend,)
            cases.append(
                pytest.param(
                    *values, id=f"{backend}-{dtype.__name__}" if dtypes else str(backend), marks=marks
                )
            )
    return pytest.mark.parametrize("backend" if dtypes is None else "backend, dtype", cases)


WITH_F16 = ("jnp", "triton", "mosaic_gpu")
