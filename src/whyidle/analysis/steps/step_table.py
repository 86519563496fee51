"""Times each phase of each step, and picks the steps that make up the steady state."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.alike_marks import MAX_MARKS
from whyidle.analysis.arrays import any_between, durations, sum_between, thinned
from whyidle.analysis.rollouts.find import Rollouts
from whyidle.analysis.stages.passes import pass_ends
from whyidle.analysis.steps.cut_steps import BY_HAND, StepBoundaries
from whyidle.analysis.steps.device_clock import DeviceTimes, device_times
from whyidle.analysis.steps.phases import INPUT, RESIDUAL, assign_phases, phase_totals_us
from whyidle.analysis.steps.sampling_cost import slowed_by_sampling
from whyidle.analysis.steps.stand_ins import StandIns
from whyidle.analysis.steps.step_ends import StepEnds
from whyidle.analysis.steps.warmup import count_warmup, late_compiles
from whyidle.analysis.steps.work_per_step import input_elements
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline


class StepTable:
    """A timeline's time by step and phase, on the device's clock where there is one.

    `phase`, `validation`, `duration_us` and `in_steady` have a row for each segment.
    `phases_us`, `compile_us` and `timed` have a row for each step. The timed steps are the
    steady state.

    Of a long run, the timeline and `steps` are an excerpt. `rows` then picks each step's row from
    anything that was cut by `steps.edges`, and any sum over segments must go by `weights`.
    """

    def __init__(
        self,
        process: Process,
        timeline: Timeline,
        step_ends: StepEnds,
        steps: StepBoundaries,
        validation: Mask,
        rollouts: Rollouts | None,
        device: DeviceTimes | None,
    ) -> None:
        self.timeline = timeline
        self.steps = steps
        self.validation = validation
        self.trains = step_ends.trains or steps.found_by == BY_HAND
        self.trimmed = timeline.trimmed
        if self.trains and not self.trimmed.trains:  # Those were batches of an evaluation.
            self.trimmed = replace(self.trimmed, steps=0, warmup_steps=0, collective_steps=0)
        self.rollouts = rollouts
        self.not_training = validation
        if rollouts:
            self.not_training = validation | rollouts.segments
        self.phase = assign_phases(timeline, step_ends, validation, rollouts)

        edges = steps.edges
        self.stand_ins: StandIns | None = None
        self.rows: Ints | slice = slice(None)
        self.edges_us = timeline.host_us[edges]  # When each step begins, and when the last ends.
        if timeline.excerpt:
            self.stand_ins = StandIns(timeline.excerpt, edges)
            self.rows = self.stand_ins.rows
            self.edges_us = self.stand_ins.edges_us(self.edges_us)
        self.timed = ~any_between(timeline.about(marks.BREAK), edges[:-1], edges[1:])[self.rows]
        self.timed[-1] &= steps.last_is_whole
        # CUPTI slows a job even after it is stopped. Steps after it count only if all came later.
        profiled_us = process.profiled_from_us
        if profiled_us and profiled_us > self.edges_us[0]:
            self.timed &= self.edges_us[1:] < profiled_us

        self.device = device
        self.clock_us: Floats | Ints = timeline.host_us
        if device:
            self.clock_us = device.reached_us
            self.timed &= (edges[1:] <= device.events.mark[-1])[self.rows]
        self.duration_us = durations(self.clock_us)
        self.phases_us = phase_totals_us(self.phase, self.duration_us, edges)
        if self.stand_ins:
            self.phases_us = self.stand_ins.phases_us(self.phases_us)
        self.timed[-1] &= not _ends_in_a_one_off(self.phases_us)

        self.compile_us: Floats = np.broadcast_to(0.0, len(self.timed))
        if process.compiles_us:
            began_us, ended_us = np.array(process.compiles_us).T
            self.compile_us = sum_between(self.edges_us, began_us, ended_us - began_us)
        elements = input_elements(timeline, edges, validation)[self.rows][self.timed]
        leading = count_warmup(self.timed_phases_us, (self.compile_us > 0)[self.timed], elements)
        del elements
        self.warmup_count = int(not self.timed[0])
        if 0 < self.trimmed.warmup_steps <= self.trimmed.steps:
            leading = 0  # The warm-up was trimmed. Only the first step, which may be cut, goes.
            self.warmup_count = 1
        if leading:
            self.warmup_count = int(np.flatnonzero(self.timed)[leading - 1]) + 1
        if rollouts:
            self.warmup_count = max(self.warmup_count, rollouts.warmup_steps(self.rows))
        if pass_ends(timeline).any():  # A schedule's first pass also runs the model for its shapes.
            self.warmup_count = max(self.warmup_count, 1)
        self.timed[: self.warmup_count] = False
        late = late_compiles((self.compile_us > 0)[self.timed])
        self.late_compile_count = int(np.count_nonzero(late))
        self.timed[self.timed] = ~late
        outside_us = self.phases_us[:, INPUT] + self.phases_us[:, RESIDUAL]
        self.timed &= ~slowed_by_sampling(self.edges_us, self.timed, process.sampled_us, outside_us)

        # For each segment, how many timed steps it stands for.
        row_weights: Floats | Mask = self.timed
        if self.stand_ins:
            row_weights = np.bincount(self.stand_ins.rows, self.timed, len(steps)).astype(float)
        self.weights: NDArray[Any] = np.zeros(len(timeline), row_weights.dtype)
        self.weights[edges[0] : edges[-1]] = np.repeat(row_weights, np.diff(edges))
        self.in_steady = self.weights.astype(bool, copy=False)

    @property
    def timed_phases_us(self) -> Floats:
        """Return the timed steps' rows of `phases_us`: a view, if they are consecutive."""
        first = int(self.timed.argmax())
        rows = slice(first, first + np.count_nonzero(self.timed))
        if self.timed[rows].all():
            return self.phases_us[rows]
        return self.phases_us[self.timed]

    @cached_property
    def all_but_times(self) -> tuple[object, ...] | None:
        """Return what is equal for tables that differ only in times. A large table has none."""
        timeline = self.timeline
        if len(timeline) > MAX_MARKS or self.stand_ins or self.rollouts:
            return None
        by_mark = timeline.code, timeline.key, timeline.size, self.phase, self.validation
        columns = (column.tobytes() for column in (self.timed, self.steps.edges, *by_mark))
        return self.steps.found_by, self.trimmed.collective_steps, *columns

    @cached_property
    def steady_us(self) -> float:
        return float(self.timed_phases_us.sum(dtype=float))

    @cached_property
    def host_duration_us(self) -> Floats:
        if self.device is None:
            return self.duration_us
        return durations(self.timeline.host_us)

    @cached_property
    def timed_count(self) -> int:
        return int(np.count_nonzero(self.timed))

    @cached_property
    def window_us(self) -> tuple[int, int]:
        """Return when the steady state starts and ends, on the host's clock."""
        start, stop = self.edges_us[[self.timed.argmax(), -1 - self.timed[::-1].argmax()]]
        return int(start), int(stop)

    def row_of(self, segments: Ints) -> Ints:
        return np.searchsorted(self.steps.edges, segments, "right") - 1

    def step_of(self, segments: Ints) -> Ints:
        """Return the step that each segment lies in, whichever others it stands for."""
        rows = self.row_of(segments)
        if self.stand_ins:
            return np.where(rows < 0, rows, self.stand_ins.steps[rows])
        return rows

    def steps_with(self, segments: Ints) -> Mask:
        """Return which steps hold any of these segments, themselves or in their stand-ins."""
        holds = np.zeros(len(self.steps) + 2, dtype=bool)
        holds[self.row_of(segments) + 1] = True
        return holds[1:-1][self.rows]

    def sum_per_step(self, segments: Ints, values: Ints) -> Floats:
        """Return, for each step, the sum of the values of those segments that lie in it."""
        return sum_between(self.steps.edges, segments, values)[self.rows]

    def numbers_of(self, steps: Ints) -> Ints:
        """Return the steps' numbers as a user counts them: from 1, over the whole run."""
        return steps + self.trimmed.steps + 1

    def per_step_ms(self, total_us: float) -> float:
        return float(total_us) / 1000 / self.timed_count

    def count(self, where: Mask) -> int:
        """Return how many of some marks the steady state has."""
        return int(self.weights[where].sum())

    def total(self, values: Floats | Ints, where: Mask) -> float:
        """Return the sum of `values` over some segments, in all the steady state."""
        at = np.flatnonzero(where & self.in_steady)
        return float((values[at] * self.weights[at]).sum())

    def mean(self, values: Floats | Ints, where: Mask) -> float:
        """Return the sum of `values` over some segments, per steady step."""
        return self.total(values, where) / self.timed_count

    def mean_ms(self, where: Mask) -> float:
        """Return the time of some segments, per steady step. It agrees with `phases_us`."""
        if not where.any():
            return 0.0
        return self.mean(self._mean_duration_us, where) / 1000

    @cached_property
    def _mean_duration_us(self) -> Floats:
        """Return each segment's mean time in the steps that it stands for."""
        if self.stand_ins is None:
            return self.duration_us
        edges = self.steps.edges
        rows_us = phase_totals_us(self.phase, self.duration_us, edges)
        factors = self.stand_ins.time_factors(rows_us, self.phases_us, self.timed)
        inside = slice(edges[0], edges[-1])
        rows = np.arange(len(self.steps)).repeat(np.diff(edges))
        duration_us = self.duration_us.astype(float)
        duration_us[inside] *= factors[rows, self.phase[inside]]
        return duration_us


def _ends_in_a_one_off(phases_us: Floats) -> bool:
    """Return whether the last step has a pause like none before, such as a final save."""
    if len(phases_us) < 2:
        return False
    first = min(len(phases_us) - 2, 1)  # The first step's input holds the workers' start.
    residual_us = phases_us[:, RESIDUAL]
    input_us = phases_us[first:, INPUT]  # Workers that shut down are a pause too.
    over_us = max(us[-1] - 2 * us[:-1].max() for us in (residual_us, input_us))
    return bool(over_us > 0 and over_us > np.median(thinned(phases_us[:-1]).sum(axis=1)))


def usable_device_times(
    process: Process, timeline: Timeline, steps: StepBoundaries
) -> DeviceTimes | None:
    """Return the device's times, unless its events failed in the first half of the steps.

    Events that fail only as the job crashes still leave a good record.
    """
    events = timeline.device_marks
    if events is None:
        return None
    has_failed = marks.DEVICE_CLOCK_HOOK in process.failed_hooks
    if has_failed and events.mark[-1] < steps.edges[len(steps) // 2]:
        return None
    return device_times(timeline, events)
