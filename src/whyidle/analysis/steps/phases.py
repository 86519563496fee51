"""Assigns every segment of a timeline to exactly one phase, and sums each phase's time."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.alike_marks import same_for_alike_marks
from whyidle.analysis.arrays import in_pieces, latest, upcoming
from whyidle.analysis.rollouts.find import Rollouts
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.summary import PHASES
from whyidle.model.timeline import Timeline

INPUT, H2D, FORWARD, BACKWARD, OPTIMIZER, COLLECTIVE, RESIDUAL = range(len(PHASES))
IN_THE_MODEL = [FORWARD, BACKWARD, OPTIMIZER]
OUTSIDE_THE_MODEL = [INPUT, H2D, COLLECTIVE, RESIDUAL]

_PHASE_OF_ACTIVITY = np.full(marks.ACTIVITY_MASK + 1, RESIDUAL, dtype=np.uint8)
_PHASE_OF_ACTIVITY[marks.INPUT] = INPUT
_PHASE_OF_ACTIVITY[marks.H2D] = H2D
_PHASE_OF_ACTIVITY[marks.BACKWARD] = BACKWARD
_PHASE_OF_ACTIVITY[list(MODEL)] = FORWARD
_PHASE_OF_ACTIVITY[[marks.OPTIMIZER, marks.CLIP]] = OPTIMIZER


@same_for_alike_marks
def assign_phases(
    timeline: Timeline, step_ends: StepEnds, validation: Mask, rollouts: Rollouts | None = None
) -> NDArray[np.uint8]:
    """Return each segment's phase, as an index into `PHASES`."""
    activity = timeline.activity
    phase = _PHASE_OF_ACTIVITY[activity]

    backward = timeline.about(marks.BACKWARD)
    backward_or_update = backward | timeline.ends(marks.OPTIMIZER)
    backward_is_next = upcoming(backward_or_update, backward)
    # optimizer.step(closure) runs the user's whole step before it does anything itself.
    phase[(activity == marks.OPTIMIZER) & backward_is_next & ~backward] = RESIDUAL
    # Compiled code between the last backward and the update is the optimizer's.
    updating = latest(backward_or_update, backward) & upcoming(backward_or_update, ~backward)
    phase[(activity == marks.COMPILED) & updating] = OPTIMIZER

    ends_a_step = timeline.about(marks.STEP)
    ends_a_step[step_ends.at] = True
    in_the_model = backward_is_next & _builds_the_graph(timeline)
    in_the_model |= _between_parts_of_a_model(timeline, ends_a_step)
    phase[(phase == RESIDUAL) & in_the_model & ~_in_a_named_span(timeline)] = FORWARD
    phase[(activity == marks.FORWARD) & _transforms_the_batch(timeline, ends_a_step)] = RESIDUAL
    if rollouts:
        phase[rollouts.segments & (activity == marks.OTHER)] = RESIDUAL
    for_a_batch = timeline.ends(marks.WAIT) & timeline.has(marks.FOR_A_BATCH)
    phase[timeline.begins(marks.WAIT) & np.roll(for_a_batch, -1)] = INPUT
    phase[timeline.begins(marks.COLLECTIVE)] = COLLECTIVE
    phase[validation] = RESIDUAL
    return phase


def phase_totals_us(phase: NDArray[np.uint8], duration_us: Floats, edges: Ints) -> Floats:
    """Return a table with a row for each pair of neighbouring edges, and a column per phase."""
    totals_us = np.empty((len(edges) - 1, len(PHASES)))
    for rows in in_pieces(len(totals_us)):
        piece_edges = edges[rows.start : rows.stop + 1]
        cells = totals_us[rows].size
        inside = slice(piece_edges[0], piece_edges[-1])
        cell = np.arange(0, cells, len(PHASES)).repeat(np.diff(piece_edges)) + phase[inside]
        totals_us[rows] = np.bincount(cell, duration_us[inside], cells).reshape(-1, len(PHASES))
    return totals_us


def _changes_activity(timeline: Timeline) -> Mask:
    return ~timeline.about(
        marks.SPAN, marks.STEP, marks.SYNC, marks.WAIT, marks.INSTANT, marks.COLLECTIVE
    )


def _in_a_named_span(timeline: Timeline) -> Mask:
    others = ~timeline.about(marks.SYNC, marks.COLLECTIVE)
    return latest(others, timeline.begins(marks.SPAN)) & upcoming(others, timeline.ends(marks.SPAN))


def _builds_the_graph(timeline: Timeline) -> Mask:
    """Return the segments outside any module in which the autograd graph grew.

    A functional loss, or code between two modules, is forward work that no module hook sees.
    """
    changes = _changes_activity(timeline)
    grew = timeline.has(marks.GRAPH_GREW)
    follows_a_call = latest(changes, timeline.ends(*MODEL) & timeline.has(marks.GRAD))
    return upcoming(changes, grew & timeline.begins(marks.BACKWARD)) | (
        follows_a_call & upcoming(changes, grew & timeline.begins(*MODEL))
    )


def _between_parts_of_a_model(timeline: Timeline, ends_a_step: Mask) -> Mask:
    """Return the segments between two submodule calls of one forward pass.

    Where the job calls model.forward() itself, hooks fire only for the model's children.
    """
    changes = _changes_activity(timeline) | ends_a_step
    parts = timeline.about(marks.FORWARD) & timeline.has(marks.IN_FORWARD)
    return latest(changes, parts & ~ends_a_step) & upcoming(changes, parts)


def _transforms_the_batch(timeline: Timeline, ends_a_step: Mask) -> Mask:
    """Return the segments that lead up to a step's first call of a module with weights.

    Augmentations are often modules too, but they have no weights and come before the model.
    """
    model = timeline.about(*MODEL) & timeline.has(marks.WEIGHTS | marks.IN_FORWARD)
    events = model | ends_a_step | timeline.about(marks.INPUT, marks.BACKWARD, marks.OPTIMIZER)
    outside = ~latest(events, model & ~ends_a_step)
    return outside & upcoming(events, model & ~timeline.has(marks.END))
