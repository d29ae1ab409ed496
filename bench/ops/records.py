"""A run's options and results, and the journal that keeps them through a crash. JAX is not imported."""

import dataclasses
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

BASELINE = "plain jnp"


@dataclasses.dataclass(frozen=True)
class Options:
    output: str
    quick: bool = False
    keywords: tuple[str, ...] = ()
    catalogue: str = "bench.ops.catalogue"
    rounds: int | None = None
    time_limit: float | None = None  # seconds from `started`
    started: float = 0.0  # as `time.time()`


def selected(name: str, keywords: Sequence[str]) -> bool:
    """Whether the name contains all the words of at least one keyword. No keywords select everything."""
    return not keywords or any(all(word in name for word in keyword.split()) for keyword in keywords)


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    implementation: str
    status: str  # "ok", "failed", or "skipped" if the backend refused it or the time ran out
    note: str = ""
    kind: str = "op"
    bytes: int = 0
    flops: int = 0
    seconds: tuple[float, ...] = ()
    baseline_seconds: tuple[float, ...] = ()  # each taken just before the sample at its position in `seconds`
    error: float | None = None  # the largest relative error of any result
    baseline: str = BASELINE
    optional: bool = False  # it was skipped, and that does not make the run fail

    @property
    def name(self) -> str:
        return f"{self.case} {self.implementation}"

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def speedups(self) -> list[float]:
        """The sorted ratios of neighbouring samples, which saw the same load and clock speeds."""
        return sorted(base / own for base, own in zip(self.baseline_seconds, self.seconds, strict=False))


@dataclasses.dataclass(frozen=True)
class Journal:
    """A file with one `[event, value]` in JSON on each line, written as soon as it is known."""

    path: pathlib.Path

    @classmethod
    def of(cls, options: Options) -> "Journal":
        return cls(pathlib.Path(options.output) / "ops-journal.jsonl")

    def write(self, event: str, value: Any = None) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([event, value]) + "\n")

    def read(self, event: str) -> list[Any]:
        entries = map(json.loads, self.path.read_text(encoding="utf-8").splitlines())
        return [value for name, value in entries if name == event]

    def add(self, result: Result) -> None:
        self.write("result", dataclasses.asdict(result))

    def results(self) -> list[Result]:
        return [Result(**fields) for fields in self.read("result")]
