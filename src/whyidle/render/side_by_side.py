"""Lays out two reports next to each other, with their bars on one scale."""

from __future__ import annotations

from whyidle.model.summary import PHASES, Report
from whyidle.render.style import Style, kind_title
from whyidle.units import milliseconds, number, phase_label

LABEL_WIDTH = 12
COLUMN_WIDTH = 34
BAR_WIDTH = 21


def render_side_by_side(reports: dict[str, Report], style: Style) -> str:
    all_steps = [report["steps"] for report in reports.values()]
    longest_ms = max(steps["time_ms"]["mean"] or 0 for steps in all_steps)

    def time_row(label: str, times_ms: list[float | None]) -> str:
        return _row(label, [_time_cell(time_ms, longest_ms, style) for time_ms in times_ms])

    lines = [
        _row("", list(reports)),
        _row("verdict", [_verdict_cell(report, style) for report in reports.values()]),
        "",
        time_row("step", [steps["time_ms"]["mean"] for steps in all_steps]),
    ]
    for phase in PHASES:
        times_ms = [steps["phases_ms"][phase] for steps in all_steps]
        if any(time_ms is not None for time_ms in times_ms):
            lines.append(time_row(f"  {phase_label(phase, is_short=True)}", times_ms))
    rates = [f"{number(steps['samples_per_s'] or 0):>6}" for steps in all_steps]
    lines.append(_row("samples/s", rates))
    return "\n".join(lines) + "\n"


def _row(label: str, cells: list[str]) -> str:
    padded = "".join(cell.ljust(COLUMN_WIDTH) for cell in cells)
    return (label.ljust(LABEL_WIDTH) + padded).rstrip()


def _verdict_cell(report: Report, style: Style) -> str:
    verdict = report["verdict"]
    # Pad before painting, or the colour codes would count towards the width.
    return style.paint(kind_title(verdict["kind"]).ljust(COLUMN_WIDTH), verdict["severity"])


def _time_cell(time_ms: float | None, longest_ms: float, style: Style) -> str:
    if time_ms is None:
        return f"{'-':>9}"
    return f"{milliseconds(time_ms):>9} {style.bar(time_ms / longest_ms, BAR_WIDTH)}"
