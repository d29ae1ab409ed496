"""The entry point. Measuring happens in a child process, so a crash or a hang fails only one case."""

import argparse
import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Sequence

from bench.ops import report
from bench.ops.records import Journal, Options, Result
from bench.toolchain_env import keep_libtpu_offline

_CHECKOUT = pathlib.Path(__file__).resolve().parents[2]


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    journal = Journal.of(options)
    try:
        journal.path.parent.mkdir(parents=True, exist_ok=True)
        journal.path.write_text("")
    except OSError as error:
        print(f"python -m bench ops: can't write to --output {options.output}: {error}", file=sys.stderr)
        return 2
    try:
        _measure_all(options, journal)
    except KeyboardInterrupt:
        journal.write("note", "The run was interrupted.")
    if not journal.results():
        reasons = journal.read("usage") or ["nothing was measured"]
        print(f"python -m bench ops: {reasons[0]}", file=sys.stderr)
        return 2
    print(report.write(journal, options))
    incomplete = [
        result.name for result in journal.results() if result.status != "ok" and not result.optional
    ]
    if incomplete:
        print(f"python -m bench ops: failed or skipped: {', '.join(incomplete)}", file=sys.stderr)
    return int(not journal.read("finished") or bool(incomplete))


def _parse(argv: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m bench ops",
        description="Checks and times each op on the default device, beside plain jnp (docs/benchmarks.md).",
    )
    parser.add_argument("--quick", action="store_true", help="fewer shapes and samples")
    parser.add_argument(
        "-k",
        dest="keywords",
        action="append",
        default=[],
        metavar="WORDS",
        help="only the measurements whose names contain all of these words, as in -k 'rms_norm-both auto'; "
        "repeat it for more",
    )
    parser.add_argument("--output", default="bench-results", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--rounds", type=positive_integer, metavar="N", help="samples of each measurement")
    parser.add_argument(
        "--time-limit",
        type=positive_integer,
        metavar="SECONDS",
        help="start nothing new after this long; the run fails if that leaves anything out",
    )
    parser.add_argument(
        "--catalogue",
        default=Options.catalogue,
        metavar="MODULE",
        help="a module with a `cases(platform, quick)` of your own",
    )
    args = parser.parse_args(argv)
    args.keywords = tuple(args.keywords)
    return Options(**vars(args), started=time.time())


def positive_integer(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def worker_environment() -> dict[str, str]:
    paths = [str(_CHECKOUT), str(_CHECKOUT / "kernels"), os.environ.get("PYTHONPATH")]
    return {
        # PyTorch needs GPU memory too, and a worker that crashed may not have released its own yet.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # The variables of an enclosing pytest run would switch pytest-benchmark off.
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # compile times are among the results
    }


def _measure_all(options: Options, journal: Journal) -> None:
    """Starts the worker again after each crash, as long as it makes progress."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        keep_libtpu_offline()
    environment = worker_environment()
    command = [sys.executable, "-m", "bench.ops.worker", json.dumps(dataclasses.asdict(options))]
    while not journal.read("finished"):
        begun = len(journal.read("begun"))
        status = subprocess.run(command, env=environment, check=False).returncode
        if len(journal.read("begun")) == begun:
            return
        case, implementation = journal.read("begun")[-1]
        if not any(
            (result.case, result.implementation) == (case, implementation) for result in journal.results()
        ):
            note = f"the process crashed or hung (exit status {status})"
            journal.add(Result(case, implementation, "failed", note))
