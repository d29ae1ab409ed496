"""Compiles a case in this process. Compilers keep state, so a process should stay with one target.

Where libtpu is installed, `toolchain_env.keep_libtpu_offline()` must have run before this is imported.
"""

import atexit
import concurrent.futures
import contextlib
import functools
import importlib.util
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from bench.compile import hlo, machine_code, traffic
from bench.compile.report import Case, Report
from bench.compile.targets import lower_on, target_mesh
from mp_kernels.core.chips import CHIPS

# These dump only the table of unit use and spills, from the last stage of the TPU compiler.
_LLO_FLAGS = "--xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final_hlo-static"
# From JAX 0.12, XLA asks cuDNN to build its kernels while it compiles, which fails without a GPU driver. The
# option that skips this also stops XLA from using cuBLAS, so it is set only for programs that call cuDNN.
_CUDNN_NEEDS_A_DRIVER = jax.__version_info__ >= (0, 12)


def missing_toolchain(target: str) -> str | None:
    """Says what to install in order to compile for the target. None if nothing is missing."""
    if target not in CHIPS:
        raise ValueError(f"Unknown target {target!r}. The targets are {', '.join(CHIPS)}.")
    if CHIPS[target].platform == "tpu":
        extra, present = "tpu", importlib.util.find_spec("libtpu") is not None
    else:
        extra = "cuda13"
        present = bool(importlib.util.find_spec("jax_cuda13_plugin") and machine_code.find_ptxas())
    return None if present else f'Compiling for {target} needs no chip. Run: pip install "jax[{extra}]"'


@functools.cache
def _llo_dump() -> pathlib.Path:
    """libtpu reads its flags once, when it is first used, so a process has one folder for all its dumps."""
    folder = tempfile.mkdtemp(prefix="llo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = f"--xla_jf_dump_to={folder} {_LLO_FLAGS}"
    os.environ["LIBTPU_INIT_ARGS"] = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {flags}".strip()
    return pathlib.Path(folder)


@contextlib.contextmanager
def _dumping(target: str, inspect: str) -> Iterator[tuple[pathlib.Path, dict[str, Any] | None]]:
    """An empty folder that the compiler dumps into, and the compiler options that make it do so."""
    if CHIPS[target].platform == "tpu":
        for stale in _llo_dump().iterdir():
            stale.unlink()
        yield _llo_dump(), None
        return
    with tempfile.TemporaryDirectory() as dump, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump):
        options = {"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"}
        yield pathlib.Path(dump), None if inspect == "none" else options


def prepare(target: str) -> None:
    """Call this before anything asks for the target's devices."""
    if advice := missing_toolchain(target):
        raise ModuleNotFoundError(advice)
    if CHIPS[target].platform == "tpu":
        _llo_dump()


def _until_hlo_is_final(target: str, lowered: Any) -> Report:
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with _dumping(target, "none") as (llo, _), folder as dump:
        pool = concurrent.futures.ThreadPoolExecutor(1)
        compiling = pool.submit(lowered.compile, compiler_options={"xla_dump_to": dump})
        pool.shutdown(wait=False)
        # The final HLO is the first file there, so it is complete once there is a second.
        while not compiling.done() and len(list(llo.iterdir())) < 2:
            concurrent.futures.wait([compiling], timeout=0.1)
        if compiling.done():
            compiling.result()
        text = next(llo.glob("*-TLP-hlo.txt")).read_text()
        buffers = next(pathlib.Path(dump).glob("*-buffer-assignment.txt")).read_text()
    # This matches HBM only, because XLA prints a color before the kind of any other allocation.
    sizes = re.findall(
        r"^allocation \d+: size (\d+), (?:page \d+, )?preallocated-temp", buffers, re.MULTILINE
    )
    return Report(target, traffic.launches(hlo.parse(text)), (), sum(map(int, sizes)), None, text)


def compile_case(target: str, case: Case) -> Report:
    prepare(target)
    with case.scope():
        mesh = case.mesh if isinstance(case.mesh, jax.sharding.Mesh) else target_mesh(target, case.mesh)
        lowered = lower_on(mesh, case.fn, case.args, case.donate)
    is_tpu = CHIPS[target].platform == "tpu"
    if case.hlo_only and is_tpu:
        return _until_hlo_is_final(target, lowered)
    read_kernels = machine_code.tpu_kernels if is_tpu else machine_code.gpu_kernels
    with _dumping(target, case.inspect) as (dump, options):
        if _CUDNN_NEEDS_A_DRIVER and re.search(r"__cudnn\$| on cudnn, ", lowered.as_text()):
            options = (options or {}) | {"xla_gpu_experimental_disable_binary_libraries": True}
        compiled = lowered.compile(compiler_options=options)
        text = compiled.as_text()
        module = hlo.parse(text)
        kernels = read_kernels(dump, module, case.inspect)
    steps, memory = traffic.launches(module), compiled.memory_analysis()
    if case.inspect != "none" and any(step.pallas for step in steps) and not any(k.pallas for k in kernels):
        # Otherwise a check for spills would pass without having looked at any kernel.
        raise RuntimeError(f"The program holds Pallas kernels, but the {target} compiler dumped none.")
    return Report(target, steps, kernels, memory.temp_size_in_bytes, memory.alias_size_in_bytes, text)
