"""The process that holds the device. It takes the measurements that the journal does not have yet."""

import faulthandler
import functools
import importlib
import importlib.metadata
import json
import os
import pathlib
import platform
import sys
import time
import traceback
from collections.abc import Callable

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.ops.case import Case
from bench.ops.measure import Prepared, Repeat, Unavailable, WrongResult, repeat_plainly
from bench.ops.records import Journal, Options, Result, selected
from bench.workload import installed

# A kernel that deadlocks never returns, so its process is ended.
_CPU_HANG_SECONDS = 1200
_ACCELERATOR_HANG_SECONDS = 180
_VERSIONED = ("jax", "jaxlib", "libtpu", "numpy", "mp-kernels", "pytest-benchmark", "jmp", "tokamax", "torch")


class Session:
    def __init__(self, options: Options) -> None:
        self.options, self.journal = options, Journal.of(options)
        self.platform = jax.default_backend()
        self.catalogue = importlib.import_module(options.catalogue)
        self.cases = self.catalogue.cases(self.platform, options.quick)
        self._prepared: Prepared | None = None

    def pending(self) -> list[tuple[Case, str]]:
        """The selected measurements that have no result yet. Selecting any op selects the ceilings too."""
        pairs = [(case, name) for case in self.cases for name in case.implementations]
        chosen = [selected(f"{case.name} {name}", self.options.keywords) for case, name in pairs]
        with_ceilings = any(
            case.kind == "op" for (case, _), wanted in zip(pairs, chosen, strict=True) if wanted
        )
        done = {(result.case, result.implementation) for result in self.journal.results()}
        return [
            (case, name)
            for (case, name), wanted in zip(pairs, chosen, strict=True)
            if (wanted or (with_ceilings and case.kind == "ceiling")) and (case.name, name) not in done
        ]

    def take(self, case: Case, name: str, repeat: Repeat) -> Result:
        """Never raises: whatever goes wrong is this measurement's result."""
        self.journal.write("begun", [case.name, name])
        limit = _CPU_HANG_SECONDS if self.platform == "cpu" else _ACCELERATOR_HANG_SECONDS
        faulthandler.dump_traceback_later(
            limit * (self._rounds(case) if case.kind == "compile" else 1), exit=True
        )
        time_limit = self.options.time_limit
        if time_limit is not None and time.time() - self.options.started > time_limit:
            note = f"not begun within the time limit of {time_limit} s"
            result = Result(case.name, name, "skipped", note, case.kind)
        else:
            # A full run has cases that some chips can't take, such as f16 on a TPU. A quick run has none.
            measure = functools.partial(self._measure, case, name, repeat)
            result = outcome(measure, case.name, name, case.kind, may_refuse=not self.options.quick)
        self.journal.add(result)
        print(
            f"[{time.time() - self.options.started:4.0f} s] {result.name}: {result.status}", file=sys.stderr
        )
        if result.status == "failed":
            exit_if_device_is_lost()
        faulthandler.cancel_dump_traceback_later()
        return result

    def _measure(self, case: Case, name: str, repeat: Repeat) -> Result:
        if self._prepared is None or self._prepared.case is not case:
            self._prepared = None  # frees the last case's arrays first
            self._prepared = Prepared(case, self.platform)
        return self._prepared.measure(name, self._rounds(case), repeat)

    def _rounds(self, case: Case) -> int:
        if case.kind == "compile":
            return 1 if self.options.quick else 3
        return self.options.rounds or (9 if self.options.quick else 31)


def outcome(measure: Callable[[], Result], case: str, name: str, kind: str, may_refuse: bool) -> Result:
    """Calls `measure`, and turns whatever goes wrong into a result."""
    try:
        return measure()
    except mp.UnsupportedError as error:
        return Result(case, name, "skipped", _first_line(error), kind, optional=may_refuse)
    except Unavailable as error:
        return Result(case, name, "skipped", _first_line(error), kind, optional=True)
    except WrongResult as error:
        return Result(case, name, "failed", f"wrong result: {error}", kind)
    except Exception as error:
        traceback.print_exc()
        return Result(case, name, "failed", f"{type(error).__name__}: {_first_line(error)}", kind)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


def exit_if_device_is_lost() -> None:
    """After an illegal memory access CUDA fails every later call, until a new process starts."""
    try:
        (jnp.ones(8) + 1).block_until_ready()
    except (RuntimeError, ValueError):
        os._exit(1)


def describe_machine() -> dict[str, object]:
    device = jax.devices()[0]
    versions = {"python": platform.python_version()}
    for package in _VERSIONED:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "platform": device.platform,
        "chip": _cpu_name() if device.platform == "cpu" else device.device_kind,
        "runtime": device.client.platform_version,
        "cpu_cores": os.cpu_count(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "versions": versions,
    }


def _cpu_name() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def main(options: Options) -> None:
    session = Session(options)
    journal, pending = session.journal, session.pending()
    if not pending and not journal.results():
        names = "\n  ".join(case.name for case in session.cases)
        journal.write("usage", f"-k {list(options.keywords)} selects nothing. The cases are:\n  {names}")
        return
    journal.write("machine", describe_machine())
    if hasattr(session.catalogue, "notes"):
        for note in session.catalogue.notes(session.platform, options.quick):
            journal.write("note", note)
    if installed("pytest") and installed("pytest_benchmark"):
        from bench.ops import suite

        suite.run(session.take, pending, pathlib.Path(options.output))
    else:
        journal.write("note", "pytest-benchmark is not installed; a plain loop took the same samples.")
        for case, name in pending:
            session.take(case, name, repeat_plainly)
    if not session.pending():
        journal.write("finished")


if __name__ == "__main__":
    main(Options(**json.loads(sys.argv[1])))
