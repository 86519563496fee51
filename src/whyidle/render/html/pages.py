"""The page of a report, and that of a comparison."""

from __future__ import annotations

from whyidle.masking import shareable
from whyidle.model.charts import Block, Charts, Readings, StepChart
from whyidle.model.comparison import Comparison
from whyidle.model.live import View
from whyidle.model.summary import PHASES, Report
from whyidle.render import comparison, context, live, text
from whyidle.render.files import CAUSES
from whyidle.render.html import parts
from whyidle.render.html.markup import Html, card, page, table, tag
from whyidle.units import count, milliseconds

_HOW_TO_ZOOM = "Drag to zoom, and double-click to go back."
_DRAWN_OF_A_COURSE = ("first_steps", "unix_s", "phases_ms", "slowest_ms", "events")


def render_html(report: Report, charts: Charts) -> str:
    title = text.title_line(report)
    has_charts = charts.step_chart or charts.readings or charts.heat
    body = [tag("p.note", title), *_cards(report, charts)]
    return page(title, body, _drawn(charts) if has_charts else None)


def render_live_html(view: View) -> str:
    name = view.report["job"]["name"] or view.name
    state = tag("p.note", tag("b", name), f" {live.state_of(view)}. ", tag("span", id="state"))
    notices = (tag("p.notice", notice) for notice in live.notices_of(view))
    body = [state, *notices, *_cards(view.report, view.charts)]
    return page(f"whyidle: {name}", body, _drawn(view.charts), is_live=True)


def _cards(report: Report, charts: Charts) -> list[Html | None]:
    steps, others = charts.step_chart, report["findings"][1:]
    has_a_timeline = steps or charts.readings
    note = _HOW_TO_ZOOM
    if steps and steps.first_steps[-1] - steps.first_steps[0] >= len(steps.first_steps):
        note += " Each point is the mean of a stretch of steps; the line is its slowest."
    return [
        parts.finding(report["verdict"], charts.source, "h1"),
        card("Over the run", tag("div", id="timeline") if has_a_timeline else None, note=note),
        *parts.serving(report["serving"]),
        None if report["serving"] else _steps(report),
        parts.lanes(_lanes(report, steps)) if steps and not report["serving"] else None,
        card(
            "Each rank's own work, step by step",
            tag("div", id="heat") if charts.heat else None,
            note="Stronger is longer. Time spent waiting for other ranks is left out.",
        ),
        parts.loader(report.get("loader")),
        *parts.trace(report["trace"]),
        tag("h2.between", "Also found") if others else None,
        *(parts.finding(found, {}, "h3") for found in others),
        card("The machine", table((), context.context_of(report), "words")),
        card("Conditions", table((), shareable(report.get("conditions") or {}).items(), "words")),
        card(
            "Not measured",
            table((), ((g["what"], g["why"]) for g in report["not_measured"]), "words"),
        ),
    ]


def _drawn(charts: Charts) -> dict[str, object]:
    steps = charts.step_chart
    return {
        "course": steps and {name: getattr(steps, name) for name in _DRAWN_OF_A_COURSE},
        "readings": list(map(_labelled, charts.readings)),
        "heat": charts.heat and vars(charts.heat),
    }


def _labelled(chart: Readings) -> dict[str, object]:
    if not chart.is_stacked:
        return vars(chart)
    colours = parts.colours_of_causes(chart.lines)
    layers = [(CAUSES.get(n, n), its, colours.get(n, "other")) for n, its in chart.lines.items()]
    return {"title": chart.title, "unix_s": chart.unix_s, "layers": layers}


def _lanes(report: Report, steps: StepChart) -> dict[str, list[Block]]:
    """The rules decide whether the device was short of work within the model."""
    is_starved = any(its["kind"] in ("LAUNCH_BOUND", "SYNC_BOUND") for its in report["findings"])
    starved = {"device": steps.starved_lane} if is_starved and steps.starved_lane else {}
    return steps.lanes | starved


def _steps(report: Report) -> Html | None:
    steps = report["steps"]
    times = (
        f"{name} {milliseconds(ms)}"
        for name, ms in steps["time_ms"].items()
        if isinstance(ms, float)
    )
    note = f"{count(steps['count'], 'step')}, {steps['warmup_count']:,} of them warm-up: "
    phases = parts.bars({name: steps["phases_ms"].get(name) for name in PHASES}, milliseconds)
    return card("Where a step's time goes", phases, note=note + ", ".join(times) + ".")


def _indented(label: str) -> str:
    return tag("span.part", label.strip()) if label.startswith(" ") else label


def render_comparison_as_html(found: Comparison, readings: list[Readings]) -> str:
    verdict, (head, *rows) = found["verdict"], comparison.table_of(found)
    severity = comparison.SEVERITIES.get(verdict, "info")
    sides = {"before": found["before"]["figures"], "after": found["after"]["figures"]}
    longest_ms = max(figures["step_mean_ms"] or 0 for figures in sides.values())
    lanes = [(name, parts.stacked(figures, longest_ms)) for name, figures in sides.items()]
    phases = (name for name in PHASES if any(its[f"{name}_ms"] for its in sides.values()))
    has_steps = all(
        figures["step_mean_ms"] and not figures["ttft_median_ms"] for figures in sides.values()
    )
    headline = comparison.headline_of(found)
    body = [
        tag("p.note", "whyidle: before against after"),
        tag(
            f"section.card.finding.{severity}",
            tag("p.kind", verdict),
            tag("h1", headline[:1].upper() + headline[1:]),
            tag(
                "dl",
                *(
                    tag(*pair)
                    for its in comparison.notes_of(found)
                    for pair in zip(("dt", "dd"), its, strict=True)
                ),
            ),
        ),
        card("A mean step", table((), lanes, "lanes"), parts.key(phases)) if has_steps else None,
        card("Over the runs", tag("div", id="timeline") if readings else None, note=_HOW_TO_ZOOM),
        card("Figures", table(head, ((_indented(label), *cells) for label, *cells in rows))),
    ]
    drawn = {**_drawn(Charts(readings=readings)), "is_by_share": True}
    return page(f"whyidle: {verdict}", body, drawn if readings else None)
