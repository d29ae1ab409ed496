"""The compile report's rows, and their Markdown table."""

import dataclasses
from collections.abc import Sequence

from bench.compile.report import MIB, Report

_HEADINGS = (
    "Program",
    "Variant",
    "Launches",
    "Pallas",
    "MiB moved",
    "MiB temporary",
    "Matmul GFLOP",
    "Registers",
    "Spill bytes",
    "MiB floor",
)


@dataclasses.dataclass(frozen=True)
class Row:
    program: str
    variant: str
    launches: int | None = None
    pallas_launches: int | None = None
    bytes_moved: int | None = None
    temporary_bytes: int | None = None
    registers: int | None = None  # the most of any kernel
    spill_bytes: int | None = None
    error: str | None = None
    floor_bytes: int | None = None  # the least that any implementation must read and write
    matmul_operations: int | None = None

    @classmethod
    def of(cls, program: str, variant: str, report: Report, floor_bytes: int | None = None) -> "Row":
        return cls(
            program,
            variant,
            report.launches,
            report.pallas_launches,
            report.bytes_moved,
            report.temporary_bytes,
            max((kernel.registers for kernel in report.kernels if kernel.registers), default=None),
            report.spill_bytes if report.kernels else None,
            floor_bytes=floor_bytes,
            matmul_operations=report.matmul_operations,
        )

    def figures(self) -> list[str]:
        if self.error:
            return ["failed"] + [""] * (len(_HEADINGS) - 3)
        moved, temporary = (f"{(size or 0) / MIB:,.1f}" for size in (self.bytes_moved, self.temporary_bytes))
        launches, pallas, registers, spills = (
            "" if count is None else f"{count:,}"
            for count in (self.launches, self.pallas_launches, self.registers, self.spill_bytes)
        )
        floor = f"{self.floor_bytes / MIB:,.1f}" if self.floor_bytes else ""
        operations = f"{self.matmul_operations / 1e9:,.0f}" if self.matmul_operations else ""
        return [launches, pallas, moved, temporary, operations, registers, spills, floor]


def markdown(rows: Sequence[Row]) -> str:
    """The cells are padded for reading in a terminal. A program is named on its first row only."""
    above = ["", *(row.program for row in rows)]
    lines = [list(_HEADINGS)] + [
        ["" if row.program == previous else row.program, row.variant, *row.figures()]
        for row, previous in zip(rows, above, strict=False)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if index < 2 else ":") for index, width in enumerate(widths)])

    def padded(line: list[str]) -> list[str]:
        return [
            (str.ljust if index < 2 else str.rjust)(cell, widths[index]) for index, cell in enumerate(line)
        ]

    return "\n".join(f"| {' | '.join(padded(line))} |" for line in lines)
