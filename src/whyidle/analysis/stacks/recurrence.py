"""Tells how some work recurs: in every step, at a period, for one stretch, or irregularly."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from whyidle.model.arrays import Ints

# Policy: work in this share of some steps is in all of them. Samples miss a few.
EVERY_STEP_SHARE = 0.85
# Policy: there is a period if this share of the gaps are the usual one,
REGULAR_SHARE = 0.8
# to within this share of it, since work on a timer drifts against the steps.
GAP_TOLERANCE = 0.1
# Fewer gaps than this can be that close by chance, and must match to within this share.
FEW_GAPS = 5
FEW_GAPS_TOLERANCE = 0.02
MIN_STRETCH_STEPS = 3


class Pattern(Enum):
    """The way in which the steps that hold some work are spread over the run."""

    EVERY_STEP = auto()
    PERIODIC = auto()
    STRETCH = auto()  # In every step from the first to the last, and in no other.
    IRREGULAR = auto()
    ONCE = auto()


@dataclass(frozen=True)
class Recurrence:
    """When some work happens. Steps are counted from 1."""

    pattern: Pattern
    times: int = 1
    steps_each_time: float = 1.0  # The timed steps divided by `times`, or else the period.
    every_steps: float | None = None  # Only where there is a period.
    first_step: int | None = None  # None too for a stretch that began before the timed steps.
    last_step: int = 0
    is_throughout: bool = True  # It neither begins late nor stops early.


def find_recurrence(steps: Ints, timed: Ints) -> Recurrence:
    """Return how work recurs. Both arrays hold sorted step numbers: the work's, and all timed."""
    if not len(steps):
        return Recurrence(Pattern.IRREGULAR, times=0)
    if len(steps) >= EVERY_STEP_SHARE * len(timed):
        return Recurrence(Pattern.EVERY_STEP, len(steps), every_steps=1.0)
    first = int(steps[0])
    last = int(steps[-1])
    spanned = np.count_nonzero((timed >= first) & (timed <= last))
    if len(steps) >= max(EVERY_STEP_SHARE * spanned, MIN_STRETCH_STEPS):
        began = None
        if first > timed[0]:
            began = first
        return Recurrence(
            Pattern.STRETCH, len(steps), len(timed) / len(steps), None, began, last, False
        )
    # Work in a few steps in a row, or across the edge of two, happens once.
    starts = steps[np.diff(steps, prepend=first - 2) > 1]
    if len(starts) == 1:
        return Recurrence(Pattern.ONCE, 1, len(timed), None, first, last)
    period = _period(starts)
    if period is None:
        return Recurrence(Pattern.IRREGULAR, len(steps), len(timed) / len(steps), None, first, last)
    is_throughout = max(first - timed[0], timed[-1] - last) <= 2 * period
    steps_each_time = period
    if not is_throughout:
        steps_each_time = len(timed) / len(starts)
    return Recurrence(
        Pattern.PERIODIC, len(starts), steps_each_time, period, first, last, bool(is_throughout)
    )


def _period(starts: Ints) -> float | None:
    gaps = np.diff(starts)
    usual = float(np.quantile(gaps, 0.5, method="lower"))
    if len(gaps) == 1:
        # One gap is a period only if the run's start agrees, as it does with epochs.
        if min(abs(starts[0] - usual), starts[0]) <= 1:
            return usual
        return None
    tolerance = GAP_TOLERANCE
    if len(gaps) < FEW_GAPS:
        tolerance = FEW_GAPS_TOLERANCE
    if np.mean(np.abs(gaps - usual) <= tolerance * usual) >= REGULAR_SHARE:
        return usual
    return None
