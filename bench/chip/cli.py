"""The entry point. It never imports JAX, so that only its one worker process holds the device."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Sequence

from bench.chip import report
from bench.chip.records import Options, Task, unfinished
from bench.ops.cli import positive_integer, worker_environment
from bench.toolchain_env import keep_libtpu_offline

# The part of the time limit that is kept for stopping the worker and writing the report.
_RESERVED_SECONDS = 10


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    journal = options.journal
    try:
        journal.path.parent.mkdir(parents=True, exist_ok=True)
        journal.path.write_text("")
        options.tuning_cache.unlink(missing_ok=True)
    except OSError as error:
        print(f"python -m bench chip: can't write to --output {options.output}: {error}", file=sys.stderr)
        return 2
    try:
        why_stopped = _run_workers(options)
    except KeyboardInterrupt:
        why_stopped = "the run was interrupted"
    if not journal.read("plan"):
        reasons = journal.read("usage") or [f"nothing ran, because {why_stopped}"]
        print(f"python -m bench chip: {reasons[0]}", file=sys.stderr)
        return 2
    for task in unfinished(journal):
        journal.add(task.ended("skipped", why_stopped))
    text = report.markdown(options)
    journal.path.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    return int(any(result.status != "ok" for result in journal.results()))


def _parse(argv: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m bench chip",
        description="Check every kernel on this machine's accelerator against float64, time the headline "
        "cases beside XLA, and then autotune (docs/benchmarks.md).",
    )
    add = parser.add_argument
    add("--rehearse", action="store_true", help="run the same code on the CPU, at tiny sizes")
    add("--output", default="bench-results", metavar="DIR", help="default: %(default)s")
    add(
        "-k",
        dest="keywords",
        action="append",
        default=[],
        metavar="WORDS",
        help="only the tasks whose names contain all these words, as in -k 'check matmul'; repeat for more",
    )
    add_seconds = functools.partial(add, type=positive_integer, metavar="SECONDS")
    add_seconds("--time-limit", default=540, help="for the whole command (default: %(default)s)")
    add_seconds("--case-limit", help="for one task (default: 60 for a check, else 150)")
    add("--families", metavar="DIR", help="take the benchmark families from here instead of bench/families")
    args = parser.parse_args(argv)
    if args.families and not pathlib.Path(args.families).is_dir():
        parser.error(f"--families must be a folder, got {args.families}")
    return Options(**vars(args), started=time.time())


def _run_workers(options: Options) -> str:
    """Starts a new worker after each crash or hang. Returns the reason for any task left without a result."""
    journal = options.journal
    if options.rehearse or os.environ.get("JAX_PLATFORMS") == "cpu":
        keep_libtpu_offline()
    # With a new cache, `auto` is timed untuned, and the user's own tuning results are left alone.
    environment = worker_environment() | {"MP_TUNING_CACHE": str(options.tuning_cache)}
    if options.rehearse:
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-m", "bench.chip.worker", json.dumps(dataclasses.asdict(options))]
    deadline = options.started + options.time_limit - _RESERVED_SECONDS
    while not journal.read("plan") or unfinished(journal):
        begun = len(journal.read("begun"))
        status = _run_until(deadline, command, environment)
        if status is None:
            return f"the time limit of {options.time_limit} s was reached"
        if len(journal.read("begun")) == begun:
            return f"the worker process could not start (exit status {status})"
        fields, began_at = journal.read("begun")[-1]
        if (task := Task(**fields)) in unfinished(journal):
            if time.time() - began_at >= options.hang_seconds(task):
                journal.write("hung", fields)
                journal.add(task.ended("failed", f"it was stopped after {options.hang_seconds(task)} s"))
            else:
                journal.add(task.ended("failed", f"the process crashed (exit status {status})"))
    return ""


def _run_until(deadline: float, command: Sequence[str], environment: dict[str, str]) -> int | None:
    """Returns the exit status, or None if the process had to be killed at the deadline."""
    process = subprocess.Popen(command, env=environment)
    try:
        return process.wait(deadline - time.time())
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        # A process that is stuck in the GPU driver may not die, and the report must still be written.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_RESERVED_SECONDS / 2)
