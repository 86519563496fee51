"""Gives every segment of a timeline to exactly one phase."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from whyidle import marks
from whyidle.analysis.scan import latest, upcoming
from whyidle.analysis.turns import MODEL
from whyidle.model.report import PHASES
from whyidle.model.run import Mask, Timeline

INPUT, H2D, FORWARD, BACKWARD, OPTIMIZER, COLLECTIVE, RESIDUAL = range(len(PHASES))

# A thread that resumes this soon after a fetch, as a share of its pause, was waiting for it.
HAND_OVER_SHARE = 0.25

_PHASE_OF_ACTIVITY = np.full(marks.ACTIVITY_MASK + 1, RESIDUAL, dtype=np.uint8)
_PHASE_OF_ACTIVITY[[marks.INPUT, marks.H2D, marks.BACKWARD]] = INPUT, H2D, BACKWARD
_PHASE_OF_ACTIVITY[list(MODEL)] = FORWARD
_PHASE_OF_ACTIVITY[[marks.OPTIMIZER, marks.CLIP]] = OPTIMIZER


def assign_phases(
    timeline: Timeline, validation: Mask, other_threads: list[Timeline]
) -> NDArray[np.uint8]:
    activity = timeline.activity
    phase = _PHASE_OF_ACTIVITY[activity]

    backward = timeline.about(marks.BACKWARD)
    milestone = backward | timeline.ends(marks.OPTIMIZER)
    backward_is_next = upcoming(milestone, backward)
    # optimizer.step(closure) runs the user's whole step before it does anything itself.
    phase[(activity == marks.OPTIMIZER) & backward_is_next & ~backward] = RESIDUAL
    # Compiled code between the last backward and the update is the optimizer's.
    updating = latest(milestone, backward) & upcoming(milestone, ~backward)
    phase[(activity == marks.COMPILED) & updating] = OPTIMIZER

    unclaimed = (phase == RESIDUAL) & ~_in_a_named_span(timeline)
    phase[unclaimed & backward_is_next & _builds_the_graph(timeline)] = FORWARD
    phase[unclaimed & (phase == RESIDUAL) & _waits_for(timeline, other_threads)] = INPUT
    phase[validation] = RESIDUAL
    return phase


def _in_a_named_span(timeline: Timeline) -> Mask:
    return timeline.begins(marks.SPAN) & np.roll(timeline.ends(marks.SPAN), -1)


def _builds_the_graph(timeline: Timeline) -> Mask:
    """A functional loss, or code between two modules, is forward work that no module shows."""
    is_work = ~timeline.about(marks.SPAN, marks.STEP, marks.SYNC)
    grew = timeline.has(marks.GRAPH_GREW)
    follows_a_call = latest(is_work, timeline.ends(*MODEL) & timeline.has(marks.GRAD))
    return upcoming(is_work, grew & timeline.begins(marks.BACKWARD)) | (
        follows_a_call & upcoming(is_work, grew & timeline.begins(*MODEL))
    )


def _waits_for(timeline: Timeline, other_threads: list[Timeline]) -> Mask:
    """The pauses that end as soon as a background thread gets its next batch."""
    waits = np.zeros(len(timeline), dtype=bool)
    start_us, stop_us = timeline.host_us[:-1], timeline.host_us[1:]
    for thread in other_threads:
        fetched_us = thread.host_us[thread.completes(marks.INPUT) & ~thread.has(marks.OPENING)]
        if len(fetched_us):
            first = np.searchsorted(fetched_us, start_us).clip(max=len(fetched_us) - 1)
            hand_over_us = stop_us - fetched_us[first]
            waits[:-1] |= (hand_over_us >= 0) & (
                hand_over_us <= HAND_OVER_SHARE * (stop_us - start_us)
            )
    return waits & np.roll(timeline.begins(marks.H2D, *MODEL), -1)
