"""Tells rollouts from validation, sampling and unrolled models.

All of those call a model again and again. The calls are rollouts only if something also shows an
environment or a reward, or that the updates learn from what the calls made.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import durations, latest, upcoming
from whyidle.analysis.rollouts.calls import MIN_REPEATS, ModelCalls, inside_generate
from whyidle.analysis.rollouts.evidence import Evidence
from whyidle.analysis.rollouts.stacks import Sign, names_an_environment_or_a_reward
from whyidle.analysis.steps import validation as validating
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.run import Mask, Process, Timeline

ENVIRONMENT_SPAN = "environment"

# All of these are policies.
MIN_SAMPLES = 3  # Fewer are no evidence.
MIN_WORK_SHARE = 0.2  # Of a rollout's samples, for an environment that has no known name.
MIN_SHARE_IN_THE_LOOP = 0.25  # Of an environment's samples. With less, it serves only validation.
MAX_STEPS_PER_GENERATION = 16  # Text that is made less often is made to be read.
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

    @property
    def warmup_steps(self) -> int:
        """Return the steps that learn from the first rollout, which is not timed.

        Timing them without it would make rollouts look cheaper than they are.
        """
        steps = np.unique(self.calls.step[self.acting])
        if len(steps) < MIN_ROLLOUTS_TO_SKIP_ONE or steps[0] > 0:
            return 0
        return int(steps[1])

    @property
    def lengthen(self) -> bool:
        """Return whether later steps act more, as when episodes grow or exploration ends."""
        counts = np.bincount(self.calls.step[self.acting], minlength=self.calls.step[-1] + 1)
        first, _, last = np.array_split(counts[self.warmup_steps or 1 :], 3)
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

    candidate = _Candidate(process, timeline, step_ends, calls, acting, evidence)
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


def _is_seen(samples: Mask) -> bool:
    return bool(np.count_nonzero(samples) >= MIN_SAMPLES)


class _Candidate:
    """The calls that may be a policy acting, and the tests of whether they are."""

    def __init__(
        self,
        process: Process,
        timeline: Timeline,
        step_ends: StepEnds,
        calls: ModelCalls,
        acting: Mask,
        evidence: Evidence,
    ) -> None:
        self._calls = calls
        self._acting = acting
        self._evidence = evidence
        self._find_segments(timeline)
        self._sampled = self.segments[evidence.segment]
        steps = np.unique(calls.step[acting])
        self._steps_per_rollout = len(step_ends.at) / max(len(steps), 1)
        # Experience comes before the first update. A live view no longer has that one.
        self._leads = len(steps) > 1 and (steps[0] == 0 or timeline.trimmed.steps > 0)
        self._generates = self._mostly(calls.generating)
        self.decodes = self._generates
        if self._mostly(calls.repeated & ~calls.grad):
            self.decodes |= process.takes_tokens or calls.inputs_grow(acting)

    def _find_segments(self, timeline: Timeline) -> None:
        begins = np.zeros(len(timeline), dtype=bool)
        begins[self._calls.at[self._acting]] = True
        learning = timeline.about(marks.BACKWARD, marks.OPTIMIZER)
        in_a_model = np.isin(timeline.activity, MODEL)
        self.segments = self._calls.up_to_the_next_work(self._acting)
        self.in_calls = in_a_model & latest(timeline.begins(*MODEL), begins)
        self.between = self.segments & (
            upcoming(self._calls.work, begins) | inside_generate(timeline)
        )
        self.between &= ~self.in_calls
        time_us = durations(timeline.host_us)
        self._pauses_between_calls = bool(
            time_us[self.between].sum() > time_us[self.in_calls].sum()
        )
        calls = timeline.begins(*MODEL)
        self._follows_a_call = latest(learning | calls, calls) & upcoming(learning, learning)

    def _mostly(self, quality: Mask) -> bool:
        return bool(np.count_nonzero(self._acting & quality) * 2 > np.count_nonzero(self._acting))

    def _fills_the_rollouts(self, samples: Mask) -> bool:
        inside = samples & self._sampled
        least = MIN_WORK_SHARE * np.count_nonzero(self._sampled)
        return _is_seen(inside) and bool(np.count_nonzero(inside) >= least)

    def has_an_environment(self, stepping: Mask, validation: Mask, evaluating: Mask) -> bool:
        evidence = self._evidence
        named = evidence.shows(Sign.ENVIRONMENT) & ~evidence.shows(Sign.EVALUATION)
        named &= ~evaluating[evidence.segment] & evidence.outside
        known = np.append(evidence.segment[named], np.flatnonzero(stepping))
        if len(known) >= MIN_SAMPLES:
            in_the_loop = ~validation[known]
            return self._leads or bool(in_the_loop.mean() >= MIN_SHARE_IN_THE_LOOP)
        if self._generates or self._mostly(self._calls.between_fetches):
            return False
        return self._has_a_simulator()

    def _has_a_simulator(self) -> bool:
        """Return whether the work after each call behaves as an environment does."""
        calls = self._calls
        evidence = self._evidence
        is_small = self._mostly(calls.small)
        in_most_steps = self._steps_per_rollout < 2
        if not (self._leads or (is_small and in_most_steps)):  # It may act at random at first.
            return False
        work = evidence.other_work & ~evidence.shows(Sign.REPLAY | Sign.REWARD)
        named = work & evidence.shows(Sign.SIMULATOR)
        if not is_small:  # Simulated data for supervised training is input.
            named &= ~evidence.shows(Sign.MAKES_INPUT)
        if _is_seen(named & self._sampled) and (self._leads or not self._mostly(calls.eval_mode)):
            return True
        if self.decodes:
            return False
        if self._leads and is_small and self._has_a_cheap_simulator():
            return True
        feedback = work & evidence.shows(Sign.FEEDBACK) & self._sampled
        if not in_most_steps:
            feedback &= evidence.shows(Sign.FEEDS_UPDATE)
        # An unrolled model and a sampler feed themselves too, but with tensor operations.
        if _is_seen(feedback & evidence.without_tensors):
            return True
        if is_small and self._fills_the_rollouts(feedback):
            return True
        if not in_most_steps:
            return False
        if not (self._leads and is_small and self._mostly(calls.trained & ~calls.eval_mode)):
            return False
        if self._fills_the_rollouts(
            work & evidence.without_tensors & self.between[evidence.segment]
        ):
            return True
        # Samples miss short Python work, so go by the pauses too, unless they build a loss.
        return self._pauses_between_calls and self._mostly(
            calls.repeated & ~calls.follows_graph_work
        )

    def _has_a_cheap_simulator(self) -> bool:
        """Return whether the code around the calls shows an environment that no sample has met."""
        calls = self._calls
        if not self._mostly(calls.repeated & calls.trained & ~calls.grad & ~calls.eval_mode):
            return False
        evidence = self._evidence
        makes_its_data = evidence.shows(Sign.MAKES_ITS_DATA) & self.in_calls[evidence.segment]
        return evidence.reader.mentions_an_environment or _is_seen(makes_its_data)

    def has_a_reward(self, validation: Mask) -> bool:
        """Return whether a reward is worked out between a model's call and the update."""
        evidence = self._evidence
        if self._acting.any() and not self._leads:
            return False
        named = evidence.shows(Sign.REWARD) & ~evidence.shows(Sign.EVALUATION | Sign.CHORE)
        if not self._acting.any():
            named &= ~validation[evidence.segment]
        return _is_seen(named & self._follows_a_call[evidence.segment])

    def learns_from_its_text(self) -> bool:
        calls = self._calls
        evidence = self._evidence
        if not self._leads or self._steps_per_rollout > MAX_STEPS_PER_GENERATION:
            return False
        if not self._mostly(calls.trained & ~calls.grad & (calls.repeated | calls.generating)):
            return False
        if evidence.reader.mentions_rewards:
            return True
        if self._mostly(calls.between_fetches):
            return False
        # A cache of gradients runs each chunk once without them, and once with.
        if np.count_nonzero(self._acting) < MIN_REPEATS * np.count_nonzero(calls.grad):
            return False
        if self.decodes and self._steps_per_rollout < 2:
            return True
        scoring = evidence.without_tensors & evidence.shows(Sign.FEEDS_UPDATE)
        return self._fills_the_rollouts(scoring & ~self.between[evidence.segment])
