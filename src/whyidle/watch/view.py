"""From the latest part of a run to what every live display shows."""

from __future__ import annotations

from whyidle.model.charts import Charts
from whyidle.model.kinds import HANG
from whyidle.model.live import SPAN_S, LatestReadings, View
from whyidle.model.run import Run
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run
from whyidle.watch.latest_readings import gpu_dial, host_dial, server_dial

# The device's stamps reach the disk up to two seconds late, and NFS adds as much.
NOTABLE_PAUSE_S, NOTABLE_PAUSE_STEPS = 6, 3


def view_of(run: Run, name: str, is_partial: bool, silences_s: dict[str | None, float]) -> View:
    diagnosis = diagnose_run(run, is_partial)
    report = diagnosis.report
    charts = diagnosis.charts()
    listed = {(gpu.get("host"), gpu["index"]) for gpu in report["gpus"]}
    nodes: dict[str | None, Run] = {host: run.on(host) for host in run.nodes}
    nodes = nodes or {None: run}
    # The watcher's clock may differ, so a node's time is counted from its newest reading.
    over_s = 0 if run.status == "running" else SPAN_S
    times_s = {h: (n.ended_unix_s or 0) + silences_s.get(h, 0) + over_s for h, n in nodes.items()}
    now_unix_s = next(iter(times_s.values()))
    steps_s = report["stages_s"]["steady"]
    server = server_dial(run.scrapes, now_unix_s) if run.scrapes else None
    stepless_s = _stepless_s(run, report, charts)
    return View(
        report=report,
        charts=charts,
        name=name,
        gpus=[
            gpu_dial(gpu, host, times_s[host])
            for host, node in nodes.items()
            for gpu in node.gpus
            if (host, gpu.index) in listed
        ],
        host=host_dial(run.host, now_unix_s) if run.host else None,
        server=server,
        span_s=(steps_s or _span_of_readings_s(run)) if is_partial else None,
        stepless_s=stepless_s,
        is_at_work=_is_serving(server) if server else _is_stepping(run, report, stepless_s),
    )


def _is_serving(server: LatestReadings) -> bool:
    return any(server.latest.get(name) for name in ("running", "waiting", "tokens_per_s"))


def _is_stepping(run: Run, report: Report, stepless_s: float | None) -> bool:
    """A job that lives counts as working, start-up included, until its steps are seen to stop."""
    is_alive = report["status"] == "running" and not run.is_a_machine
    hangs = report["verdict"]["kind"] == HANG.name
    return is_alive and not hangs and stepless_s is None


def _span_of_readings_s(run: Run) -> float | None:
    return float(run.host.unix_s[-1] - run.host.unix_s[0]) if run.host else None


def _stepless_s(run: Run, report: Report, charts: Charts) -> float | None:
    if report["status"] != "running" or charts.step_chart is None:
        return None
    now_unix_s = run.on(charts.step_chart.host).ended_unix_s or 0
    usual_s = (report["steps"]["time_ms"]["p95"] or 0) / 1000
    pause_s = now_unix_s - charts.step_chart.unix_s[-1]
    return pause_s if pause_s > NOTABLE_PAUSE_S + NOTABLE_PAUSE_STEPS * usual_s else None
