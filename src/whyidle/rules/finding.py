"""What every rule is given, and how it words what it finds."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle.analysis.account import Account
from whyidle.analysis.steady import Steady
from whyidle.model.report import Finding, Severity


@dataclass(frozen=True)
class Evidence:
    account: Account
    steady: Steady
    gpu_util_pct: float | None  # During the steady state, where it is known to be this job's.
    usable_cores: float | None

    def share(self, time_ms: float) -> float:
        return time_ms / self.steady.mean_ms


def finding(
    kind: str,
    severity: Severity,
    *,
    headline: str,
    evidence: str,
    fix: str,
    cause: str | None = None,
    where: str | None = None,
    lost_ms: float | None = None,
    speedup: float | None = None,
) -> Finding:
    return Finding(
        kind=kind,
        cause=cause,
        severity=severity,
        rank=None,
        where=where,
        lost_ms_per_step=lost_ms,
        speedup=speedup,
        headline=headline,
        evidence=evidence,
        fix=fix,
    )
