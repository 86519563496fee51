"""From a recorded run to its report."""

from __future__ import annotations

import json
from typing import cast

import numpy as np

from whyidle.analysis import machine
from whyidle.analysis.account import Account, account_for
from whyidle.analysis.cores import measure_cores
from whyidle.model.report import (
    PHASES,
    SCHEMA_VERSION,
    GpuReadings,
    Job,
    LoaderCosts,
    Rank,
    Report,
    Stages,
    Steps,
    Times,
)
from whyidle.model.run import Run
from whyidle.rules import gaps, incomplete
from whyidle.rules.finding import Evidence
from whyidle.rules.hardware import hardware
from whyidle.rules.host import host_pressure
from whyidle.rules.residual import costs
from whyidle.rules.utilization import job_util_pct
from whyidle.rules.verdict import ranked_findings


def diagnose(run: Run) -> Report:
    accounts = _worth_reporting([a for process in run.processes if (a := account_for(process))])
    account = _holding_the_others_up(accounts)
    steady = account.steady if account else None
    window = account.edges_unix_s[1:] if account and steady else None
    gpus = machine.gpu_readings(run, window)
    host = machine.host_readings(run.host, window) if run.host else None
    seen = _evidence(run, account, accounts, gpus) if account else None
    if seen:
        findings = ranked_findings(seen)
        for found in findings:
            if len(accounts) > 1 and found["lost_ms_per_step"] is not None:
                found["rank"] = seen.account.process.rank
    else:
        findings = [*host_pressure(run, None, False), incomplete.too_few_steps(run, account)]
    if host and seen and seen.cores:
        host["usable_cores"] = seen.cores.usable
    judged = seen if seen and findings[0]["kind"] != "INCOMPLETE_DATA" else None

    report = Report(
        schema_version=SCHEMA_VERSION,
        status=run.status,
        job=_job(run),
        verdict=findings[0],
        findings=findings,
        steps=_steps(account),
        stages_s=_stages(run, account),
        ranks=[
            Rank(rank=a.process.rank or 0, host=a.process.host, steps=_steps(a)) for a in accounts
        ],
        costs=costs(judged) if judged else [],
        loader=_loader(account),
        hardware=hardware(judged, findings) if judged else None,
        gpus=gpus,
        host=host,
        trace=None,
        cost=None,
        serving=None,
        not_measured=[
            *gaps.in_the_run(run, accounts, gpus),
            *(gaps.in_the_steps(account, seen) if account else ()),
        ],
    )
    return cast(Report, json.loads(json.dumps(report)))  # No NumPy number reaches a caller.


def _evidence(
    run: Run, account: Account, accounts: list[Account], gpus: list[GpuReadings]
) -> Evidence | None:
    steady, causes, process = account.steady, account.causes, account.process
    if not steady or not causes or len(steady.step_ms) < incomplete.FEWEST_TIMED_STEPS:
        return None
    ranks = sum(other.process.host == process.host for other in accounts)
    return Evidence(
        run=run,
        account=account,
        steady=steady,
        causes=causes,
        cores=measure_cores(process, ranks, run.host, account.edges_unix_s[1:]),
        gpus=gpus,
        spare_gpus=machine.spare_gpus(run, gpus),
        gpu_util_pct=job_util_pct(gpus) if gpus and gpus[0]["used_by_job"] else None,
    )


def _loader(account: Account | None) -> LoaderCosts | None:
    loading = account.causes.loading if account and account.causes else None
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


def _worth_reporting(accounts: list[Account]) -> list[Account]:
    """Where something trains, a process that only prepares data or evaluates is not a rank."""
    accounts = (
        [a for a in accounts if a.trains] or [a for a in accounts if a.saw_modules] or accounts
    )
    return sorted(accounts, key=lambda account: account.process.rank or 0)


def _holding_the_others_up(accounts: list[Account]) -> Account | None:
    """Ranks wait for each other inside the model, so the one that is there least sets the pace."""
    longest_s = max((a.edges_unix_s[2] - a.edges_unix_s[1] for a in accounts), default=0.0)
    peers = [a for a in accounts if a.edges_unix_s[2] - a.edges_unix_s[1] >= longest_s / 2]
    return min(
        peers, key=lambda a: a.steady.model_ms / a.steady.mean_ms if a.steady else 2, default=None
    )


def _job(run: Run) -> Job:
    failed = [process for process in run.processes if process.error and run.status != "complete"]
    first = min(failed, key=lambda process: process.ended_unix_s or 0, default=None)
    return Job(
        name=run.name,
        exit_code=run.exit_code,
        signal=run.signal,
        error=first.error if first else None,
        where=first.error_where if first else None,
    )


def _steps(account: Account | None) -> Steps:
    steady = account.steady if account else None
    times = Times(mean=None, median=None, p95=None, p99=None)
    if steady:
        median, p95, p99 = map(float, np.percentile(steady.step_ms, (50, 95, 99)))
        times = Times(mean=steady.mean_ms, median=median, p95=p95, p99=p99)
    return Steps(
        count=account.count if account else 0,
        warmup_count=account.warmup_count if account else 0,
        timed_count=len(steady.step_ms) if steady else 0,
        found_by=account.found_by if account else None,
        clock=None if account is None else "device" if account.on_device_clock else "host",
        time_ms=times,
        phases_ms={name: steady.phases_ms.get(name) if steady else None for name in PHASES},
        validation_ms=(steady.validation_ms or None) if steady else None,
        spans_ms=steady.spans_ms if steady else {},
        samples_per_s=steady.samples_per_s if steady else None,
        tokens_per_s=steady.tokens_per_s if steady else None,
    )


def _stages(run: Run, account: Account | None) -> Stages:
    first, warm, last = account.edges_unix_s if account else (None, None, None)
    process = account.process if account else next(iter(run.processes), None)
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
