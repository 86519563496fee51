"""Low utilization is a symptom. It never says what the GPU was waiting for."""

from __future__ import annotations

from statistics import fmean

from whyidle.model.summary import Finding, GpuReadings
from whyidle.rules.finding import finding

LOW_PCT = 30
MODERATE_PCT = 70


def job_util_pct(gpus: list[GpuReadings]) -> float | None:
    """Over the steady state. Where the job's cards are unknown, the busiest that it could see."""
    known = [util for gpu in gpus if (util := gpu["steady_util_pct_mean"]) is not None]
    if not known:
        return None
    return fmean(known) if gpus[0]["used_by_job"] else max(known)


def utilization(gpus: list[GpuReadings], cause_is_known: bool) -> Finding | None:
    util_pct = job_util_pct(gpus)
    if util_pct is None or util_pct > MODERATE_PCT:
        return None
    evidence = "Utilization is the share of time in which any kernel runs."
    if gpus[0]["used_by_job"] is False:
        evidence = "The model ran on the CPU."
        fix = "If it should use the GPU, check torch.cuda.is_available() and model.to(device)."
    elif cause_is_known:
        fix = "Fix the cause above first; utilization will follow."
    else:
        evidence += " No wait for data or copies explains it."
        fix = (
            "Give the GPU more to do at once with a larger batch, and look for syncs in the model."
        )
    return symptom(util_pct, evidence, fix)


def symptom(util_pct: float, evidence: str, fix: str, subject: str = "the GPU was") -> Finding:
    low = util_pct < LOW_PCT
    return finding(
        "LOW_GPU_UTILIZATION" if low else "MODERATE_GPU_UTILIZATION",
        "warning" if low else "info",
        headline=f"{subject} busy {util_pct:.0f}% of the time.",
        evidence=evidence,
        fix=fix,
    )
