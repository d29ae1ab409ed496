"""A run's options and results, and the journal that carries the results across a crash. No JAX here."""

import dataclasses
import json
import pathlib
import statistics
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

    def selects(self, measurement: str) -> bool:
        """Any one keyword will do, but all of its words must be in the name."""
        wanted = [keyword.split() for keyword in self.keywords] or [[]]
        return any(all(word in measurement for word in words) for words in wanted)


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    implementation: str
    status: str  # "ok", "failed", or "skipped": refused, or out of time
    note: str = ""
    kind: str = "op"
    bytes: int = 0
    flops: int = 0
    seconds: tuple[float, ...] = ()
    baseline_seconds: tuple[float, ...] = ()  # each taken just before the sample at its position in `seconds`
    error: float | None = None  # the largest relative error of any result

    @property
    def name(self) -> str:
        return f"{self.case} {self.implementation}"

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def speedups(self) -> list[float]:
        """Of neighbouring samples, which saw the same load and clocks. Sorted."""
        return sorted(base / own for base, own in zip(self.baseline_seconds, self.seconds, strict=False))


@dataclasses.dataclass(frozen=True)
class Journal:
    """One JSON object a line, each written as soon as it is known."""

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
