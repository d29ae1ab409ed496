"""A subprocess that compiles for one target, so that a compiler abort fails only one case."""

import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from bench.compile.report import Case, Report
from bench.toolchain_env import keep_libtpu_offline

_ROOT = pathlib.Path(__file__).resolve().parents[2]


class CompileError(RuntimeError):
    """A case raised, crashed its process, or ran out of time."""


class Worker:
    """Starts its process on first use, and again after a crash."""

    def __init__(self, target: str, timeout: float = 900) -> None:
        self.target = target
        self.timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, build: Callable[..., Case], *args: Any, **kwargs: Any) -> Report:
        """Compiles `build(*args, **kwargs)`. All three are pickled, so `build` must be top-level."""
        request = pickle.dumps((build, args, kwargs))
        if self._process is None:
            self._start()
        start = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(self.timeout):
                raise TimeoutError(f"no answer in {self.timeout} s")
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            self._log.seek(start)
            output = self._log.read().decode(errors="replace")[-4000:]
            self.close()
            raise CompileError(f"The compiler for {self.target} stopped ({error!r}):\n{output}") from None
        except BaseException:
            self.close()  # otherwise the next case would receive this one's answer
            raise
        if isinstance(answer, Report):
            if answer.aliased_bytes is None:
                self.close()  # its compiler is still generating code that is not needed
            return answer
        raise CompileError(answer)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._folder.cleanup()
            self._process = None

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        # A process that is killed can't remove its dumps, so they go in a folder of ours.
        self._folder = tempfile.TemporaryDirectory(prefix="compile-")
        self._log = pathlib.Path(self._folder.name, "log").open("a+b")  # noqa: SIM115 (`close` closes it)
        paths = [str(_ROOT), str(_ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        # A program that came from the compilation cache would leave no dump.
        settings = {
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TMPDIR": self._folder.name,
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "bench.compile.worker", self.target, str(theirs.fileno())],
                env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(paths)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )


def _serve(target: str, connection: Connection) -> None:
    keep_libtpu_offline()
    from bench.compile.harness import compile_case, prepare

    prepare(target)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            build, args, kwargs = pickle.loads(request)
            connection.send(compile_case(target, build(*args, **kwargs)))
        except Exception:
            connection.send(traceback.format_exc())


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
