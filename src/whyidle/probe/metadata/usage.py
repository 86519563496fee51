"""Notes memory, CPU time and limits now and then, from the thread that they concern."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from whyidle.probe.device_clock import backend, captures, device_clock, has_events
from whyidle.probe.guard import Guard
from whyidle.probe.leaks.search import leak_search
from whyidle.probe.metadata import procfs
from whyidle.probe.recorder import recorder

# The period is the time so far divided by PERIODS_SO_FAR, within these limits.
MIN_PERIOD_S = 0.1
MAX_PERIOD_S = 30
PERIODS_SO_FAR = 100
# However slow a reading is, it takes at most this share of the thread's time.
MAX_TIME_SHARE = 0.004
# A reading that is given a larger share keeps it for this many, which can show a leak. A policy.
EARLY_READINGS = 16

_thread_time = time.thread_time


class Periodic:
    """A reading that is noted ever less often as the job goes on.

    `slower` multiplies its period, `delay_s` postpones the first reading, and `time_shares` are
    the most that it takes of the thread's time: in the early readings, and after them.
    """

    def __init__(
        self,
        name: str,
        read: Callable[[], dict[str, Any]],
        slower: int = 1,
        delay_s: float = 0,
        time_shares: tuple[float, float] = (MAX_TIME_SHARE, MAX_TIME_SHARE),
    ) -> None:
        self._guard = Guard(name)
        self._read = read
        self._slower = slower
        self._delay_s = delay_s
        self._time_shares = time_shares
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._first_ns: int | None = None
        self._due_ns = 0
        self._count = 0

    def read_if_due(self, now_ns: int) -> int:
        """Take the reading if it is due, and return when the next one is, in nanoseconds."""
        if self._first_ns is None:
            self._first_ns = now_ns
            self._due_ns = now_ns + int(self._delay_s * 1e9)
        if now_ns >= self._due_ns and not captures:
            self._guard.run(self._note, now_ns, (now_ns - self._first_ns) / 1e9)
        if self._guard.failed:
            return now_ns + MAX_PERIOD_S * 10**9
        return self._due_ns

    def _note(self, now_ns: int, so_far_s: float) -> None:
        began_s = _thread_time()
        fields = {name: value for name, value in self._read().items() if value is not None}
        if fields:
            # Journals store usage readings under this name.
            recorder.note_a_reading("vitals", at_us=now_ns // 1000, **fields)
        period_s = max(so_far_s / PERIODS_SO_FAR, MIN_PERIOD_S) * self._slower
        self._count += 1
        affordable_s = (_thread_time() - began_s) / self._time_shares[self._count >= EARLY_READINGS]
        self._due_ns = now_ns + int(max(min(period_s, MAX_PERIOD_S), affordable_s) * 1e9)
        leak_search.add_readings(fields, now_ns // 1000)


_cgroup = functools.cache(procfs.Cgroup)


def _read_host_usage() -> dict[str, Any]:
    cpu_us, queue_us = procfs.thread_usage_us()
    return {
        "cpu_us": cpu_us,
        "queue_us": queue_us,
        "memory_bytes": procfs.anonymous_bytes(),
        "is_profiled": torch._C._autograd._profiler_enabled() or None,
    }


def _read_limits() -> dict[str, Any]:
    group_bytes, group_limit_bytes = _cgroup().memory_bytes()
    return {
        "group_bytes": group_bytes,
        "group_limit_bytes": group_limit_bytes,
        "allowed_cores": procfs.allowed_cores(),
        "machine_cores": os.cpu_count(),
        "quota_cores": _cgroup().quota_cores,
        "threads": torch.get_num_threads(),
    }


def _read_device_memory() -> dict[str, Any]:
    """Return the device's memory counters. Peaks are never reset: the job reads the same ones."""
    device = device_clock.device
    if device is None or not has_events(device):
        return {}
    module = backend(device)
    if hasattr(module, "memory_stats"):
        stats = module.memory_stats(device)
        return {
            "device_bytes": stats.get("allocated_bytes.all.current"),
            "device_peak_bytes": stats.get("allocated_bytes.all.peak"),
            "allocator_retries": stats.get("num_alloc_retries"),
        }
    if hasattr(module, "memory_allocated"):
        return {"device_bytes": module.memory_allocated(device)}
    return {}


def read_those_due(readings: tuple[Periodic, ...]) -> int:
    """Take the readings that are due, and return when the next one is, in nanoseconds."""
    now_ns = recorder.clock_ns()
    return min([reading.read_if_due(now_ns) for reading in readings])


TRAINER = (
    Periodic("memory and CPU time", _read_host_usage),
    Periodic("device memory", _read_device_memory),
    Periodic("the host's limits", _read_limits, slower=10),
)
WORKER = (
    Periodic("workers' memory", lambda: {"memory_bytes": procfs.anonymous_bytes()}),
    # This takes about 12 ms for each GiB, so short-lived workers are spared. Most pages are
    # copied early in a pass, so it cannot wait for long.
    Periodic(
        "workers' copied pages",
        lambda: {"private_bytes": procfs.private_bytes()},
        delay_s=2,
        time_shares=(0.01, 0.002),
    ),
)
