"""Tells validation from training.

Running without gradients is not enough: a teacher or a GAN's generator does so in every step.
"""

from __future__ import annotations

import numpy as np

from whyidle.analysis.alike_marks import same_for_alike_marks
from whyidle.analysis.arrays import any_between, latest, upcoming
from whyidle.analysis.stages.passes import passes_and_which_train
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.timeline import Timeline

SPAN_NAME = "validation"


def inside_span(timeline: Timeline, span_names: dict[int, str], wanted: str) -> Mask:
    """Return the segments inside the spans of one name."""
    keys = [key for key, name in span_names.items() if name == wanted]
    declared = timeline.about(marks.SPAN)
    declared[declared] = np.isin(timeline.key[declared], keys)
    return latest(declared, ~timeline.has(marks.END))


@same_for_alike_marks
def find_validation(timeline: Timeline, step_ends: StepEnds, span_names: dict[int, str]) -> Mask:
    """Return the segments that are spent validating."""
    inside = inside_span(timeline, span_names, SPAN_NAME)
    if not step_ends.trains:
        return inside

    activity = timeline.activity
    is_call = timeline.begins(*MODEL)
    calls = _validating_calls(timeline, step_ends) | (is_call & inside)
    calls |= is_call & _in_a_rare_pass_without_backward(timeline, step_ends)
    # What is fetched or copied serves whatever runs next.
    is_for_training = upcoming(is_call | timeline.begins(marks.BACKWARD), ~calls)
    work = ((activity == marks.FORWARD) | (activity == marks.COMPILED)) & latest(is_call, calls)
    work |= ((activity == marks.H2D) | timeline.begins(marks.WAIT)) & ~is_for_training
    work |= (activity == marks.INPUT) & _validating_input(timeline, is_for_training, span_names)
    is_work = (activity != marks.OTHER) | timeline.begins(marks.WAIT)
    between = ~is_work & latest(is_work, work) & upcoming(is_work, work)
    validation: Mask = inside | work | between
    return validation


def _in_a_rare_pass_without_backward(timeline: Timeline, step_ends: StepEnds) -> Mask:
    """Return the segments of a pipeline's evaluation, which may leave gradients on."""
    at, trains = passes_and_which_train(timeline)
    evaluates = np.zeros(len(timeline), dtype=bool)
    step_count = len(np.unique(np.searchsorted(step_ends.at, at[~trains])))
    if not step_count or step_count * 2 > len(step_ends.at):
        return evaluates
    ends = evaluates.copy()
    ends[at] = True
    evaluates[at] = ~trains
    return upcoming(ends, evaluates)


def _validating_calls(timeline: Timeline, step_ends: StepEnds) -> Mask:
    """Return the marks that begin a model call which is validation."""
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
    # A call without gradients that most steps make is part of the step.
    role = key * 2 + batch_trains
    count = len(step_ends.at) + 1
    role_in_step = np.unique((role * count + np.searchsorted(step_ends.at, calls))[~grad])
    roles, step_counts = np.unique(role_in_step // count, return_counts=True)
    occasional = np.isin(role, roles[step_counts * 2 <= len(step_ends.at)])

    validating[calls] = np.where(
        grad,
        ~batch_trains | _calls_with_forgotten_no_grad(timeline, step_ends, calls, grad & weighted),
        occasional | switched_to_eval | (trained & ~batch_trains),
    )
    return validating


def _calls_with_forgotten_no_grad(
    timeline: Timeline, step_ends: StepEnds, calls: Ints, learning: Mask
) -> Mask:
    """Return the calls whose model is called again before any backward, if few steps do so."""
    at = calls[learning]
    ends = timeline.about(marks.BACKWARD, marks.OPTIMIZER)
    again = (np.diff(timeline.key[at]) == 0) & ~any_between(ends, at[:-1], at[1:])
    step_count = len(np.unique(np.searchsorted(step_ends.at, at[:-1][again])))
    return np.isin(calls, at[:-1][again]) & (step_count * 4 <= len(step_ends.at))


def _validating_input(
    timeline: Timeline, is_for_training: Mask, span_names: dict[int, str]
) -> Mask:
    """Return the segments whose latest fetch was for validation.

    A whole pass over a loader goes with most of its batches, since trainers fetch ahead.
    """
    begins = timeline.begins(marks.INPUT)
    at = np.flatnonzero(begins)
    keys, which = np.unique(timeline.key[at], return_inverse=True)
    # Opening a loader, and finding it empty, say nothing of where its batches go.
    ends = timeline.ends(marks.INPUT)
    delivers = upcoming(ends, ~timeline.has(marks.RAISED | marks.OPENING))[at]
    votes = np.where(is_for_training[at], 1, -1) * delivers
    pass_trains = (np.bincount(which, votes, len(keys)) >= 0)[which]
    by_hand = np.isin(timeline.key[at], list(span_names))
    validating = np.zeros(len(timeline), dtype=bool)
    validating[at] = ~np.where(by_hand, is_for_training[at], pass_trains)
    return latest(begins, validating)
