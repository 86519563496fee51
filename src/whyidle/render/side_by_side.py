"""Two reports next to each other, with their bars on one scale."""

from __future__ import annotations

from whyidle.model.summary import PHASES, Report
from whyidle.render.style import Style, title
from whyidle.units import milliseconds, number

LABEL_WIDTH = 12
COLUMN_WIDTH = 34
BAR_WIDTH = 21


def render_side_by_side(reports: dict[str, Report], style: Style) -> str:
    all_steps = [report["steps"] for report in reports.values()]
    longest_ms = max(steps["time_ms"]["mean"] or 0 for steps in all_steps)

    def row(label: str, cells: list[str]) -> str:
        return (label.ljust(LABEL_WIDTH) + "".join(c.ljust(COLUMN_WIDTH) for c in cells)).rstrip()

    def timing(time_ms: float | None) -> str:
        if time_ms is None:
            return f"{'-':>9}"
        return f"{milliseconds(time_ms):>9} {style.bar(time_ms / longest_ms, BAR_WIDTH)}"

    verdicts = [report["verdict"] for report in reports.values()]
    lines = [
        row("", list(reports)),
        row(
            "verdict",
            [style.paint(title(v["kind"]).ljust(COLUMN_WIDTH), v["severity"]) for v in verdicts],
        ),
        "",
        row("step", [timing(steps["time_ms"]["mean"]) for steps in all_steps]),
    ]
    for phase in PHASES:
        times_ms = [steps["phases_ms"][phase] for steps in all_steps]
        if any(time_ms is not None for time_ms in times_ms):
            lines.append(row(f"  {phase}", [timing(time_ms) for time_ms in times_ms]))
    lines.append(row("samples/s", [f"{number(s['samples_per_s'] or 0):>6}" for s in all_steps]))
    return "\n".join(lines) + "\n"
