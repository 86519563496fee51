"""Cuts a timeline into steps: each lasts from its first piece of work to the next step's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import upcoming
from whyidle.analysis.steps.step_ends import MODEL, StepEnds, main_model_calls
from whyidle.journal import marks
from whyidle.model.run import Ints, Mask, Timeline

BY_HAND = "whyidle.step()"


@dataclass(frozen=True)
class StepBoundaries:
    edges: Ints  # Mark indices: step `i` lasts from `edges[i]` to `edges[i + 1]`.
    last_is_whole: bool  # False when nothing shows where the last step would have ended.
    found_by: str

    def __len__(self) -> int:
        return max(len(self.edges) - 1, 0)


def find_steps(timeline: Timeline, turns: StepEnds, validation: Mask) -> StepBoundaries:
    if timeline.begins(marks.STEP).any():
        return _declared(timeline, validation)
    if not len(turns.done):
        return StepBoundaries(turns.done, False, turns.found_by)

    comes_up_empty = _comes_up_empty(timeline)
    work = np.flatnonzero(_work(timeline, validation) & ~comes_up_empty)
    following = np.searchsorted(work, turns.done, "right")
    # A replayed graph's update has no beginning, so a turn may have no work of its own.
    next_starts = np.append(work, len(timeline))[following]
    next_starts[:-1] = np.minimum(next_starts[:-1], turns.done[1:])
    edges = np.append(_first_start(timeline, work, int(turns.done[0]), validation), next_starts)
    runs_out = comes_up_empty & ~validation
    last_end = _end_of_the_loop(timeline, int(turns.done[-1]), int(edges[-1]), runs_out)
    edges[-1] = turns.done[-1] if last_end is None else last_end
    return StepBoundaries(edges, last_end is not None, turns.found_by)


def _comes_up_empty(timeline: Timeline) -> Mask:
    fetch_ends = timeline.ends(marks.INPUT)
    return timeline.begins(marks.INPUT) & upcoming(fetch_ends, timeline.has(marks.RAISED))


def _end_of_the_loop(timeline: Timeline, done: int, next_work: int, runs_out: Mask) -> int | None:
    """Where one more step would have begun. A final save or test comes later, and is no step's."""
    empty = done + np.flatnonzero(runs_out[done:next_work])
    if len(empty):
        # Finding the loader empty, and stopping its workers, is part of an epoch's last step.
        return int(empty[0]) + 1
    return next_work if timeline.begins(marks.BACKWARD)[next_work:].any() else None


def _work(timeline: Timeline, validation: Mask) -> Mask:
    others = timeline.begins(marks.INPUT, marks.H2D, marks.BACKWARD, marks.OPTIMIZER)
    return (others | (main_model_calls(timeline) & timeline.begins(*MODEL))) & ~validation


def _first_start(timeline: Timeline, work: Ints, first_done: int, validation: Mask) -> int:
    """Peeking at a batch, or a pass to compute statistics, is start-up and not the first step."""
    opened = timeline.begins(marks.INPUT) & timeline.has(marks.OPENING) & ~validation
    openings = np.flatnonzero(opened[:first_done])
    if len(openings):
        return int(openings[-1])
    return min(int(work[0]), first_done) if len(work) else first_done


def _declared(timeline: Timeline, validation: Mask) -> StepBoundaries:
    """whyidle.step() may be called at the end of each turn, at its start, or around it."""
    calls = np.flatnonzero(timeline.begins(marks.STEP))
    exits = np.flatnonzero(timeline.ends(marks.STEP))
    if len(exits):
        finished = calls[calls < exits[-1]]
        return StepBoundaries(np.append(finished, exits[-1]), False, BY_HAND)
    work = np.flatnonzero(_work(timeline, validation))
    computing = work[timeline.about(*MODEL, marks.BACKWARD, marks.OPTIMIZER)[work]]
    if len(computing) and computing[0] > calls[0] and computing[-1] > calls[-1]:
        return StepBoundaries(np.append(calls, len(timeline) - 1), False, BY_HAND)
    first = _first_start(timeline, work, int(calls[0]), validation)
    return StepBoundaries(np.append(first, calls), True, BY_HAND)
