"""What a run cost, at the user's price for one GPU for one hour."""

from __future__ import annotations

from statistics import fmean

from whyidle.compare.work import rank_count, rate_per_s
from whyidle.model.summary import Report, RunCost

WELL_FED_PCT = 90


def with_costs(report: Report, price_per_hour: float) -> Report:
    stages_s, steps = report["stages_s"], report["steps"]
    gpu_count = max(len(report["gpus"]), rank_count(report))
    if not report["gpus"] and report["trace"]:
        gpu_count = max(gpu_count, len(report["trace"]["devices"]))
    hours = stages_s["total"] / 3600 if stages_s["total"] else None
    util_pct, price_per_s = _util_pct(report), price_per_hour * gpu_count / 3600
    total = hours and hours * price_per_hour * gpu_count
    stepping_s = steps["count"] * (steps["time_ms"]["mean"] or 0) / 1000

    def per_million(rate: float | None) -> float | None:
        """Start-up is paid for too."""
        return total / (rate * stepping_s) * 1e6 if total and rate and stepping_s else None

    per_million_tokens = per_million(rate_per_s(report, "token"))
    if serving := report["serving"]:
        tokens = serving["generated_tokens"]
        per_million_tokens = total / tokens * 1e6 if total and tokens else None
    priced = report.copy()
    priced["cost"] = RunCost(
        price_per_hour=price_per_hour,
        gpu_count=gpu_count,
        hours=hours,
        total=total,
        idle=None if total is None or util_pct is None else total * max(1 - util_pct / 100, 0),
        hours_at_90_pct=hours * min(util_pct / WELL_FED_PCT, 1) if hours and util_pct else None,
        per_million_samples=per_million(rate_per_s(report, "sample")),
        per_million_tokens=per_million_tokens,
        energy_kwh=_energy_kwh(report, hours),
    )
    priced["findings"] = [found.copy() for found in report["findings"]]
    for found in priced["findings"]:
        saved_s = found.get("saved_s")
        if saved_s is None and found["speedup"] and stages_s["steady"]:
            saved_s = stages_s["steady"] * (1 - 1 / found["speedup"])
        found["saved_cost"] = None if saved_s is None else saved_s * price_per_s
    priced["verdict"] = priced["findings"][0] if priced["findings"] else report["verdict"]
    return priced


def _util_pct(report: Report) -> float | None:
    """Over the whole run: the idle head and tail are billed."""
    utils = [util for gpu in report["gpus"] if (util := gpu["util_pct_mean"]) is not None]
    if not utils and report["trace"]:
        spans = (
            (d["steady_busy_us"], d["startup_us"] + d["steady_us"])
            for d in report["trace"]["devices"]
        )
        utils = [100 * busy_us / whole_us for busy_us, whole_us in spans if whole_us]
    return fmean(utils) if utils else None


def _energy_kwh(report: Report, hours: float | None) -> float | None:
    each_j = [
        gpu.get("energy_j") or (gpu["power_w_mean"] or 0) * (hours or 0) * 3600
        for gpu in report["gpus"]
    ]
    return sum(each_j) / 3.6e6 if each_j and all(each_j) else None
