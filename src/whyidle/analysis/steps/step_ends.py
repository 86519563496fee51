"""Finds each turn of the user's loop, as the mark at which its essential work was done."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyidle.analysis.arrays import any_between
from whyidle.journal import marks
from whyidle.model.run import Ints, Mask, Timeline

MODEL = (marks.FORWARD, marks.COMPILED)


class StepEnds(NamedTuple):
    done: Ints
    found_by: str

    @property
    def train(self) -> bool:
        return self.found_by in ("optimizer", "backward")


def find_step_ends(timeline: Timeline) -> StepEnds:
    """Go by the strongest evidence that the timeline has."""
    for found_by, find in (
        ("optimizer", _by_updates),
        ("backward", _by_backward),
        ("requests", _by_requests),
        ("batches", _by_batches),
        ("model calls", _by_model_calls),
    ):
        done = find(timeline)
        if len(done):
            return StepEnds(done, found_by)
    return StepEnds(np.flatnonzero(timeline.completes(marks.INPUT) & _fetches(timeline)), "fetches")


def main_model_calls(timeline: Timeline) -> Mask:
    """The marks of model calls, less losses and transforms where those can be told apart."""
    calls = timeline.about(*MODEL)
    weighted = calls & timeline.has(marks.WEIGHTS)
    return weighted if weighted.any() else calls


def _fetches(timeline: Timeline) -> Mask:
    return timeline.about(marks.INPUT) & ~timeline.has(marks.OPENING)


def _by_updates(timeline: Timeline) -> Ints:
    updates = np.flatnonzero(timeline.completes(marks.OPTIMIZER))
    keys = timeline.key[updates]
    then_fetches = np.append(any_between(_fetches(timeline), updates[:-1], updates[1:]), True)
    ends_a_turn = np.ones(len(updates), dtype=bool)
    for group in _interleaved(keys):
        ends_a_turn[group] = _last_of_each_turn(keys[group], then_fetches[group])
    return updates[ends_a_turn]


def _last_of_each_turn(keys: Ints, then_fetches: Mask) -> Mask:
    """With several optimizers, a turn holds one update of the busiest and any of the others'."""
    optimizers, counts = np.unique(keys, return_counts=True)
    # Runs that stop mid-turn must not hand the lead to the second optimizer.
    leads = np.count_nonzero(keys == keys[0]) == counts.max()
    is_lead = keys == (keys[0] if leads else optimizers[counts.argmax()])
    since_lead = np.cumsum(is_lead)
    # Between two of the lead's updates, cut where a batch is fetched; failing that, so that
    # turns keep the order of the first one.
    position = np.arange(len(keys))
    order = np.lexsort((position if leads else -position, then_fetches, since_lead))
    best = order[np.append(np.diff(since_lead[order]) != 0, True)]
    last = np.zeros(len(keys), dtype=bool)
    last[best[(since_lead[best] > 0) & (since_lead[best] < since_lead[-1])]] = True
    # Optimizers that each run several times in a row take turns in blocks, not within a step.
    repeats = np.append(keys[1:] == keys[:-1], False)
    last |= repeats | (np.roll(repeats, 1) & np.roll(repeats, -1))
    if np.count_nonzero(then_fetches) >= max(counts.min(), 3):
        last &= then_fetches  # A critic that trains several times on one batch.
    last[-1] = True
    return last


def _by_backward(timeline: Timeline) -> Ints:
    """Weights are updated by hand, or out of sight."""
    finished = timeline.completes(marks.BACKWARD)
    filled = finished & timeline.has(marks.GRAD)
    passes = np.flatnonzero(filled if filled.any() else finished)
    for sign_of_a_new_turn in (_fetches(timeline), timeline.about(*MODEL)):
        follows = any_between(sign_of_a_new_turn, passes[:-1], passes[1:])
        if follows.any():
            passes = passes[np.append(follows, True)]
            break
    return passes


def _by_requests(timeline: Timeline) -> Ints:
    """A call of generate() is one turn, however many tokens it makes."""
    return np.flatnonzero(timeline.about(marks.TICK) & (timeline.key == marks.GENERATED))


def _by_batches(timeline: Timeline) -> Ints:
    """Inference on a loader: a turn is a batch, however many model calls it takes."""
    fetches = _fetches(timeline)
    calls = np.flatnonzero(main_model_calls(timeline) & timeline.completes(*MODEL))
    calls = calls[calls > fetches.argmax()]
    then_fetches = any_between(fetches, calls[:-1], calls[1:])
    return calls[np.append(then_fetches, True)] if then_fetches.any() else calls[:0]


def _by_model_calls(timeline: Timeline) -> Ints:
    """Inference with no loader: a turn begins whenever the first of its models is called."""
    calls = np.flatnonzero(main_model_calls(timeline) & timeline.completes(*MODEL))
    _, model, counts = np.unique(timeline.key[calls], return_inverse=True, return_counts=True)
    if np.any(counts > 1):
        calls = calls[counts[model] > 1]  # A model that ran once is part of the set-up.
    keys = timeline.key[calls]
    ends_a_turn = np.ones(len(calls), dtype=bool)
    for group in _interleaved(keys):
        ends_a_turn[group] = np.append(keys[group][1:] == keys[group][0], True)
    return calls[ends_a_turn]


def _interleaved(keys: Ints) -> Iterator[slice]:
    """The stretches in which several keys take turns, as opposed to one following another."""
    if not len(keys):
        return
    _, from_the_end, which = np.unique(keys[::-1], return_index=True, return_inverse=True)
    last_use = (len(keys) - 1 - from_the_end[which])[::-1]
    stops = np.flatnonzero(np.maximum.accumulate(last_use) == np.arange(len(keys))) + 1
    starts = np.append(0, stops[:-1])
    changes = np.append(0, np.cumsum(np.diff(keys) != 0))
    for index in np.flatnonzero(changes[stops - 1] > changes[starts]):
        yield slice(starts[index], stops[index])
