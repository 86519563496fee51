"""Counts the samples and tokens in each step."""

from __future__ import annotations

import numpy as np

from whyidle import marks
from whyidle.analysis.scan import latest, sum_between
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
    if fetched.all():
        return fetched
    given = _given_to_the_model(timeline, steps, validation)
    if np.count_nonzero(fetched) * 2 <= len(steps):
        return given
    # Batches that were fetched ahead, or kept by itertools.cycle, outlast the loader.
    after_the_loader = np.flatnonzero(fetched)[-1] + 1
    fetched[after_the_loader:] = given[after_the_loader:]
    return fetched


def _given_to_the_model(timeline: Timeline, steps: Steps, validation: Mask) -> Floats:
    """The first model call of each step counts, and that of each further micro-batch."""
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & ~validation
    learning = calls & timeline.has(marks.GRAD)
    if learning.any() and timeline.about(marks.BACKWARD).any():
        calls = learning  # Not a teacher's batch, or the one state that an agent acts on.
    fresh = np.zeros(len(timeline), dtype=bool)
    fresh[steps.edges] = True
    updates = timeline.completes(marks.OPTIMIZER)
    if np.count_nonzero(updates) <= len(steps):  # A GAN's several backward passes share a batch.
        fresh |= timeline.ends(marks.BACKWARD)
    first_since = fresh | np.roll(latest(fresh | calls, fresh & ~calls), 1)
    return _sum_per_step(timeline, steps, calls & first_since)


def _sum_per_step(timeline: Timeline, steps: Steps, where: Mask) -> Floats:
    at = np.flatnonzero(where)
    return sum_between(steps.edges, at, timeline.size[at])
