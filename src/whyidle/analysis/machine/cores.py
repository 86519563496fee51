"""Measures the cores that a process may use, and the contention for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import Window, during, growth_of, last_of, mean_of
from whyidle.model.run import Process, Series


@dataclass(frozen=True)
class Cores:
    """The CPU cores open to one rank, and how busy they were in the steady state."""

    allowed: float  # By CPU affinity.
    machine: float
    quota: float | None
    ranks: int  # The training processes on this host.
    threads: int | None  # In torch's pool.
    job_running: float | None  # The mean number of the whole job's threads that had a core,
    job_waiting: float | None  # and that wanted one.
    queue_share: float  # Of the training thread's time: ready to run, and waiting for a core.
    off_core_share: float | None  # Of that time: not running, for whatever reason.

    @property
    def usable(self) -> float:
        """Return the cores that the whole job can use. Ranks may be pinned to different ones."""
        by_affinity = min(self.allowed * self.ranks, self.machine)
        return min(by_affinity, self.quota or by_affinity)

    @property
    def per_rank(self) -> float:
        return self.usable / self.ranks


def measure_cores(
    process: Process, ranks: int, host: Series | None, window: Window
) -> Cores | None:
    """Return None if nothing says how many cores the process may use."""
    usage = process.usage or Series(np.zeros(0), {})
    allowed = last_of(usage, "allowed_cores")
    if not allowed and host:
        allowed = last_of(host, "usable_cores")
    if not allowed:
        return None
    off_core_share = None
    cpu_share = _share_of_time(usage, "cpu_us", window)
    if cpu_share is not None:
        off_core_share = max(1 - cpu_share, 0)
    threads = last_of(usage, "threads")
    return Cores(
        allowed=allowed,
        machine=last_of(usage, "machine_cores") or allowed,
        quota=last_of(usage, "quota_cores"),
        ranks=ranks,
        threads=int(threads) if threads else None,
        job_running=_steady_mean(host, "job_cores", window),
        job_waiting=_steady_mean(host, "job_waiting_cores", window),
        queue_share=min(_share_of_time(usage, "queue_us", window) or 0.0, 1),
        off_core_share=off_core_share,
    )


def _steady_mean(host: Series | None, column: str, window: Window) -> float | None:
    if host is None:
        return None
    in_window = during(host, window)
    if in_window is None:
        return None
    return mean_of(host, column, in_window)


def _share_of_time(usage: Series, counter_us: str, window: Window) -> float | None:
    grown_us, span_s = growth_of(usage, counter_us, window) or (0, 0)
    if not span_s:
        return None
    return grown_us / 1e6 / span_s
