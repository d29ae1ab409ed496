"""`python -m bench compile --target CHIP`."""

import argparse
import contextlib
import dataclasses
import json
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence

from bench.toolchain_env import keep_libtpu_offline

# This command only compiles: it leaves alone any accelerator that is there. JAX reads both on import.
os.environ["JAX_PLATFORMS"] = "cpu"
keep_libtpu_offline()

import jax  # noqa: E402

from bench.compile import programs  # noqa: E402
from bench.compile.harness import missing_toolchain  # noqa: E402
from bench.compile.table import Row, markdown  # noqa: E402
from bench.compile.worker import CompileError, Worker  # noqa: E402
from mp_kernels.chips import CHIPS, Chip  # noqa: E402
from mp_kernels.dispatch import BACKENDS  # noqa: E402


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench compile",
        description="Compile for a chip that need not be there, and count launches, bytes, registers and "
        'spills beside XLA\'s version of plain jnp. Needs "jax[cuda13]" or "jax[tpu]".',
    )
    parser.add_argument("--target", required=True, choices=CHIPS)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=programs.PROGRAMS,
        default=list(programs.PROGRAMS),
        metavar="PROGRAM",
        help=f"some of: {', '.join(programs.PROGRAMS)}",
    )
    parser.add_argument("--json", type=pathlib.Path, metavar="FILE", help="also write the rows to this file")
    parser.add_argument("--verbose", action="store_true", help="list every launch and kernel")
    return parser


def _kernel_backends(chip: Chip) -> list[str]:
    return [
        name
        for name, backend in BACKENDS.items()
        if backend.model_chip.platform == chip.platform
        and backend.capabilities[0] <= chip.capability <= backend.capabilities[1]
        and backend.least_jax <= jax.__version_info__
    ]


def _rows(target: str, names: Sequence[str], verbose: bool) -> Iterator[Row]:
    with contextlib.closing(Worker(target)) as worker:
        for number, name in enumerate(names, 1):
            program = programs.PROGRAMS[name]
            backends = _kernel_backends(CHIPS[target]) if program.per_backend else []
            for variant in (programs.BASELINE, "auto", *backends):
                label = program.baseline if variant == programs.BASELINE else variant
                print(f"[{number}/{len(names)}] {program.title}: {label}", file=sys.stderr)
                try:
                    report = worker.compile(programs.build, name, variant)
                except CompileError as error:
                    print(error, file=sys.stderr)
                    yield Row(program.title, label, error=str(error))
                    continue
                if verbose:
                    print(report, file=sys.stderr)
                yield Row.of(program.title, label, report)


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {options.json}")
    if advice := missing_toolchain(options.target):
        parser.error(advice)
    rows = list(_rows(options.target, options.only, options.verbose))
    chip = CHIPS[options.target].kind
    print(f"Compiled for {chip} with JAX {jax.__version__}. Nothing ran: these are counts, not times.\n")
    print(markdown(rows))
    if options.json:
        record = {"chip": chip, "jax": jax.__version__, "rows": [dataclasses.asdict(row) for row in rows]}
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    return int(any(row.error for row in rows))
