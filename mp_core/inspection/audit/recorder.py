"""Gathers the findings and each layer's range while the program runs, and works out the fixes."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from mp_core.inspection.audit.checks import Kind, Statistics
from mp_core.inspection.audit.provenance import Place
from mp_core.inspection.audit.report import AuditReport, Finding, Layer

# The `op` of a finding about a number in the user's code.
CONSTANT = "constant"

_SEVERITY = ("overflow", "underflow", "error", "mismatch")
_FIXES = {
    "overflow": "compute this line in f32, by casting its operands with .astype(jnp.float32), or use bf16",
    "underflow": "compute this line in f32, or scale its values up",
    "error": "keep this value in f32; a running sum needs an f32 accumulator",
    "mismatch": "small errors add up or are amplified; run parts of the function in f32 to find which",
}
_CONSTANT_FIXES = {
    "overflow": "this constant is infinite here; use jnp.finfo(dtype).min or .max, or apply it in f32",
    "underflow": "this constant is too small; use at least jnp.finfo(dtype).tiny, or apply it in f32",
}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A finding that is reported only if it turns out to change what the program computes.

    Attributes:
        number: Its position among the candidates of the run.
        is_product: Whether a rule for the op would remove it.
        is_cast: Whether it belongs to the product that reads the value.
    """

    finding: Finding
    place: Place
    statistics: Statistics
    number: int
    is_product: bool
    is_cast: bool

    @property
    def is_guess(self) -> bool:
        """Whether it is a constant whose original value is not known."""
        return math.isnan(self.finding.largest)


class Recorder:
    def __init__(self) -> None:
        self.uses_fp8 = False
        self._findings: dict[Any, Finding] = {}
        self._rules: dict[str, str] = {}
        self._layers: dict[tuple[str, np.dtype], Layer] = {}
        self._notes: dict[str, None] = {}
        self._gradients: tuple[float, float] | None = None  # The least RMS and largest magnitude in f16.
        self._iteration: tuple[int, ...] = ()
        self._numbers = itertools.count()

    @property
    def has_findings(self) -> bool:
        return bool(self._findings)

    @contextlib.contextmanager
    def in_iteration(self, index: int, place: Place) -> Iterator[None]:
        outer = self._iteration
        # The loops inside our ops are not the user's.
        self._iteration = outer if place.fused_op else (*outer, index)
        yield
        self._iteration = outer

    def measured(self, path: str, place: Place, dtype: np.dtype, statistics: Statistics) -> None:
        if not statistics.largest:
            return
        new = Layer(path or place.source, dtype, statistics.smallest, statistics.largest)
        old = self._layers.get((new.path, dtype), new)
        self._layers[new.path, dtype] = Layer(
            new.path, dtype, min(old.smallest, new.smallest), max(old.largest, new.largest)
        )
        if place.is_backward and dtype == np.float16:
            least, largest = self._gradients or (math.inf, 0.0)
            self._gradients = min(least, statistics.rms or statistics.largest), max(largest, new.largest)

    def found(
        self, kind: Kind, op: str, path: str, place: Place, dtype: np.dtype, statistics: Statistics
    ) -> Finding:
        return self._confirmed(self._finding(kind, op, path, place, dtype, statistics), place, statistics)

    def candidate(
        self,
        kind: Kind,
        op: str,
        path: str,
        place: Place,
        dtype: np.dtype,
        statistics: Statistics,
        is_product: bool = False,
        is_cast: bool = False,
    ) -> dict[Any, Candidate]:
        """Returns a candidate, under a key that is the same for the repetitions of one op in a loop."""
        finding = self._finding(kind, op, path, place, dtype, statistics)
        return {
            _key(finding): Candidate(finding, place, statistics, next(self._numbers), is_product, is_cast)
        }

    def confirm(self, candidate: Candidate) -> Finding:
        finding = self._confirmed(
            dataclasses.replace(candidate.finding), candidate.place, candidate.statistics
        )
        if candidate.is_product:
            self.assign(finding, candidate.finding.path, candidate.place)
        return finding

    def _confirmed(self, new: Finding, place: Place, statistics: Statistics) -> Finding:
        if new.kind == "overflow" and new.op != CONSTANT:
            # The lowest values are no mask after all, so they belong to the layer's range.
            whole = statistics._replace(
                largest=statistics.peak, smallest=min(statistics.smallest, statistics.peak)
            )
            self.measured(new.path, place, new.dtype, whole)
        return self._add(new)

    def mismatched(self, path: str, dtype: np.dtype, largest: float, error: float) -> None:
        self._add(
            Finding("mismatch", path, "", "result", dtype, largest, error, False, (), _FIXES["mismatch"])
        )

    def _finding(
        self, kind: Kind, op: str, path: str, place: Place, dtype: np.dtype, statistics: Statistics
    ) -> Finding:
        error = {"overflow": math.inf, "underflow": statistics.lost, "error": statistics.error}[kind]
        largest = statistics.peak if kind == "overflow" else statistics.largest
        if op == CONSTANT:
            # A constant is the same in both passes and in every iteration.
            return Finding(
                kind, path, place.source, op, dtype, largest, error, False, (), _CONSTANT_FIXES[kind]
            )
        return Finding(
            kind,
            path,
            place.source,
            op,
            dtype,
            largest,
            error,
            place.is_backward,
            self._iteration,
            _FIXES[kind],
        )

    def _add(self, new: Finding) -> Finding:
        """The repetitions of one op in a loop are one finding."""
        finding = self._findings.setdefault(_key(new), new)
        finding.largest, finding.error = max(finding.largest, new.largest), max(finding.error, new.error)
        return finding

    def assign(self, finding: Finding, path: str, place: Place) -> None:
        """Makes a product responsible for a finding, which a rule for that product then removes."""
        finding.path = path or finding.path
        if finding.kind == "underflow" and finding.is_backward and finding.dtype.itemsize > 1:
            return
        if self.add_rule(path, place):
            finding.fix = f'add the rule {{"{path}": "f32"}}'
        elif place.in_autocast:
            finding.fix = 'put this product under a jax.named_scope, and give that scope the rule "f32"'
        elif place.fused_op:
            finding.fix = 'give this op the policy "f32" or "c=bf16"'
        elif path:
            finding.fix = "run this product in f32"

    def add_rule(self, path: str, place: Place) -> bool:
        if path and place.in_autocast:
            self._rules[path] = "f32"
        return path in self._rules

    def skipped(self, name: str, place: Place) -> None:
        where = f" at {place.source}" if place.source else ""
        self._notes[f"The inside of the {name}{where} was not checked op by op."] = None

    def report(self, has_nan: bool) -> AuditReport:
        findings = {_key(finding): finding for finding in self._findings.values()}.values()
        scales = self._loss_scales()
        if scales is not None:
            low, high = (f"2**{math.log2(scale):.0f}" for scale in scales)
            advice = f"multiply the loss by {low} to {high}, on top of any present loss scale"
            self._notes[f"For the f16 gradients to fit, {advice}."] = None
            for finding in findings:
                if finding.is_backward and finding.dtype == np.float16 and finding.kind != "error":
                    finding.fix = f"{advice}; mp_core.optax.loss_scaled adjusts the scale by itself"
        elif self._gradients:
            self._notes[
                "The gradients span a wider range than f16 has, so no loss scale suits them all. Use bf16."
            ] = None
        if has_nan and not findings:
            self._notes["The result holds a NaN, and does so in f32 too. jax.debug_nans can find it."] = None
        ordered = sorted(findings, key=lambda f: (_SEVERITY.index(f.kind), -f.error, -f.largest))
        return AuditReport(
            tuple(ordered), self._rules, tuple(self._layers.values()), scales, tuple(self._notes)
        )

    def _loss_scales(self) -> tuple[float, float] | None:
        if self._gradients is None:
            return None
        (least_rms, largest), info = self._gradients, jnp.finfo(jnp.float16)
        # Sixteen subnormal steps keep a typical value within 2% of itself.
        low = math.ceil(math.log2(16 * float(info.smallest_subnormal) / least_rms))
        high = math.floor(math.log2(float(info.max) / largest))
        return (2.0**low, 2.0**high) if low <= high else None


def _key(finding: Finding) -> tuple[Any, ...]:
    return finding.kind, finding.path, finding.source, finding.op, finding.is_backward
