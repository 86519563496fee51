"""Tells validation from training. A teacher or a GAN's generator also runs without gradients."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.arrays import any_between, latest, upcoming
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.run import Ints, Mask, Timeline

SPAN_NAME = "validation"


def find_validation(timeline: Timeline, turns: StepEnds, span_names: dict[int, str]) -> Mask:
    """The segments that are spent validating."""
    keys = [key for key, name in span_names.items() if name == SPAN_NAME]
    declared = timeline.about(marks.SPAN)
    declared[declared] = np.isin(timeline.key[declared], keys)
    inside = latest(declared, ~timeline.has(marks.END))
    if not turns.train:
        return inside

    activity = timeline.activity
    is_call = timeline.begins(*MODEL)
    calls = _validating_calls(timeline, turns) | (is_call & inside)
    # What is fetched or copied serves whatever runs next.
    feeds_training = upcoming(is_call | timeline.begins(marks.BACKWARD), ~calls)
    work = ((activity == marks.FORWARD) | (activity == marks.COMPILED)) & latest(is_call, calls)
    work |= ((activity == marks.H2D) | timeline.begins(marks.WAIT)) & ~feeds_training
    work |= (activity == marks.INPUT) & _validating_input(timeline, feeds_training, span_names)
    is_work = (activity != marks.OTHER) | timeline.begins(marks.WAIT)
    between = ~is_work & latest(is_work, work) & upcoming(is_work, work)
    validation: Mask = inside | work | between
    return validation


def _validating_calls(timeline: Timeline, turns: StepEnds) -> Mask:
    validating = np.zeros(len(timeline), dtype=bool)
    if not timeline.about(marks.BACKWARD).any():
        return validating  # An optimizer that needs no gradients.

    calls = np.flatnonzero(timeline.begins(*MODEL))
    key = timeline.key[calls].astype(np.int64)
    grad = timeline.has(marks.GRAD)[calls]
    eval_mode = timeline.has(marks.EVAL_MODE)[calls]
    weighted = timeline.has(marks.WEIGHTS)[calls]

    fetch = timeline.begins(marks.INPUT)
    learning = timeline.about(marks.BACKWARD, marks.OPTIMIZER)
    learning[calls[grad & weighted & ~eval_mode]] = True
    # Whether the batch that this call works on is also learned from.
    has_learned = latest(fetch | learning, learning)[calls]
    batch_trains = has_learned | upcoming(fetch | learning, learning)[calls]
    labels_the_batch = batch_trains & ~has_learned

    trained = np.isin(key, key[grad & weighted])
    switched_to_eval = (
        eval_mode & ~labels_the_batch & np.isin(key, key[grad & weighted & ~eval_mode])
    )
    # A call without gradients that most turns make is part of the step.
    role = key * 2 + batch_trains
    count = len(turns.done) + 1
    role_in_turn = np.unique((role * count + np.searchsorted(turns.done, calls))[~grad])
    roles, turn_counts = np.unique(role_in_turn // count, return_counts=True)
    occasional = np.isin(role, roles[turn_counts * 2 <= len(turns.done)])

    validating[calls] = np.where(
        grad,
        ~batch_trains | _extra(timeline, turns, calls, grad & weighted),
        occasional | switched_to_eval | (trained & ~batch_trains),
    )
    return validating


def _extra(timeline: Timeline, turns: StepEnds, calls: Ints, learning: Mask) -> Mask:
    """In a few turns, a model is called again before any backward: no_grad was forgotten."""
    at = calls[learning]
    ends = timeline.about(marks.BACKWARD, marks.OPTIMIZER)
    again = (np.diff(timeline.key[at]) == 0) & ~any_between(ends, at[:-1], at[1:])
    turn_count = len(np.unique(np.searchsorted(turns.done, at[:-1][again])))
    return np.isin(calls, at[:-1][again]) & (turn_count * 4 <= len(turns.done))


def _validating_input(timeline: Timeline, feeds_training: Mask, span_names: dict[int, str]) -> Mask:
    """A pass over a loader goes with most of its batches, since trainers fetch ahead."""
    begins = timeline.begins(marks.INPUT)
    at = np.flatnonzero(begins)
    keys, which = np.unique(timeline.key[at], return_inverse=True)
    # Opening a loader, and finding it empty, say nothing of where its batches go.
    ends = timeline.ends(marks.INPUT)
    delivers = upcoming(ends, ~timeline.has(marks.RAISED | marks.OPENING))[at]
    votes = np.where(feeds_training[at], 1, -1) * delivers
    pass_trains = (np.bincount(which, votes, len(keys)) >= 0)[which]
    by_hand = np.isin(timeline.key[at], list(span_names))
    validating = np.zeros(len(timeline), dtype=bool)
    validating[at] = ~np.where(by_hand, feeds_training[at], pass_trains)
    return latest(begins, validating)
