"""Works out how many loader workers would keep up, given the cores. `tune` tries the same fixes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.rank_facts import RankFacts
from whyidle.changes import Changes
from whyidle.model.claims import Fix, Gain
from whyidle.rules.forecast import cold_start_ms
from whyidle.rules.input import worker_forecast, worker_limit
from whyidle.rules.input.loader_terms import loader_call
from whyidle.rules.input.worker_forecast import Demand

# Workers get this much more capacity than the mean batch needs, since batches vary.
HEADROOM = 1.15
# Workers that spend this share of their time waiting for a core have none to spare.
CROWDED_SHARE = 0.25
# More workers are advised only if they would cut the step by this much.
MIN_GAIN_SHARE = 0.15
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
        slowed_ms = max(slowed_ms, min(queue_ms, step_ms - rank.quickest_fed_ms))
    return max(step_ms - slowed_ms, 0.01 * rank.step.ms)


def demand_of(rank: RankFacts, waits: LoaderWaits) -> Demand:
    loader = waits.loader
    new_handoff_ms = saved_startup_ms = 0.0
    if not loader.workers:
        new_handoff_ms = worker_forecast.new_handoff_ms(rank, waits.batches_per_step)
    elif not loader.persistent:
        saved_startup_ms = waits.waits_ms["worker_startup"]
    batches_per_pass = math.inf
    if waits.passes_per_step:
        batches_per_pass = max(round(waits.batches_per_pass), 1)
    fed_ms = fed_step_ms(rank, waits)
    return Demand(
        work_ms=waits.batches_per_step * waits.cost.ms,
        cpu_ms=waits.batches_per_step * waits.cost.cpu_ms,
        fed_ms=fed_ms,
        new_handoff_ms=new_handoff_ms,
        saved_startup_ms=min(saved_startup_ms, 0.99 * fed_ms),
        batches_per_pass=batches_per_pass,
    )


def plan_workers(rank: RankFacts, waits: LoaderWaits) -> WorkerPlan:
    if is_crowded(waits) or has_idle_workers(waits):
        return WorkerPlan(None, rank.step.ms, keeps_up=False)
    return plan_for(rank, demand_of(rank, waits), waits.loader.workers)


def plan_for(rank: RankFacts, demand: Demand, present_workers: int) -> WorkerPlan:
    """Return as many workers as keep up and fit the machine, if they gain enough."""
    pace_ms = max(worker_forecast.quickest_step_ms(rank, demand), 1e-6)
    needed = math.ceil(min(HEADROOM * demand.work_ms / pace_ms, demand.batches_per_pass))
    workers = min(needed, worker_limit.most_workers(rank, demand.is_mostly_cpu))
    if workers > present_workers:
        gain = gain_of(rank, demand, workers)
        if rank.step.share(gain.ms - demand.saved_startup_ms) >= MIN_GAIN_SHARE:
            step_ms = rank.step.ms - gain.ms
            keeps_up = step_ms <= HEADROOM * (demand.fed_ms + demand.new_handoff_ms)
            return WorkerPlan(workers, step_ms, keeps_up)
    return WorkerPlan(None, rank.step.ms, keeps_up=False)


def gain_of(rank: RankFacts, demand: Demand, workers: int) -> Gain:
    """Return what this many workers gain, with the threads that are advised beside them."""
    threads = worker_forecast.threads_that_leave_room(rank, demand, workers)
    return worker_forecast.gain_with(rank, demand, workers, threads)


def most_useful_workers(rank: RankFacts, waits: LoaderWaits) -> int:
    return worker_limit.most_workers(rank, waits.cost.is_mostly_cpu)


def is_crowded(waits: LoaderWaits) -> bool:
    return waits.cost.is_mostly_cpu and waits.cost.queue_ms > CROWDED_SHARE * waits.cost.ms


def has_idle_workers(waits: LoaderWaits) -> bool:
    """Return whether a stream keeps clearly fewer workers busy than even shards would."""
    use = waits.worker_use
    return use is not None and use.busy < (1 - MIN_GAIN_SHARE) * use.busy_if_even


def keep_up_on_average(rank: RankFacts, waits: LoaderWaits) -> bool:
    busy_ms = waits.step_ms * (1 + waits.cost.queue_ms / max(waits.cost.ms, 1e-6))
    return bool(waits.loader.workers) and rank.step.share(busy_ms) < BUSY_SHARE


def more_workers(rank: RankFacts, waits: LoaderWaits, workers: int) -> Fix:
    loader = waits.loader
    demand = demand_of(rank, waits)
    changes: Changes = {"num_workers": workers, "persistent_workers": True}
    text = loader_call(rank, changes)
    if loader.iterable and workers > 1 >= loader.workers:
        text += ", with the data set split by get_worker_info()"
    elif loader.iterable and workers > 1:
        text += f", with {workers} shards or more"
    threads = worker_forecast.threads_that_leave_room(rank, demand, workers)
    if threads:
        text += f", and OMP_NUM_THREADS={threads}"
        changes["threads"] = threads
    return Fix(text, changes, gain_of(rank, demand, workers))
