"""From a recorded run to its report."""

from __future__ import annotations

from dataclasses import replace

from whyidle.analysis.arrays import Window, during
from whyidle.analysis.charts import chart_ranks, chart_readings
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.gpu_health import GpuHealth, measure_health
from whyidle.analysis.ranks.selection import select_ranks
from whyidle.analysis.steps.boundaries import BY_HAND
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.journal import marks
from whyidle.model.charts import Charts
from whyidle.model.run import Run
from whyidle.model.summary import (
    PHASES,
    SCHEMA_VERSION,
    Finding,
    GpuReadings,
    Job,
    LoaderCosts,
    Report,
    Stages,
    Steps,
)
from whyidle.rules import gaps, incomplete
from whyidle.rules.blank import no_steps, plain, times_of
from whyidle.rules.conditions import conditions, progress
from whyidle.rules.endings import endings
from whyidle.rules.evidence import gather
from whyidle.rules.hardware import hardware
from whyidle.rules.host import host_pressure
from whyidle.rules.rank_summaries import summarize_job, summarize_ranks
from whyidle.rules.residual import costs
from whyidle.rules.serving.reports import add_generation, add_scrapes
from whyidle.rules.verdict import ranked_findings


def diagnose(run: Run, charts: Charts | None = None) -> Report:
    """`charts`, if given, is filled in too."""
    found = select_ranks(run)
    focus = found.pace_setter
    windows: dict[str, Window] = {
        a.process.host: a.edges_unix_s[1:] for a in (*found.rank_stats, focus) if a and a.steady
    }
    gpus = readings.all_gpu_readings(run, windows)
    seen = gather(run, found, gpus)
    stats = seen.stats if seen else focus
    node = run.on(stats.process.host) if stats else run
    window = windows.get(stats.process.host) if stats else None
    host = readings.host_readings(node.host, window) if node.host else None
    if seen:
        findings = ranked_findings(seen, _healths(run, windows, gpus))
        is_one_of_many = not found.stands_for_all(seen.stats)
        for each in findings:
            is_of_all = each["kind"].endswith(("STRAGGLER", "COMMUNICATION_BOUND"))
            if is_one_of_many and each["lost_ms_per_step"] is not None and not is_of_all:
                each["rank"] = seen.stats.process.rank
    else:
        findings = [*host_pressure(node, None, False), incomplete.too_few_steps(run, stats)]
    if host and seen and seen.cores:
        host["usable_cores"] = seen.cores.usable
    judged = seen if seen and findings[0]["kind"] != "INCOMPLETE_DATA" else None
    stops = list(endings(run, found.attempts, found.everyone))
    was_stopped = any(each["severity"] == "critical" for each in stops)
    limits = hardware(judged, findings) if judged and not was_stopped else None
    findings = _with(stops, findings)

    job = summarize_job(run, found)
    ranks = job["world_size"] if job else 1
    report = Report(
        schema_version=SCHEMA_VERSION,
        status=run.status,
        job=_job(run, findings[0]),
        conditions=conditions(run, stats, gpus, ranks, host["usable_cores"] if host else None),
        progress=progress(stats),
        inputs=[],
        verdict=findings[0],
        findings=findings,
        steps=_steps(stats),
        stages_s=_stages(node, stats),
        ranks=summarize_ranks(
            run, found, [_steps(stats if a is focus else a) for a in found.rank_stats]
        ),
        distributed=job,
        costs=costs(judged) if judged else [],
        loader=_loader(stats),
        hardware=limits,
        gpus=gpus,
        host=host,
        topology=None,
        trace=None,
        cost=None,
        serving=None,
        not_measured=[
            *gaps.in_the_run(run, found, gpus),
            *(gaps.in_the_steps(stats, seen) if stats else ()),
        ],
    )
    if charts is not None:
        cards = {gpu["uuid"] for gpu in gpus}
        own = [gpu for gpu in node.gpus if gpu.uuid in cards]
        charts.step_chart = stats.causes.course if stats and stats.causes else None
        charts.readings = chart_readings(own, node.host, run.scrapes)
        charts.heat = chart_ranks(found.group)
    if run.scrapes:
        if report["host"]:
            report["host"]["job_cores_mean"] = None  # They would be those of whyidle itself.
        add_scrapes(report, run.scrapes)
    elif stats and stats.found_by in ("requests", BY_HAND) and not _learns(stats):
        add_generation(report, stats)
    return plain(report)


def _learns(stats: StepStats) -> bool:
    return any(its.about(marks.BACKWARD).any() for its in stats.process.unpacked(False).timelines)


def find_hang(run: Run) -> Finding | None:
    found = select_ranks(run)
    latest = next(endings(run, found.attempts, found.everyone), None)
    is_current = latest and (latest["kind"], latest["severity"]) == ("HANG", "critical")
    return latest if is_current else None


def _with(stops: list[Finding], findings: list[Finding]) -> list[Finding]:
    """What stopped the job leads. What it recovered from follows what still slows it."""
    final = [each for each in stops if each["severity"] == "critical"]
    past = [each for each in stops if each["severity"] != "critical"]
    warnings = sum(each["severity"] != "info" for each in findings)
    return final + findings[:warnings] + past + ([] if final else findings[warnings:])


def _healths(run: Run, windows: dict[str, Window], readings: list[GpuReadings]) -> list[GpuHealth]:
    """Of the job's cards on every node, over that node's steady state."""
    used = {each["uuid"] for each in readings if each["used_by_job"]}
    return [
        measure_health(replace(gpu, host=host if run.nodes else None), steadily)
        for host, window in windows.items()
        for gpu in run.on(host).gpus
        if gpu.uuid in used and (steadily := during(gpu.series, window)) is not None
    ]


def _loader(stats: StepStats | None) -> LoaderCosts | None:
    loading = stats.causes.loading if stats and stats.causes else None
    if loading is None:
        return None
    return LoaderCosts(
        where=loading.loader.line,
        workers=loading.loader.workers,
        batches_per_step=loading.batches_per_step,
        batch_ms={**loading.cost.stages_ms, "waiting_for_core": loading.cost.queue_ms},
        parts_ms=loading.cost.parts_ms,
        wait_ms=loading.waits_ms,
    )


def _job(run: Run, verdict: Finding) -> Job:
    failed = [process for process in run.processes if process.error and run.status != "complete"]
    if verdict["kind"] == "RANK_DIED":  # The others' errors only follow from its end.
        failed = [process for process in failed if process.rank == verdict["rank"]]
    elif verdict["kind"] == "HANG":  # The stuck rank's error comes after the others gave up.
        failed = [process for process in failed if process.rank != verdict["rank"]] or failed
    first = min(failed, key=lambda process: process.ended_unix_s or 0, default=None)
    return Job(
        name=run.name,
        exit_code=run.exit_code,
        signal=run.signal,
        error=first.error if first else None,
        where=first.error_where if first else None,
    )


def _steps(stats: StepStats | None) -> Steps:
    steady = stats.steady if stats else None
    return Steps(
        count=stats.count if stats else 0,
        warmup_count=stats.warmup_count if stats else 0,
        timed_count=len(steady.step_ms) if steady else 0,
        found_by=stats.found_by if stats else None,
        clock=None if stats is None else "device" if stats.on_device_clock else "host",
        time_ms=times_of(steady.step_ms) if steady else no_steps()["time_ms"],
        phases_ms={name: steady.phases_ms.get(name) if steady else None for name in PHASES},
        validation_ms=(steady.validation_ms or None) if steady else None,
        spans_ms=steady.spans_ms if steady else {},
        samples_per_s=steady.samples_per_s if steady else None,
        tokens_per_s=steady.tokens_per_s if steady else None,
    )


def _stages(run: Run, stats: StepStats | None) -> Stages:
    first, warm, last = stats.edges_unix_s if stats else (None, None, None)
    process = stats.process if stats else next(iter(run.processes), None)
    started = run.started_unix_s or (process.started_unix_s if process else None)
    compiles_us = process.compiles_us if process else []
    return Stages(
        total=_between(started, run.ended_unix_s),
        startup=_between(started, first),
        warmup=_between(first, warm),
        steady=_between(warm, last),
        shutdown=None if run.status == "running" else _between(last, run.ended_unix_s),
        import_torch=process.import_torch_s if process else None,
        compile=sum(ended - began for began, ended in compiles_us) / 1e6 or None,
    )


def _between(start_s: float | None, stop_s: float | None) -> float | None:
    return None if start_s is None or stop_s is None else max(stop_s - start_s, 0.0)
