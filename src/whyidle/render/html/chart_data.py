"""Builds the JSON that a page holds for charts.js to draw."""

from __future__ import annotations

from whyidle.model.charts import Charts, Readings, StepChart
from whyidle.render.html.bars import idle_cause_colours
from whyidle.render.trace import idle_cause_label
from whyidle.units import phase_label


def chart_data(charts: Charts, is_comparison: bool = False) -> dict[str, object]:
    """Return the data. In a comparison, the x axis is a percentage of each run, and not time."""
    data: dict[str, object] = {
        "is_comparison": is_comparison,
        "step_chart": None,
        "readings": [_readings_data(chart) for chart in charts.readings],
        "heat": None,
    }
    if charts.step_chart:
        data["step_chart"] = _step_chart_data(charts.step_chart)
    if charts.heat:
        data["heat"] = {"rows": charts.heat.rows, "own_ms": charts.heat.own_ms}
    return data


def _step_chart_data(chart: StepChart) -> dict[str, object]:
    return {
        "first_steps": chart.first_steps,
        "unix_s": chart.unix_s,
        "phases_ms": chart.phases_ms,
        "phase_labels": {phase: phase_label(phase) for phase in chart.phases_ms},
        "slowest_ms": chart.slowest_ms,
        "events": chart.events,
    }


def _readings_data(chart: Readings) -> dict[str, object]:
    if not chart.is_stacked:
        return {
            "title": chart.title,
            "unix_s": chart.unix_s,
            "lines": chart.lines,
            "is_pct": chart.is_pct,
            "before_count": chart.before_count,
        }
    colours = idle_cause_colours(chart.lines)
    layers = [
        (idle_cause_label(cause), values, colours.get(cause, "other"))
        for cause, values in chart.lines.items()
    ]
    return {"title": chart.title, "unix_s": chart.unix_s, "layers": layers}
