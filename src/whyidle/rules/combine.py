"""Folds the report on a job's traces or logs into the report on the job."""

from __future__ import annotations

from whyidle.model.summary import Finding, Report
from whyidle.rules.device import SYNC_SHARE

_NO_LOSS = ("COMPUTE_BOUND", "BALANCED", "INCOMPLETE_DATA")
_SYMPTOMS = ("LOW_GPU_UTILIZATION", "MODERATE_GPU_UTILIZATION", "BURSTY_GPU", "BUSY_BUT_LIGHT")
# The profiler slows the host, and so adds to each of these.
_INFLATED = ("LAUNCH_BOUND", "SYNC_BOUND", "RESIDUAL_HEAVY", "INPUT_BOUND")


def combine(main: Report, extra: Report) -> Report:
    """Where both have a finding of one kind, the main report's stands."""
    report, own = main.copy(), main["findings"]
    known = {each["kind"] for each in own}
    added = [each for each in extra["findings"] if each["kind"] not in (*known, *_NO_LOSS)]
    if main["serving"]:  # Its own verdict says what low utilization means there.
        added = [each for each in added if each["kind"] not in _SYMPTOMS]
    if extra["trace"] and main["steps"]["time_ms"]["mean"]:
        added = [found for each in added for found in _against_the_baseline(each, main, extra)]
    is_a_run = not main["trace"]
    is_judged = extra["verdict"]["kind"] != "INCOMPLETE_DATA"
    if (
        own[0]["kind"] == "INCOMPLETE_DATA"
        and is_judged
        and not (is_a_run and main["steps"]["count"])
    ):
        added, own = extra["findings"], []
        report["steps"] = extra["steps"] if extra["steps"]["count"] else main["steps"]
    report["findings"] = sorted(
        [*own, *added], key=lambda each: _tier(each, each is main["verdict"])
    )
    report["verdict"] = report["findings"][0]
    report["trace"] = main["trace"] or extra["trace"]
    report["gpus"] = main["gpus"] or extra["gpus"]
    report["host"] = main["host"] or extra["host"]
    report["topology"] = main.get("topology") or extra.get("topology")
    report["serving"] = main["serving"] or extra["serving"]
    filled = {"steps", "steps and lines", "lines to blame", "input wait"}
    report["not_measured"] = [
        *(g for g in main["not_measured"] if not (extra["gpus"] and g["what"] == "GPU readings")),
        *(gap for gap in extra["not_measured"] if gap["what"] not in filled),
    ]
    return report


def _tier(found: Finding, was_the_verdict: bool) -> int:
    if found["severity"] != "info" and found["kind"] not in _SYMPTOMS:
        return 0
    return 1 if was_the_verdict else 2


def _against_the_baseline(found: Finding, run: Report, traced: Report) -> list[Finding]:
    """Kernels take as long with the profiler as without, so the run's steps bound the idling."""
    summary, step_count = traced["trace"], traced["steps"]["timed_count"]
    if not summary or summary["judged_device"] is None:
        return []  # On the host alone, the run knows more than the trace.
    found = {**found, "evidence": f"In the profiled steps: {found['evidence']}"}
    if found["kind"] not in _INFLATED or not step_count or not found["lost_ms_per_step"]:
        return [found]
    step_ms = run["steps"]["time_ms"]["mean"] or 0
    device = summary["devices"][summary["judged_device"]]
    idle_ms = step_ms - device["steady_busy_us"] / 1000 / step_count
    traced_idle_ms = (device["steady_us"] - device["steady_busy_us"]) / 1000 / step_count
    lost_ms = found["lost_ms_per_step"] * min(idle_ms / max(traced_idle_ms, 1e-6), 1)
    if lost_ms < SYNC_SHARE * step_ms or lost_ms >= step_ms:
        return []
    what = found["headline"].partition(" ")[2]
    found["headline"] = f"{lost_ms / step_ms:.0%} {what}"
    found["lost_ms_per_step"], found["speedup"] = lost_ms, step_ms / (step_ms - lost_ms)
    found["severity"] = "warning"
    return [found]
