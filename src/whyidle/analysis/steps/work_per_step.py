"""Measures how much work each step is given, since a step with more to do is rightly slower."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import sum_between
from whyidle.analysis.steps.step_ends import main_model_calls
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.timeline import Timeline

# Policy: inputs that grew by less than this factor are the same size.
MIN_WORK_GROWTH = 1.1
# Attention's time grows with the square of the input's length. Nothing usual grows faster.
MODEL_EXPONENT = 2
# Policy: larger inputs also fit caches worse, so time may outgrow work by this factor.
WORK_MARGIN = 1.25


def input_elements(timeline: Timeline, edges: Ints, validation: Mask) -> Floats:
    """Return the elements that each step gave to its models, or zeros if they were not seen."""
    at = np.flatnonzero(main_model_calls(timeline) & timeline.has(marks.END) & ~validation)
    # A call's end can be the edge that closes its step.
    return sum_between(edges, at - 1, timeline.size[at])


@dataclass(frozen=True)
class WorkPerStep:
    """Every count of work that a timeline holds: a row for each count, and a column per step."""

    counts: Floats
    columns: Ints  # For each step. In an excerpt, many share one.

    @classmethod
    def of(
        cls, timeline: Timeline, edges: Ints, validation: Mask, rows: Ints | slice
    ) -> WorkPerStep:
        fetched = np.flatnonzero(timeline.ends(marks.INPUT) & ~np.roll(validation, 1))
        declared = np.flatnonzero(timeline.begins(marks.STEP))
        counts = (
            input_elements(timeline, edges, validation),
            sum_between(edges, fetched, timeline.size[fetched]),
            sum_between(edges, declared, timeline.size[declared]),
            sum_between(edges, declared, timeline.key[declared]),  # Tokens.
        )
        return cls(np.array(counts), np.arange(len(edges) - 1)[rows])

    def growth(self, earlier: Ints, later: Ints) -> float:
        """Return the most that any count grew between two sets of steps, or 1 if none did."""
        earlier_means = self.counts[:, self.columns[earlier]].mean(axis=1)
        later_means = self.counts[:, self.columns[later]].mean(axis=1)
        known = earlier_means > 0
        growth = float(np.max(later_means[known] / earlier_means[known], initial=1))
        if growth < MIN_WORK_GROWTH:
            return 1.0
        return growth


def more_work_explains(work_growth: float, time_growth: float, is_in_the_model: bool) -> bool:
    """Return whether a phase's time grew no more than its larger inputs would make it."""
    if work_growth == 1:
        return False
    if is_in_the_model:
        work_growth **= MODEL_EXPONENT
    return time_growth <= WORK_MARGIN * work_growth
