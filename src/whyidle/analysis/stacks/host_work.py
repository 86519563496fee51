"""Explains the time outside the model, and Python that hides inside it, from stack samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.classify import BATCHES, Classifier
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    above_the_model,
    hottest,
    users_frames,
    where_of,
)
from whyidle.analysis.stacks.recurrence import Recurrence, find_recurrence
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE, DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process
from whyidle.model.summary import PHASES

MIN_PHASE_SAMPLES = 3  # With fewer, a phase's time is not shared out.
MAX_HOST_WORK_GROUPS = 12
# Policy: steps with less than this share of a work's usual time say nothing of how it recurs.
MIN_OCCURRENCE_SHARE = 0.25
# Work that usually gets fewer samples than this can also fall between two.
MIN_SAMPLES_EACH_TIME = 3
# This many gaps between sampled steps share a divisor by chance in under 1% of runs.
MIN_GAPS_FOR_A_DIVISOR = 8
# Policy: a phase that is this many times as long as usual has work that most steps lack.
STANDS_OUT_RATIO = 1.25


@dataclass(frozen=True)
class HostWork:
    """One piece of host work that is not the model's, and what it costs per step."""

    cause: str
    spot: Hotspot | None
    phases_ms: dict[str, float]  # Exposed time per step, by the phase that it was counted in.
    host_ms: float  # Including the time that the device's queue hides.
    recurrence: Recurrence
    lines: frozenset[str | None]  # All that it was sampled at.
    blocked_share: float = 0.0
    in_a_module: bool = False
    callers: frozenset[str | None] = frozenset()  # The user's lines that lead to `lines`.

    @property
    def public_cause(self) -> str:
        """Return the cause as the summary names it."""
        if self.cause == classify.BATCHES:
            return "user_code"
        return self.cause

    @property
    def every_steps(self) -> float | None:
        """Return its period, if it has one."""
        return self.recurrence.every_steps

    @property
    def ms(self) -> float:
        return sum(self.phases_ms.values())


def find_host_work(
    table: StepTable,
    idle: DeviceIdle,
    samples: StackSamples,
    process: Process,
    left_out: Mask,
) -> list[HostWork]:
    """Return the host's work, largest first. `left_out` are samples of waits and rollouts."""
    sampled_time = SampledTime(table, idle, samples)
    classifier = Classifier(process.model_calls)
    groups = samples.map_stacks(classifier.group_of, int)
    outside = table.timeline.activity[samples.segment] == marks.OTHER
    usable = samples.working & ~samples.validating & ~samples.where(classify.captures_a_traceback)
    usable &= ~left_out

    # Most of forward is rightly the model's. Operators release the GIL, and Python holds it.
    holds_the_gil = marks.BETWEEN_OPERATORS
    if table.device:
        holds_the_gil = marks.IN_PYTHON
    is_not_the_model = (samples.state >= holds_the_gil) & samples.where(classify.is_own_python)
    makes_a_batch = np.isin(groups, classifier.groups_of(BATCHES))
    is_not_the_model |= outside & ((samples.state == marks.BLOCKED) | makes_a_batch)
    is_not_the_model |= samples.where(lambda stack: classify.direct_cause(stack) is not None)
    in_forward = (samples.phase == phases.FORWARD) & is_not_the_model
    counted = usable & ((samples.phase == phases.RESIDUAL) | in_forward)

    works = [
        sampled_time.work_of(classifier.cause_of(group), counted & (groups == group))
        for group in _largest_groups(groups[counted], sampled_time.exposed_us[counted])
    ]
    works = [work for work in works if work.cause != "gc"]  # Collections are timed, not sampled.
    works += [sampled_time.garbage_collection(), _validation_work(table, samples)]
    return sorted((work for work in works if work.ms > 0), key=lambda work: -work.ms)


def _largest_groups(groups: Ints, time_us: Floats) -> list[int]:
    totals_us = np.bincount(groups, time_us)
    counts = np.bincount(groups)
    order = np.argsort(-totals_us)[:MAX_HOST_WORK_GROUPS]
    return [int(group) for group in order if counts[group]]


class SampledTime:
    """Turns samples into time per step.

    Marks give each phase's time exactly, so the samples need only say how it is shared.
    """

    def __init__(self, table: StepTable, idle: DeviceIdle, samples: StackSamples) -> None:
        self._table = table
        self._samples = samples
        segment = samples.segment
        busy_us = np.maximum(idle.host_us[segment] - idle.waited_us[segment], 1)
        self._scale = np.ones(len(segment))
        self._exposure = np.minimum(idle.bound_us[segment] / busy_us, 1)
        sampled_us = self._exposure * (samples.own_us + samples.gc_us)
        for phase in (phases.RESIDUAL, phases.FORWARD, phases.BACKWARD):
            own = (samples.phase == phase) & ~samples.validating
            own &= samples.working | (samples.in_a_hidden_sync & (phase == phases.FORWARD))
            segments = (table.phase == phase) & ~table.validation
            if np.count_nonzero(own) < MIN_PHASE_SAMPLES:
                self._scale[own] = 0
            elif sampled_us[own].sum():
                self._scale[own] = table.total(idle.bound_us, segments) / sampled_us[own].sum()
        self.most_exposed_us = samples.own_us * self._exposure * self._scale
        self.exposed_us = self.most_exposed_us.copy()
        if table.device is not None:
            # Kernels launched earlier in the same segment may have covered it.
            self.exposed_us[(idle.in_model & ~idle.starved)[segment]] *= UNCLEAR_IDLE_SHARE

    def work_of(self, cause: str, chosen: Mask) -> HostWork:
        """Return the work that the chosen samples show."""
        samples = self._samples
        table = self._table
        blocked = chosen & (samples.state == marks.BLOCKED)
        blocked_share = float(samples.own_us[blocked].sum() / max(samples.own_us[chosen].sum(), 1))
        blamed = chosen
        if blocked_share > 0.5:
            blamed = blocked
        in_a_module = chosen & (table.timeline.activity[samples.segment] != marks.OTHER)
        return HostWork(
            cause=cause,
            spot=hottest(samples.weights(blamed)),
            phases_ms=self._by_phase(chosen, self.exposed_us),
            host_ms=table.per_step_ms((samples.own_us * self._scale)[chosen].sum()),
            recurrence=_recurrence(table, self._steps_that_hold(chosen)),
            lines=_lines(samples.weights(chosen)),
            blocked_share=blocked_share,
            in_a_module=bool(samples.own_us[in_a_module].sum() > samples.own_us[chosen].sum() / 2),
            callers=frozenset(f.where for stack, _ in samples.weights(chosen) for f in stack),
        )

    def garbage_collection(self) -> HostWork:
        samples = self._samples
        chosen = (samples.gc_us > 0) & ~samples.validating
        # The short collections of the young generations say nothing of the period.
        long = chosen & (samples.gc_us >= samples.gc_us.max(initial=0) / 4)
        steps = np.unique(self._steps(long))
        if samples.is_thinned and long.any():
            steps = self._steps_like(long)
        weights = samples.weights(chosen, samples.gc_us)
        return HostWork(
            "gc",
            hottest(weights),
            self._by_phase(chosen, samples.gc_us * self._exposure),
            self._table.per_step_ms(samples.gc_us[chosen].sum()),
            _recurrence(self._table, steps),
            _lines(weights),
        )

    def _by_phase(self, chosen: Mask, time_us: Floats) -> dict[str, float]:
        totals_us = np.bincount(self._samples.phase[chosen], time_us[chosen])
        return {PHASES[i]: self._table.per_step_ms(us) for i, us in enumerate(totals_us) if us}

    def _steps(self, chosen: Mask) -> Ints:
        return self._samples.step[chosen]

    def _steps_that_hold(self, chosen: Mask) -> Ints:
        """Return the steps in which the chosen samples' work takes about its usual time."""
        samples = self._samples
        own_us = samples.own_us[chosen]
        steps, which, counts = np.unique(
            self._steps(chosen), return_inverse=True, return_counts=True
        )
        time_us = np.bincount(which, own_us).astype(float)
        if not samples.is_thinned and _weighted_median(counts, time_us) >= MIN_SAMPLES_EACH_TIME:
            long: Ints = steps[time_us >= MIN_OCCURRENCE_SHARE * _weighted_median(time_us, time_us)]
            if len(long) > self._table.timed_count / 2:  # It is usual, and its time varies.
                return steps
            return long
        return self._steps_like(chosen)

    def _steps_like(self, chosen: Mask) -> Ints:
        """Return the steps with the chosen samples' work, where those show only some of them."""
        samples = self._samples
        steps = np.unique(self._steps(chosen))
        gaps = np.diff(steps)
        if len(gaps) >= MIN_GAPS_FOR_A_DIVISOR and np.gcd.reduce(gaps) > 1:
            return np.arange(steps[0], steps[-1] + 1, np.gcd.reduce(gaps))
        # The samples miss some, so count the pauses that are as long.
        pauses_us = self._table.phases_us[:, np.bincount(samples.phase[chosen]).argmax()]
        usual_us = np.median(pauses_us[steps])
        least_us = usual_us / 2
        without_us = np.median(pauses_us[self._table.timed])
        if samples.is_thinned and usual_us > STANDS_OUT_RATIO * without_us:
            least_us += without_us / 2
        return np.flatnonzero(self._table.timed & (pauses_us >= least_us))


def _weighted_median(values: Floats | Ints, weights: Floats) -> float:
    order = np.argsort(values)
    so_far = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(so_far, so_far[-1] / 2)]])


def _recurrence(table: StepTable, steps: Ints) -> Recurrence:
    return find_recurrence(table.numbers_of(steps), table.numbers_of(np.flatnonzero(table.timed)))


def _lines(weights: Weights) -> frozenset[str | None]:
    return frozenset(where_of(stack) for stack, _ in weights)


def _validation_work(table: StepTable, samples: StackSamples) -> HostWork:
    time_ms = table.mean_ms(table.validation)
    steps = np.flatnonzero(table.steps_with(np.flatnonzero(table.validation)) & table.timed)
    calls: Weights = [
        (above_the_model(stack), time_us)  # So that the line which calls it is blamed.
        for stack, time_us in samples.weights(samples.validating)
    ]
    spot = hottest([pair for pair in calls if users_frames(pair[0])])
    return HostWork(
        "validation",
        spot,
        {"residual": time_ms},
        time_ms,
        _recurrence(table, steps),
        _lines(calls),
    )
