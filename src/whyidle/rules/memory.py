"""Memory that keeps growing, or is nearly gone."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.arrays import growth_of, last_of, max_of
from whyidle.analysis.steps.trends import Creep, find_creep
from whyidle.model.summary import Finding, Severity
from whyidle.rules.finding import Evidence, finding
from whyidle.units import count, duration, size

MIB = 1 << 20
# Allocators grow by this much as they settle.
SMALLEST_GROWTH_BYTES = {"device": 16 * MIB, "host": 48 * MIB, "workers": 32 * MIB}
CRITICAL_S, WARNING_S = 3600, 24 * 3600  # Until memory runs out.
FULL_SHARE = 0.95
FEWEST_RETRIES = 2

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


def memory_creep(seen: Evidence) -> Iterator[Finding]:
    process, loading = seen.stats.process, seen.causes.loading
    on_device = find_creep(process.usage, "device_bytes", seen.window)
    if on_device:
        total = process.device_total_bytes
        peak = (process.usage and last_of(process.usage, "device_peak_bytes")) or 0
        free = None if total is None else total - max(peak, on_device.last_bytes)
        yield from _creeping("device", on_device, free, 1)
    ranks = seen.cores.ranks if seen.cores else 1
    if on_host := find_creep(process.usage, "memory_bytes", seen.window):
        yield from _creeping("host", on_host, _free_ram_bytes(seen), ranks)
    if loading:
        # Workers that are started afresh for each of many passes give their memory back.
        half_s = seen.steady.step_ms.sum() / 2000
        creeps = (
            find_creep(worker.usage, column, seen.window)
            for worker in loading.workers
            for column in ("memory_bytes", "private_bytes")
        )
        lasting = (creep for creep in creeps if creep and creep.span_s >= half_s)
        if in_workers := max(lasting, key=lambda creep: creep.grown_bytes, default=None):
            leaks = loading.loader.workers * ranks
            yield from _creeping("workers", in_workers, _free_ram_bytes(seen), leaks)


def _ram_bytes(seen: Evidence) -> list[tuple[float, float]]:
    """What is used, and the limit: of the machine, and of the job's cgroup."""
    pairs = (
        (seen.run.host, "ram_used_bytes", "ram_total_bytes"),
        (seen.stats.process.usage, "group_bytes", "group_limit_bytes"),
    )
    found = (
        (max_of(series, used), last_of(series, limit)) for series, used, limit in pairs if series
    )
    return [(used, limit) for used, limit in found if used and limit]


def _free_ram_bytes(seen: Evidence) -> float | None:
    return min((limit - used for used, limit in _ram_bytes(seen)), default=None)


def _creeping(cause: str, creep: Creep, free_bytes: float | None, leaks: int) -> Iterator[Finding]:
    if creep.grown_bytes < SMALLEST_GROWTH_BYTES[cause] or creep.bytes_per_s <= 0:
        return
    what, fix = _CREEP_WORDS[cause]
    evidence = f"It grew by {size(creep.grown_bytes)}, to {size(creep.last_bytes)}."
    left_s = None if free_bytes is None else max(free_bytes, 0) / (creep.bytes_per_s * leaks)
    if left_s is not None:
        evidence += f" At this rate, memory runs out in {duration(left_s)}."
    yield finding(
        "MEMORY_CREEP",
        _urgency(left_s),
        headline=f"{what} grows by {size(creep.bytes_per_s * 60)} a minute.",
        evidence=evidence,
        fix=fix,
        cause=cause,
    )


def _urgency(left_s: float | None) -> Severity:
    if left_s is None:
        return "warning"
    return "critical" if left_s < CRITICAL_S else "warning" if left_s < WARNING_S else "info"


def memory_pressure(seen: Evidence) -> Iterator[Finding]:
    process = seen.stats.process
    if vitals := process.usage:
        retries = int((growth_of(vitals, "allocator_retries", seen.window) or (0, 0))[0])
        peak, total = max_of(vitals, "device_peak_bytes"), process.device_total_bytes
        usage = f"Tensors peaked at {size(peak)} of {size(total)}." if peak and total else ""
        if retries >= FEWEST_RETRIES:
            usage += f" The allocator emptied its cache and tried again {count(retries, 'time')}."
        if retries >= FEWEST_RETRIES or (peak and total and peak >= FULL_SHARE * total):
            yield finding(
                "MEMORY_PRESSURE",
                "warning" if retries >= FEWEST_RETRIES else "info",
                headline="GPU memory is nearly full.",
                evidence=usage.strip(),
                fix="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use a smaller "
                "batch, mixed precision or activation checkpointing.",
                cause="device",
            )
    for used, limit in _ram_bytes(seen):
        if used >= FULL_SHARE * limit:
            yield finding(
                "MEMORY_PRESSURE",
                "warning",
                headline="the host's memory is nearly full.",
                evidence=f"{size(used)} of {size(limit)} was in use.",
                fix="Use fewer workers, a lower prefetch_factor or a smaller cache.",
                cause="host",
            )
            return
