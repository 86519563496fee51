"""What a run shows of one rank's steps. Each measurement is made on first use, and kept."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from whyidle.analysis.arrays import quantiles
from whyidle.analysis.frameworks import Framework, sharding_of
from whyidle.analysis.loader.waits import LoaderWaits, measure_loader_waits
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.cores import Cores, measure_cores
from whyidle.analysis.series import Window
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.analysis.stacks.hotspots import Hotspot, hottest
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.host_device_overlap import Overlap, measure_overlap
from whyidle.analysis.steps.recompiles import Recompiles, Shapes, find_recompiles, find_shapes
from whyidle.analysis.steps.steady_state import SteadyState, opening_ms
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.steps.steps_with_stacks import SampledSteps, find_hand_made_batches
from whyidle.analysis.steps.transfers import CopyCost, SyncCost, find_sync_costs, slowest_copies
from whyidle.model.claims import Baseline
from whyidle.model.process import Process
from whyidle.model.readings import Gpu
from whyidle.model.run import Run
from whyidle.model.summary import GpuReadings

# Any loop spends this much on being a loop, and on being measured.
MIN_LOSS_MS = 0.25
# With this share of the step in the model, no other cost can reach its threshold.
MODEL_SHARE = 0.8
# A GPU that the driver calls this busy is not waiting for launches, whatever its lag says.
BUSY_UTIL_PCT = 90
# With this much of the model's time in doubt, "the GPU was kept busy" would be a guess.
DOUBTFUL_SHARE = 0.25
QUICK_STEP_QUANTILE = 0.1


@dataclass(frozen=True, eq=False)
class RankFacts:
    """One rank with enough timed steps to judge, and the node that it ran on."""

    node: Run  # The run as this rank's node saw it.
    stats: StepStats
    steady: SteadyState
    sampled: SampledSteps
    gpus: list[GpuReadings]  # The job's, on this node.
    ranks_on_node: int
    stands_for_all: bool  # What holds for it holds for the other ranks too.
    # Of its input and residual. A pipeline's stage does the rest while it would wait anyway.
    exposed_share: float = 1.0

    @property
    def process(self) -> Process:
        return self.stats.process

    @property
    def window(self) -> Window:
        """Return the start and end of the steady state, on the node's clock."""
        return self.stats.edges_unix_s[1:]

    @cached_property
    def step(self) -> Baseline:
        """Return the mean step, which losses and gains are shares of."""
        rank = None
        if not self.stands_for_all:
            rank = self.process.rank
        return Baseline(
            ms=self.steady.mean_ms,
            total_s=self.steady.mean_ms * len(self.steady.step_ms) / 1000,
            loader_floor_ms=self._loader_floor_ms(),
            min_loss_ms=MIN_LOSS_MS,
            has_a_device=self.process.device is not None,
            rank=rank,
        )

    def _loader_floor_ms(self) -> float:
        waits = self.loader_waits
        if waits is None or not waits.loader.workers:
            return 0.0
        if self.cores is None:
            return waits.step_ms
        cpu_ms = waits.batches_per_step * waits.cost.cpu_ms
        return max(waits.step_ms, cpu_ms / self.cores.per_rank)

    def phase_ms(self, phase: str) -> float:
        """Return the phase's mean time in a step, which is 0 if it was not seen."""
        return self.steady.phases_ms.get(phase, 0.0)

    @cached_property
    def host_input_ms(self) -> float:
        """Return the input in a step, before overlap with the device's work is taken off."""
        table = self.sampled.table
        input_ms = table.mean(table.host_duration_us, table.phase == phases.INPUT) / 1000
        if self.hand_made_batches:
            input_ms += self.hand_made_batches.host_ms
        return input_ms

    @cached_property
    def opening_ms(self) -> float:
        """Return the part of the input that is spent starting a pass over the loader."""
        return opening_ms(self.sampled.table)

    @cached_property
    def quickest_fed_ms(self) -> float:
        """Return the shortest step, less its input."""
        input_us = self.sampled.table.timed_phases_us[:, phases.INPUT]
        return float((self.steady.step_ms - input_us / 1000).min())

    @cached_property
    def quick_model_ms(self) -> float:
        """Return the model's time in its quickest tenth of steps."""
        model_us = self.sampled.table.timed_phases_us[:, phases.IN_THE_MODEL].sum(axis=1)
        return quantiles(model_us / 1000, QUICK_STEP_QUANTILE)[0]

    @cached_property
    def compile_ms(self) -> float:
        table = self.sampled.table
        return float(table.compile_us[table.timed].mean() / 1000)

    @property
    def model_fills_the_step(self) -> bool:
        return self.step.share(self.steady.model_ms) >= MODEL_SHARE

    @cached_property
    def cores(self) -> Cores | None:
        return measure_cores(self.process, self.ranks_on_node, self.node.host, self.window)

    @property
    def core_wait_ms(self) -> float:
        """Return the time in a step for which the training thread is ready, and has no core."""
        if self.cores is None:
            return 0.0
        return self.cores.queue_share * self.step.ms

    @cached_property
    def cards(self) -> list[Gpu]:
        """Return the GPUs that this rank itself used."""
        return readings.gpus_of(self.node, self.process)

    @cached_property
    def gpu_util_pct(self) -> float | None:
        """Return the steady utilization of the card that this rank trains on, if that is known."""
        if not self.cards:
            return None
        own = [gpu for gpu in self.gpus if gpu["uuid"] == self.cards[0].uuid]
        return readings.steady_util_pct(own)

    @property
    def driver_says_busy(self) -> bool:
        return (self.gpu_util_pct or 0) >= BUSY_UTIL_PCT

    @cached_property
    def overlap(self) -> Overlap | None:
        return measure_overlap(self.sampled)

    @property
    def gpu_queue_is_unclear(self) -> bool:
        """Return whether it is in doubt that the host kept the GPU supplied with kernels."""
        if self.overlap is None or self.driver_says_busy:
            return False
        doubtful_ms = self.overlap.starved_ms + self.overlap.unclear_ms
        return doubtful_ms > DOUBTFUL_SHARE * self.steady.model_ms

    @cached_property
    def loader_waits(self) -> LoaderWaits | None:
        return loader_waits_of(self.stats)

    @cached_property
    def hand_made_batches(self) -> HostWork | None:
        return find_hand_made_batches(self.steady, self.sampled)

    @cached_property
    def host_work(self) -> list[HostWork]:
        """Return the host's work outside the model, less any that counts as input."""
        return [work for work in self.sampled.host_work if work is not self.hand_made_batches]

    @property
    def request_wait_ms(self) -> float:
        """Return the part of the residual in which an inference job waits for a request."""
        residual_ms = self.phase_ms("residual")
        if self.hand_made_batches:  # The share is of the residual that still held those.
            residual_ms += self.hand_made_batches.phases_ms.get("residual", 0.0)
        return self.sampled.request_waits.residual_share * residual_ms

    @cached_property
    def sync_costs(self) -> list[SyncCost]:
        """Return what each sync and each blocking copy costs, costliest first."""
        sampled = self.sampled
        return find_sync_costs(sampled.table, sampled.idle, sampled.samples, self.process)

    @cached_property
    def copies(self) -> CopyCost | None:
        return slowest_copies(self.sampled.table, self.process)

    @cached_property
    def recompiles(self) -> Recompiles | None:
        return find_recompiles(self.sampled.table, self.process)

    @cached_property
    def shapes(self) -> Shapes:
        return find_shapes(self.sampled.table, self.process)

    @cached_property
    def uses_autocast(self) -> bool:
        is_sampled = self.sampled.samples.where(classify.uses_autocast).any()
        return self.process.settings.autocast or bool(is_sampled)

    @cached_property
    def sharding(self) -> Framework | None:
        return sharding_of(self.process)

    @property
    def has_mixed_precision(self) -> bool:
        """Return whether forward runs in 16 bits, whatever the weights are stored in."""
        return self.uses_autocast or bool(self.sharding and self.sharding.has_low_precision)

    def hottest_in(self, phase: int) -> Hotspot | None:
        """Return the function that takes most of the host's working time in this phase."""
        samples = self.sampled.samples
        return hottest(samples.weights((samples.phase == phase) & samples.working))


def loader_waits_of(stats: StepStats) -> LoaderWaits | None:
    """Return the waits for the slowest DataLoader, if its inside was recorded."""
    sampled = stats.sampled
    if sampled is None or stats.steady is None:
        return None
    return measure_loader_waits(sampled.table, sampled.samples, stats.process, stats.steady.loader)
