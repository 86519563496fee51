"""The summary's `cost`, at the user's price for one GPU for one hour."""

from __future__ import annotations

from statistics import fmean

from whyidle.analysis.series import FEWEST_SAMPLES
from whyidle.model.summary import Finding, Report, RunCost
from whyidle.report.throughput import rank_count, rate_per_s

WELL_FED_PCT = 90


def priced(report: Report, price_per_hour: float | None) -> Report:
    """Return a copy of the report with its costs, or the report itself if there is no price."""
    if price_per_hour is None:
        return report
    cost = _run_cost(report, price_per_hour)
    price_per_s = price_per_hour * cost["gpu_count"] / 3600

    def with_saved_cost(finding: Finding) -> Finding:
        saved_s = _saved_s(finding, report["stages_s"]["steady"])
        return {**finding, "saved_cost": saved_s and saved_s * price_per_s}

    findings = [with_saved_cost(finding) for finding in report["findings"]]
    verdict = next(iter(findings), report["verdict"])
    return {**report, "cost": cost, "verdict": verdict, "findings": findings}


def _saved_s(finding: Finding, steady_s: float | None) -> float | None:
    if finding["saved_s"] is None and finding["speedup"] and steady_s:
        return steady_s * (1 - 1 / finding["speedup"])
    return finding["saved_s"]


def _run_cost(report: Report, price_per_hour: float) -> RunCost:
    gpu_count = max(len(report["gpus"]), rank_count(report))
    if not report["gpus"] and report["trace"]:
        gpu_count = max(gpu_count, len(report["trace"]["devices"]))
    hours = (report["stages_s"]["total"] or 0) / 3600 or None
    total = hours and hours * price_per_hour * gpu_count
    util_pct = _util_pct(report)
    idle = None
    if total is not None and util_pct is not None:
        idle = total * max(1 - util_pct / 100, 0)
    hours_at_90_pct = None
    if hours and util_pct:
        hours_at_90_pct = hours * min(util_pct / WELL_FED_PCT, 1)
    steps = report["steps"]
    stepping_s = steps["count"] * (steps["time_ms"]["mean"] or 0) / 1000
    samples = (rate_per_s(report, "sample") or 0) * stepping_s
    tokens = (rate_per_s(report, "token") or 0) * stepping_s
    if report["serving"]:
        tokens = report["serving"]["generated_tokens"] or 0
    return RunCost(
        price_per_hour=price_per_hour,
        gpu_count=gpu_count,
        hours=hours,
        total=total,
        idle=idle,
        hours_at_90_pct=hours_at_90_pct,
        per_million_samples=_per_million(total, samples),
        per_million_tokens=_per_million(total, tokens),
        energy_kwh=_energy_kwh(report, hours),
    )


def _per_million(total_cost: float | None, units: float) -> float | None:
    """Return the cost of a million units. Start-up is paid for too."""
    if not total_cost or not units:
        return None
    return total_cost / units * 1e6


def _util_pct(report: Report) -> float | None:
    """Return utilization over the whole run, since the idle head and tail are billed."""
    utils_pct = [
        gpu["util_pct_mean"]
        for gpu in report["gpus"]
        if gpu["util_pct_mean"] is not None and gpu["samples"] >= FEWEST_SAMPLES
    ]
    if not utils_pct and report["trace"]:
        for device in report["trace"]["devices"]:
            whole_us = device["startup_us"] + device["steady_us"]
            if whole_us:
                utils_pct.append(100 * device["steady_busy_us"] / whole_us)
    if not utils_pct:
        return None
    return fmean(utils_pct)


def _energy_kwh(report: Report, hours: float | None) -> float | None:
    energies_j = [
        gpu["energy_j"] or (gpu["power_w_mean"] or 0) * (hours or 0) * 3600
        for gpu in report["gpus"]
    ]
    if not energies_j or not all(energies_j):
        return None
    return sum(energies_j) / 3.6e6
