"""Puts a live view's status and notices into words, and the whole view into one line for a log."""

from __future__ import annotations

from whyidle.escaping import printable
from whyidle.model.kinds import HANG
from whyidle.model.live import LatestReadings, View
from whyidle.model.summary import Report
from whyidle.render.figures import known, phrases
from whyidle.render.findings import titled_headline
from whyidle.render.live_readings import busy_text, server_figures
from whyidle.render.outcome import has_failed, outcome_text
from whyidle.units import count, duration, milliseconds

GPUS_IN_A_NODE = 8


def target_name(view: View) -> str:
    return view.report["job"]["name"] or view.name


def has_ended(view: View) -> bool:
    return view.report["status"] != "running"


def _is_stuck(report: Report) -> bool:
    verdict = report["verdict"]
    hangs = verdict["kind"] == HANG.name and verdict["severity"] == "critical"
    return hangs and report["status"] == "running"


def status_text(view: View) -> str:
    """Return what follows the target's name: how far it has come, or how it ended."""
    report = view.report
    if has_ended(view) and not view.server:
        return outcome_text(report)
    text = "watched"
    if report["job"]["name"] and not view.server:
        text = "running"
    if report["stages_s"]["total"]:
        text += f" {duration(report['stages_s']['total'])}"
    if report["steps"]["count"]:
        text += f", step {report['steps']['count']:,}"
    if view.span_s:
        text += f", judging the last {duration(view.span_s)}"
    if _is_stuck(report):
        return f"is stuck; {text}"
    return text


def status_severity(view: View) -> str:
    """Return how much the status stands out, which is not at all while things take their course."""
    if has_failed(view.report) or _is_stuck(view.report):
        return "critical"
    if has_ended(view):
        return "info"
    return ""


def notices(view: View) -> list[str]:
    """Return the view's notices, led by its age or by a pause that the verdict does not report."""
    if view.why_stale:
        return [f"This is out of date: {view.why_stale}", *view.notices]
    if view.stepless_s and view.report["verdict"]["kind"] != HANG.name:
        return [f"No step for {duration(view.stepless_s)}.", *view.notices]
    return view.notices


def render_line(view: View) -> str:
    verdict = view.report["verdict"]
    verdict_text = titled_headline(verdict)
    if verdict["where"]:
        verdict_text += f" At {verdict['where']}."
    parts = [", ".join(_facts(view)), verdict_text, *notices(view)]
    if has_ended(view):
        parts.insert(0, f"{target_name(view)} {status_text(view)}")
    return printable(" | ".join(filter(None, parts)))


def _facts(view: View) -> list[str]:
    steps = view.report["steps"]
    facts = []
    if steps["count"]:
        facts.append(count(steps["count"], "step"))
    if steps["time_ms"]["mean"]:
        facts.append(f"{milliseconds(steps['time_ms']['mean'])} each")
    if view.server and view.server.latest:
        facts.append(phrases(server_figures(view.server)))
    if view.gpus:
        facts.append(f"GPU {_utilization_text(view.gpus)}")
    if view.host and "cpu_pct" in view.host.latest:
        facts.append(f"CPU {busy_text(view.host.latest['cpu_pct'])}")
    return facts


def _utilization_text(gpus: list[LatestReadings]) -> str:
    """Return each GPU's utilization or, for more GPUs than a node has, their range."""
    utils_pct = [gpu.latest.get("util_pct") for gpu in gpus]
    known_pct = known(utils_pct)
    if len(known_pct) > GPUS_IN_A_NODE:
        return f"{busy_text(min(known_pct))} to {busy_text(max(known_pct))}"
    return " ".join(map(busy_text, utils_pct))
