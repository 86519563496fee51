"""Words what a report is about and how its job ended, for a title and for a live view."""

from __future__ import annotations

from whyidle.model.gaps import GapId
from whyidle.model.summary import Input, Report
from whyidle.units import duration, first_few

NAMED_INPUTS = 2

_STATUS_TEXTS = {
    "complete": "finished",
    "failed": "failed",
    "killed": "was killed",
    "running": "is still running",
}


def is_of_a_run(report: Report) -> bool:
    """Return False for a report that was made from traces or logs alone."""
    return bool(report["job"]["name"] or not report["inputs"])


def title_line(report: Report) -> str:
    if not is_of_a_run(report):
        return f"whyidle: {_inputs_text(report['inputs'])}."
    name = report["job"]["name"]
    if report["serving"] and report["serving"]["source"] == name:
        return f"whyidle: watched {name} for {duration(report['stages_s']['total'] or 0)}."
    if report["attached"]:
        return f"whyidle: sampled {name} for {duration(report['attached']['sampled_s'])}."
    if _has_gap(report, GapId.FROM_OUTSIDE):  # The status is attach's own, and not the job's.
        return f"whyidle: attach has saved no samples of {name}."
    return f"whyidle: {name or 'the job'} {outcome_text(report)}."


def _inputs_text(inputs: list[Input]) -> str:
    if len(inputs) == 1:
        return f"{inputs[0]['name']} is {inputs[0]['format']}"
    return "read " + first_few([file["name"] for file in inputs], NAMED_INPUTS)


def outcome_text(report: Report) -> str:
    """Return what follows the job's name, such as "was killed by SIGTERM after 3.0 s"."""
    job = report["job"]
    total_s = report["stages_s"]["total"]
    text = _STATUS_TEXTS[report["status"]]
    if report["status"] == "complete" and _has_gap(report, GapId.REST_OF_JOB):
        text = "was stopped at its limit"
    if report["status"] == "killed" and job["signal"]:
        text += f" by {job['signal']}"
    if total_s is not None:
        text += f" after {duration(total_s)}"
    if job["exit_code"]:
        text += f" with exit status {job['exit_code']}"
    elif report["status"] == "killed" and not job["signal"]:
        text += ", with no exit on record"
    if job["error"]:
        text += f": {job['error']}"
        if job["where"]:
            text += f" at {job['where']}"
    return text


def _has_gap(report: Report, gap_id: GapId) -> bool:
    return any(gap["id"] == gap_id for gap in report["not_measured"])


def has_failed(report: Report) -> bool:
    return report["status"] in ("failed", "killed")
