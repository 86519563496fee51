"""Puts a live view's status and notices into words, and the whole view into one line for a log."""

from __future__ import annotations

from whyidle.escaping import printable
from whyidle.model.kinds import HANG
from whyidle.model.live import LatestReadings, View
from whyidle.render.findings import titled_headline
from whyidle.render.usage_lines import known
from whyidle.units import count, duration, milliseconds, number

GPUS_IN_A_NODE = 8


def target_name(view: View) -> str:
    return view.report["job"]["name"] or view.name


def status_text(view: View) -> str:
    report = view.report
    is_a_job = report["job"]["name"] and not view.server
    text: str = report["status"] if is_a_job else "watched"
    if report["stages_s"]["total"]:
        text += f" {duration(report['stages_s']['total'])}"
    if report["steps"]["count"]:
        text += f", step {report['steps']['count']:,}"
    if view.span_s:
        text += f", judging the last {duration(view.span_s)}"
    return text


def notices(view: View) -> list[str]:
    """Return the view's notices, led by a pause in the steps unless the verdict reports it."""
    if view.stepless_s and view.report["verdict"]["kind"] != HANG.name:
        return [f"No step for {duration(view.stepless_s)}.", *view.notices]
    return view.notices


def server_facts(server: LatestReadings) -> list[str]:
    latest = server.latest
    facts = [f"{latest[name]:.0f} {name}" for name in ("running", "waiting") if name in latest]
    if "kv_cache" in latest:
        facts.append(f"KV cache {latest['kv_cache']:.0%}")
    if "tokens_per_s" in latest:
        facts.append(f"{number(latest['tokens_per_s'])} tokens/s")
    return facts


def percent_text(pct: float | None) -> str:
    if pct is None:
        return "?"
    return f"{pct:.0f}%"


def render_line(view: View) -> str:
    verdict = view.report["verdict"]
    verdict_text = titled_headline(verdict)
    if verdict["where"]:
        verdict_text += f" At {verdict['where']}."
    parts = [", ".join(_facts(view)), verdict_text, *notices(view)]
    return printable(" | ".join(filter(None, parts)))


def _facts(view: View) -> list[str]:
    steps = view.report["steps"]
    facts = []
    if steps["count"]:
        facts.append(count(steps["count"], "step"))
    if steps["time_ms"]["mean"]:
        facts.append(f"{milliseconds(steps['time_ms']['mean'])} each")
    if view.server:
        facts += server_facts(view.server)
    if view.gpus:
        facts.append(f"GPU {_utilization_text(view.gpus)}")
    if view.host and "cpu_pct" in view.host.latest:
        facts.append(f"CPU {percent_text(view.host.latest['cpu_pct'])}")
    return facts


def _utilization_text(gpus: list[LatestReadings]) -> str:
    """Return each GPU's utilization or, for more GPUs than a node has, their range."""
    utils_pct = [gpu.latest.get("util_pct") for gpu in gpus]
    known_pct = known(utils_pct)
    if len(known_pct) > GPUS_IN_A_NODE:
        return f"{percent_text(min(known_pct))} to {percent_text(max(known_pct))}"
    return " ".join(map(percent_text, utils_pct))
