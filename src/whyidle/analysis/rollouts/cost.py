"""Shares the rollouts' time out among the environment, the policy and the reward."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.rollouts.candidate import MIN_SAMPLES
from whyidle.analysis.rollouts.find import Rollouts
from whyidle.analysis.rollouts.stacks import LoopReader, Sign
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    above_the_model,
    hottest,
    totals,
    users_frames,
)
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Mask

# Calls show how their time depends on their input once its sizes differ by this factor.
MIN_SIZE_FACTOR = 2
# Samples that fall short of the time between calls by this share have missed short Python work.
MIN_UNSEEN_SHARE = 0.3


@dataclass(frozen=True)
class Part:
    """The environment, the policy or the reward. Times are per step."""

    ms: float
    model_ms: float  # The part of that inside models.
    spot: Hotspot | None
    called_at: str | None  # The loop's line.
    blocked_share: float
    subprocess_share: float


@dataclass(frozen=True)
class Acting:
    """How the policy is called."""

    calls_per_step: float
    rows: int
    steps_per_rollout: float
    fixed_share: float | None  # Of a call's time, what does not grow with its input.
    inputs_grow: bool
    uses_generate: bool
    is_learned_from: bool  # Backward goes through each of the calls.


@dataclass(frozen=True)
class RolloutCost:
    """What collecting experience costs in the steady state."""

    environment: Part
    policy: Part
    reward: Part
    acting: Acting | None  # None if no call was seen to act.
    decodes: bool
    residual_ms: float  # The part of all three that lies in the residual phase.
    starved_ms: float  # The time in the policy's calls for which the device has no queue.
    samples: Mask  # Those of the steady state that the three parts account for.

    @property
    def ms(self) -> float:
        return self.environment.ms + self.policy.ms + self.reward.ms


def measure_rollouts(
    table: StepTable, idle: DeviceIdle, samples: StackSamples
) -> RolloutCost | None:
    rollouts = table.rollouts
    if rollouts is None:
        return None
    evidence = rollouts.evidence
    steady = samples.are_steady
    usable = ~table.validation[evidence.segment] & ~evidence.shows(Sign.EVALUATION)
    environment = _in_the_environment(rollouts) & usable
    reward = _in_the_reward(rollouts) & usable & ~environment
    in_calls = rollouts.in_calls[evidence.segment]
    stepping = rollouts.stepping[evidence.segment]
    around_calls = _around_the_policy(rollouts) & usable & ~environment & ~reward
    late = _sampled_too_late(rollouts, environment) & around_calls
    around_calls &= ~late
    time_us = _time_of_each_sample(table, samples, rollouts)
    unseen_ms = _unseen_ms(table, samples, rollouts)
    if unseen_ms:
        between = rollouts.between_calls[samples.segment]
        time_us[between] *= 1 - unseen_ms / table.mean_ms(rollouts.between_calls)
    outside_ms = table.mean_ms(rollouts.stepping) + unseen_ms
    is_sampled = ~(in_calls | stepping)[steady]
    in_a_subprocess = evidence.shows(Sign.SUBPROCESS)[steady]

    def part(of_all: Mask, calls_ms: float = 0.0, other_ms: float = 0.0) -> Part:
        """The two times are known from marks: in models, and outside them."""
        chosen = of_all[steady]
        sampled = chosen & is_sampled
        in_a_model = sampled & evidence.in_a_call[steady]
        chosen_us = samples.own_us * chosen
        total_us = max(chosen_us.sum(), 1)
        weights = samples.weights(chosen)
        return Part(
            ms=calls_ms + other_ms + table.per_step_ms(time_us[sampled].sum()),
            model_ms=calls_ms + table.per_step_ms(time_us[in_a_model].sum()),
            spot=_hottest_outside_models(weights),
            called_at=_line_of_the_loop(weights, evidence.reader),
            blocked_share=float(chosen_us[samples.state == marks.BLOCKED].sum() / total_us),
            subprocess_share=float(chosen_us[in_a_subprocess].sum() / total_us),
        )

    counted = (environment | late | reward | around_calls | in_calls)[steady]
    in_the_residual = counted & is_sampled & (samples.phase == phases.RESIDUAL)
    late_ms = table.per_step_ms(time_us[late[steady]].sum())
    stepped = part(environment, other_ms=outside_ms + late_ms)
    return RolloutCost(
        environment=replace(stepped, called_at=rollouts.stepped_at or stepped.called_at),
        policy=part(in_calls | around_calls, table.mean_ms(rollouts.in_calls)),
        reward=part(reward),
        acting=_acting(table, rollouts),
        decodes=rollouts.decodes,
        residual_ms=outside_ms + table.per_step_ms(time_us[in_the_residual].sum()),
        starved_ms=table.mean(idle.bound_us, idle.starved & rollouts.in_calls) / 1000,
        samples=counted,
    )


def _in_the_environment(rollouts: Rollouts) -> Mask:
    evidence = rollouts.evidence
    named = evidence.shows(Sign.ENVIRONMENT) & ~rollouts.in_calls[evidence.segment]
    if rollouts.stepping.any():  # Outside those spans lie only wrappers, and resets.
        return (named & evidence.shows(Sign.HELPER)) | rollouts.stepping[evidence.segment]
    if rollouts.decodes or np.count_nonzero(named) >= MIN_SAMPLES:
        return named
    work = evidence.other_work & ~evidence.shows(Sign.REPLAY | Sign.REWARD)
    follows_an_action = rollouts.between_calls[evidence.segment]
    follows_an_action |= rollouts.segments[evidence.segment] & evidence.shows(
        Sign.SIMULATOR | Sign.FEEDBACK
    )
    # The same line also runs after a rollout's last call, and after a random action.
    return work & evidence.on_the_lines_of(work & follows_an_action)


def _in_the_reward(rollouts: Rollouts) -> Mask:
    evidence = rollouts.evidence
    named = evidence.outside & evidence.shows(Sign.REWARD) & ~evidence.shows(Sign.CHORE)
    calls = rollouts.calls
    of_a_frozen_model = np.isin(evidence.segment, calls.at[~calls.trained])
    reward = named | (of_a_frozen_model & evidence.shows(Sign.SCORER))
    has_an_environment = rollouts.stepping.any() or evidence.shows(Sign.ENVIRONMENT).any()
    if has_an_environment or np.count_nonzero(named) >= MIN_SAMPLES:
        return reward
    after_the_calls = rollouts.segments & ~rollouts.between_calls
    scoring = evidence.other_work & after_the_calls[evidence.segment]
    if not rollouts.decodes:
        scoring &= evidence.shows(Sign.FEEDS_UPDATE) & ~evidence.shows(Sign.REPLAY)
        scoring &= not np.any(_in_the_environment(rollouts))
    return reward | scoring


def _around_the_policy(rollouts: Rollouts) -> Mask:
    """Return the samples that choose an action from the policy's output, and make its input."""
    evidence = rollouts.evidence
    between = rollouts.between_calls[evidence.segment] & ~evidence.shows(Sign.CHORE)
    if rollouts.decodes:
        return between
    tensor_work = ~evidence.in_a_call & ~evidence.shows(Sign.HELPER | Sign.CHORE)
    tensor_work &= rollouts.segments[evidence.segment]
    return tensor_work & evidence.on_the_lines_of(tensor_work & between)


def _sampled_too_late(rollouts: Rollouts, environment: Mask) -> Mask:
    """Return the samples that waited out a short step of the environment, and show a later line.

    The tensor operations around the policy never hold the GIL for that long themselves.
    """
    evidence = rollouts.evidence
    if rollouts.decodes or rollouts.stepping.any() or not environment.any():
        return np.zeros_like(environment)
    late: Mask = (evidence.state == marks.IN_PYTHON) & ~evidence.shows(Sign.TORCH)
    return late


def _time_of_each_sample(table: StepTable, samples: StackSamples, rollouts: Rollouts) -> Floats:
    """Scale the samples, so that those of each kind of segment add up to its measured time."""
    kind = table.phase.copy()
    for quality in (rollouts.segments, rollouts.between_calls, rollouts.stepping, table.validation):
        kind = kind * 2 + quality
    steady = table.in_steady
    measured_us = np.bincount(kind[steady], table.duration_us[steady] * table.weights[steady])
    own_us = samples.own_us * samples.working
    of_samples = kind[samples.segment]
    sampled_us = np.bincount(of_samples, own_us + samples.gc_us, len(measured_us))
    scaled_us: Floats = own_us * (measured_us / np.maximum(sampled_us, 1))[of_samples]
    return scaled_us


def _unseen_ms(table: StepTable, samples: StackSamples, rollouts: Rollouts) -> float:
    """Return the time between calls that the samples have missed, which is the environment's.

    Python that runs for less than the sampler takes to get the GIL is sampled in the next call.
    """
    if rollouts.decodes or rollouts.stepping.any():
        return 0.0
    between = rollouts.between_calls & table.in_steady
    host_us = table.total(table.host_duration_us, between)
    sampled_us = (samples.own_us + samples.gc_us)[between[samples.segment]].sum()
    if sampled_us >= (1 - MIN_UNSEEN_SHARE) * host_us:
        return 0.0
    return float(1 - sampled_us / host_us) * table.mean_ms(between)


def _hottest_outside_models(weights: Weights) -> Hotspot | None:
    stacks = [(above_the_model(stack), time_us) for stack, time_us in weights]
    return hottest([pair for pair in stacks if users_frames(pair[0])])


def _line_of_the_loop(weights: Weights, reader: LoopReader) -> str | None:
    lines = totals(weights, reader.line_of_the_loop)
    return max(lines, key=lines.__getitem__, default=None)


def _acting(table: StepTable, rollouts: Rollouts) -> Acting | None:
    calls = rollouts.calls
    steady = table.in_steady[calls.at]
    acting = rollouts.acting & steady
    if not acting.any():
        return None
    keys, counts = np.unique(calls.key[acting], return_counts=True)
    of_the_policy = steady & (calls.key == keys[counts.argmax()])
    acting &= of_the_policy
    time_us = table.clock_us[calls.ends_at] - table.clock_us[calls.at]
    weights = table.weights[calls.at[acting]]
    _, firsts = np.unique(calls.step[acting], return_index=True)
    return Acting(
        calls_per_step=int(weights.sum()) / table.timed_count,
        rows=max(int(np.median(calls.rows[acting])), 1),
        steps_per_rollout=table.timed_count / int(weights[firsts].sum()),
        fixed_share=_fixed_share(
            calls.elements[of_the_policy].astype(float),
            time_us[of_the_policy].astype(float),
            acting[of_the_policy],
        ),
        inputs_grow=calls.inputs_grow(acting),
        is_learned_from=bool(np.all((calls.grad & ~calls.small)[acting])),
        uses_generate=bool(calls.generating[acting].any()),
    )


def _fixed_share(elements: Floats, time_us: Floats, acting: Mask) -> float | None:
    """Return the share of an acting call that is overhead, by a line through calls of two sizes."""
    least = max(float(np.quantile(elements, 0.1)), 1)
    large = elements >= MIN_SIZE_FACTOR * least
    if not large.any() or not np.median(time_us[acting]):
        return None
    extra_us = np.median(time_us[large]) - np.median(time_us[~large])
    element_us = extra_us / (np.median(elements[large]) - np.median(elements[~large]))
    growing_share = element_us * np.median(elements[acting]) / np.median(time_us[acting])
    return float(np.clip(1 - growing_share, 0, 1))
