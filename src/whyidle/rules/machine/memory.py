"""MEMORY_CREEP and MEMORY_PRESSURE: memory that keeps growing, or is nearly gone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.creep import Creep, find_creep
from whyidle.analysis.machine.leaks import Holder, find_holder
from whyidle.analysis.model.memory import measure_memory, ram_bytes
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import Window, growth_of, last_of, max_of
from whyidle.model.claims import Claim, Fix
from whyidle.model.kinds import MEMORY_CREEP, MEMORY_PRESSURE
from whyidle.model.process import Process, Worker
from whyidle.model.readings import Series
from whyidle.model.summary import Severity
from whyidle.rules.earlier import Earlier
from whyidle.rules.frameworks.precision import use_low_precision
from whyidle.rules.frameworks.settings import ways_to_shard_more
from whyidle.rules.input.loader_terms import option_name
from whyidle.rules.machine.leak_wording import how_to_free, what_is_kept
from whyidle.units import count, duration, size

MIB = 1 << 20
# Allocators grow by this much as they settle.
MIN_GROWTH_BYTES = {"device": 16 * MIB, "host": 48 * MIB, "workers": 32 * MIB}
# Measured: as its heap fragments, a healthy job grows by up to twice what it swings by.
MIN_SWINGS = 4
# glibc gives back the top of its heap once this much is free. A larger swing is the job's own.
MAX_SWING_BYTES = 64 * MIB
# Measured: a trainer's heap can also settle without a swing, as by 300 MiB over 60 steps. It then
# grows unevenly, which a leak in every step does not.
MIN_RISING_SHARE = 0.9
SETTLING_S = 60
MAX_SETTLING_BYTES = 1024 * MIB
# A leak's severity goes by the time until memory runs out.
CRITICAL_WITHIN_S = 3600
WARNING_WITHIN_S = 24 * 3600
FULL_SHARE = 0.95
# One retry can come of a single large allocation, as in validation.
MIN_ALLOCATOR_RETRIES = 2

_WHAT_GROWS = {
    "device": "GPU memory",
    "host": "the trainer's memory",
    "workers": "each worker's memory",
}


class _Leak(NamedTuple):
    """Memory that grows by enough to report, and what keeps it, if that was found."""

    cause: str
    creep: Creep
    holder: Holder | None


def memory_creep(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise MEMORY_CREEP when the device's, the trainer's or the workers' memory grows steadily."""
    rank = facts.rank
    if rank is None:
        return
    on_device = _find_leak("device", rank.process, "device_bytes", rank.window)
    if on_device:
        yield _creep_claim(on_device, _free_device_bytes(rank, on_device.creep), 1)
    free_bytes = min((limit - used for used, limit in ram_bytes(rank)), default=None)
    on_host = _find_leak("host", rank.process, "memory_bytes", rank.window)
    if on_host:
        yield _creep_claim(on_host, free_bytes, rank.ranks_on_node)
    in_workers = _leak_in_workers(rank)
    if in_workers:
        leak, worker_count = in_workers
        yield _creep_claim(leak, free_bytes, worker_count * rank.ranks_on_node)


def _find_leak(cause: str, process: Process | Worker, column: str, window: Window) -> _Leak | None:
    creep = find_creep(process.usage, column, window)
    if creep is None or creep.grown_bytes < MIN_GROWTH_BYTES[cause] or creep.bytes_per_s <= 0:
        return None
    holder = find_holder(process.notes, column, creep)
    swing_bytes = min(creep.swing_bytes, MAX_SWING_BYTES)
    may_be_the_allocator = cause != "device" and creep.grown_bytes < MIN_SWINGS * swing_bytes
    if cause == "host" and holder is None and _may_be_settling(creep):
        return None
    if may_be_the_allocator and not _is_sure(holder, creep, cause):
        return None
    return _Leak(cause, creep, holder)


def _may_be_settling(creep: Creep) -> bool:
    is_early = creep.span_s < SETTLING_S and creep.grown_bytes < MAX_SETTLING_BYTES
    return is_early and creep.rising_share < MIN_RISING_SHARE


def _is_sure(holder: Holder | None, creep: Creep, cause: str) -> bool:
    """Return whether an object was seen to grow by enough to be a leak on its own."""
    if holder is None:
        return False
    if holder.has_graph or holder.is_copied:
        return True
    return holder.gained_bytes * creep.span_s >= MIN_GROWTH_BYTES[cause] * holder.over_s


def _free_device_bytes(rank: RankFacts, creep: Creep) -> float | None:
    process = rank.process
    if process.device_total_bytes is None or process.usage is None:
        return None
    peak_bytes = last_of(process.usage, "device_peak_bytes") or 0
    return process.device_total_bytes - max(peak_bytes, creep.last_bytes)


def _leak_in_workers(rank: RankFacts) -> tuple[_Leak, int] | None:
    """Return the largest leak in a loader's workers, and how many workers that loader has."""
    process = rank.process
    # A persistent worker serves many passes.
    workers = {
        id(worker): (worker, process.loaders[key].workers)
        for key in process.workers.keys() & process.loaders.keys()
        for worker in process.workers[key]
        if worker
    }
    # Workers that are started afresh for each of many passes give their memory back.
    half_the_run_s = rank.steady.step_ms.sum() / 1000 / 2
    lasting = []
    for worker, worker_count in workers.values():
        for column in ("memory_bytes", "private_bytes"):
            leak = _find_leak("workers", worker, column, rank.window)
            if leak and leak.creep.span_s >= half_the_run_s:
                lasting.append((leak, worker_count))
    explained = [pair for pair in lasting if pair[0].holder]
    return max(explained or lasting, key=lambda pair: pair[0].creep.grown_bytes, default=None)


def _creep_claim(leak: _Leak, free_bytes: float | None, leaking_processes: int) -> Claim:
    cause, creep, holder = leak
    evidence = f"Memory grew by {size(creep.grown_bytes)}, to {size(creep.last_bytes)}."
    urgency: Severity = "warning"
    if holder and holder.is_copied and holder.gained_bytes * leaking_processes < (free_bytes or 0):
        evidence += " It stops once each worker has a whole copy."
    elif free_bytes is not None:
        left_s = max(free_bytes, 0) / (creep.bytes_per_s * leaking_processes)
        evidence += f" At this rate, memory runs out in {duration(left_s)}."
        if left_s < CRITICAL_WITHIN_S:
            urgency = "critical"
        elif left_s >= WARNING_WITHIN_S:
            urgency = "info"
    where = None
    if holder:
        where = holder.where
        evidence = f"{what_is_kept(holder)} {evidence}"
    headline = f"{_WHAT_GROWS[cause]} grows by {size(creep.bytes_per_s * 60)} a minute."
    fixes = (Fix(how_to_free(holder, cause)),)
    return Claim(MEMORY_CREEP, headline, evidence, fixes, cause, where, urgency=urgency)


def memory_pressure(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise MEMORY_PRESSURE when the device's or the host's memory is 95% full."""
    rank = facts.rank
    if rank is None:
        return
    if rank.process.usage and not earlier.has(MEMORY_PRESSURE, "device"):
        yield from _full_device(rank, rank.process.usage)
    if earlier.has(MEMORY_PRESSURE, "host"):  # It has run out.
        return
    for used_bytes, limit_bytes in ram_bytes(rank):
        if used_bytes >= FULL_SHARE * limit_bytes:
            prefetch = option_name(rank, "prefetch_factor")
            yield Claim(
                MEMORY_PRESSURE,
                "the host's memory is nearly full.",
                f"{size(used_bytes)} of {size(limit_bytes)} was in use.",
                (Fix(f"Use fewer workers, a lower {prefetch} or a smaller cache."),),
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
    memory = measure_memory(rank)
    if memory and memory.parts["parameters"]:
        parts = memory.parts
        sizes = {
            "parameters": parts["parameters"],
            "gradients": parts["gradients"],
            "optimizer state": parts["optimizer"],
            "activations": parts["activations"],
        }
        named = (f"{name} {size(part_bytes)}" for name, part_bytes in sizes.items() if part_bytes)
        sentences.append(f"A step holds: {', '.join(named)}.")
    levers = "a smaller batch, mixed precision or activation checkpointing"
    if rank.has_mixed_precision or rank.sharding:
        levers = "a smaller batch or activation checkpointing"
    fixes = [Fix(f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use {levers}.")]
    if rank.sharding:
        ways = list(ways_to_shard_more(rank.sharding, rank.process.world_size or 1, True))
        if not rank.has_mixed_precision:
            ways.insert(0, use_low_precision(rank.sharding, rank.process))
        if ways:
            fixes.append(Fix(f"Or {', or '.join(ways)}."))
    yield Claim(
        MEMORY_PRESSURE,
        "GPU memory is nearly full.",
        " ".join(sentences),
        tuple(fixes),
        cause="device",
        urgency=urgency,
        limit="gpu_memory",
    )
