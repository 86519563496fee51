"""The report on another tool's summary. Its verdict is passed on, and not checked."""

from __future__ import annotations

from whyidle.model.log import TraceMLSummary
from whyidle.model.summary import Gap, Input, Report
from whyidle.rules.blank import blank_report
from whyidle.rules.finding import finding

BETWEEN_STEPS = "time between steps"
CAVEAT = "TraceML's step time leaves out time between steps, such as logging and checkpoints."


def pass_on(foreign: TraceMLSummary, name: str) -> Report:
    verdict = finding(
        foreign.kind,
        "info",
        headline="this is TraceML's verdict.",
        evidence=foreign.evidence,
        fix=foreign.fix,
    )
    report = blank_report([verdict])
    report["inputs"] = [Input(name=name, format=foreign.format)]
    report["status"] = "failed" if foreign.has_failed else "complete"
    report["stages_s"]["total"] = foreign.total_s
    report["conditions"] = {"ranks": str(foreign.world_size)}
    steps = report["steps"]
    steps["count"] = steps["timed_count"] = foreign.step_count
    steps["time_ms"]["mean"] = foreign.step_ms
    steps["phases_ms"].update(foreign.phases_ms)
    report["not_measured"] = [Gap(what=BETWEEN_STEPS, why=CAVEAT)]
    return report
