"""The measurements as pytest-benchmark tests, one for each case and implementation."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from bench.ops.case import Case
from bench.ops.measure import Repeat, Sampler
from bench.ops.records import Result


@dataclasses.dataclass
class _Clock:
    """pytest-benchmark's timer. It advances by each sample's seconds, which may not be wall-clock time."""

    now: float = 0.0

    def read(self) -> float:
        return self.now


@dataclasses.dataclass(eq=False)
class _Plugin:
    take: Callable[[Case, str, Repeat], Result]
    pending: Sequence[tuple[Case, str]]
    clock: _Clock = dataclasses.field(default_factory=_Clock)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(
            ("plugin", "case", "name"),
            [
                pytest.param(
                    self,
                    case,
                    name,
                    id=f"{case.name}-{name}",
                    marks=pytest.mark.benchmark(group=case.name, timer=self.clock.read, disable_gc=True),
                )
                for case, name in self.pending
            ],
        )


def test_measurement(benchmark: Any, plugin: _Plugin, case: Case, name: str) -> None:
    def repeat(before: Callable[[], None], sample: Sampler, rounds: int) -> list[float]:
        def advance() -> None:
            plugin.clock.now += sample()

        benchmark.pedantic(advance, setup=before, rounds=rounds)
        return list(benchmark.stats.stats.data)

    result = plugin.take(case, name, repeat)
    benchmark.extra_info.update(baseline_seconds=result.baseline_seconds, note=result.note)
    if result.status != "ok":
        (pytest.skip if result.status == "skipped" else pytest.fail)(result.note)


def run(
    take: Callable[[Case, str, Repeat], Result], pending: Sequence[tuple[Case, str]], output: pathlib.Path
) -> None:
    arguments = [
        __file__,
        *("-c", os.devnull, "--rootdir", str(pathlib.Path(__file__).parent), "--noconftest"),
        *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
        *("-qq", "--capture=no", "--no-summary", "--import-mode=importlib", "--benchmark-quiet"),
        f"--benchmark-json={output / 'pytest-benchmark.json'}",
        f"--benchmark-storage={output}",
    ]
    # Progress goes to stderr, and the report has its own table.
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        pytest.main(arguments, plugins=[_Plugin(take, pending)])
