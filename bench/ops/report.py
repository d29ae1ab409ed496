"""A run's table, plot and JSON."""

import dataclasses
import importlib.util
import itertools
import json
import pathlib
import re
import statistics
from collections.abc import Iterator, Sequence

from bench.ops.records import Journal, Options, Result

_HEADINGS = ("Case", "Implementation", "Time", "× baseline", "Quartiles", "% of ceiling", "Note")


@dataclasses.dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float | None
    flops_per_second: float | None

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Ceilings":
        timed = [result for result in results if result.kind == "ceiling" and result.status == "ok"]
        return cls(
            max((result.bytes / min(result.seconds) for result in timed if result.bytes), default=None),
            max((result.flops / min(result.seconds) for result in timed if result.flops), default=None),
        )

    def percent(self, result: Result) -> float | None:
        """The roofline time, which memory or arithmetic sets, as a percentage of the measured time."""
        pairs = [(result.bytes, self.bytes_per_second), (result.flops, self.flops_per_second)]
        if result.kind in ("compile", "eager") or any(work and not rate for work, rate in pairs):
            return None
        return max((100 * work / rate / result.median for work, rate in pairs if work and rate), default=None)


@dataclasses.dataclass(frozen=True)
class Row:
    result: Result
    seconds: float | None = None
    speedup: float | None = None
    speedup_quartiles: tuple[float, float] | None = None
    percent_of_ceiling: float | None = None

    @classmethod
    def of(cls, result: Result, ceilings: Ceilings) -> "Row":
        if result.status != "ok":
            return cls(result)
        ratios = result.speedups
        quarter = len(ratios) // 4
        quartiles = (ratios[quarter], ratios[-1 - quarter]) if len(ratios) > 1 else None
        speedup = statistics.median(ratios) if ratios else None
        return cls(result, result.median, speedup, quartiles, ceilings.percent(result))

    def cells(self) -> list[str]:
        return [
            self.result.implementation,
            self.result.status if self.seconds is None else _duration(self.seconds),
            "" if self.speedup is None else f"{self.speedup:.2f}",
            "" if self.speedup_quartiles is None else "{:.2f}–{:.2f}".format(*self.speedup_quartiles),
            "" if self.percent_of_ceiling is None else f"{self.percent_of_ceiling:.0f}",
            self.result.note,
        ]


def write(journal: Journal, options: Options) -> str:
    """Writes ops.md, ops.json and ops.png, and returns the text of the first."""
    folder, results = journal.path.parent, journal.results()
    ceilings, machine = Ceilings.of(results), journal.read("machine")[-1]
    rows = [Row.of(result, ceilings) for result in _with_baselines(results)]
    notes = list(dict.fromkeys(journal.read("note")))
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        notes.append("matplotlib is not installed, so there is no plot.")
    title = f"{machine['chip']} ({machine['platform']}), JAX {machine['versions']['jax']}"
    document = {
        "format": 1,
        "machine": machine,
        "options": dataclasses.asdict(options),
        "ceilings": dataclasses.asdict(ceilings),
        "notes": notes,
        "rows": [_flat(row) for row in rows],
    }
    (folder / "ops.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    parts = [f"# {title}", timing_tables(results), "\n".join(_growth(rows)), *notes]
    text = "\n\n".join(filter(None, parts)) + "\n"
    (folder / "ops.md").write_text(text, encoding="utf-8")
    (folder / "ops.png").unlink(missing_ok=True)
    if can_plot:
        _plot(rows, title, folder / "ops.png")
    return text


def _with_baselines(results: Sequence[Result]) -> Iterator[Result]:
    """Puts a row for the baseline above each case, from the samples taken between the other rows'."""
    for _, group in itertools.groupby(results, key=lambda result: result.case):
        members = list(group)
        if paired := [result for result in members if result.baseline_seconds]:
            seconds = tuple(sample for result in paired for sample in result.baseline_seconds)
            yield dataclasses.replace(
                paired[0],
                implementation=paired[0].baseline,
                note="",
                seconds=seconds,
                baseline_seconds=(),
                error=None,
            )
        yield from members


def _flat(row: Row) -> dict[str, object]:
    fields = dataclasses.asdict(row)
    result, median = fields.pop("result"), fields.pop("seconds")
    return {**result, "median_seconds": median, **fields}


def _duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.4g} {unit}"


def _describe(ceilings: Ceilings) -> str:
    rates = [("copy", ceilings.bytes_per_second, "GB/s"), ("GEMM", ceilings.flops_per_second, "GFLOP/s")]
    measured = [f"{name} {rate / 1e9:,.1f} {unit}" for name, rate, unit in rates if rate]
    return f"Ceilings: {', '.join(measured)}." if measured else ""


def timing_tables(results: Sequence[Result]) -> str:
    """The ceilings, and a table of all the results."""
    ceilings = Ceilings.of(results)
    rows = [Row.of(result, ceilings) for result in _with_baselines(results)]
    table = markdown_table(_HEADINGS, [[row.result.case, *row.cells()] for row in rows])
    return "\n\n".join(filter(None, [_describe(ceilings), table]))


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A first cell that repeats the one above it is left empty. The last column holds notes."""
    above = ["", *(row[0] for row in rows)]
    lines = [list(headings)] + [
        ["" if row[0] == previous else row[0], *row[1:-1], row[-1].replace("|", "/")]
        for row, previous in zip(rows, above, strict=False)
    ]
    # Notes are not padded, so that one long error does not widen every line.
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = len(headings[-1])
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _growth(rows: Sequence[Row]) -> Iterator[str]:
    """Compares the compile cases whose names differ in a number only."""
    series: dict[tuple[str, str, str], list[tuple[int, float]]] = {}
    for row in rows:
        if row.seconds and (match := re.fullmatch(r"compile-(\w+)-(\d+)-(\w+)", row.result.case)):
            series.setdefault((match[1], match[3], row.result.implementation), []).append(
                (int(match[2]), row.seconds)
            )
    for (subject, unit, implementation), points in series.items():
        for (few, short), (many, long) in itertools.pairwise(points):
            yield (
                f"- Tracing and compiling {subject} with {implementation}: "
                f"{many / few:g}× the {unit} take {long / short:.1f}× the time."
            )


def _plot(rows: Sequence[Row], title: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    timed = [row for row in rows if row.seconds and row.result.kind != "ceiling"]
    cases = list(dict.fromkeys(row.result.case for row in timed))
    figure = Figure(figsize=(12, 2 + 0.28 * len(cases)), layout="constrained")
    ratios, percents = figure.subplots(1, 2, sharey=True)
    implementations = dict.fromkeys(row.result.implementation for row in timed)
    for number, (name, marker) in enumerate(zip(implementations, itertools.cycle("|os^Dv<>"), strict=False)):
        own = [row for row in timed if row.result.implementation == name]
        for axes, field in ((ratios, "speedup"), (percents, "percent_of_ceiling")):
            points = [
                (getattr(row, field), cases.index(row.result.case)) for row in own if getattr(row, field)
            ]
            label = name if axes is percents else None
            axes.scatter(
                [x for x, _ in points], [y for _, y in points], marker=marker, c=f"C{number}", label=label
            )
    ratios.axvline(1, color="C0", linewidth=1)
    ratios.set_xscale("log", base=2)
    ratios.xaxis.set_major_formatter("{x:g}×")
    ratios.set(xlabel="speed, relative to the baseline", yticks=range(len(cases)), yticklabels=cases)
    ratios.invert_yaxis()
    percents.set_xlabel("% of the device's ceiling")
    percents.set_xlim(left=0)
    for axes in (ratios, percents):
        axes.grid(alpha=0.3)
    if timed:
        figure.legend(loc="outside lower center", ncols=len(implementations))
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
