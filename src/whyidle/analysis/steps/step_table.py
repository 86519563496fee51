"""Puts a clock to a timeline's steps and phases, and picks the steps that count."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from whyidle.analysis.arrays import any_between, durations, sum_between
from whyidle.analysis.steps.boundaries import StepBoundaries
from whyidle.analysis.steps.device_clock import device_times
from whyidle.analysis.steps.phases import INPUT, RESIDUAL, assign_phases, phase_totals_us
from whyidle.analysis.steps.step_ends import StepEnds
from whyidle.journal import marks
from whyidle.model.run import Floats, Ints, Mask, Process, Stamps, Timeline

# Autotuning and the allocator can upset a step even after an ordinary one.
UNSETTLED_STEPS = 5
# More than this share of a run is how the job runs, not how it starts.
LONGEST_SHARE = 0.25
MOST_LATE_COMPILES = 4
# How far past its later high a phase must go, as a share of a typical step.
EXCESS_SHARE = 0.2


def count_warmup(phases_us: Floats, compiles: Mask) -> int:
    """`phases_us` has a row per step and a column per phase."""
    count = len(phases_us)
    if count < 3:
        return min(count, 1)
    longest = max(min(UNSETTLED_STEPS, count // 2), int(count * LONGEST_SHARE))
    # Measured against the worst that each phase does later, a recurring stall is not unusual.
    later_us = phases_us[count // 2 :]
    usual_us = np.quantile(later_us, 0.98, axis=0, method="higher")
    margin_us = EXCESS_SHARE * np.median(later_us.sum(axis=1))
    unusual = (phases_us[:longest] > usual_us + margin_us).any(axis=1)
    unusual[0] = True
    warmup = int(np.flatnonzero(unusual[:UNSETTLED_STEPS])[-1]) + 1
    if compiles[:longest].any() and not compiles[count // 2 :].any():
        warmup = max(warmup, int(np.flatnonzero(compiles[:longest])[-1]) + 1)
    settled = warmup
    while settled < longest and unusual[settled]:
        settled += 1
    # Slow steps that outlast all the rest are a stage of the job, not its warm-up.
    is_a_stage = phases_us[max(warmup, UNSETTLED_STEPS) : settled].sum() > phases_us[settled:].sum()
    return warmup if is_a_stage else settled


def compiles_late(compiles: Mask) -> Mask:
    """The few steady steps that compile once more, as for a short last batch. Many are a habit."""
    count = np.count_nonzero(compiles)
    return compiles & (count <= MOST_LATE_COMPILES and count <= len(compiles) * LONGEST_SHARE)


class StepTable:
    def __init__(
        self,
        process: Process,
        timeline: Timeline,
        turns: StepEnds,
        steps: StepBoundaries,
        validation: Mask,
    ) -> None:
        self.timeline, self.steps, self.validation = timeline, steps, validation
        self.phase = assign_phases(timeline, turns, validation)

        edges = steps.edges
        self.timed = ~any_between(timeline.about(marks.BREAK), edges[:-1], edges[1:])
        self.timed[-1] &= steps.last_is_whole
        # CUPTI slows a job even after it is stopped. If every step came later, they must do.
        if (profiled_us := process.profiled_from_us) and profiled_us > timeline.host_us[edges[0]]:
            self.timed &= timeline.host_us[edges[1:]] < profiled_us
        stamps = _usable_stamps(process, timeline, steps)
        self.device = None if stamps is None else device_times(timeline, stamps)
        self.clock_us: Floats | Ints = self.device.reached_us if self.device else timeline.host_us
        if stamps is not None:
            self.timed &= edges[1:] <= stamps.mark[-1]
        self.duration_us = durations(self.clock_us)
        self.phases_us = phase_totals_us(self.phase, self.duration_us, edges)
        self.timed[-1] &= not _ends_in_a_one_off(self.phases_us)

        began_us, ended_us = np.array(process.compiles_us).reshape(-1, 2).T
        self.compile_us = sum_between(timeline.host_us[edges], began_us, ended_us - began_us)
        timed_at = np.flatnonzero(self.timed)
        leading = count_warmup(self.timed_phases_us, self.compile_us[timed_at] > 0)
        self.warmup_count = int(timed_at[leading - 1]) + 1 if leading else 1
        self.timed[: self.warmup_count] = False
        late = compiles_late(self.compile_us[self.timed] > 0)
        self.late_compile_count = int(np.count_nonzero(late))
        self.timed[self.timed] = ~late

        self.in_steady = np.zeros(len(timeline), dtype=bool)
        self.in_steady[edges[0] : edges[-1]] = np.repeat(self.timed, np.diff(edges))

    @property
    def timed_phases_us(self) -> Floats:
        """Not a copy, where the timed steps are one stretch."""
        first, count = int(self.timed.argmax()), np.count_nonzero(self.timed)
        stretch = slice(first, first + count)
        return self.phases_us[stretch if self.timed[stretch].all() else self.timed]

    @cached_property
    def steady_us(self) -> float:
        return float(self.timed_phases_us.sum())

    @cached_property
    def host_duration_us(self) -> Floats:
        return durations(self.timeline.host_us) if self.device else self.duration_us

    @cached_property
    def timed_count(self) -> int:
        return int(np.count_nonzero(self.timed))

    @cached_property
    def window_us(self) -> tuple[int, int]:
        """From the first steady step to the end of the last, on the host's clock."""
        timed = np.flatnonzero(self.timed)
        start, stop = self.timeline.host_us[self.steps.edges[[timed[0], timed[-1] + 1]]]
        return int(start), int(stop)

    def step_of(self, segments: Ints) -> Ints:
        return np.searchsorted(self.steps.edges, segments, "right") - 1

    def per_step_ms(self, total_us: float) -> float:
        return float(total_us) / 1000 / self.timed_count

    def mean(self, values: Floats | Ints, where: Mask) -> float:
        """The sum over some segments, per steady step."""
        return float(values[where & self.in_steady].sum() / self.timed_count)

    def mean_ms(self, where: Mask) -> float:
        return self.mean(self.duration_us, where) / 1000


def _ends_in_a_one_off(phases_us: Floats) -> bool:
    """A pause in the last step like none before it: the final save, or workers shutting down."""
    if len(phases_us) < 2:
        return False
    step_us = np.median(phases_us[:-1].sum(axis=1))
    # The first step's input holds the workers' start.
    pauses_us = phases_us[:, RESIDUAL], phases_us[min(len(phases_us) - 2, 1) :, INPUT]
    return any(its[-1] > 2 * its[:-1].max() + step_us for its in pauses_us)


def _usable_stamps(process: Process, timeline: Timeline, steps: StepBoundaries) -> Stamps | None:
    """Events that fail as the job crashes leave a good record. Those that fail early do not."""
    stamps = timeline.stamps
    if stamps is None or marks.DEVICE_CLOCK_HOOK not in process.failed_hooks:
        return stamps
    return stamps if stamps.mark[-1] >= steps.edges[len(steps) // 2] else None
