"""Tells a policy that acts from validation, sampling and unrolled models.

All of those call a model again and again. The calls are rollouts only if something also shows an
environment or a reward, or that the updates learn from what the calls made.
"""

from __future__ import annotations

import numpy as np

from whyidle.analysis.arrays import durations, latest, upcoming
from whyidle.analysis.rollouts.calls import MIN_REPEATS, ModelCalls, inside_generate
from whyidle.analysis.rollouts.evidence import Evidence
from whyidle.analysis.rollouts.stacks import Sign
from whyidle.analysis.steps.step_ends import MODEL, StepEnds
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline

# All of these are policies.
MIN_SAMPLES = 3  # Fewer are no evidence.
MIN_WORK_SHARE = 0.2  # Of a rollout's samples, for an environment that has no known name.
MIN_SHARE_IN_THE_LOOP = 0.25  # Of an environment's samples. With less, it serves only validation.
MAX_STEPS_PER_GENERATION = 16  # Text that is made less often is made to be read.


def _is_seen(samples: Mask) -> bool:
    return bool(np.count_nonzero(samples) >= MIN_SAMPLES)


class Candidate:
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
        steps, firsts = np.unique(calls.step[acting], return_index=True)
        rollout_count = calls.weights[acting][firsts].sum()
        self._steps_per_rollout = timeline.weights(step_ends.at).sum() / max(rollout_count, 1)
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
        if timeline.excerpt:
            time_us = time_us * timeline.excerpt.weights_at(timeline.host_us)
        self._pauses_between_calls = bool(
            time_us[self.between].sum() > time_us[self.in_calls].sum()
        )
        calls = timeline.begins(*MODEL)
        self._follows_a_call = latest(learning | calls, calls) & upcoming(learning, learning)

    def _mostly(self, quality: Mask) -> bool:
        return self._calls.count(self._acting & quality) * 2 > self._calls.count(self._acting)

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
        if calls.count(self._acting) < MIN_REPEATS * calls.count(calls.grad):
            return False
        if self.decodes and self._steps_per_rollout < 2:
            return True
        scoring = evidence.without_tensors & evidence.shows(Sign.FEEDS_UPDATE)
        return self._fills_the_rollouts(scoring & ~self.between[evidence.segment])
