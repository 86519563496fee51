"""Memory, CPU time and limits, read now and then by the thread that they concern."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from whyidle.probe.device_clock import backend, captures, device_clock, has_events
from whyidle.probe.guard import Guard
from whyidle.probe.metadata import procfs
from whyidle.probe.recorder import recorder

SHORTEST_PERIOD_S = 0.1
LONGEST_PERIOD_S = 30
PERIODS_SO_FAR = 100
# However slow a reading is, it takes at most this share of the thread's time.
MOST_TIME_SHARE = 0.004

_thread_time = time.thread_time


class Periodic:
    def __init__(
        self, name: str, read: Callable[[], dict[str, Any]], slower: int = 1, delay_s: float = 0
    ) -> None:
        self._guard, self._read, self._slower, self._delay_s = Guard(name), read, slower, delay_s
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._first_ns: int | None = None
        self._due_ns = 0

    def read_if_due(self, now_ns: int) -> int:
        if self._first_ns is None:
            self._first_ns, self._due_ns = now_ns, now_ns + int(self._delay_s * 1e9)
        if now_ns >= self._due_ns and not captures:
            self._guard.run(self._note, now_ns, (now_ns - self._first_ns) / 1e9)
        return now_ns + LONGEST_PERIOD_S * 10**9 if self._guard.failed else self._due_ns

    def _note(self, now_ns: int, so_far_s: float) -> None:
        began_s = _thread_time()
        fields = {name: value for name, value in self._read().items() if value is not None}
        if fields:
            recorder.note("vitals", at_us=now_ns // 1000, **fields)
        period_s = max(so_far_s / PERIODS_SO_FAR, SHORTEST_PERIOD_S) * self._slower
        affordable_s = (_thread_time() - began_s) / MOST_TIME_SHARE
        self._due_ns = now_ns + int(max(min(period_s, LONGEST_PERIOD_S), affordable_s) * 1e9)


_cgroup = functools.cache(procfs.Cgroup)


def _of_the_trainer() -> dict[str, Any]:
    cpu_us, queue_us = procfs.thread_usage_us()
    return {
        "cpu_us": cpu_us,
        "queue_us": queue_us,
        "memory_bytes": procfs.anonymous_bytes(),
    }


def _limits() -> dict[str, Any]:
    group_bytes, group_limit_bytes = _cgroup().memory_bytes()
    return {
        "group_bytes": group_bytes,
        "group_limit_bytes": group_limit_bytes,
        "allowed_cores": procfs.allowed_cores(),
        "machine_cores": os.cpu_count(),
        "quota_cores": _cgroup().quota_cores,
        "threads": torch.get_num_threads(),
    }


def _of_the_device() -> dict[str, Any]:
    """Peaks are read and never reset: the job's own counters are the same ones."""
    device = device_clock.device
    module = backend(device) if device is not None and has_events(device) else None
    if hasattr(module, "memory_stats"):
        stats = module.memory_stats(device)  # type: ignore[union-attr]
        return {
            "device_bytes": stats.get("allocated_bytes.all.current"),
            "device_peak_bytes": stats.get("allocated_bytes.all.peak"),
            "allocator_retries": stats.get("num_alloc_retries"),
        }
    if hasattr(module, "memory_allocated"):
        return {"device_bytes": module.memory_allocated(device)}  # type: ignore[union-attr]
    return {}


def read_those_due(readings: tuple[Periodic, ...]) -> int:
    """Returns when the next is due."""
    now_ns = recorder.clock_ns()
    return min([reading.read_if_due(now_ns) for reading in readings])


TRAINER = (
    Periodic("memory and CPU time", _of_the_trainer),
    Periodic("device memory", _of_the_device),
    Periodic("the host's limits", _limits, slower=10),
)
WORKER = (
    Periodic("workers' memory", lambda: {"memory_bytes": procfs.anonymous_bytes()}),
    # About 12 ms for each GiB, so workers that live briefly are spared.
    Periodic("workers' copied pages", lambda: {"private_bytes": procfs.private_bytes()}, delay_s=5),
)
