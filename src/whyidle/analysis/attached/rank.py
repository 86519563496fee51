"""What samples from outside show of one rank. Each measurement is made on first use, and kept."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.input_wait import Feeding, InputWait, measure_input_wait
from whyidle.analysis.attached.phases import PhasedThread, assign_phases
from whyidle.analysis.attached.step_rate import SampledStepTimes, find_steps
from whyidle.analysis.attached.thread_time import ThreadTime
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.cores import Cores, measure_cores
from whyidle.analysis.rank_facts import MIN_LOSS_MS
from whyidle.analysis.series import Window, during, mean_of
from whyidle.analysis.stacks.host_work import MAX_HOST_WORK_GROUPS, HostWork
from whyidle.analysis.stacks.hotspots import Hotspot, Weights, hottest, users_frames, where_of
from whyidle.analysis.stacks.recurrence import Pattern, Recurrence, find_recurrence
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Floats, Mask
from whyidle.model.claims import Baseline
from whyidle.model.process import Attachment, Process
from whyidle.model.readings import Gpu
from whyidle.model.run import Run
from whyidle.model.summary import PHASES, GpuReadings

# With fewer samples, a share of 15% cannot be told from one of 5%.
MIN_SAMPLES = 80
_UNKNOWN_RECURRENCE = Recurrence(Pattern.IRREGULAR, times=0)


@dataclass(frozen=True, eq=False)
class AttachedRank:
    """One sampled process. Times are per `step`, which is all the time if no step was counted."""

    node: Run
    process: Process
    attachment: Attachment
    threads: list[ThreadTime]  # The one that trains comes first.
    workers: list[ThreadTime]
    number: int
    ranks_on_node: int
    is_a_rank: bool  # Of a distributed job.

    @cached_property
    def trainer(self) -> PhasedThread:
        return assign_phases(self.threads[0], self.process, self.is_a_rank)

    @property
    def time(self) -> ThreadTime:
        return self.threads[0]

    @cached_property
    def judged(self) -> Mask:
        """Return the rows of the steady state."""
        return ~self.trainer.passes.one_off

    @cached_property
    def judged_us(self) -> float:
        return self.time.time_us(self.judged)

    @property
    def sampled_us(self) -> float:
        return float(self.time.length_us.sum())

    @property
    def sample_count(self) -> int:
        """Return about how many samples the steady state has. py-spy stores only changes."""
        return round(self.judged_us / 1e6 * self.attachment.rate_hz)

    @property
    def is_stepping(self) -> bool:
        return self.trainer.passes.are_enough and self.sample_count >= MIN_SAMPLES

    @cached_property
    def only_evaluates(self) -> bool:
        """Return whether it runs the model with no backward, in a program that also trains."""
        if self.trainer.passes.trains:
            return False
        for stack, _ in self.time.weights(self.trainer.forward):
            files = {frame.file for frame in activities.above_the_call(stack)}
            if activities.is_under_a_trainer(stack) or files & self.attachment.training_files:
                return True
        return False

    @property
    def window(self) -> Window:
        rows = self.judged
        if not rows.any():
            rows = ~rows
        start_us = self.time.start_us[rows][0]
        return self.process.unix_s(start_us), self.process.unix_s(self.time.end_us[rows][-1])

    @cached_property
    def steps(self) -> SampledStepTimes | None:
        if not self.is_stepping or self.only_evaluates:
            return None
        return find_steps(self.time, self.trainer.passes, self.trainer.forward, self.attachment)

    @cached_property
    def step(self) -> Baseline:
        """Return what losses and gains are shares of."""
        time_ms = self.judged_us / 1000
        if self.steps:
            time_ms = float(self.steps.step_ms.mean())
        return Baseline(
            ms=time_ms,
            is_a_step=self.steps is not None,
            total_s=self.judged_us / 1e6,
            min_loss_ms=MIN_LOSS_MS,
            has_a_device=self.process.device is not None,
        )

    def share_of(self, rows: Mask) -> float:
        return self.time.time_us(rows & self.judged) / max(self.judged_us, 1)

    @cached_property
    def phase_shares(self) -> Floats:
        """Return each phase's share of the host's time, in the order of PHASES."""
        return np.array([self.share_of(self.trainer.phase == i) for i in range(len(PHASES))])

    def phase_ms(self, phase: str) -> float:
        return float(self.phase_shares[PHASES.index(phase)]) * self.step.ms

    @property
    def model_ms(self) -> float:
        return float(self.phase_shares[phases.IN_THE_MODEL].sum()) * self.step.ms

    @property
    def request_wait_ms(self) -> float:
        return self.share_of(self.trainer.awaits_requests) * self.step.ms

    def hottest_in(self, rows: Mask) -> Hotspot | None:
        """Return where these rows' time goes. If they wait for workers, it is where those are."""
        time = self.time
        waiting = rows & time.is_in(Activity.INPUT) & time.where(activities.waits_on_a_queue)
        weights: Weights = []
        if time.time_us(waiting) > time.time_us(rows) / 2:
            for worker in self.workers:
                fetching = worker.where(activities.inside_the_fetch)
                weights += worker.weights(fetching, worker.overlap_us(time, waiting))
        return hottest(weights) or hottest(time.weights(rows))

    # Of the machine.

    @cached_property
    def cores(self) -> Cores | None:
        return measure_cores(self.process, self.ranks_on_node, self.node.host, self.window)

    @cached_property
    def gpus(self) -> list[GpuReadings]:
        return readings.gpu_readings(self.node, self.window)

    @cached_property
    def cards(self) -> list[Gpu]:
        return readings.gpus_of(self.node, self.process)

    @cached_property
    def gpu_util_pct(self) -> float | None:
        """Return the utilization of its busiest card or, if those are unknown, of the busiest."""
        utils_pct = []
        for gpu in self.cards or self.node.gpus:
            in_window = during(gpu.series, self.window)
            if in_window is not None:
                utils_pct.append(mean_of(gpu.series, "util_pct", in_window & self._is_judged(gpu)))
        return max((each for each in utils_pct if each is not None), default=None)

    def _is_judged(self, gpu: Gpu) -> Mask:
        at_us = (gpu.series.unix_s - self.process.clock_origin_unix_s) * 1e6
        is_judged: Mask = self.judged[np.searchsorted(self.time.start_us, at_us).clip(1) - 1]
        return is_judged

    @property
    def idle_share(self) -> float:
        """Return the share of the time for which the GPU was seen to idle, or 1 with no GPU."""
        if self.process.device is None:
            return 1.0
        if self.gpu_util_pct is None:
            return 0.0
        return 1 - self.gpu_util_pct / 100

    # Of the time that the GPU loses.

    @cached_property
    def outside_the_model(self) -> Mask:
        """Return the rows in which the host gives the GPU nothing to do."""
        phase = self.trainer.phase
        return np.isin(phase, (phases.INPUT, phases.RESIDUAL)) & ~self.trainer.awaits_requests

    def lost_ms(self, rows: Mask) -> float:
        """Return the GPU's idle time that these rows account for.

        Work outside the model shares the idle time. A line that may only wait for the GPU is
        charged what is left if the GPU was busy at no other time.
        """
        may_sync = self.trainer.may_sync
        idle_share = max(self.idle_share - self.share_of(self.trainer.awaits_requests), 0)
        working_share = self.share_of(self.outside_the_model & ~may_sync)
        exposure = min(idle_share / max(working_share, 1e-9), 1)
        lost_share = exposure * self.share_of(rows & ~may_sync)
        lost_share += max(self.share_of(rows & may_sync) - (1 - self.idle_share), 0)
        return lost_share * self.step.ms

    @property
    def input_ms(self) -> float:
        return self.lost_ms(self.trainer.phase == phases.INPUT)

    @cached_property
    def residual(self) -> Mask:
        is_residual: Mask = self.trainer.phase == phases.RESIDUAL
        return self.outside_the_model & is_residual

    @cached_property
    def input_wait(self) -> InputWait | None:
        trainer = self.trainer
        rows = self.judged & (trainer.phase == phases.INPUT)
        helpers = self.threads[1:]
        feeding = Feeding(self.time, rows, trainer.passes, self.attachment, helpers, self.workers)
        return measure_input_wait(feeding)

    @cached_property
    def host_work(self) -> list[HostWork]:
        """Return the host's work outside the model, largest first."""
        trainer = self.trainer
        validation = self.judged & trainer.passes.validation
        rows = self.judged & self.residual & ~validation
        totals_us = np.bincount(trainer.group[rows], self.time.length_us[rows])
        works = [
            self._work(trainer.classifier.cause_of(group), rows & (trainer.group == group))
            for group in np.argsort(-totals_us)[:MAX_HOST_WORK_GROUPS]
            if totals_us[group]
        ]
        if validation.any():
            works.append(self._work("validation", validation))
        return sorted((work for work in works if work.ms), key=lambda work: -work.ms)

    def _work(self, cause: str, rows: Mask) -> HostWork:
        time = self.time
        blocked_share = time.time_us(rows & time.blocked) / time.time_us(rows)
        blamed = rows
        if blocked_share > 0.5:
            blamed = rows & time.blocked
        weights = time.weights(blamed)
        if cause == "validation":  # The line that calls the model is blamed.
            weights = [(activities.above_the_call(stack), us) for stack, us in weights]
        in_a_module = time.time_us(rows & time.is_in(Activity.FORWARD)) > time.time_us(rows) / 2
        return HostWork(
            cause=cause,
            spot=hottest([pair for pair in weights if users_frames(pair[0])] or weights),
            phases_ms={"residual": self.lost_ms(rows)},
            host_ms=self.share_of(rows) * self.step.ms,
            recurrence=self._recurrence(rows),
            lines=frozenset(where_of(stack) for stack, _ in weights),
            blocked_share=blocked_share,
            in_a_module=in_a_module,
        )

    def _recurrence(self, rows: Mask) -> Recurrence:
        """Return its period, if it has one. The job's own step numbers are not known."""
        if self.steps is None:
            return _UNKNOWN_RECURRENCE
        number = self.steps.number
        work_us = np.bincount(number, self.time.length_us * rows)
        holds = work_us >= np.average(work_us, weights=work_us) / 4
        recurrence = find_recurrence(np.flatnonzero(holds), np.unique(number[self.judged]))
        if recurrence.every_steps and recurrence.is_throughout:
            return recurrence
        return _UNKNOWN_RECURRENCE
