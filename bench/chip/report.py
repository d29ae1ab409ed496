"""The Markdown report, in the form that docs/performance.md uses."""

import collections
import time

from bench.chip.records import Options
from bench.ops import report
from bench.ops.records import Result


def markdown(options: Options) -> str:
    journal = options.journal
    (machine,) = journal.read("machine")
    # Tasks that were put off after a hang go back to their planned place.
    (plan,) = journal.read("plan")
    place = {(task["kind"], task["case"], task["implementation"]): i for i, task in enumerate(plan)}
    results = sorted(journal.results(), key=lambda r: place[r.kind, r.case, r.implementation])
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    parts = [f"# {machine['chip']}", f"Backends: {', '.join(machine['backends'])}. Versions: {versions}."]
    if options.rehearse:
        parts.append("This was a rehearsal with interpreted kernels on a CPU. Its times mean nothing.")

    if checks := [result for result in results if result.kind == "check"]:
        cells = [[r.case, r.implementation, r.status, _error(r), r.note] for r in checks]
        headings = ["Case", "Backend", "Status", "Relative error", "Note"]
        parts += ["## Checks against float64", report.markdown_table(headings, cells)]
    if timings := [result for result in results if result.kind in ("op", "ceiling")]:
        parts += ["## Times", report.timing_tables(timings)]
    if tunings := [result for result in results if result.kind == "tune"]:
        cells = [[result.case, result.status, result.note] for result in tunings]
        parts += ["## Autotuning", report.markdown_table(["Case", "Status", "Fastest"], cells)]

    counts = collections.Counter(result.status for result in results)
    parts.append(
        f"{counts['ok']} passed, {counts['failed']} failed and {counts['skipped']} were skipped, in "
        f"{time.time() - options.started:.0f} s. The full record is {journal.path}."
    )
    return "\n\n".join(parts) + "\n"


def _error(result: Result) -> str:
    return "" if result.error is None else f"{result.error:.1e}"
