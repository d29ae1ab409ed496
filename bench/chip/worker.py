"""The process that holds the device. It plans the tasks, and runs those that have no result yet."""

import contextlib
import dataclasses
import faulthandler
import functools
import io
import json
import sys
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import backends, families
from bench.chip.records import Options, Task, unfinished
from bench.ops import catalogue
from bench.ops.case import Case, TorchFunction
from bench.ops.measure import Prepared, WrongResult, repeat_plainly
from bench.ops.records import Journal, Result, selected
from bench.ops.worker import describe_machine, exit_if_device_is_lost, outcome
from bench.workload import Workload

_SAMPLES, _REHEARSAL_SAMPLES = 15, 2

Planned = Iterator[tuple[Task, Callable[[], Result]]]


class Runner:
    def __init__(self, options: Options, kernel_backends: list[str]) -> None:
        self.options, self.backends = options, kernel_backends
        self.platform = jax.default_backend()
        self._prepared: Prepared | None = None

    def plan(self) -> Planned:
        """Every task with the function that runs it, the most valuable first."""
        tiny = self.options.rehearse
        checks = families.collect("for_chip_checks", tiny)
        timings = families.collect("for_chip_timings", tiny)
        yield from self._for_each(checks, "check", self._checks)
        for case in catalogue.ceilings(self.platform, tiny):
            yield Task("ceiling", case.name, "XLA", ""), functools.partial(self._time, case, "XLA")
        yield from self._for_each(timings, "op", self._timings)
        yield from self._for_each({n: e for n, e in timings.items() if not e.missing}, "tune", self._tuning)

    def _for_each(
        self,
        entries: dict[str, families.Entry],
        kind: str,
        runs: Callable[[str, Workload], dict[str, Callable[[], Result]]],
    ) -> Planned:
        for name, entry in entries.items():
            if entry.missing:
                task = Task(kind, name, "auto", entry.family)
                yield task, functools.partial(task.ended, "skipped", entry.missing)
                continue
            for implementation, run in runs(name, entry.build()).items():
                yield Task(kind, name, implementation, entry.family), run

    def _case(self, name: str, workload: Workload) -> Case:
        """Leaves out a backend that lacks one of the dtypes, as `mosaic_tpu` lacks float16."""
        interpret = self.options.rehearse
        dtypes = {x.dtype for x in jax.tree.leaves(workload.args) if jnp.issubdtype(x.dtype, jnp.floating)}
        able = [
            backend
            for backend in self.backends
            if not any(backends.refusal(backend, interpret=interpret, dtype=dtype) for dtype in dtypes)
        ]
        return catalogue.as_case(name, workload, able, interpret)

    def _checks(self, name: str, workload: Workload) -> dict[str, Callable[[], Result]]:
        case = self._case(name, workload)
        if case.reference is not None:
            case = dataclasses.replace(case, baseline=None)  # saves compiling it
        names = self.backends if workload.per_backend else ["auto"]
        return {n: functools.partial(self._check, case, n) for n in names if n in case.implementations}

    def _timings(self, name: str, workload: Workload) -> dict[str, Callable[[], Result]]:
        case = self._case(name, workload)
        return {
            implementation: functools.partial(self._time, case, implementation)
            for implementation, function in case.implementations.items()
            if not isinstance(function, TorchFunction)
        }

    def _tuning(self, name: str, workload: Workload) -> dict[str, Callable[[], Result]]:
        return {"auto": functools.partial(self._tune, name, workload)} if workload.autotune else {}

    def _prepare(self, case: Case, copies: int | None) -> Prepared:
        if self._prepared is None or self._prepared.case is not case:
            self._prepared = None  # frees the previous case's arrays first
            self._prepared = Prepared(case, self.platform, copies=copies, rehearse=self.options.rehearse)
        return self._prepared

    def _check(self, case: Case, name: str) -> Result:
        result = self._prepare(case, copies=1).measure(name, 0, repeat_plainly)
        # A backend's result has a note only if part of the work fell back to jnp, and so went unchecked.
        status = "skipped" if name != "auto" and result.note else "ok"
        return dataclasses.replace(result, kind="check", status=status)

    def _time(self, case: Case, name: str) -> Result:
        copies, samples = (2, _REHEARSAL_SAMPLES) if self.options.rehearse else (None, _SAMPLES)
        return self._prepare(case, copies).measure(name, samples, repeat_plainly)

    def _tune(self, name: str, workload: Workload) -> Result:
        self._prepared = None
        with contextlib.redirect_stderr(_TuningLog(self.options.journal)) as log:
            rows = mp.autotune(workload.on("auto"), *workload.args).rows
        if wrong := [line.strip() for line in log.getvalue().splitlines() if "wrong result" in line]:
            raise WrongResult("; ".join(wrong))
        winners = (f"{row.op}: {row.backend} {row.tiles}".strip() for row in rows if row.backend != "xla")
        return Result(name, "auto", "ok", "; ".join(dict.fromkeys(winners)), "tune")


class _TuningLog(io.StringIO):
    """Copies each line that `mp.autotune` prints, such as a candidate's time, into the journal at once."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def write(self, text: str) -> int:
        if text.strip():
            self._journal.write("tuning", text.strip())
        return super().write(text)


def main(options: Options) -> None:
    journal = options.journal
    if options.families:
        families.__path__ = [options.families]
    kernel_backends = (
        [backends.quickest_interpreted_backend()] if options.rehearse else backends.native_backends()
    )
    if not kernel_backends:
        device = jax.devices()[0].device_kind
        journal.write(
            "usage", f"no kernel runs on JAX's default device ({device}). On a CPU, use --rehearse."
        )
        return
    runs = dict(Runner(options, kernel_backends).plan())
    if not journal.read("plan"):
        chosen = [dataclasses.asdict(task) for task in runs if selected(str(task), options.keywords)]
        if not chosen:
            names = "\n  ".join(map(str, runs))
            journal.write("usage", f"-k {options.keywords} selects nothing. The tasks are:\n  {names}")
            return
        journal.write(
            "machine", describe_machine() | {"backends": kernel_backends, "rehearsal": options.rehearse}
        )
        journal.write("plan", chosen)
    for task in unfinished(journal):
        journal.write("begun", [dataclasses.asdict(task), time.time()])
        # This timer runs outside the interpreter, so it also ends a process that is blocked in native code.
        faulthandler.dump_traceback_later(options.hang_seconds(task), exit=True)
        result = outcome(runs[task], task.case, task.implementation, task.kind, may_refuse=False)
        journal.add(result)
        print(
            f"[{time.time() - options.started:4.0f} s] {task}: {result.status} {result.note}", file=sys.stderr
        )
        if result.status == "failed":
            exit_if_device_is_lost()
    # The last timer is left running, in case the process hangs while it shuts down.


if __name__ == "__main__":
    main(Options(**json.loads(sys.argv[1])))
