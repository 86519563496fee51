"""Finds the phase whose time keeps growing as a run goes on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import thinned
from whyidle.analysis.stacks.hotspots import Hotspot, hottest
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.work_per_step import WorkPerStep
from whyidle.model.arrays import Floats
from whyidle.model.summary import PHASES

TREND_PIECES = 5  # A run is cut into this many pieces, whose levels are compared.
MIN_RISES = 3  # From one piece to the next.
MIN_TREND_STEPS = 20
LEVEL_SHARE = 0.05  # A rise of less than this share of the whole rise counts as level.
DIP_SHARE = 0.3  # A machine that speeds up for a while must not hide a trend.


@dataclass(frozen=True)
class Slowdown:
    """The phase that grew most. Times are medians over the first and last fifth of the run."""

    phase: str
    early_ms: float
    late_ms: float
    others_early_ms: float
    others_late_ms: float
    lost_ms: float  # Per step, over the whole run.
    spot: Hotspot | None
    work_growth: float  # Of the inputs.


def _keeps_rising(levels: Floats) -> bool:
    """Return whether the levels rise steadily: not in one jump, and without levelling off."""
    rises = np.diff(levels)
    whole = levels[-1] - levels[0]
    rising = rises > LEVEL_SHARE * whole
    still_rises = rising[-2:].any() and rising.sum() >= MIN_RISES
    return bool(whole > 0 and still_rises and min(rises) > -DIP_SHARE * whole)


def find_slowdown(table: StepTable, samples: StackSamples) -> Slowdown | None:
    """Return the phase that grew most, if it kept growing."""
    if table.timed_count < MIN_TREND_STEPS:
        return None
    pieces = np.array_split(table.timed_phases_us, TREND_PIECES)
    medians_ms = np.array([np.median(thinned(piece), axis=0) for piece in pieces], float) / 1000
    phase = int((medians_ms[-1] - medians_ms[0]).argmax())
    own_ms = medians_ms[:, phase]
    others_ms = medians_ms.sum(axis=1) - own_ms
    # A machine that slows for a while slows the other phases too, which cancels in the ratio.
    if not _keeps_rising(own_ms) and not _keeps_rising(own_ms / np.maximum(others_ms, 1e-6)):
        return None
    at_first_ms = max(own_ms[0] - max(own_ms[1] - own_ms[0], 0) / 2, 0)

    middle = np.flatnonzero(table.timed)[table.timed_count // 2]
    sign = np.where(samples.step >= middle, 1, -1)
    in_phase = (samples.phase == phase) & samples.working
    growth = samples.weights(in_phase, sign * (samples.own_us + samples.gc_us))
    first, *_, last = np.array_split(np.flatnonzero(table.timed), TREND_PIECES)
    work = WorkPerStep.of(table.timeline, table.steps.edges, table.validation, table.rows)
    return Slowdown(
        phase=PHASES[phase],
        early_ms=float(own_ms[0]),
        late_ms=float(own_ms[-1]),
        others_early_ms=float(others_ms[0]),
        others_late_ms=float(others_ms[-1]),
        lost_ms=float(own_ms.mean() - at_first_ms),
        spot=hottest([pair for pair in growth if pair[1] > 0]),
        work_growth=work.growth(first, last),
    )
