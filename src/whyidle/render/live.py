"""A live view: a screen for a terminal, and a line for a log."""

from __future__ import annotations

from itertools import zip_longest

from whyidle.escaping import printable
from whyidle.model.live import View
from whyidle.render import panels
from whyidle.render.cells import fitted
from whyidle.render.findings import headline_of, in_full, other_findings
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds

LONGEST_LINE, NODE_ROWS = 120, 8
TWO_COLUMNS_FROM, GUTTER = 160, 4


def render_screen(view: View, style: Style, width: int, height: int) -> list[str]:
    report, text_width = view.report, min(width, LONGEST_LINE)
    notices = [
        style.paint(line, "warning")
        for text in notices_of(view)
        for line in paragraph("", text, text_width)
    ]
    head = [_heading(view, style, width), *notices]
    also = paragraph("Also: ", other_findings(report), text_width)
    whole = in_full(report["verdict"], style, text_width) + also
    brief = in_full({**report["verdict"], "evidence": ""}, style, text_width)
    headline = paragraph("", headline_of(report["verdict"]), text_width)

    # Tables give up rows, down to a node's worth, before the verdict gives up its reasons.
    choices = [(whole, rows) for rows in range(max(height, NODE_ROWS), NODE_ROWS - 1, -1)]
    choices += [(brief, rows) for rows in range(NODE_ROWS, 1, -1)] + [(brief[: len(headline)], 2)]
    for verdict, rows in choices:
        sections = [head, verdict, *_panels(view, style, width, rows)]
        if (spare := height - sum(map(len, sections))) >= 0:
            break
    lines = sections.pop()
    for section in reversed(sections):
        lines, spare = [*section, *[""] * (spare > 0), *lines], spare - 1
    return [fitted(line, width).rstrip() for line in lines[:height]]


def _panels(view: View, style: Style, width: int, rows: int) -> list[list[str]]:
    has_two_columns = width >= TWO_COLUMNS_FROM and bool(view.charts.step_chart or view.server)
    width = (width - GUTTER) // 2 if has_two_columns else width
    work = [panels.work(view, style, width), panels.ranks(view.report, style, width, rows)]
    machine = [panels.gpus(view.gpus, style, width, rows) + panels.host(view.host, style, width)]
    if not has_two_columns:
        return [lines for lines in work + machine if lines]
    left = [*work[0], *([""] if all(work) else []), *work[1]]
    pairs = zip_longest(left, machine[0], fillvalue="")
    return [[fitted(first, width) + " " * GUTTER + second for first, second in pairs]]


def state_of(view: View) -> str:
    report, total_s = view.report, view.report["stages_s"]["total"]
    state = "watched" if not report["job"]["name"] or view.server else report["status"]
    facts = [state + (f" {duration(total_s)}" if total_s else "")]
    facts += [f"step {steps:,}"] if (steps := report["steps"]["count"]) else []
    facts += [f"judging the last {duration(view.span_s)}"] if view.span_s else []
    return ", ".join(facts)


def _heading(view: View, style: Style, width: int) -> str:
    name = printable(view.report["job"]["name"] or view.name)
    text, hint = f"{style.paint(name, 'name')}  {state_of(view)}", f"  {view.url or ''}  q quits"
    has_room = len(name) + len(state_of(view)) + 2 + len(hint) <= width
    return fitted(text, width - len(hint)) + style.paint(hint, "quiet") if has_room else text


def notices_of(view: View) -> list[str]:
    is_news = view.stepless_s and view.report["verdict"]["kind"] != "HANG"
    stepless = [f"No step for {duration(view.stepless_s or 0)}."] if is_news else []
    return stepless + view.notices


def render_line(view: View) -> str:
    verdict, steps = view.report["verdict"], view.report["steps"]
    facts = [count(steps["count"], "step")] if steps["count"] else []
    facts += [f"{milliseconds(ms)} each"] if (ms := steps["time_ms"]["mean"]) else []
    facts += panels.server_facts(view.server) if view.server else []
    if view.gpus:
        utils = [gpu.latest.get("util_pct") for gpu in view.gpus]
        shown = ["?" if pct is None else f"{pct:.0f}%" for pct in utils]
        if len(known := [pct for pct in utils if pct is not None]) > NODE_ROWS:
            shown = [f"{min(known):.0f}% to {max(known):.0f}%"]
        facts.append(f"GPU {' '.join(shown)}")
    if view.host and "cpu_pct" in view.host.latest:
        facts.append(f"CPU {view.host.latest['cpu_pct']:.0f}%")
    finding = headline_of(verdict)
    finding += f" At {verdict['where']}." if verdict["where"] else ""
    return printable(" | ".join(filter(None, [", ".join(facts), finding, *notices_of(view)])))
