"""Builds the view that every live display shows, from the latest part of a run."""

from __future__ import annotations

from dataclasses import replace

from whyidle.model.charts import Charts
from whyidle.model.kinds import HANG
from whyidle.model.live import SPAN_S, LatestReadings, View
from whyidle.model.run import Run
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run
from whyidle.watch.latest_readings import (
    latest_gpu_readings,
    latest_host_readings,
    latest_server_readings,
)

# A pause in the steps is shown once it is longer than these two together.
# Device times reach the disk up to two seconds late, and NFS adds as much.
NOTABLE_PAUSE_S = 6
NOTABLE_PAUSE_STEPS = 3
# Policy: a script that builds an optimizer and evaluates for this long may never train.
LONGEST_FIRST_EVALUATION_S = 300

_INFERENCE = ("requests", "batches", "model calls", "fetches")  # Ways in which steps are found.


def build_view(run: Run, name: str, is_partial: bool, silences_s: dict[str | None, float]) -> View:
    """Return the view. `silences_s` holds, by host, the time since its readings last grew."""
    diagnosis = diagnose_run(run, is_partial)
    notices = []
    if _evaluates_before_training(run, diagnosis.report):
        notices.append("The job has built an optimizer, and so far only evaluates.")
        diagnosis = diagnose_run(_without_marks(run), is_partial)
    report = diagnosis.report
    charts = diagnosis.charts()
    nodes = _nodes_by_host(run)
    now_by_host = {
        host: _now_unix_s(node, silences_s.get(host, 0), run.status == "running")
        for host, node in nodes.items()
    }
    reported_gpus = {(gpu["host"], gpu["index"]) for gpu in report["gpus"]}
    gpus = [
        latest_gpu_readings(gpu, host, now_by_host[host])
        for host, node in nodes.items()
        for gpu in node.gpus
        if (host, gpu.index) in reported_gpus
    ]
    stepless_s = _notable_pause_s(run, report, charts)
    view = View(
        report, charts, name, gpus, host=None, server=None, span_s=None, stepless_s=stepless_s
    )
    view.notices += notices

    now_unix_s = next(iter(now_by_host.values()))
    if run.host:
        view.host = latest_host_readings(run.host, now_unix_s)
    if run.scrapes:
        view.server = latest_server_readings(run.scrapes, now_unix_s)
        view.is_at_work = _is_serving(view.server)
    else:
        view.is_at_work = _is_stepping(run, report, stepless_s)
    if is_partial:
        view.span_s = report["stages_s"]["steady"] or _span_of_readings_s(run)
    return view


def _evaluates_before_training(run: Run, report: Report) -> bool:
    """Return whether what look like steps of inference are only a training job's first scores."""
    if report["status"] != "running" or report["verdict"]["kind"] == HANG.name:
        return False
    if report["steps"]["found_by"] not in _INFERENCE:
        return False
    if any(timeline.trimmed.trains for each in run.processes for timeline in each.timelines):
        return False
    evaluated_s = report["steps"]["count"] * (report["steps"]["time_ms"]["mean"] or 0) / 1000
    means_to_train = any(process.notes("optimizer_built") for process in run.processes)
    return means_to_train and evaluated_s < LONGEST_FIRST_EVALUATION_S


def _without_marks(run: Run) -> Run:
    processes = [replace(each, timelines=[], unpack=None, digest=None) for each in run.processes]
    return replace(run, processes=processes)


def _nodes_by_host(run: Run) -> dict[str | None, Run]:
    if not run.nodes:
        return {None: run}
    return {host: run.on(host) for host in run.nodes}


def _now_unix_s(node: Run, silence_s: float, is_running: bool) -> float:
    """Return the time on a node's clock, which may differ from ours, from its newest reading."""
    now_unix_s = (node.ended_unix_s or 0) + silence_s
    if not is_running:
        now_unix_s += SPAN_S  # No reading of a run that has ended may pass for a current one.
    return now_unix_s


def _is_serving(server: LatestReadings) -> bool:
    return any(server.latest.get(name) for name in ("running", "waiting", "tokens_per_s"))


def _is_stepping(run: Run, report: Report, stepless_s: float | None) -> bool:
    """Return whether the job lives and its steps have not stopped. Start-up counts as work."""
    is_alive = report["status"] == "running" and not run.is_a_machine
    hangs = report["verdict"]["kind"] == HANG.name
    return is_alive and not hangs and stepless_s is None


def _span_of_readings_s(run: Run) -> float | None:
    if not run.host:
        return None
    return float(run.host.unix_s[-1] - run.host.unix_s[0])


def _notable_pause_s(run: Run, report: Report, charts: Charts) -> float | None:
    """Return the time since the last step, if that is unusually long."""
    if report["status"] != "running" or charts.step_chart is None:
        return None
    now_unix_s = run.on(charts.step_chart.host).ended_unix_s or 0
    usual_step_s = (report["steps"]["time_ms"]["p95"] or 0) / 1000
    pause_s = now_unix_s - charts.step_chart.unix_s[-1]
    if pause_s <= NOTABLE_PAUSE_S + NOTABLE_PAUSE_STEPS * usual_step_s:
        return None
    return pause_s
