"""How many loader workers would keep up, given the cores."""

from __future__ import annotations

import math
from dataclasses import dataclass

from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.rules.finding import Evidence
from whyidle.rules.forecast import cold_start_ms

HEADROOM = 1.15
# Workers that spend this share of their time waiting for a core have none to spare.
CROWDED_SHARE = 0.25
# More workers are advised only if they would cut the step by this much.
WORTHWHILE_SHARE = 0.15
MOST_WORKERS = 64
# Even a batch of two small tensors takes about this long to come from a worker.
USUAL_HANDOFF_MS = 2
# Workers that are busy for less of the step than this keep up on average.
BUSY_SHARE = 0.6


@dataclass(frozen=True)
class Plan:
    workers: int | None  # None where more would not help.
    step_ms: float  # With them.
    keeps_up: bool


def fed_step(seen: Evidence, loading: LoaderWaits) -> float:
    """The step in milliseconds, were batches always ready and the trainer's core its own."""
    steady = seen.steady
    step_ms = steady.mean_ms - loading.waits_ms["making"] - loading.passing_handoff_ms
    slowed_ms = cold_start_ms(seen, loading.waits_ms["making"])
    loads_on_other_cores = loading.loader.workers and loading.cost.is_mostly_cpu
    if loads_on_other_cores and seen.cores and not seen.causes.overlap:
        # Each thread of torch's pool waits like the training thread, and holds all the others up.
        threads = min(seen.cores.threads or 1, seen.cores.per_rank)
        waits_ms = seen.cores.queue_share * steady.mean_ms * max(threads, 1)
        slowed_ms = max(slowed_ms, min(waits_ms, step_ms - steady.quickest_fed_ms))
    return max(step_ms - slowed_ms, 0.01 * steady.mean_ms)


def plan_workers(seen: Evidence, loading: LoaderWaits) -> Plan:
    fed_step_ms = fed_step(seen, loading)
    step_ms, cost, has = seen.steady.mean_ms, loading.cost, loading.loader.workers
    work_ms, cpu_ms = (loading.batches_per_step * ms for ms in (cost.ms, cost.cpu_ms))
    if not has and not seen.causes.overlap:  # A device's queue would hide it.
        fed_step_ms += USUAL_HANDOFF_MS * loading.batches_per_step
    pace_ms = fed_step_ms
    if seen.cores is not None:
        # On a device the trainer mostly waits, but it still needs a core to launch kernels from.
        trainer_cores = 1 if seen.stats.process.device else seen.cores.threads or 1
        trainer_ms = fed_step_ms * min(trainer_cores, seen.cores.per_rank)
        pace_ms = max(pace_ms, (cpu_ms + trainer_ms) / seen.cores.per_rank)
    workers = min(math.ceil(HEADROOM * work_ms / pace_ms), MOST_WORKERS)
    if seen.cores is not None and cost.is_mostly_cpu:
        workers = min(workers, max(math.floor(seen.cores.per_rank), 1))
    new_step_ms = max(pace_ms, work_ms / max(workers, 1))
    crowded = cost.is_mostly_cpu and cost.queue_ms > CROWDED_SHARE * cost.ms
    if workers <= has or crowded or new_step_ms > (1 - WORTHWHILE_SHARE) * step_ms:
        return Plan(None, step_ms, keeps_up=False)
    return Plan(workers, new_step_ms, keeps_up=new_step_ms <= HEADROOM * fed_step_ms)


def keep_up_on_average(seen: Evidence, loading: LoaderWaits) -> bool:
    busy_ms = loading.step_ms * (1 + loading.cost.queue_ms / max(loading.cost.ms, 1e-6))
    return bool(loading.loader.workers) and seen.share(busy_ms) < BUSY_SHARE


def limiting_hardware(seen: Evidence) -> str | None:
    """Of a job that waits for its loader, once more workers would not help."""
    loading = seen.causes.loading
    if seen.earlier("HOST_PRESSURE"):
        return "storage" if any(f["cause"] == "io_wait" for f in seen.found) else None
    if loading is None or keep_up_on_average(seen, loading):
        return None
    if max(loading.waits_ms.values()) > loading.waits_ms["making"]:
        return None
    if plan_workers(seen, loading).workers:
        return None
    return "cores" if loading.cost.is_mostly_cpu else "storage"


def threads_to_leave_room(seen: Evidence, loading: LoaderWaits, workers: int) -> int | None:
    """A model on the CPU crawls when workers take cores from its pool."""
    cores = seen.cores
    if cores is None or seen.stats.process.device or not loading.cost.is_mostly_cpu:
        return None
    room = max(int(cores.per_rank) - workers, 1)
    return room if room < (cores.threads or 1) else None
