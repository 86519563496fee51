"""What every rule is given, and how it words what it finds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from whyidle.analysis.arrays import Window
from whyidle.analysis.causes import Causes
from whyidle.analysis.machine.cores import Cores
from whyidle.analysis.machine.links import Clocks, Link
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.stacks.hotspots import Hotspot
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Run
from whyidle.model.summary import Finding, GpuReadings, Severity
from whyidle.units import milliseconds

# Any loop spends this much on being a loop, and on being measured.
SMALLEST_LOSS_MS = 0.25


@dataclass(frozen=True)
class Evidence:
    run: Run  # As this rank's node saw it.
    stats: StepStats
    steady: SteadyState
    causes: Causes
    cores: Cores | None
    gpus: list[GpuReadings]
    own_gpus: list[GpuReadings]
    spare_gpus: list[int]  # Visible to the job, and used by no one.
    gpu_util_pct: float | None  # During the steady state, where it is known to be this job's.
    clocks: Clocks | None
    group: RankGroup | None
    link: Link | None
    of_row: Callable[[int], Evidence]  # About another of the team's ranks.
    # Rules run from root causes to symptoms. Each sees what the earlier ones found, and how much
    # of each phase they explain.
    found: list[Finding] = field(default_factory=list)
    explained_ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def window(self) -> Window:
        return self.stats.edges_unix_s[1:]

    def share(self, time_ms: float) -> float:
        return time_ms / self.steady.mean_ms

    def matters(self, time_ms: float, share: float) -> bool:
        return time_ms >= SMALLEST_LOSS_MS and self.share(time_ms) >= share

    def unexplained_ms(self, phase: str) -> float:
        return max(self.steady.phases_ms.get(phase, 0.0) - self.explained_ms[phase], 0)

    def of_the_step(self, time_ms: float) -> str:
        return f"{milliseconds(time_ms)} of a {milliseconds(self.steady.mean_ms)} step"

    def earlier(self, kind: str) -> Finding | None:
        return next((found for found in self.found if found["kind"] == kind), None)


def place(spot: Hotspot | None, unknown: str) -> str:
    """Such as "data.py:88 random_warp"."""
    return " ".join(filter(None, (spot.where, spot.name) if spot else ())) or unknown


def at(where: str | None) -> str:
    return f" at {where}" if where else ""


def finding(
    kind: str,
    severity: Severity,
    *,
    headline: str,
    evidence: str,
    fix: str,
    cause: str | None = None,
    where: str | None = None,
) -> Finding:
    return Finding(
        kind=kind,
        cause=cause,
        severity=severity,
        rank=None,
        ranks=None,
        where=where,
        lost_ms_per_step=None,
        speedup=None,
        speedup_range=None,
        saved_s=None,
        headline=headline,
        evidence=evidence,
        fix=fix,
    )
