"""Explains the time outside the model, and Python that hides inside it, from stack samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.classify import BATCHES, Classifier
from whyidle.analysis.stacks.hotspots import Hotspot, Weights, hottest, users_frames
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE, DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Floats, Ints, Mask, Process
from whyidle.model.stack import Stack
from whyidle.model.summary import PHASES

FEWEST_SAMPLES = 3
MOST_PARTS = 12


@dataclass(frozen=True)
class HostWork:
    cause: str
    spot: Hotspot | None
    phases_ms: dict[str, float]  # Exposed time per step, by the phase that it was counted in.
    host_ms: float  # With what the device's queue hides.
    every_steps: float
    blocked_share: float = 0.0
    in_a_module: bool = False

    @property
    def public_cause(self) -> str:
        """Return the cause as the summary names it."""
        if self.cause == classify.BATCHES:
            return "user_code"
        return self.cause

    @property
    def ms(self) -> float:
        return sum(self.phases_ms.values())


def find_host_work(
    table: StepTable, idle: DeviceIdle, profile: StackSamples, process: Process, awaiting: Mask
) -> list[HostWork]:
    """Largest first. The samples that await a request belong to none."""
    shares = _Shares(table, idle, profile)
    sorter = Classifier(process.model_calls)
    groups = profile.each(sorter.group_of, int)
    outside = table.timeline.activity[profile.segment] == marks.OTHER
    usable = profile.working & ~profile.validating & ~profile.where(classify.captures_a_traceback)
    usable &= ~awaiting

    # In forward, most time is the model's by right. Operators let the GIL go, and Python holds it.
    holds_the_gil = marks.IN_PYTHON if table.device else marks.BETWEEN_OPERATORS
    intrudes = (profile.state >= holds_the_gil) & profile.where(classify.is_own_python)
    makes_a_batch = np.isin(groups, sorter.groups_of(BATCHES))
    intrudes |= outside & ((profile.state == marks.BLOCKED) | makes_a_batch)
    intrudes |= profile.where(lambda stack: classify.direct_cause(stack) is not None)
    in_forward = (profile.phase == phases.FORWARD) & intrudes
    counted = usable & ((profile.phase == phases.RESIDUAL) | in_forward)

    parts = [
        shares.part(sorter.cause_of(group), counted & (groups == group))
        for group in _largest(groups[counted], shares.exposed_us[counted])
    ]
    parts = [part for part in parts if part.cause != "gc"]  # Pauses are timed, not sampled.
    parts += [shares.collector(), _validation(table, profile)]
    return sorted((part for part in parts if part.ms > 0), key=lambda part: -part.ms)


def _largest(groups: Ints, time_us: Floats) -> list[int]:
    totals_us, counts = np.bincount(groups, time_us), np.bincount(groups)
    order = np.argsort(-totals_us)[:MOST_PARTS]
    return [int(group) for group in order if counts[group]]


class _Shares:
    """Marks give each phase's time exactly, so samples need only say how it is shared."""

    def __init__(self, table: StepTable, idle: DeviceIdle, profile: StackSamples) -> None:
        self._step_table, self._profile = table, profile
        segment = profile.segment
        busy_us = np.maximum(idle.host_us[segment] - idle.waited_us[segment], 1)
        self._scale = np.ones(len(segment))
        self._exposure = np.minimum(idle.bound_us[segment] / busy_us, 1)
        sampled_us = self._exposure * (profile.own_us + profile.gc_us)
        for phase in (phases.RESIDUAL, phases.FORWARD):
            own = (profile.phase == phase) & ~profile.validating
            own &= profile.working | (profile.in_a_hidden_sync & (phase == phases.FORWARD))
            segments = (table.phase == phase) & table.in_steady & ~table.validation
            if np.count_nonzero(own) < FEWEST_SAMPLES:
                self._scale[own] = 0
            elif sampled_us[own].sum():
                self._scale[own] = idle.bound_us[segments].sum() / sampled_us[own].sum()
        self.exposed_us = profile.own_us * self._exposure * self._scale
        if table.device is not None:
            # Kernels launched earlier in the same segment may have covered it.
            self.exposed_us[(idle.in_model & ~idle.starved)[segment]] *= UNCLEAR_IDLE_SHARE

    def part(self, cause: str, chosen: Mask) -> HostWork:
        profile = self._profile
        blocked = chosen & (profile.state == marks.BLOCKED)
        blocked_share = float(profile.own_us[blocked].sum() / max(profile.own_us[chosen].sum(), 1))
        return HostWork(
            cause,
            hottest(profile.weights(blocked if blocked_share > 0.5 else chosen)),
            self._by_phase(chosen, self.exposed_us),
            self._step_table.per_step_ms((profile.own_us * self._scale)[chosen].sum()),
            self._every_steps(chosen),
            blocked_share,
            bool(
                np.mean(self._step_table.timeline.activity[profile.segment[chosen]] != marks.OTHER)
                > 0.5
            ),
        )

    def collector(self) -> HostWork:
        profile = self._profile
        chosen = (profile.gc_us > 0) & ~profile.validating
        # The short collections of the young generations say nothing of the period.
        long = chosen & (profile.gc_us >= profile.gc_us.max(initial=0) / 4)
        return HostWork(
            "gc",
            hottest(profile.weights(chosen, profile.gc_us)),
            self._by_phase(chosen, profile.gc_us * self._exposure),
            self._step_table.per_step_ms(profile.gc_us[chosen].sum()),
            _period(np.unique(self._steps(long)), self._step_table.timed_count),
        )

    def _by_phase(self, chosen: Mask, time_us: Floats) -> dict[str, float]:
        totals_us = np.bincount(self._profile.phase[chosen], time_us[chosen])
        return {PHASES[i]: self._step_table.per_step_ms(us) for i, us in enumerate(totals_us) if us}

    def _steps(self, chosen: Mask) -> Ints:
        return self._step_table.step_of(self._profile.segment[chosen])

    def _every_steps(self, chosen: Mask) -> float:
        table, profile = self._step_table, self._profile
        steps = np.unique(self._steps(chosen))
        if np.count_nonzero(chosen) < 2 * len(steps):
            # It is short enough to fall between samples, so count the pauses that are as long.
            phase = np.bincount(profile.phase[chosen]).argmax()
            pauses_us = table.phases_us[:, phase]
            usual_us = np.median(pauses_us[self._steps(chosen)])
            steps = np.union1d(steps, np.flatnonzero(table.timed & (pauses_us >= usual_us / 2)))
        return _period(steps, table.timed_count)


def _period(steps: Ints, timed_count: int) -> float:
    return float(np.diff(steps).mean()) if len(steps) > 2 else timed_count / max(len(steps), 1)


def _validation(table: StepTable, profile: StackSamples) -> HostWork:
    time_ms = table.mean_ms(table.validation)
    steps = np.unique(table.step_of(np.flatnonzero(table.validation & table.in_steady)))
    calls: Weights = [
        (_up_to_the_timed_call(stack), time_us)
        for stack, time_us in profile.weights(profile.validating)
    ]
    spot = hottest([pair for pair in calls if users_frames(pair[0])])
    return HostWork(
        "validation", spot, {"residual": time_ms}, time_ms, _period(steps, table.timed_count)
    )


def _up_to_the_timed_call(stack: Stack) -> Stack:
    """The line that runs the model is to blame, and not the model's own."""
    timed = (i for i, frame in enumerate(stack) if frame.function in marks.BOUNDARIES)
    return stack[: next(timed, len(stack))]
