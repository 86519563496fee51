"""Forecasts the step that some number of workers would give, on the cores that a rank has."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.claims import Gain

# Even a batch of two small tensors takes about this long to come from a worker.
USUAL_HANDOFF_MS = 2
# Policies: the ends of the range, as ratios to the step that is forecast. Batches vary, and
# workers slow each other and the trainer.
BEST_STEP_RATIO = 0.9
WORST_STEP_RATIO = 1.35
# A model on the CPU is taken to spend this share of its time in work that its threads divide.
PARALLEL_SHARE = 0.6


@dataclass(frozen=True)
class Demand:
    """What a step asks of the loader, and what the trainer needs for itself. All are per step."""

    work_ms: float  # To make its batches.
    cpu_ms: float  # The part of that which needs a core.
    fed_ms: float  # The step, were batches always ready.
    new_handoff_ms: float = 0.0  # What receiving them from workers would add to it.
    saved_startup_ms: float = 0.0  # What persistent workers would take off it.
    batches_per_pass: float = math.inf  # Only where passes start in the steady state.

    @property
    def is_mostly_cpu(self) -> bool:
        return self.cpu_ms > self.work_ms / 2

    @property
    def first_batch_ms(self) -> float:
        """Return the wait for each pass's first batch, which no number of workers hides."""
        return self.work_ms / self.batches_per_pass


def new_handoff_ms(rank: RankFacts, batches_per_step: float) -> float:
    """Return what workers add to a step that has none. A device's queue would hide it."""
    if rank.overlap:
        return 0.0
    return USUAL_HANDOFF_MS * batches_per_step


def quickest_step_ms(rank: RankFacts, demand: Demand) -> float:
    """Return the step that any number of workers could give."""
    fed_ms = demand.fed_ms + demand.new_handoff_ms - demand.saved_startup_ms
    return _on_the_cores_ms(rank, demand.cpu_ms, fed_ms, _trainer_cores(rank))


def threads_that_leave_room(rank: RankFacts, demand: Demand, workers: int) -> int | None:
    """Return a smaller pool for a model on the CPU, which crawls when workers take its cores."""
    if rank.cores is None or rank.process.device or not demand.is_mostly_cpu:
        return None
    room = max(int(rank.cores.per_rank) - workers, 1)
    if room < (rank.cores.threads or 1):
        return room
    return None


def gain_with(rank: RankFacts, demand: Demand, workers: int, threads: int | None = None) -> Gain:
    """Return what this many busy workers gain, with torch's pool cut to `threads` if given."""
    fed_ms = demand.fed_ms - demand.saved_startup_ms
    trainer_cores = _trainer_cores(rank)
    likely_slower_ms = most_slower_ms = 0.0
    if threads and threads < trainer_cores:
        most_slower_ms = _most_parallel_ms(rank, demand) * (trainer_cores / threads - 1)
        likely_slower_ms = PARALLEL_SHARE * most_slower_ms
        trainer_cores = threads

    def step_ms(trainer_ms: float) -> float:
        pace_ms = _on_the_cores_ms(rank, demand.cpu_ms, trainer_ms, trainer_cores)
        return max(pace_ms + demand.first_batch_ms, _workers_ms(demand, workers, trainer_ms))

    likely_ms = step_ms(fed_ms + demand.new_handoff_ms + likely_slower_ms)
    worst_ms = WORST_STEP_RATIO * step_ms(fed_ms + demand.new_handoff_ms + most_slower_ms)
    best_ms = BEST_STEP_RATIO * step_ms(fed_ms)
    now_ms = rank.step.ms
    return Gain(now_ms - likely_ms, now_ms - worst_ms, now_ms - best_ms, frees_the_loader=True)


def _workers_ms(demand: Demand, workers: int, trainer_ms: float) -> float:
    """Return the step at the workers' own pace."""
    batches = demand.batches_per_pass
    if math.isinf(batches):
        return demand.work_ms / workers
    turns = math.ceil(batches / workers)
    # The trainer works through the last turn's batches while the workers have nothing to do.
    last_batches = batches - (turns - 1) * workers
    return (turns * demand.work_ms + last_batches * trainer_ms) / batches


def _on_the_cores_ms(
    rank: RankFacts, workers_cpu_ms: float, trainer_ms: float, trainer_cores: float
) -> float:
    if rank.cores is None:
        return trainer_ms
    return max(trainer_ms, (workers_cpu_ms + trainer_ms * trainer_cores) / rank.cores.per_rank)


def _trainer_cores(rank: RankFacts) -> float:
    """Return the cores that the trainer takes. With a device, it needs one to launch from."""
    if rank.cores is None:
        return 1.0
    if rank.process.device:
        return min(1.0, rank.cores.per_rank)
    return min(rank.cores.threads or 1, rank.cores.per_rank)


def _most_parallel_ms(rank: RankFacts, demand: Demand) -> float:
    """Return the most of the model's time that uses torch's pool. Small operators never do."""
    model_ms = min(rank.steady.model_ms, demand.fed_ms)
    if rank.cores is None or rank.cores.job_running is None:
        return model_ms
    cpu_ms = rank.cores.job_running / rank.cores.ranks * rank.step.ms
    pool_ms = max(cpu_ms - demand.cpu_ms - model_ms, 0)
    return min(model_ms, pool_ms / (_trainer_cores(rank) - 1))
