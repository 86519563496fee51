"""Works out what a wait of the training thread costs, given that a device's queue hides some."""

from __future__ import annotations

from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps.host_device_overlap import LOW_IDLE_SHARE, idle_between_kernels
from whyidle.model.claims import Gain


def gain_without_wait(rank: RankFacts, likely_ms: float, least_ms: float, most_ms: float) -> Gain:
    """Return the gain of ending a wait that is spread over the host's work."""
    overlap = rank.overlap
    if overlap is None:
        return Gain(likely_ms, least_ms, most_ms)
    outside_ms = rank.phase_ms("residual")
    waits = rank.loader_waits
    if not (waits and waits.loader.workers):  # The training thread makes the batches itself.
        outside_ms += rank.phase_ms("input")
    idle_ms = outside_ms + idle_between_kernels(overlap.starved_ms, overlap.unclear_ms)
    most_idle_ms = outside_ms + overlap.starved_ms + overlap.unclear_ms
    if rank.gpu_util_pct is not None:  # The driver has counted the kernels' time.
        idle_ms = min(most_idle_ms, (1 - rank.gpu_util_pct / 100) * rank.step.ms)
    least_idle_ms = min(LOW_IDLE_SHARE * (outside_ms + overlap.starved_ms), idle_ms)
    return Gain(min(likely_ms, idle_ms), min(least_ms, least_idle_ms), min(most_ms, most_idle_ms))
