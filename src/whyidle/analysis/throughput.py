"""Counts the samples and tokens in each step."""

from __future__ import annotations

import numpy as np

from whyidle import marks
from whyidle.analysis.scan import latest
from whyidle.analysis.steps import Steps
from whyidle.analysis.turns import MODEL, main_model_calls
from whyidle.model.run import Floats, Ints, Mask, Timeline


def declared(timeline: Timeline, steps: Steps, counts: Ints) -> Floats:
    """What each whyidle.step() call was told."""
    told = counts[timeline.begins(marks.STEP)][: len(steps)].astype(float)
    return told if len(told) else np.zeros(len(steps))


def samples_per_step(timeline: Timeline, steps: Steps, validation: Mask) -> Floats:
    told = declared(timeline, steps, timeline.size)
    if told.any():
        return told
    fetched = _sum_per_step(timeline, steps, timeline.ends(marks.INPUT) & ~np.roll(validation, 1))
    if np.count_nonzero(fetched) * 2 > len(steps):
        return fetched

    # With no batch fetched in most steps, go by what the model is given: once a step, and again
    # for each further micro-batch.
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & ~validation
    fresh = np.zeros(len(timeline), dtype=bool)
    fresh[steps.edges] = True
    updates = timeline.completes(marks.OPTIMIZER)
    if np.count_nonzero(updates) <= len(steps):  # A GAN's several backward passes share a batch.
        fresh |= timeline.ends(marks.BACKWARD)
    first_since = fresh | np.roll(latest(fresh | calls, fresh & ~calls), 1)
    return _sum_per_step(timeline, steps, calls & first_since)


def _sum_per_step(timeline: Timeline, steps: Steps, where: Mask) -> Floats:
    at = np.flatnonzero(where)
    step = np.searchsorted(steps.edges, at, "right")
    return np.bincount(step, timeline.size[at], len(steps) + 2)[1:-1].astype(float)
