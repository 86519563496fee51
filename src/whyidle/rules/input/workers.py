"""Works out how many loader workers would keep up, given the cores. `tune` tries the same fixes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.rank_facts import RankFacts
from whyidle.changes import Changes
from whyidle.model.claims import Fix
from whyidle.rules.forecast import cold_start_ms
from whyidle.rules.wording import at

# Workers get this much more capacity than the mean batch needs, since batches vary.
HEADROOM = 1.15
# Workers that spend this share of their time waiting for a core have none to spare.
CROWDED_SHARE = 0.25
# More workers are advised only if they would cut the step by this much.
MIN_GAIN_SHARE = 0.15
MAX_WORKERS = 64
# Even a batch of two small tensors takes about this long to come from a worker.
USUAL_HANDOFF_MS = 2
# Workers that are busy for less of the step than this keep up on average.
BUSY_SHARE = 0.6


@dataclass(frozen=True)
class WorkerPlan:
    """The number of workers to advise, and the step that they would give."""

    workers: int | None  # None where more would not help.
    step_ms: float
    keeps_up: bool


def fed_step_ms(rank: RankFacts, waits: LoaderWaits) -> float:
    """Return the step's time, were batches always ready and the trainer's core its own."""
    making_ms = waits.waits_ms["making"]
    step_ms = rank.step.ms - making_ms - waits.passing_handoff_ms
    slowed_ms = cold_start_ms(rank, making_ms)
    workers_take_cores = waits.loader.workers and waits.cost.is_mostly_cpu
    if workers_take_cores and rank.cores and not rank.overlap:
        # Each thread of torch's pool waits like the training thread, and holds all the others up.
        threads = min(rank.cores.threads or 1, rank.cores.per_rank)
        queue_ms = rank.cores.queue_share * rank.step.ms * max(threads, 1)
        slowed_ms = max(slowed_ms, min(queue_ms, step_ms - rank.steady.quickest_fed_ms))
    return max(step_ms - slowed_ms, 0.01 * rank.step.ms)


def plan_workers(rank: RankFacts, waits: LoaderWaits) -> WorkerPlan:
    cost = waits.cost
    cores = rank.cores
    fed_ms = fed_step_ms(rank, waits)
    if not waits.loader.workers and not rank.overlap:  # A device's queue would hide the hand-off.
        fed_ms += USUAL_HANDOFF_MS * waits.batches_per_step

    pace_ms = fed_ms
    if cores is not None:
        trainer_cores = cores.threads or 1
        if rank.process.device:  # It mostly waits, but needs a core to launch kernels from.
            trainer_cores = 1
        trainer_ms = fed_ms * min(trainer_cores, cores.per_rank)
        cpu_ms = waits.batches_per_step * cost.cpu_ms
        pace_ms = max(pace_ms, (cpu_ms + trainer_ms) / cores.per_rank)

    work_ms = waits.batches_per_step * cost.ms
    workers = min(math.ceil(HEADROOM * work_ms / pace_ms), most_useful_workers(rank, waits))
    new_step_ms = max(pace_ms, work_ms / max(workers, 1))
    is_crowded = cost.is_mostly_cpu and cost.queue_ms > CROWDED_SHARE * cost.ms
    gains_little = new_step_ms > (1 - MIN_GAIN_SHARE) * rank.step.ms
    if workers <= waits.loader.workers or is_crowded or gains_little:
        return WorkerPlan(None, rank.step.ms, keeps_up=False)
    return WorkerPlan(workers, new_step_ms, keeps_up=new_step_ms <= HEADROOM * fed_ms)


def most_useful_workers(rank: RankFacts, waits: LoaderWaits) -> int:
    if rank.cores is not None and waits.cost.is_mostly_cpu:
        return min(max(math.floor(rank.cores.per_rank), 1), MAX_WORKERS)
    return MAX_WORKERS


def keep_up_on_average(rank: RankFacts, waits: LoaderWaits) -> bool:
    busy_ms = waits.step_ms * (1 + waits.cost.queue_ms / max(waits.cost.ms, 1e-6))
    return bool(waits.loader.workers) and rank.step.share(busy_ms) < BUSY_SHARE


def more_workers(rank: RankFacts, waits: LoaderWaits, workers: int) -> Fix:
    loader = waits.loader
    text = f"DataLoader(num_workers={workers}, persistent_workers=True){at(loader.line)}"
    changes: Changes = {"num_workers": workers, "persistent_workers": True}
    if loader.iterable and workers > 1 >= loader.workers:
        text += ", with the data set split by get_worker_info()"
    threads = _threads_that_leave_room(rank, waits, workers)
    if threads:
        text += f", and OMP_NUM_THREADS={threads}"
        changes["threads"] = threads
    return Fix(text, changes)


def _threads_that_leave_room(rank: RankFacts, waits: LoaderWaits, workers: int) -> int | None:
    """Return a smaller pool for a model on the CPU, which crawls when workers take its cores."""
    if rank.cores is None or rank.process.device or not waits.cost.is_mostly_cpu:
        return None
    room = max(int(rank.cores.per_rank) - workers, 1)
    if room < (rank.cores.threads or 1):
        return room
    return None
