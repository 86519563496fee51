"""Turns a gain in milliseconds into a speedup, capped by the next bottleneck."""

from __future__ import annotations

import math
from dataclasses import replace

from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.claims import Baseline, Basis, Forecast, Gain

# Shares of the step that a fix is expected to gain. Under the first, it cannot be told from noise.
WARNING_SHARE = 0.05
CRITICAL_SHARE = 0.40
# Bounds that are closer than this ratio are not worth showing.
NARROWEST_RANGE = 1.1
# What is left of a step can be this many times slower or faster after a fix, by caches and noise.
# Set on the planted faults. docs/benchmarks.md says how often the ranges hold.
REST_RATIO = 1.2
# However much is removed, a step is not forecast to shrink below this share of itself,
MIN_LEFT_SHARE = 0.01
# or below this one where the gain is only a bound.
MIN_LEFT_SHARE_OF_A_BOUND = 0.05

# Measured on CPU jobs: after a pause of MIN_PAUSE_MS, a core takes up to COLD_START_MS to get back
# to speed, and up to COLD_START_SHARE of the model's time.
MIN_PAUSE_MS = 3
COLD_START_MS = 5
COLD_START_SHARE = 0.25


def forecast_of(gain: Gain, basis: Basis, baseline: Baseline) -> Forecast:
    floor_ms = 0.0
    if not gain.frees_the_loader:
        floor_ms = min(baseline.loader_floor_ms, baseline.ms)

    def speedup(gain_ms: float | None, min_left_share: float = MIN_LEFT_SHARE) -> float:
        if gain_ms is None:
            gain_ms = gain.ms
        left_ms = baseline.ms - max(gain_ms, 0)
        return baseline.ms / max(left_ms, floor_ms, min_left_share * baseline.ms)

    if basis is Basis.BOUNDED:
        most = speedup(max(gain.ms, gain.most_ms or 0), MIN_LEFT_SHARE_OF_A_BOUND)
        return Forecast(None, (1.0, most), math.sqrt(most), None, is_capped_by_the_loader=False)

    likely = speedup(gain.ms)
    least = min(speedup(gain.least_ms), likely)
    most = max(speedup(gain.most_ms), likely)
    expected = likely
    if gain.is_conservative:
        expected = most
    if gain.is_conservative and most <= NARROWEST_RANGE * least:
        likely = most
    least = min(least, speedup(_with_slower_rest_ms(baseline.ms, likely)))
    if not baseline.has_a_device:  # On one, the idle time is a hard limit.
        most = max(most, speedup(_with_faster_rest_ms(baseline.ms, likely)))
    speedup_range = None
    if most > NARROWEST_RANGE * least:
        speedup_range = (least, most)
    saved_s = None
    if baseline.total_s is not None:
        saved_s = (1 - 1 / likely) * baseline.total_s
    is_capped = baseline.ms - gain.ms < 0.9 * floor_ms
    return Forecast(likely, speedup_range, expected, saved_s, is_capped)


def reaching_down_to(of_a_fix: Forecast, whole: Forecast) -> Forecast:
    """Return the whole cost's forecast, with a range that also holds what the fix alone gains."""
    if whole.speedup is None or of_a_fix.speedup is None:
        return whole
    least, most = whole.speedup_range or (whole.speedup, whole.speedup)
    least = min(least, *(of_a_fix.speedup_range or (of_a_fix.speedup,)))
    if most <= NARROWEST_RANGE * least:
        return whole
    return replace(whole, speedup_range=(least, most))


def _with_slower_rest_ms(step_ms: float, speedup: float) -> float:
    """Return the gain if what is left of the step slows down. At least half of it stays."""
    left_ms = step_ms / speedup
    return max(step_ms - REST_RATIO * left_ms, (step_ms - left_ms) / 2)


def _with_faster_rest_ms(step_ms: float, speedup: float) -> float:
    """Return the gain if what is left of the step speeds up. It at most doubles."""
    left_ms = step_ms / speedup
    return min(step_ms - left_ms / REST_RATIO, 2 * (step_ms - left_ms))


def cold_start_ms(rank: RankFacts, pause_ms: float) -> float:
    """Return how much slower a model on the CPU runs after a pause, going by its quickest steps."""
    steady = rank.steady
    if rank.process.device or pause_ms < MIN_PAUSE_MS:
        return 0.0
    spread_ms = max(steady.model_ms - rank.quick_model_ms, 0)
    return min(spread_ms, COLD_START_SHARE * steady.model_ms, COLD_START_MS, pause_ms)


def most_gain_ms(rank: RankFacts, host_ms: float) -> float:
    """Return the most that removing host work can gain, by also letting the host get ahead."""
    if rank.overlap is None:
        return 0.0
    exposed_ms = rank.phase_ms("input") + rank.phase_ms("residual")
    return min(host_ms, exposed_ms + rank.overlap.model_idle_bound_ms)
