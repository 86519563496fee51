"""Finds a job's processes on this host, and reads how they use its cores and wait for them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from whyidle.launch.samplers.busy_cores import read_busy_time

# A job can have thousands of threads, and a machine as many processes. Each is a file to read, so
# such scans are spaced to use at most these shares of a core.
THREAD_SCAN_SHARE = 0.002
MAX_CPU_SHARE = 0.0003
# What is dear to read and slow to change is read this often, however often the rest is.
SLOW_PERIOD_S = 0.9
# A policy: a process with less than this share of the busiest one's CPU time does no work.
WORKING_SHARE = 0.01


class RunQueues:
    """Measures how many of a job's threads are ready to run but wait for a core, on average."""

    def __init__(self) -> None:
        self._waited_ns: dict[str, int] = {}
        self._read_s = 0.0
        self._due_s = 0.0

    def read(self, pids: list[int]) -> dict[str, float]:
        """Return the mean since the last scan, or nothing if this is the first or none is due."""
        now_s = time.monotonic()
        if now_s < self._due_s:
            return {}
        began_cpu_s = time.thread_time()
        before_ns = self._waited_ns
        elapsed_s = now_s - self._read_s
        self._waited_ns = {thread: ns for pid in pids for thread, ns in _waited_ns(pid).items()}
        self._read_s = now_s
        self._due_s = now_s + (time.thread_time() - began_cpu_s) / THREAD_SCAN_SHARE
        if not before_ns:
            return {}
        increase_ns = sum(
            max(ns - before_ns.get(thread, 0), 0) for thread, ns in self._waited_ns.items()
        )
        return {"job_waiting_cores": round(increase_ns / 1e9 / elapsed_s, 2)}


def _waited_ns(pid: int) -> dict[str, int]:
    """Return how long each thread of a process has waited for a core, by thread id."""
    waited_ns = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/schedstat"
            with contextlib.suppress(OSError, IndexError):
                waited_ns[thread] = int(_first_line(path).split()[1])
    return waited_ns


def _first_line(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)  # It takes half the time of open().
    try:
        return os.read(fd, 128)
    finally:
        os.close(fd)


class JobCpu:
    """The CPU use of a job's first process, the ranks that a file lists, and their children.

    The file covers ranks on this host that something other than the first process has started.
    """

    def __init__(self, pid: int, rank_pids_file: Path) -> None:
        self._pid = pid
        self._rank_pids_file = rank_pids_file
        self._queues = RunQueues()
        self._processes: list[psutil.Process] = []
        self._machine_pids: set[int] = set()  # At the last reading.
        self._helpers_cpu_s: dict[psutil.Process, float] = {}  # whyidle's own, such as py-spy.
        self._cores: set[int] = set()  # Those that any of them may use.
        self._last_cores: set[int] = set()
        self._root: psutil.Process | None = None
        self._ranks = ""  # The file's text, at the last scan.
        self._newest_pid: list[bytes] = []
        self._scan_due_s = 0.0
        self._slow_due_s = 0.0

    def read(self) -> tuple[dict[str, Any], dict[str, float]]:
        """Return the job's gauges and its cumulative counters."""
        levels: dict[str, Any] = {}
        totals: dict[str, float] = {}
        with contextlib.suppress(OSError, psutil.Error):
            root = self._root = self._root or psutil.Process(self._pid)
            usable_cores = _usable_cores(root)  # It raises an error once the job has ended.
            is_slow_due = time.monotonic() >= self._slow_due_s
            if is_slow_due:
                self._slow_due_s = time.monotonic() + SLOW_PERIOD_S
                self._scan_if_due(root)
            if self._has_new_pids() or is_slow_due:
                self._add_new_children()
            times_s = list(map(_cpu_s, self._processes))
            if is_slow_due:
                self._cores = _cores_open_to(self._processes, times_s)
            totals["job_cpu_s"] = sum(times_s)
            levels.update(self._queues.read([process.pid for process in self._processes]))
            levels["usable_cores"] = usable_cores
            totals.update(self._busy_time())
            if self._cores:
                levels["open_cores"] = len(self._cores)
        return levels, totals

    def _scan_if_due(self, root: psutil.Process) -> None:
        """Find the job's processes anew, which means reading every process of the machine."""
        ranks = ""
        if self._rank_pids_file.exists():
            ranks = self._rank_pids_file.read_text()
        own_pids = {process.pid for process in self._processes}
        has_new_ranks = ranks != self._ranks and not own_pids.issuperset(map(int, ranks.split()))
        if not has_new_ranks and time.monotonic() < self._scan_due_s:
            return
        began_cpu_s = time.thread_time()
        self._ranks = ranks
        # Listed first, so that a child that starts during the scan counts as new.
        self._machine_pids = set(psutil.pids())
        self._processes = _find_processes(root, map(int, ranks.split()))
        own_pids = {process.pid for process in self._processes}
        if self._pid != os.getpid():
            for helper in psutil.Process().children():
                if helper.pid not in own_pids:
                    self._helpers_cpu_s.setdefault(helper, 0.0)
        self._scan_due_s = time.monotonic() + (time.thread_time() - began_cpu_s) / MAX_CPU_SHARE

    def _has_new_pids(self) -> bool:
        """Return whether a process may have started since the last call."""
        before = self._newest_pid
        with contextlib.suppress(OSError):
            self._newest_pid = _first_line("/proc/loadavg").split()[-1:]
        return not before or before != self._newest_pid

    def _add_new_children(self) -> None:
        """Add those that began since the last scan, whose work would pass for another job's."""
        before = self._machine_pids
        self._machine_pids = set(psutil.pids())
        self._processes = [each for each in self._processes if each.pid in self._machine_pids]
        own_pids = {process.pid for process in self._processes}
        for pid in sorted(self._machine_pids - before - own_pids):  # A parent before its children.
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.ppid() in own_pids:
                    own_pids.add(pid)
                    self._processes.append(process)
                elif process.ppid() == os.getpid():
                    self._helpers_cpu_s.setdefault(process, 0.0)

    def _busy_time(self) -> dict[str, float]:
        """Return the busy time of the job's cores, less that of whyidle's own processes."""
        if self._cores != self._last_cores:  # A rate between other cores' counters means nothing.
            self._last_cores = self._cores
            return {}
        times = read_busy_time(self._cores)
        if times and self._pid != os.getpid():
            for helper, before_s in self._helpers_cpu_s.items():
                self._helpers_cpu_s[helper] = max(before_s, _cpu_s(helper))  # It may have ended.
            times["busy_s"] -= time.process_time() + sum(self._helpers_cpu_s.values())
        return times


def _find_processes(root: psutil.Process, rank_pids: Iterable[int]) -> list[psutil.Process]:
    processes = _process_tree(root)
    for pid in rank_pids:
        if pid not in processes:
            with contextlib.suppress(psutil.Error):
                processes.update(_process_tree(psutil.Process(pid)))
    return list(processes.values())


def _process_tree(root: psutil.Process) -> dict[int, psutil.Process]:
    return {process.pid: process for process in (root, *root.children(recursive=True))}


def _cores_open_to(processes: list[psutil.Process], times_s: list[float]) -> set[int]:
    """Return the cores that the job works on. A shell above pinned ranks does not."""
    cores: set[int] = set()
    working_s = WORKING_SHARE * max(times_s, default=0)
    for process, time_s in zip(processes, times_s, strict=True):
        if time_s >= working_s:
            with contextlib.suppress(OSError, AttributeError):  # It has ended, or this is no Linux.
                cores |= os.sched_getaffinity(process.pid)
    return cores


def _usable_cores(process: psutil.Process) -> int | None:
    if hasattr(process, "cpu_affinity"):
        return len(process.cpu_affinity())
    return psutil.cpu_count()


def _cpu_s(process: psutil.Process) -> float:
    try:
        times = process.cpu_times()
    except psutil.Error:
        return 0.0
    # Workers that have ended are counted in their parent's children times.
    return times.user + times.system + times.children_user + times.children_system
