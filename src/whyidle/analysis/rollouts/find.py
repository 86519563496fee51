"""Finds the segments of a timeline that are rollouts, and takes them out of its validation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest, upcoming
from whyidle.analysis.rollouts.calls import ModelCalls
from whyidle.analysis.rollouts.candidate import Candidate
from whyidle.analysis.rollouts.evidence import Evidence
from whyidle.analysis.rollouts.stacks import Sign, names_an_environment_or_a_reward
from whyidle.analysis.steps import validation as validating
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline

ENVIRONMENT_SPAN = "environment"

# All of these are policies.
EVALUATION_FACTOR = 20  # A step that acts this many times more than usual holds an evaluation.
MIN_ROLLOUTS_TO_SKIP_ONE = 3
LENGTHENING_FACTOR = 1.15


@dataclass(frozen=True)
class Rollouts:
    """A timeline's rollouts."""

    calls: ModelCalls
    acting: Mask  # For each of `calls`.
    evidence: Evidence
    segments: Mask  # From a rollout's first call up to the update's first work.
    in_calls: Mask  # The segments of the acting calls,
    between_calls: Mask  # and those between two of them.
    stepping: Mask  # The segments in which an environment's step was timed.
    stepped_at: str | None  # The line that takes most of those steps.
    decodes: bool  # The policy makes text, and there is no environment.

    def _calls_by_step(self, rows: Ints | slice) -> Ints:
        """Return how often the policy acts in each step. `rows` are those of a step table."""
        count = self.calls.step[-1] + 1
        if not isinstance(rows, slice):
            count = max(count, rows.max() + 1)
        return np.bincount(self.calls.step[self.acting], minlength=count)[rows]

    def warmup_steps(self, rows: Ints | slice) -> int:
        """Return the steps that learn from the first rollout, which is not timed.

        Timing them without it would make rollouts look cheaper than they are.
        """
        steps = np.flatnonzero(self._calls_by_step(rows))
        if len(steps) < MIN_ROLLOUTS_TO_SKIP_ONE or steps[0] > 0:
            return 0
        return int(steps[1])

    def lengthen(self, rows: Ints | slice) -> bool:
        """Return whether later steps act more, as when episodes grow or exploration ends."""
        counts = self._calls_by_step(rows)
        first, _, last = np.array_split(counts[self.warmup_steps(rows) or 1 :], 3)
        return bool(last.sum() > LENGTHENING_FACTOR * first.sum())


def split_off_rollouts(
    process: Process, timeline: Timeline, step_ends: StepEnds, validation: Mask
) -> tuple[Mask, Rollouts | None]:
    """Return the segments that are still validation, and the rollouts if there are any."""
    if not step_ends.trains or timeline.samples is None:
        return validation, None
    calls = ModelCalls(timeline, step_ends)
    if not calls.grad.any() or not timeline.about(marks.BACKWARD).any():
        return validation, None
    is_named = ENVIRONMENT_SPAN in process.span_names.values()
    is_named |= names_an_environment_or_a_reward(timeline.samples.stacks.values())
    if not is_named and not calls.may_act.any():  # Most jobs need no closer look.
        return validation, None
    evidence = Evidence(process, timeline, timeline.samples, calls)
    evaluating = validating.inside_span(timeline, process.span_names, validating.SPAN_NAME)
    evaluating |= _in_an_evaluation(timeline, evidence, calls)
    acting = calls.may_act & ~evaluating[calls.at]
    acting &= ~(_acts_far_more_than_usual(calls, acting) & validation[calls.at])

    candidate = Candidate(process, timeline, step_ends, calls, acting, evidence)
    stepping = validating.inside_span(timeline, process.span_names, ENVIRONMENT_SPAN)
    stepping &= (timeline.activity == marks.OTHER) & ~evaluating
    has_an_environment = candidate.has_an_environment(stepping, validation, evaluating)
    has_a_reward = candidate.has_a_reward(validation)
    if not (has_an_environment or has_a_reward or candidate.learns_from_its_text()):
        return validation, None
    decodes = not has_an_environment and candidate.decodes
    stepping &= candidate.segments | ~validation
    rollouts = Rollouts(
        calls=calls,
        acting=acting,
        evidence=evidence,
        segments=candidate.segments | stepping,
        in_calls=candidate.in_calls,
        between_calls=candidate.between & ~stepping,
        stepping=stepping,
        stepped_at=_commonest_line(process, timeline, stepping),
        decodes=decodes,
    )
    # What leads up to a rollout, such as fetching its prompts, is no validation either.
    leads_up = upcoming(timeline.begins(*MODEL), candidate.in_calls)
    leads_up &= ~np.isin(timeline.activity, MODEL)
    return ((validation & ~leads_up) | evaluating) & ~candidate.segments, rollouts


def _commonest_line(process: Process, timeline: Timeline, stepping: Mask) -> str | None:
    keys, counts = np.unique(
        timeline.size[stepping & timeline.begins(marks.SPAN)], return_counts=True
    )
    if not len(keys):
        return None
    return process.lines.get(int(keys[counts.argmax()])) or None


def _in_an_evaluation(timeline: Timeline, evidence: Evidence, calls: ModelCalls) -> Mask:
    """Return the repeated calls in a function that is named for evaluating, and the gaps."""
    known = timeline.about(marks.BACKWARD)
    known[evidence.segment] = True
    evaluating = np.zeros(len(timeline), dtype=bool)
    evaluating[evidence.segment[evidence.shows(Sign.EVALUATION)]] = True
    near_a_sample = latest(known, evaluating) | upcoming(known, evaluating)
    segments = calls.up_to_the_next_work(calls.may_act & near_a_sample[calls.at])
    goes_on = upcoming(calls.work, segments) | np.isin(timeline.activity, MODEL)
    evaluation: Mask = segments & goes_on
    return evaluation


def _acts_far_more_than_usual(calls: ModelCalls, acting: Mask) -> Mask:
    counts = np.bincount(calls.step[acting], minlength=calls.step[-1] + 1)
    usual = np.median(counts)
    far_more: Mask = (counts[calls.step] > EVALUATION_FACTOR * usual) & (usual > 0)
    return far_more
