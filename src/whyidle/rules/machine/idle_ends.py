"""Words for a log that is mostly idle head and tail, where the active part alone would mislead."""

from __future__ import annotations

from statistics import fmean

import numpy as np

from whyidle.analysis.machine.gpu_health import GpuHealth, busy_pct, measure_health
from whyidle.analysis.series import count_of
from whyidle.model.summary import MIN_ACTIVE_SHARE


def _reading_count(health: GpuHealth) -> int:
    return count_of(health.gpu.series, ~np.isnan(busy_pct(health.gpu.series)))


def _overall_pct(health: GpuHealth) -> float:
    every_reading = np.ones(len(health.gpu.series.unix_s), dtype=bool)
    return measure_health(health.gpu, every_reading).util_pct or 0


def briefly_active(healths: list[GpuHealth]) -> list[GpuHealth]:
    """Return the GPUs that were active in under half their readings, the briefest first."""
    brief = [each for each in healths if each.samples < MIN_ACTIVE_SHARE * _reading_count(each)]
    return sorted(brief, key=lambda health: health.samples)


def subject_of(gpu_count: int, used_count: int) -> str:
    """Return a phrase such as "the GPU was" or "2 of the 8 GPUs in use were"."""
    if used_count == 1:
        return "the GPU was"
    if gpu_count == 1:
        return f"1 of the {used_count} GPUs in use was"
    return f"{gpu_count} of the {used_count} GPUs in use were"


def mostly_idle_headline(brief: list[GpuHealth], used_count: int) -> str:
    overall_pct = fmean(map(_overall_pct, brief))
    active_pct = fmean(health.util_pct or 0 for health in brief)
    return (
        f"{subject_of(len(brief), used_count)} mostly idle: busy {overall_pct:.0f}% of the time, "
        f"and {active_pct:.0f}% while active."
    )


def idle_ends_evidence(health: GpuHealth) -> str:
    return (
        f"{health.name} was active in only {health.samples:,} of {_reading_count(health):,} "
        "readings, which this verdict is about. Before or after those, it sat idle."
    )
