"""MEMORY_CREEP and MEMORY_PRESSURE: memory that keeps growing, or is nearly gone."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.arrays import growth_of, last_of, max_of
from whyidle.analysis.facts import Facts
from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps.trends import Creep, find_creep
from whyidle.model.claims import Claim, Fix
from whyidle.model.kinds import MEMORY_CREEP, MEMORY_PRESSURE
from whyidle.model.run import Series
from whyidle.model.summary import Severity
from whyidle.rules.earlier import Earlier
from whyidle.units import count, duration, size

MIB = 1 << 20
# Allocators grow by this much as they settle.
MIN_GROWTH_BYTES = {"device": 16 * MIB, "host": 48 * MIB, "workers": 32 * MIB}
# A leak's severity goes by the time until memory runs out.
CRITICAL_WITHIN_S = 3600
WARNING_WITHIN_S = 24 * 3600
FULL_SHARE = 0.95
# One retry can come of a single large allocation, as in validation.
MIN_ALLOCATOR_RETRIES = 2

# What grows, and the fix.
_CREEP_WORDS = {
    "device": (
        "GPU memory",
        "Look for tensors kept from step to step, such as `total += loss` or a list of outputs. "
        "Keep .detach().cpu() copies, or running sums.",
    ),
    "host": (
        "the trainer's memory",
        "Look for lists and caches that grow each step. A loss or output that is kept without "
        ".detach() keeps its whole graph.",
    ),
    "workers": (
        "each worker's memory",
        "Bound any cache in the data set. Keep its index in arrays: forked workers copy a list of "
        "Python objects page by page as they read it.",
    ),
}


def memory_creep(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise MEMORY_CREEP when the device's, the trainer's or the workers' memory grows steadily."""
    rank = facts.rank
    if rank is None:
        return
    usage = rank.process.usage
    on_device = find_creep(usage, "device_bytes", rank.window)
    if on_device:
        yield from _creep_claim("device", on_device, _free_device_bytes(rank, on_device), 1)
    free_bytes = min((limit - used for used, limit in _ram_bytes(rank)), default=None)
    on_host = find_creep(usage, "memory_bytes", rank.window)
    if on_host:
        yield from _creep_claim("host", on_host, free_bytes, rank.ranks_on_node)
    waits = rank.loader_waits
    in_workers = waits and _creep_in_workers(rank, waits)
    if waits and in_workers:
        workers = waits.loader.workers * rank.ranks_on_node
        yield from _creep_claim("workers", in_workers, free_bytes, workers)


def _free_device_bytes(rank: RankFacts, creep: Creep) -> float | None:
    process = rank.process
    if process.device_total_bytes is None or process.usage is None:
        return None
    peak_bytes = last_of(process.usage, "device_peak_bytes") or 0
    return process.device_total_bytes - max(peak_bytes, creep.last_bytes)


def _creep_in_workers(rank: RankFacts, waits: LoaderWaits) -> Creep | None:
    # Workers that are started afresh for each of many passes give their memory back.
    half_the_run_s = rank.steady.step_ms.sum() / 1000 / 2
    creeps = (
        find_creep(worker.usage, column, rank.window)
        for worker in waits.workers
        for column in ("memory_bytes", "private_bytes")
    )
    lasting = (creep for creep in creeps if creep and creep.span_s >= half_the_run_s)
    return max(lasting, key=lambda creep: creep.grown_bytes, default=None)


def _ram_bytes(rank: RankFacts) -> Iterator[tuple[float, float]]:
    """Yield what is used and the limit: of the machine, and of the job's cgroup."""
    limits = (
        (rank.node.host, "ram_used_bytes", "ram_total_bytes"),
        (rank.process.usage, "group_bytes", "group_limit_bytes"),
    )
    for series, used_column, limit_column in limits:
        used_bytes = series and max_of(series, used_column)
        limit_bytes = series and last_of(series, limit_column)
        if used_bytes and limit_bytes:
            yield used_bytes, limit_bytes


def _creep_claim(
    cause: str, creep: Creep, free_bytes: float | None, leaking_processes: int
) -> Iterator[Claim]:
    if creep.grown_bytes < MIN_GROWTH_BYTES[cause] or creep.bytes_per_s <= 0:
        return
    what, fix = _CREEP_WORDS[cause]
    evidence = f"It grew by {size(creep.grown_bytes)}, to {size(creep.last_bytes)}."
    urgency: Severity = "warning"
    if free_bytes is not None:
        left_s = max(free_bytes, 0) / (creep.bytes_per_s * leaking_processes)
        evidence += f" At this rate, memory runs out in {duration(left_s)}."
        if left_s < CRITICAL_WITHIN_S:
            urgency = "critical"
        elif left_s >= WARNING_WITHIN_S:
            urgency = "info"
    headline = f"{what} grows by {size(creep.bytes_per_s * 60)} a minute."
    yield Claim(MEMORY_CREEP, headline, evidence, (Fix(fix),), cause=cause, urgency=urgency)


def memory_pressure(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise MEMORY_PRESSURE when the device's or the host's memory is 95% full."""
    rank = facts.rank
    if rank is None:
        return
    if rank.process.usage:
        yield from _full_device(rank, rank.process.usage)
    for used_bytes, limit_bytes in _ram_bytes(rank):
        if used_bytes >= FULL_SHARE * limit_bytes:
            yield Claim(
                MEMORY_PRESSURE,
                "the host's memory is nearly full.",
                f"{size(used_bytes)} of {size(limit_bytes)} was in use.",
                (Fix("Use fewer workers, a lower prefetch_factor or a smaller cache."),),
                cause="host",
            )
            return


def _full_device(rank: RankFacts, usage: Series) -> Iterator[Claim]:
    retries, _ = growth_of(usage, "allocator_retries", rank.window) or (0, 0)
    peak_bytes = max_of(usage, "device_peak_bytes")
    total_bytes = rank.process.device_total_bytes
    sentences = []
    is_full = False
    if peak_bytes and total_bytes:
        sentences.append(f"Tensors peaked at {size(peak_bytes)} of {size(total_bytes)}.")
        is_full = peak_bytes >= FULL_SHARE * total_bytes
    urgency: Severity = "info"
    if retries >= MIN_ALLOCATOR_RETRIES:
        times = count(int(retries), "time")
        sentences.append(f"The allocator emptied its cache and tried again {times}.")
        urgency = "warning"
    elif not is_full:
        return
    fix = Fix(
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use a smaller batch, mixed "
        "precision or activation checkpointing."
    )
    yield Claim(
        MEMORY_PRESSURE,
        "GPU memory is nearly full.",
        " ".join(sentences),
        (fix,),
        cause="device",
        urgency=urgency,
        limit="gpu_memory",
    )
