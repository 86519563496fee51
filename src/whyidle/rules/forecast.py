"""Turns the time that a cause costs into what removing it would gain."""

from __future__ import annotations

import math
from typing import NamedTuple

from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, finding

CRITICAL_SHARE = 0.40
# A cost whose removal gains less, because something else then sets the pace, is only noted.
WORTHWHILE_SHARE = 0.05
# Bounds that are closer than this ratio are not worth showing.
NARROWEST_RANGE = 1.1
# However much is removed, a step is not forecast to shrink below this share of itself.
LEAST_LEFT_SHARE = 0.01
# After a pause of the first length, a core takes up to the second to get back to speed,
SHORTEST_PAUSE_MS, COLD_START_MS = 3, 5
# and up to this share of the model's time. Steps that differ by more do different work.
COLD_START_SHARE = 0.25


class Gain(NamedTuple):
    """Milliseconds off the mean step, and the bounds of that."""

    ms: float
    least_ms: float | None = None
    most_ms: float | None = None


def loader_floor_ms(seen: Evidence) -> float:
    """The step that the loader's workers could just keep up with."""
    loading = seen.causes.loading
    if loading is None or not loading.loader.workers:
        return 0.0
    cpu_ms = loading.batches_per_step * loading.cost.cpu_ms
    return max(loading.step_ms, cpu_ms / seen.cores.per_rank if seen.cores else 0.0)


def cold_start_ms(seen: Evidence, pause_ms: float) -> float:
    """How much slower a model on the CPU runs after a pause, going by its quickest steps."""
    steady = seen.steady
    if seen.stats.process.device or pause_ms < SHORTEST_PAUSE_MS:
        return 0.0
    spread_ms = max(steady.model_ms - steady.quick_model_ms, 0)
    return min(spread_ms, COLD_START_SHARE * steady.model_ms, COLD_START_MS, pause_ms)


def loss(
    seen: Evidence,
    kind: str,
    lost_ms: float,
    what: str,
    *,
    evidence: str,
    fix: str,
    cause: str | None = None,
    where: str | None = None,
    gain: Gain | None = None,
    frees_the_loader: bool = False,
) -> Finding:
    """The gain is the lost time unless it is given. Either way it stops at the loader's pace."""
    step_ms, gain = seen.steady.mean_ms, gain or Gain(lost_ms)
    floor_ms = 0.0 if frees_the_loader else min(loader_floor_ms(seen), step_ms)
    if step_ms - gain.ms < 0.9 * floor_ms:
        evidence += " Without it, the loader would set the pace."

    def speedup(gain_ms: float | None) -> float:
        left_ms = step_ms - max(gain.ms if gain_ms is None else gain_ms, 0)
        return step_ms / max(left_ms, floor_ms, LEAST_LEFT_SHARE * step_ms)

    likely, least, most = map(speedup, gain)
    least, most, gained_share = min(least, likely), max(most, likely), 1 - 1 / likely
    found = finding(
        kind,
        "critical" if gained_share >= CRITICAL_SHARE else "warning",
        headline=f"{min(seen.share(lost_ms), 1):.0%} of each step {what}.",
        evidence=evidence,
        fix=fix,
        cause=cause,
        where=where,
    )
    if gained_share < WORTHWHILE_SHARE:
        found["severity"] = "info"
    found["lost_ms_per_step"], found["speedup"] = lost_ms, likely
    found["speedup_range"] = [least, most] if most > NARROWEST_RANGE * least else None
    found["saved_s"] = gained_share * step_ms * len(seen.steady.step_ms) / 1000
    return found


def bounded(seen: Evidence, found: Finding, most_gain_ms: float) -> Finding:
    """For a cost that is known only not to exceed some time."""
    step_ms = seen.steady.mean_ms
    left_ms = max(step_ms - most_gain_ms, loader_floor_ms(seen), 0.05 * step_ms)
    found["speedup_range"] = [1.0, max(step_ms / left_ms, 1.0)]
    return found


def expected_speedup(found: Finding) -> float:
    if found["severity"] == "critical" and not found["speedup"]:
        return 1 / (1 - CRITICAL_SHARE)  # It ranks with the least of the critical losses.
    return found["speedup"] or math.sqrt(math.prod(found.get("speedup_range") or [1.0]))


def gain_of(seen: Evidence, found: Finding) -> float:
    return seen.steady.mean_ms * (1 - 1 / expected_speedup(found))


def most_gain_ms(seen: Evidence, host_ms: float) -> float:
    """Removing host work also lets the host get ahead, which can close gaps elsewhere."""
    overlap, phases_ms = seen.causes.overlap, seen.steady.phases_ms
    exposed_ms = phases_ms.get("input", 0.0) + phases_ms["residual"]
    return min(host_ms, exposed_ms + overlap.model_idle_bound_ms) if overlap else 0.0
