"""Measures the cores that a process may use, and the contention for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.series import Window, during, growth_of, last_of, mean_of
from whyidle.model.process import Process
from whyidle.model.readings import Series

# Policies. The kernel's own work, and the error of counting in ticks, stay below both of these.
MIN_OTHERS_CORES = 0.25
MIN_OTHERS_SHARE = 0.1
# With fewer of the cores busy, a thread that waits is held by a quota or by its pinning.
FULL_SHARE = 0.7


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
    open: float  # The cores that any of the job's processes may use,
    busy: float | None  # how many of those were busy, with anyone's work,
    stolen: float  # and how many of these a hypervisor had.

    @property
    def usable(self) -> float:
        """Return the cores that the whole job can use. Ranks may be pinned to different ones."""
        by_affinity = min(self.allowed * self.ranks, self.machine)
        return min(by_affinity, self.quota or by_affinity)

    @property
    def per_rank(self) -> float:
        return self.usable / self.ranks

    @property
    def wanted(self) -> float:
        """Return the mean number of the job's threads that want to run, or 0 if it is unknown."""
        if self.job_running is None or self.job_waiting is None:
            return 0.0
        return self.job_running + self.job_waiting

    @property
    def others_running(self) -> float:
        """Return how many of the job's cores other jobs used, or 0 if that is within the noise."""
        if self.busy is None or self.job_running is None:
            return 0.0
        others = self.busy - self.job_running
        if others < max(MIN_OTHERS_CORES, MIN_OTHERS_SHARE * self.open):
            return 0.0
        return others

    @property
    def others_part(self) -> float:
        """Return the share of the job's waiting for cores that would end if the others left."""
        if (self.busy or 0) < FULL_SHARE * self.open or not self.others_running:
            return 0.0
        running = self.job_running or 0
        waiting = max(self.job_waiting or 0, self.queue_share)
        gained = min(self.others_running - self.stolen, self.usable - running, waiting)
        if gained <= 0:
            return 0.0
        # The same work on more cores saves this share of the time in which it is ready to run.
        saved_share = gained / (running + gained)
        return saved_share / (waiting / (running + waiting))

    @property
    def own_queue_share(self) -> float:
        """Return the part of `queue_share` that the job's own threads and limits cause."""
        return self.queue_share * (1 - self.others_part)

    @property
    def stolen_share(self) -> float:
        """Return the share of the training thread's time in which a hypervisor had its core."""
        if not self.stolen or not self.busy or self.off_core_share is None:
            return 0.0
        running_share = 1 - self.off_core_share
        stolen_share = running_share * self.stolen / max(self.busy - self.stolen, 1e-6)
        return max(min(stolen_share, self.off_core_share - self.queue_share), 0)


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
        open=_steady_mean(host, "open_cores", window) or allowed,
        busy=_steady_mean(host, "busy_cores", window),
        stolen=_steady_mean(host, "stolen_cores", window) or 0.0,
    )


def _steady_mean(host: Series | None, column: str, window: Window) -> float | None:
    if host is None or window is None:
        return None
    in_window = during(host, window)
    if in_window is None:  # A reading is a mean over its period, so one that lies inside will do.
        began_unix_s = host.unix_s - host.column("period_s")
        in_window = (began_unix_s >= window[0]) & (host.unix_s <= window[1])
    return mean_of(host, column, in_window)


def _share_of_time(usage: Series, counter_us: str, window: Window) -> float | None:
    grown_us, span_s = growth_of(usage, counter_us, window) or (0, 0)
    if not span_s:
        return None
    return grown_us / 1e6 / span_s
