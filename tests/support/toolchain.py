"""Compile checks: these run the real GPU and TPU compilers, in one subprocess for each chip.

    def product(size):
        a = shaped((size, size), "bfloat16")
        return Case(jnp.matmul, (a, a))

    @on_gpus
    def test_product(target):
        assert compiled(target, product, 4096).launches == 1

A case is compiled when a test first asks for it, so `-k` and every way of distributing tests work.
"""

import atexit
import pickle

import jax
import pytest

from bench.compile.harness import missing_toolchain
from bench.compile.report import MIB, Case, Report
from bench.compile.worker import CompileError, Worker
from mp_kernels.core.chips import CHIPS

__all__ = ["GPUS", "MIB", "TPUS", "Case", "CompileError", "compiled", "on", "on_gpus", "on_tpus", "shaped"]

GPUS = tuple(name for name, chip in CHIPS.items() if chip.platform == "cuda")
TPUS = tuple(name for name, chip in CHIPS.items() if chip.platform == "tpu")

_workers: dict[str, Worker] = {}
_reports: dict[bytes, Report] = {}


def on(*targets):
    """Parametrises a test over `target`, with each one's toolchain marker and its group for `loadgroup`."""

    def marked(target):
        toolchain = pytest.mark.gpu_toolchain if target in GPUS else pytest.mark.tpu_toolchain
        return pytest.param(target, marks=[toolchain, pytest.mark.xdist_group(target)])

    return pytest.mark.parametrize("target", [marked(target) for target in targets])


on_gpus = on(*GPUS)
on_tpus = on(*TPUS)


def shaped(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(target, build, *args, **kwargs):
    """The `Report` of the `Case` that `build(*args, **kwargs)` returns in the target's process.

    `build` is a module-level function, and its arguments can be pickled. Raises `CompileError`.
    """
    if advice := missing_toolchain(target):
        pytest.skip(advice)
    if target not in _workers:
        _workers[target] = Worker(target)
        atexit.register(_workers[target].close)
    key = pickle.dumps((target, build, args, kwargs))
    if key not in _reports:
        _reports[key] = _workers[target].compile(build, *args, **kwargs)
    return _reports[key]
