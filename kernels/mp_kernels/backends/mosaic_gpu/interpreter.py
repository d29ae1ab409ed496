"""Runs Mosaic GPU kernels in JAX's interpreter, and presents them as pure functions.

The interpreter can't run inside a user's program, for three reasons. Its callbacks are ordered effects, which
`jax.checkpoint` and multi-device programs refuse. It keeps the simulated memory in global variables, which
concurrent kernels would share. And a waiting warpgroup blocks a thread of the CPU client that has to wake it.
So the interpreter runs in a subprocess, one kernel at a time, and the user's program contains only a callback
with no effects.
"""

import atexit
import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

from mp_kernels.backends.mosaic_gpu import opaque
from mp_kernels.core.chips import CHIPS

# The interpreter prints this when it finds a race. JAX 0.11 raises no error, so we look for this text.
_RACE = "RACE DETECTED"


class InterpreterError(RuntimeError):
    """The interpreter found a fault in a kernel, or could not run it."""


def interpret(
    launch: Callable[..., Sequence[jax.Array]],
    static: tuple[Any, ...],
    *arrays: jax.Array,
    params: Any = True,
) -> Sequence[jax.Array]:
    """Returns `launch(*static, *arrays)`, with its kernels interpreted and checked for races.

    Both `launch` and `static` are pickled, so `launch` must be a module-level function. `params` is True for
    the default settings, or an `InterpretGPUParams`.
    """
    if params is True:
        params = plgpu.InterpretGPUParams(detect_races=True)  # type: ignore[attr-defined]

    def callback(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        return _worker.run((launch, static, params), arrays)

    # `jax.pure_callback` can deadlock here. It first puts the operands on a device, which may need one of the
    # CPU client's threads while all of them are inside callbacks.
    def lower(ctx: Any, *operands: Any) -> Any:
        return mlir.emit_python_callback(
            ctx, callback, None, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=False
        )[0]

    results = jax.eval_shape(functools.partial(launch, *static), *arrays)
    return opaque.call(callback, results, *arrays, lower=lower)


class _Worker:
    """The interpreter's subprocess. It starts on first use, and ends when its standard input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def run(self, job: Any, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        request = pickle.dumps((job, [np.asarray(array) for array in arrays]))
        with self._lock:
            try:
                results, failure = self._exchange(request)
            except BaseException:
                self.stop()  # Otherwise the next kernel would receive this one's results.
                raise
            if failure:
                self.stop()  # A failed kernel leaves the interpreter's global state inconsistent.
                raise InterpreterError(failure)
        return results

    def _exchange(self, request: bytes) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_worker_environment(),
            )
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise InterpreterError(
                f"The Mosaic GPU interpreter's process ended with status {self._process.wait()}; "
                "see its messages on standard error."
            ) from None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _worker_environment() -> dict[str, str]:
    # The caller's JAX and XLA settings are meant for the caller's program, not for the interpreter.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_"))}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        "JAX_PLATFORMS": "cpu",
        "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
        # A warpgroup that waits on a barrier occupies a thread, so one thread for each core is too few.
        "PJRT_NPROC": "16",
        # A GPU does a kernel's arithmetic as written, so XLA must not reassociate it or skip a rounding.
        # Optimisation is off because it would take longer than these programs run.
        "XLA_FLAGS": "--xla_disable_hlo_passes=algsimp --xla_allow_excess_precision=false "
        "--xla_backend_optimization_level=0",
        "OPENBLAS_NUM_THREADS": "1",
    }


_worker = _Worker()
atexit.register(_worker.stop)


@functools.lru_cache(maxsize=64)
def _compile(job: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[..., Any]:
    launch, static, params = job
    with (
        jax.sharding.use_abstract_mesh(CHIPS["h100"].abstract_mesh()),
        plgpu.force_gpu_interpret_mode(params),  # type: ignore[attr-defined]
    ):
        return jax.jit(functools.partial(launch, *static)).lower(*types).compile()


def _run_job(job: Any, arrays: Sequence[np.ndarray]) -> tuple[Any, str | None]:
    """Returns the job's results, and a description of its failure if it failed."""
    results, failure = None, None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
            results = tuple(np.asarray(result) for result in _compile(job, types)(*arrays))
            jax.effects_barrier()
        except Exception:
            failure = traceback.format_exc()
    if _RACE in printed.getvalue():
        failure = _RACE + printed.getvalue().split(_RACE)[1]
    return results, failure and f"Interpreting {job[0].__module__} with {job[1]}:\n{failure}"


def serve() -> None:
    """The subprocess's main loop: reads pickled jobs from stdin, and writes their results to stdout."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that is printed goes to stderr, so that it can't corrupt the results.
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pickle.dump(_run_job(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
