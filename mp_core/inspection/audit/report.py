"""Collects an audit's findings and each layer's range, and presents them."""

import dataclasses
import html
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mp_core.inspection.audit.checks import Kind, Statistics
from mp_core.inspection.audit.provenance import Place
from mp_core.inspection.tables import aligned
from mp_core.modules.extras import needs_extra

_SEVERITY = ("overflow", "underflow", "error")
_LAYERS_SHOWN = 5
_FIXES = {
    "overflow": "compute this line in f32, by casting its operands with .astype(jnp.float32), or use bf16",
    "underflow": "compute this line in f32, or scale its values up",
    "error": "keep this value in f32; a running sum needs an f32 accumulator",
}


@dataclasses.dataclass(eq=False)
class Finding:
    """An op at which half precision causes a problem.

    Attributes:
        kind: "overflow", "underflow", or "error" for a large rounding error.
        path: The nearest parameter path or named scope.
        source: The file and the line in the user's code. It is empty if all of `fn` is a framework's code.
        op: The name of the primitive or of this library's op.
        dtype: The dtype that cannot hold the result.
        largest: The largest magnitude of the result in f32.
        error: The relative error, which is infinite for an overflow.
        is_backward: Whether the op belongs to the backward pass.
        iteration: For each enclosing loop, the iteration in which the problem first appeared.
        fix: What to change.
    """

    kind: Kind
    path: str
    source: str
    op: str
    dtype: np.dtype
    largest: float
    error: float
    is_backward: bool
    iteration: tuple[int, ...]
    fix: str


@dataclasses.dataclass(frozen=True)
class Layer:
    """The range of the half-precision values under one path, as they would be in f32."""

    path: str
    dtype: np.dtype
    smallest: float
    largest: float

    @property
    def headroom(self) -> float:
        """The factor by which the values can grow before they overflow."""
        return float(jnp.finfo(self.dtype).max) / self.largest


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport:
    """The result of `audit`.

    Attributes:
        findings: The problems, worst first.
        rules: Rules for `autocast` that remove the findings which rules can remove. They include the products
            that would be the next to receive a value out of range.
        layers: Each layer's range, in program order.
        loss_scales: The lowest and the highest power of two by which the loss can be multiplied so that the
            f16 gradients fit, or None if there is no f16 backward pass or no such scale.
        notes: What else the reader should know, such as the parts that could not be checked.
    """

    findings: tuple[Finding, ...]
    rules: dict[str, str]
    layers: tuple[Layer, ...]
    loss_scales: tuple[float, float] | None
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def _sections(self) -> list[str | list[Sequence[str]]]:
        """Sentences, and tables whose first row is the heading."""
        sections: list[str | list[Sequence[str]]] = []
        if self.findings:
            sections.append([("problem", "path", "source", "size", "fix"), *map(_row, self.findings)])
        else:
            sections.append("No op overflows, underflows or has a large rounding error in half precision.")
        if self.rules:
            sections.append(f"Pass these to autocast (they are report.rules): {self.rules}")
        sections += self.notes
        if tightest := sorted(self.layers, key=lambda layer: layer.headroom)[:_LAYERS_SHOWN]:
            rows = [(x.path, x.dtype.name, f"{x.largest:.3g}", f"{x.headroom:.3g}×") for x in tightest]
            sections.append([("least headroom", "dtype", "largest", "room to grow"), *rows])
        return sections

    def __repr__(self) -> str:
        return "\n\n".join(part if isinstance(part, str) else aligned(part) for part in self._sections())

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        return "".join(
            f"<p>{html.escape(part)}</p>"
            if isinstance(part, str)
            else f"<table>{row(part[0], 'th')}{''.join(row(cells, 'td') for cells in part[1:])}</table>"
            for part in self._sections()
        )

    def plot(self) -> Any:
        """Draws each layer's range against the limits of f16, bf16 and fp8, and returns the figure."""
        with needs_extra("matplotlib", "The audit's plot"):
            from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(10, 2 + 0.16 * len(self.layers)), layout="constrained")
        flagged = {finding.path for finding in self.findings}
        for row, layer in enumerate(self.layers):
            color = "tab:red" if layer.path in flagged else "tab:gray"
            axes.plot([layer.smallest, layer.largest], [row, row], color=color, marker="|")
        limits = {"bf16": jnp.bfloat16, "f16": jnp.float16, "fp8 (e4m3)": jnp.float8_e4m3fn}
        for (label, dtype), color in zip(
            limits.items(), ("tab:green", "tab:blue", "tab:orange"), strict=True
        ):
            info = jnp.finfo(dtype)
            axes.vlines(
                [float(info.tiny), float(info.max)], -1, len(self.layers), color, "dashed", label=label
            )
        axes.set_yticks(range(len(self.layers)), [layer.path for layer in self.layers], fontsize=6)
        axes.set(
            xscale="log",
            xlabel="magnitude; dashed lines bound each dtype's normal numbers",
            ylim=(len(self.layers), -1),
        )
        figure.legend(loc="outside upper center", ncols=3)
        return figure


def _row(finding: Finding) -> Sequence[str]:
    info = jnp.finfo(finding.dtype)
    size = {
        "overflow": f"{finding.largest:.3g}, limit {float(info.max):.5g}",
        "underflow": f"{finding.largest:.3g}, smallest normal {float(info.tiny):.3g}",
        "error": f"{finding.largest:.3g}, off by {finding.error:.0%}",
    }[finding.kind]
    if finding.dtype.itemsize == 1:
        size = f"{finding.largest:.3g}, which leaves {finding.error:.0%} of the operand as zeros"
    problem = f"{finding.dtype.name} {finding.kind} in {finding.op}" + " (backward)" * finding.is_backward
    iteration = f", iteration {'/'.join(map(str, finding.iteration))}" * bool(finding.iteration)
    return problem, finding.path, finding.source + iteration, size, finding.fix


class Recorder:
    """Gathers the statistics while the program runs."""

    def __init__(self) -> None:
        self._findings: dict[Any, Finding] = {}
        self._rules: dict[str, str] = {}
        self._layers: dict[tuple[str, np.dtype], Layer] = {}
        self._notes: dict[str, None] = {}
        self._gradients: list[tuple[float, float]] = []  # The RMS and the largest magnitude of each f16 one.

    def measured(self, path: str, place: Place, dtype: np.dtype, statistics: Statistics) -> None:
        if not statistics.largest:
            return
        new = Layer(path or place.source, dtype, statistics.smallest, statistics.largest)
        old = self._layers.get((new.path, dtype), new)
        self._layers[new.path, dtype] = Layer(
            new.path, dtype, min(old.smallest, new.smallest), max(old.largest, new.largest)
        )
        if place.is_backward and dtype == np.float16:
            self._gradients.append((statistics.rms or statistics.largest, statistics.largest))

    def found(
        self, kind: Kind, op: str, path: str, place: Place, dtype: np.dtype, statistics: Statistics
    ) -> Finding:
        """Records a finding. The repetitions of one op in a loop are one finding."""
        error = {"overflow": math.inf, "underflow": statistics.lost, "error": statistics.error}[kind]
        new = Finding(
            kind,
            path,
            place.source,
            op,
            dtype,
            statistics.largest,
            error,
            place.is_backward,
            place.iteration,
            _FIXES[kind],
        )
        finding = self._findings.setdefault((kind, path, place.source, op, place.is_backward), new)
        finding.largest, finding.error = max(finding.largest, new.largest), max(finding.error, error)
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
        elif path:
            finding.fix = f'run this product in f32; with_policy does so with the rule {{"{path}": "f32"}}'

    def add_rule(self, path: str, place: Place) -> bool:
        if path and place.in_autocast:
            self._rules[path] = "f32"
        return path in self._rules

    def skipped(self, name: str, place: Place) -> None:
        self._notes[f"The inside of the {name} at {place.source} was not checked."] = None

    def report(self, has_nan: bool) -> AuditReport:
        findings = {
            (f.kind, f.path, f.source, f.op, f.is_backward): f for f in self._findings.values()
        }.values()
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
            self._notes[
                "The result holds a NaN, but no op's rounding causes it. Look for it in f32 with "
                "jax.debug_nans, and for a fully masked row whose mask is -inf in half precision."
            ] = None
        ordered = sorted(findings, key=lambda f: (_SEVERITY.index(f.kind), -f.error, -f.largest))
        return AuditReport(
            tuple(ordered), self._rules, tuple(self._layers.values()), scales, tuple(self._notes)
        )

    def _loss_scales(self) -> tuple[float, float] | None:
        if not self._gradients:
            return None
        info = jnp.finfo(jnp.float16)
        # Sixteen subnormal steps keep a typical value within 2% of itself.
        low = math.ceil(
            math.log2(16 * float(info.smallest_subnormal) / min(rms for rms, _ in self._gradients))
        )
        high = math.floor(math.log2(float(info.max) / max(largest for _, largest in self._gradients)))
        return (2.0**low, 2.0**high) if low <= high else None
