"""Finds where each step of the user's loop ends: at its update, or else its last real work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyidle.analysis.alike_marks import same_for_alike_marks
from whyidle.analysis.arrays import any_between
from whyidle.analysis.stages.passes import passes_and_which_train
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.timeline import Timeline

MODEL = (marks.FORWARD, marks.COMPILED)


class StepEnds(NamedTuple):
    """The mark that ends each step's work, and the kind of evidence that it was found by."""

    at: Ints
    found_by: str

    @property
    def trains(self) -> bool:
        return self.found_by in ("optimizer", "backward")


@same_for_alike_marks
def find_step_ends(timeline: Timeline) -> StepEnds:
    """Return the step ends, going by the strongest evidence that the timeline has."""
    for found_by, find in (
        ("optimizer", _by_updates),
        ("backward", _by_training_passes),
        ("backward", _by_backward),
        ("requests", _by_requests),
        ("batches", _by_passes),
        ("batches", _by_batches),
        ("model calls", _by_model_calls),
    ):
        at = find(timeline)
        if len(at):
            return StepEnds(at, found_by)
    return StepEnds(np.flatnonzero(timeline.completes(marks.INPUT) & _fetches(timeline)), "fetches")


def main_model_calls(timeline: Timeline) -> Mask:
    """Return the marks of model calls, less losses and transforms where those can be told."""
    calls = timeline.about(*MODEL)
    weighted = calls & timeline.has(marks.WEIGHTS)
    if weighted.any():
        return weighted
    return calls


def _fetches(timeline: Timeline) -> Mask:
    return timeline.about(marks.INPUT) & ~timeline.has(marks.OPENING)


def _by_updates(timeline: Timeline) -> Ints:
    """Return the optimizer updates that end a step."""
    updates = np.flatnonzero(timeline.completes(marks.OPTIMIZER))
    keys = timeline.key[updates]
    then_fetches = np.append(any_between(_fetches(timeline), updates[:-1], updates[1:]), True)
    ends_a_step = np.ones(len(updates), dtype=bool)
    for group in _interleaved(keys):
        ends_a_step[group] = _last_update_of_each_step(keys[group], then_fetches[group])
    return updates[ends_a_step]


def _last_update_of_each_step(keys: Ints, then_fetches: Mask) -> Mask:
    """Return which updates end a step, where several optimizers alternate.

    A step holds one update of the busiest optimizer, and any number of the others'.
    """
    optimizers, counts = np.unique(keys, return_counts=True)
    # On a tie the first optimizer wins, so that a run which stops mid-step is cut like any other.
    first_is_busiest = np.count_nonzero(keys == keys[0]) == counts.max()
    if first_is_busiest:
        is_busiest = keys == keys[0]
        position = np.arange(len(keys))
    else:
        is_busiest = keys == optimizers[counts.argmax()]
        position = -np.arange(len(keys))
    busiest_updates = np.cumsum(is_busiest)
    # Between two updates of the busiest, cut where a batch is fetched. Failing that, cut so that
    # the optimizers keep the order that they had in the first step.
    order = np.lexsort((position, then_fetches, busiest_updates))
    best = order[np.append(np.diff(busiest_updates[order]) != 0, True)]
    last = np.zeros(len(keys), dtype=bool)
    last[best[(busiest_updates[best] > 0) & (busiest_updates[best] < busiest_updates[-1])]] = True
    # Optimizers that each run several times in a row alternate in blocks of steps.
    repeats = np.append(keys[1:] == keys[:-1], False)
    last |= repeats | (np.roll(repeats, 1) & np.roll(repeats, -1))
    if np.count_nonzero(then_fetches) >= max(counts.min(), 3):
        last &= then_fetches  # A critic that trains several times on one batch.
    last[-1] = True
    return last


def by_counting(timeline: Timeline, passes_per_step: int) -> StepEnds:
    """Return the end of every so many backward passes or, with none, forward passes."""
    last_ones = slice(passes_per_step - 1, None, passes_per_step)
    backward = np.flatnonzero(timeline.completes(marks.BACKWARD) & timeline.has(marks.GRAD))
    if len(backward):
        return StepEnds(backward[last_ones], "backward")
    return StepEnds(_by_model_calls(timeline)[last_ones], "batches")


def _by_training_passes(timeline: Timeline) -> Ints:
    """Return the passes of a pipeline's schedule that ran backward. Micro-batches are no steps."""
    at, trains = passes_and_which_train(timeline)
    return at[trains]


def _by_passes(timeline: Timeline) -> Ints:
    return passes_and_which_train(timeline)[0]


def _by_backward(timeline: Timeline) -> Ints:
    """Return the backward passes that end a step, where no optimizer's update was recorded."""
    finished = timeline.completes(marks.BACKWARD)
    filled = finished & timeline.has(marks.GRAD)
    if filled.any():
        finished = filled
    passes = np.flatnonzero(finished)
    for sign_of_a_new_step in (_fetches(timeline), timeline.about(*MODEL)):
        follows = any_between(sign_of_a_new_step, passes[:-1], passes[1:])
        if follows.any():
            passes = passes[np.append(follows, True)]
            break
    return passes


def _by_requests(timeline: Timeline) -> Ints:
    """Return the ends of generate() calls. Each is one step, however many tokens it makes."""
    return np.flatnonzero(timeline.about(marks.INSTANT) & (timeline.key == marks.GENERATED))


def _by_batches(timeline: Timeline) -> Ints:
    """Return the last model call on each batch, for inference over a loader."""
    fetches = _fetches(timeline)
    calls = np.flatnonzero(main_model_calls(timeline) & timeline.completes(*MODEL))
    calls = calls[calls > fetches.argmax()]
    then_fetches = any_between(fetches, calls[:-1], calls[1:])
    if not then_fetches.any():
        return calls[:0]
    last_calls: Ints = calls[np.append(then_fetches, True)]
    return last_calls


def _by_model_calls(timeline: Timeline) -> Ints:
    """Return the model call before each call of the first model, for inference with no loader."""
    calls = np.flatnonzero(main_model_calls(timeline) & timeline.completes(*MODEL))
    _, model, counts = np.unique(timeline.key[calls], return_inverse=True, return_counts=True)
    if np.any(counts > 1):
        calls = calls[counts[model] > 1]  # A model that ran once is part of the set-up.
    keys = timeline.key[calls]
    ends_a_step = np.ones(len(calls), dtype=bool)
    for group in _interleaved(keys):
        ends_a_step[group] = np.append(keys[group][1:] == keys[group][0], True)
    return calls[ends_a_step]


def _interleaved(keys: Ints) -> Iterator[slice]:
    """Yield the ranges in which several keys alternate, rather than one following another."""
    if not len(keys):
        return
    _, from_the_end, which = np.unique(keys[::-1], return_index=True, return_inverse=True)
    last_use = (len(keys) - 1 - from_the_end[which])[::-1]
    stops = np.flatnonzero(np.maximum.accumulate(last_use) == np.arange(len(keys))) + 1
    starts = np.append(0, stops[:-1])
    changes = np.append(0, np.cumsum(np.diff(keys) != 0))
    for index in np.flatnonzero(changes[stops - 1] > changes[starts]):
        yield slice(starts[index], stops[index])
