"""Cuts a timeline into steps: each lasts from its first piece of work to the next step's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.alike_marks import same_for_alike_marks
from whyidle.analysis.arrays import upcoming
from whyidle.analysis.steps.step_ends import MODEL, StepEnds, main_model_calls
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.timeline import Timeline

BY_HAND = "whyidle.step()"


@dataclass(frozen=True)
class StepBoundaries:
    """Where each step begins and ends on a timeline."""

    edges: Ints  # Mark indices: step `i` lasts from `edges[i]` to `edges[i + 1]`.
    last_is_whole: bool  # False when nothing shows where the last step would have ended.
    found_by: str

    def __len__(self) -> int:
        return max(len(self.edges) - 1, 0)


@same_for_alike_marks
def find_steps(timeline: Timeline, step_ends: StepEnds, validation: Mask) -> StepBoundaries:
    """Return the steps that whyidle.step() declares, or else those around `step_ends`."""
    if timeline.begins(marks.STEP).any():
        return _declared_steps(timeline, validation)
    if not len(step_ends.at):
        return StepBoundaries(step_ends.at, False, step_ends.found_by)

    empty_fetches = _empty_fetches(timeline)
    work = np.flatnonzero(_work_begins(timeline, validation) & ~empty_fetches)
    following = np.searchsorted(work, step_ends.at, "right")
    # A replayed graph's update has no beginning, so a step may have no work of its own.
    next_starts = np.append(work, len(timeline))[following]
    next_starts[:-1] = np.minimum(next_starts[:-1], step_ends.at[1:])
    edges = np.append(_first_start(timeline, work, int(step_ends.at[0]), validation), next_starts)
    runs_out = empty_fetches & ~validation
    last_end = _end_of_the_loop(timeline, int(step_ends.at[-1]), int(edges[-1]), runs_out)
    if last_end is None:
        edges[-1] = step_ends.at[-1]
        return StepBoundaries(edges, False, step_ends.found_by)
    edges[-1] = last_end
    return StepBoundaries(edges, True, step_ends.found_by)


def _empty_fetches(timeline: Timeline) -> Mask:
    """Return the marks that begin a fetch which raises, as at the end of an epoch."""
    fetch_ends = timeline.ends(marks.INPUT)
    return timeline.begins(marks.INPUT) & upcoming(fetch_ends, timeline.has(marks.RAISED))


def _end_of_the_loop(
    timeline: Timeline, last_done: int, next_work: int, runs_out: Mask
) -> int | None:
    """Return the mark at which one more step would have begun, if anything shows it.

    A final save or test comes later, and belongs to no step.
    """
    empty = last_done + np.flatnonzero(runs_out[last_done:next_work])
    if len(empty):
        # Finding the loader empty, and stopping its workers, is part of an epoch's last step.
        return int(empty[0]) + 1
    if timeline.begins(marks.BACKWARD)[next_work:].any():
        return next_work
    return None


def _work_begins(timeline: Timeline, validation: Mask) -> Mask:
    """Return the marks that begin a fetch, a copy, a model call, a backward or an update."""
    others = timeline.begins(marks.INPUT, marks.H2D, marks.BACKWARD, marks.OPTIMIZER)
    return (others | (main_model_calls(timeline) & timeline.begins(*MODEL))) & ~validation


def _first_start(timeline: Timeline, work: Ints, first_done: int, validation: Mask) -> int:
    """Return the mark at which the first step begins.

    Peeking at a batch, or a pass to compute statistics, is start-up and not the first step.
    """
    opened = timeline.begins(marks.INPUT) & timeline.has(marks.OPENING) & ~validation
    openings = np.flatnonzero(opened[:first_done])
    if len(openings):
        return int(openings[-1])
    if len(work):
        return min(int(work[0]), first_done)
    return first_done


def _declared_steps(timeline: Timeline, validation: Mask) -> StepBoundaries:
    """Return the steps of a loop that calls whyidle.step() after, before or around each one."""
    calls = np.flatnonzero(timeline.begins(marks.STEP))
    exits = np.flatnonzero(timeline.ends(marks.STEP))
    if len(exits):
        finished = calls[calls < exits[-1]]
        return StepBoundaries(np.append(finished, exits[-1]), False, BY_HAND)
    work = np.flatnonzero(_work_begins(timeline, validation))
    computing = work[timeline.about(*MODEL, marks.BACKWARD, marks.OPTIMIZER)[work]]
    if len(computing) and computing[0] > calls[0] and computing[-1] > calls[-1]:
        return StepBoundaries(np.append(calls, len(timeline) - 1), False, BY_HAND)
    first = _first_start(timeline, work, int(calls[0]), validation)
    return StepBoundaries(np.append(first, calls), True, BY_HAND)
