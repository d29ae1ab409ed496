"""An audit's findings and each layer's range, as text, as HTML and as a plot."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mp_core.extras import needs_extra
from mp_core.inspection.audit.checks import Kind

_LAYERS_SHOWN = 5
_COLUMNS = 120


@dataclasses.dataclass(eq=False)
class Finding:
    """An op at which half precision causes a problem, or a wrong result for which no op is to blame.

    Attributes:
        kind: "overflow", "underflow", "error" for a large rounding error, or "mismatch" for such a result.
        path: The nearest parameter path or named scope. For a mismatch it is the path of the result.
        source: The file and the line in the user's code. It is empty if all of `fn` is a framework's code.
        op: The name of the primitive or of this library's op, or "constant", or "result" for a mismatch.
        dtype: The dtype that cannot hold the result. For a mismatch it is the dtype of the result.
        largest: The largest magnitude of the result in f32. It is NaN for a constant that was rounded before
            the audit could see it.
        error: The relative error, which is infinite for an overflow and for a result that is not finite.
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
            sections.append(
                "No op overflows, underflows or has a large rounding error in half precision, and the "
                "results agree with those in f32."
            )
        if self.rules:
            sections.append(f"Pass these to autocast or with_policy (they are report.rules): {self.rules}")
        sections += self.notes
        if tightest := sorted(self.layers, key=lambda layer: layer.headroom)[:_LAYERS_SHOWN]:
            rows = [(x.path, x.dtype.name, f"{x.largest:.3g}", f"{x.headroom:.3g}×") for x in tightest]
            sections.append([("least headroom", "dtype", "largest", "room to grow"), *rows])
        return sections

    def __repr__(self) -> str:
        return "\n\n".join(
            textwrap.fill(part, _COLUMNS) if isinstance(part, str) else _aligned(part)
            for part in self._sections()
        )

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
    largest = "unknown" if math.isnan(finding.largest) else f"{finding.largest:.3g}"
    if finding.kind == "mismatch":
        how = "not finite" if math.isinf(finding.error) else f"off by {finding.error:.0%}"
        problem = "the result differs from f32, and no op was blamed"
        return problem, finding.path, finding.source, f"{largest}, {how}", finding.fix
    info = jnp.finfo(finding.dtype)
    size = {
        "overflow": f"{largest}, limit {float(info.max):.5g}",
        "underflow": f"{largest}, smallest normal {float(info.tiny):.3g}",
        "error": f"{largest}, off by {finding.error:.0%}",
    }[finding.kind]
    if finding.dtype.itemsize == 1:
        size = f"{largest}, which leaves {finding.error:.0%} of the operand as zeros or coarse subnormals"
    problem = f"{finding.dtype.name} {finding.kind} in {finding.op}" + " (backward)" * finding.is_backward
    iteration = f", iteration {'/'.join(map(str, finding.iteration))}" * bool(finding.iteration)
    return problem, finding.path, finding.source + iteration, size, finding.fix


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table, or if that would be too wide for a terminal, one line for each cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if sum(widths) + 2 * len(widths) <= _COLUMNS:
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    cells = ([f"{name}: {cell}" for name, cell in zip(rows[0], row, strict=True) if cell] for row in rows[1:])
    return "\n\n".join(map("\n    ".join, cells))
