"""The report on GPU and host logs. They show symptoms, so causes are given as likely."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from whyidle.analysis.arrays import FEWEST_SAMPLES, Window, during, mean_of
from whyidle.analysis.charts import chart_readings
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.gpu_health import GpuHealth, active_stretch, measure_health
from whyidle.model.charts import Charts
from whyidle.model.log import Log
from whyidle.model.run import Gpu, Run, Series
from whyidle.model.summary import Finding, Gap, Input, Report, Topology
from whyidle.rules.blank import blank_report, plain
from whyidle.rules.finding import finding
from whyidle.rules.health import FULL_UTIL_PCT, health_findings, name_of
from whyidle.rules.host_log import host_causes
from whyidle.rules.incomplete import incomplete
from whyidle.rules.utilization import MODERATE_PCT, symptom
from whyidle.units import count

# A card with a desktop on it reads this much, and holds this much memory, with no job.
UNUSED_PCT, UNUSED_MEMORY_SHARE = 1, 0.05
PAUSES_SHARE = 0.05

SETTLE = "`whyidle run train.py` tells which, and names the line."
LOG_LONGER = (
    "Log a minute or more while the job runs: nvidia-smi --query-gpu=timestamp,index,"
    "utilization.gpu,memory.used,memory.total,power.draw,power.limit --format=csv -l 1"
)
_WHEN_STEADY = (
    "a loader that cannot keep up; batches too small for the GPU; syncs such as .item(); other "
    "Python work in each step"
)
_WHEN_BURSTY = (
    "a loader that runs dry or restarts its workers; checkpoints or validation; slow storage; "
    "waiting for another rank"
)


def diagnose_logs(logs: list[Log]) -> Report:
    gpus = _joined([log for log in logs if log.gpus])
    hosts = [log.host for log in logs if log.host]
    topology = next((log.topology for log in logs if log.topology), None)
    healths = [measure_health(gpu, active_stretch(gpu.series)) for gpu in gpus]
    used = [health for health in healths if not _is_unused(health)]
    window = _window(used)
    host = hosts[0] if hosts else None
    report = blank_report(_findings(healths, used, host, window, topology))
    report["gpus"] = [readings.readings_of(gpu, None, None) for gpu in gpus]
    report["host"] = readings.host_readings(host, window) if host else None
    report["topology"] = topology
    report["stages_s"]["total"] = max(filter(None, map(_duration_s, gpus)), default=None)
    gaps = report["not_measured"] = [gap for log in logs for gap in log.gaps]
    if gpus and all(health.util_pct is None for health in healths):
        gaps.append(Gap(what="GPU utilization", why="The log has none. Under MIG it is N/A."))
    if host and used and during(host, window) is None:
        why = "They share no stretch of timestamps, so all of the vmstat log is taken as the job's."
        gaps.append(Gap(what="whether the logs are of the same time", why=why))
    if len(hosts) > 1:
        gaps.append(Gap(what=count(len(hosts) - 1, "vmstat log"), why="Only the first is read."))
    gaps.append(Gap(what="steps and lines", why="A log shows neither. `whyidle run` does."))
    return plain(report)


def diagnose_machine(run: Run, charts: Charts | None) -> Report:
    """What `whyidle watch` saw with no job is a log like any other."""
    report = diagnose_logs([Log("a machine's readings", run.gpus, host=run.host, gaps=run.gaps)])
    report["status"] = run.status
    report["inputs"] = [Input(name=run.name or "this", format="a machine, watched with no job")]
    if run.started_unix_s and run.ended_unix_s:
        report["stages_s"]["total"] = run.ended_unix_s - run.started_unix_s
    if report["verdict"]["kind"] == "INCOMPLETE_DATA":
        why = " ".join(gap["why"] for gap in run.gaps)
        if not run.gpus:
            found = incomplete("there are no GPU readings.", why, "`whyidle doctor` says more.")
        elif all(gpu["util_pct_mean"] is None for gpu in report["gpus"]):
            found = incomplete("the driver gives no utilization.", "It does not under MIG.", "")
        else:
            found = incomplete("too few readings to judge.", "", "")
        report["verdict"] = report["findings"][0] = found
    if charts is not None:
        charts.readings = chart_readings(run.gpus, run.host, [])
    return report


def _joined(logs: list[Log]) -> list[Gpu]:
    """Snapshots of one card, each in its own file, are one series."""
    groups: dict[tuple[object, ...], list[Gpu]] = {}
    for number, log in enumerate(logs):
        for gpu in log.gpus:
            is_a_part = gpu.uuid or len(gpu.series.unix_s) == 1
            key = (log.format, gpu.host, gpu.index, gpu.uuid, None if is_a_part else number)
            groups.setdefault(key, []).append(replace(gpu, host=gpu.host or log.name))
    gpus = [replace(parts[0], series=_end_to_end(parts)) for parts in groups.values()]
    are_distinct = len({gpu.index for gpu in gpus}) == len(gpus)
    return [replace(gpu, host=None) for gpu in gpus] if are_distinct else gpus


def _end_to_end(parts: list[Gpu]) -> Series:
    names = dict.fromkeys(name for gpu in parts for name in gpu.series.columns)
    return Series(
        np.concatenate([gpu.series.unix_s for gpu in parts]),
        {name: np.concatenate([gpu.series.column(name) for gpu in parts]) for name in names},
    )


def _duration_s(gpu: Gpu) -> float | None:
    """Each reading stands for the time up to the next."""
    times_s = gpu.series.unix_s[~np.isnan(gpu.series.unix_s)]
    return float(np.ptp(times_s) * len(times_s) / (len(times_s) - 1)) if len(times_s) > 1 else None


def _is_unused(health: GpuHealth) -> bool:
    if health.util_pct is None or health.busy_share:
        return False
    used, total = health.highest("memory_used_bytes"), health.highest("memory_total_bytes")
    holds_a_job = used and total and used > UNUSED_MEMORY_SHARE * total
    overall_pct = mean_of(health.gpu.series, "util_pct")
    is_idle = (health.util_pct if overall_pct is None else overall_pct) <= UNUSED_PCT
    return is_idle and not holds_a_job and health.idle_share == 1


def _window(used: list[GpuHealth]) -> Window:
    times_s = [each.gpu.series.unix_s[active_stretch(each.gpu.series)] for each in used]
    known_s = np.concatenate([[], *times_s])
    known_s = known_s[~np.isnan(known_s)]
    return (float(known_s.min()), float(known_s.max())) if len(known_s) else None


def _findings(
    healths: list[GpuHealth],
    used: list[GpuHealth],
    host: Series | None,
    window: Window,
    topology: Topology | None,
) -> list[Finding]:
    measured = [health for health in used if health.util_pct is not None]
    found = health_findings(used)
    swings = [each for each in found if each["kind"] == "BURSTY_GPU"]
    # One starved GPU among busy ones is not averaged away.
    low = [health for health in measured if (health.util_pct or 0) <= MODERATE_PCT]
    starves = bool(low or swings)
    causes, rest = host_causes(host, window, starves or not healths) if host else ([], "")
    symptoms = list(_low_utilization(low, len(measured)))
    for each in (*swings, *symptoms):
        each["evidence"] += rest
        each["evidence"] += f" Likely causes, in order: {_WHEN_BURSTY if swings else _WHEN_STEADY}."
        each["fix"] = SETTLE
    faults = [each for each in found if each["kind"] == "THROTTLED"]
    others = [each for each in found if each["kind"] not in ("THROTTLED", "BURSTY_GPU")]
    others += _spare([each for each in healths if _is_unused(each)], bool(used))
    warnings = [each for each in others if each["severity"] != "info"]
    notes = [each for each in others if each["severity"] == "info"]
    if abstention := _too_little(healths, topology):
        return [*faults, *causes, abstention, *symptoms, *warnings, *notes]
    ranked = [*faults, *causes, *swings, *symptoms, *warnings]
    return [*ranked, *([] if starves or not measured else [_busy(measured)]), *notes]


def _low_utilization(low: list[GpuHealth], gpu_count: int) -> Iterator[Finding]:
    if low:
        worst = min(low, key=lambda health: health.util_pct or 0)
        util_pct = fmean(health.util_pct or 0 for health in low)
        verb = "was" if len(low) == 1 else "were"
        subject = (
            "the GPU was" if gpu_count == 1 else f"{len(low)} of the {gpu_count} GPUs in use {verb}"
        )
        evidence = f"That is over {count(worst.samples, 'reading')}"
        evidence += ", less any idle head and tail." if worst.samples > 1 else "."
        if gpu_count > 1:
            evidence += f" The lowest is {name_of(worst)}, at {worst.util_pct:.0f}%."
        yield symptom(util_pct, evidence, "", subject)


def _spare(unused: list[GpuHealth], others_work: bool) -> Iterator[Finding]:
    if unused:
        names = ", ".join(map(name_of, unused[:4])) + (" and more" if len(unused) > 4 else "")
        yield finding(
            "GPU_UNUSED",
            "warning" if len(unused[0].gpu.series.unix_s) >= FEWEST_SAMPLES else "info",
            headline=f"{count(len(unused), 'GPU')} did no work.",
            evidence=f"{names} stayed idle throughout.",
            fix="Train on all of them with torchrun and DistributedDataParallel, or rent fewer."
            if others_work
            else "If a job was running, check torch.cuda.is_available() and model.to(device). "
            "`whyidle doctor` checks the machine.",
            cause="spare_gpu" if others_work else None,
        )
        if not others_work:
            utils = (mean_of(each.gpu.series, "util_pct") or 0 for each in unused)
            yield symptom(fmean(utils), "Next to nothing ran.", LOG_LONGER)


def _too_little(healths: list[GpuHealth], topology: Topology | None) -> Finding | None:
    if not healths:
        evidence = "These files say nothing of how busy a GPU was."
        if topology:
            kinds = ", ".join(sorted(set(topology["links"].values())))
            evidence += f" They list {count(len(topology['cpu_affinity']), 'GPU')}"
            evidence += f", joined by {kinds}." if kinds else "."
        return incomplete("there are no GPU readings.", evidence, LOG_LONGER)
    most = max(len(health.gpu.series.unix_s) for health in healths)
    if all(health.util_pct is None for health in healths):
        return incomplete(
            "the log holds no utilization.",
            "It was not among the fields, or the driver gives none, as under MIG. If it has "
            "another heading, name the columns with --columns.",
            f"{LOG_LONGER}. Under MIG, use: dcgmi dmon -e 1001,1002",
        )
    if most < FEWEST_SAMPLES:
        evidence = f"The log holds {count(most, 'reading')}, and each covers a second or less."
        return incomplete("too few readings to judge.", evidence, LOG_LONGER)
    return None


def _busy(healths: list[GpuHealth]) -> Finding:
    util_pct = fmean(health.util_pct or 0 for health in healths)
    least = min(healths, key=lambda health: health.util_pct or 0)
    evidence = f"That is over {least.samples:,} of {len(least.gpu.series.unix_s):,} readings"
    if least.idle_share >= PAUSES_SHARE:
        evidence += f", and {least.idle_share:.0%} of those are idle"
    return finding(
        "COMPUTE_BOUND" if util_pct >= FULL_UTIL_PCT else "BALANCED",
        "info",
        headline=f"the GPU was busy {util_pct:.0f}% of its active time.",
        evidence=f"{evidence}. Being busy is necessary for good use, but not sufficient: "
        "a small kernel, or a wait for another rank, counts as busy too.",
        fix="To see what the kernels are: `whyidle run --profile train.py`",
    )
