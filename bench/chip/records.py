"""What the supervising process and the worker tell each other. JAX is not imported."""

import dataclasses
import pathlib

from bench.ops.records import Journal, Result

# A kernel that deadlocks never returns, so a task that takes longer than this ends its process.
_HANG_SECONDS = {"check": 60, "ceiling": 60, "op": 150, "tune": 150}


@dataclasses.dataclass(frozen=True)
class Options:
    output: str
    rehearse: bool
    keywords: list[str]
    time_limit: int
    case_limit: int | None
    families: str | None
    started: float  # as `time.time()`

    @property
    def journal(self) -> Journal:
        return Journal(pathlib.Path(self.output) / "chip.jsonl")

    @property
    def tuning_cache(self) -> pathlib.Path:
        return pathlib.Path(self.output).resolve() / "chip-tuning.json"

    def hang_seconds(self, task: "Task") -> int:
        return self.case_limit or _HANG_SECONDS[task.kind]


@dataclasses.dataclass(frozen=True)
class Task:
    """One implementation of one case. Each task gets exactly one result."""

    kind: str  # "check", "tune", or, if it is timed, "op" or "ceiling"
    case: str
    implementation: str
    family: str

    def __str__(self) -> str:
        return f"{self.kind if self.kind in ('check', 'tune') else 'time'} {self.case} {self.implementation}"

    def ended(self, status: str, note: str) -> Result:
        return Result(self.case, self.implementation, status, note, self.kind)


def unfinished(journal: Journal) -> list[Task]:
    """The planned tasks that have no result yet, in the order in which to run them."""
    done = {(result.kind, result.case, result.implementation) for result in journal.results()}
    planned = [Task(**fields) for plan in journal.read("plan") for fields in plan]
    hung = {(fields["family"], fields["implementation"]) for fields in journal.read("hung")}

    # A kernel that hung once will probably hang again. It must not use up the time of the other kernels.
    def priority(task: Task) -> tuple[bool, bool]:
        if task.kind == "tune":
            return True, any(family == task.family for family, _ in hung)
        return False, (task.family, task.implementation) in hung

    return sorted((t for t in planned if (t.kind, t.case, t.implementation) not in done), key=priority)
