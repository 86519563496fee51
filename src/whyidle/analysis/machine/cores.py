"""The cores that a process may use, and how hard they are fought over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import Window, during, growth_of, last_of, mean_of
from whyidle.model.run import Process, Series


@dataclass(frozen=True)
class Cores:
    allowed: float  # By CPU affinity.
    machine: float
    quota: float | None
    ranks: int  # The training processes on this host.
    threads: int | None  # In torch's pool.
    job_running: float | None  # The mean number of the whole job's threads that had a core,
    job_waiting: float | None  # and that wanted one.
    queue_share: float  # Of the training thread's time.
    off_core_share: float | None

    @property
    def usable(self) -> float:
        """By the whole job. Ranks may be pinned to different cores."""
        by_affinity = min(self.allowed * self.ranks, self.machine)
        return min(by_affinity, self.quota or by_affinity)

    @property
    def per_rank(self) -> float:
        return self.usable / self.ranks


def measure_cores(
    process: Process, ranks: int, host: Series | None, window: Window
) -> Cores | None:
    usage = process.usage or Series(np.zeros(0), {})
    allowed = last_of(usage, "allowed_cores") or (host and last_of(host, "usable_cores"))
    if not allowed:
        return None
    steadily = during(host, window) if host else None

    def of_the_job(name: str) -> float | None:
        return None if host is None or steadily is None else mean_of(host, name, steadily)

    threads, cpu_share = last_of(usage, "threads"), _rate(usage, "cpu_us", window)
    return Cores(
        allowed=allowed,
        machine=last_of(usage, "machine_cores") or allowed,
        quota=last_of(usage, "quota_cores"),
        ranks=ranks,
        threads=int(threads) if threads else None,
        job_running=of_the_job("job_cores"),
        job_waiting=of_the_job("job_waiting_cores"),
        queue_share=min(_rate(usage, "queue_us", window) or 0.0, 1),
        off_core_share=None if cpu_share is None else max(1 - cpu_share, 0),
    )


def _rate(usage: Series, counter_us: str, window: Window) -> float | None:
    grown_us, span_s = growth_of(usage, counter_us, window) or (0, 0)
    return grown_us / 1e6 / span_s if span_s else None
