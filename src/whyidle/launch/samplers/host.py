"""CPU, memory and disk readings."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from whyidle.journal import Notes

MOST_TIME_SHARE = 0.005  # A job can have thousands of threads, and each is a file to read.


class RunQueues:
    def __init__(self) -> None:
        self._waited_ns: dict[str, int] = {}
        self._read_s = self._due_s = 0.0

    def read(self, pids: list[int]) -> dict[str, float]:
        now_s, began_s = time.monotonic(), time.thread_time()
        if now_s < self._due_s:
            return {}
        before, before_s = self._waited_ns, self._read_s
        self._waited_ns = {thread: ns for pid in pids for thread, ns in _waited_ns(pid).items()}
        self._read_s, self._due_s = now_s, now_s + (time.thread_time() - began_s) / MOST_TIME_SHARE
        if not before:
            return {}
        grown_ns = sum(max(ns - before.get(thread, 0), 0) for thread, ns in self._waited_ns.items())
        return {"job_waiting_cores": round(grown_ns / 1e9 / (now_s - before_s), 2)}


def _waited_ns(pid: int) -> dict[str, int]:
    waited_ns = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/schedstat"
            with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
                waited_ns[thread] = int(file.read(64).split()[1])
    return waited_ns


def sample_host(job: tuple[int, Path] | None) -> Iterator[Notes]:
    """A job is a process, and a file that lists its ranks on this host, whoever started them."""
    before: dict[str, float] = {}
    family = job and _Family(*job)
    while True:
        levels, totals = _read()
        if family:
            family.read(levels, totals)
        else:
            levels.update(_queued_processes())
        grown = {
            name: max(totals[name] - before[name], 0) for name in totals.keys() & before.keys()
        }
        before = totals
        for name, part, whole, scale in (
            ("job_cores", "job_cpu_s", "time_s", 1),
            ("cpu_pct", "busy_cpu_s", "all_cpu_s", 100),
            ("io_wait_pct", "io_wait_s", "all_cpu_s", 100),
            ("disk_read_bytes_per_s", "read_bytes", "time_s", 1),
            ("disk_write_bytes_per_s", "write_bytes", "time_s", 1),
            ("swap_in_bytes_per_s", "swap_in_bytes", "time_s", 1),
        ):
            if part in grown and grown.get(whole):
                levels[name] = round(scale * grown[part] / grown[whole], 2)
        yield [("host", levels)]


def _read() -> tuple[dict[str, Any], dict[str, float]]:
    """Levels as they are now, and counters. Sandboxes lack some of each, which are left out."""
    levels: dict[str, Any] = {}
    totals = {"time_s": time.monotonic()}
    with contextlib.suppress(OSError):
        memory = psutil.virtual_memory()
        levels.update(ram_used_bytes=memory.total - memory.available, ram_total_bytes=memory.total)
    with contextlib.suppress(OSError):
        cpu = psutil.cpu_times()._asdict()
        # Linux counts guest time under user time as well.
        totals["all_cpu_s"] = sum(s for name, s in cpu.items() if not name.startswith("guest"))
        totals["busy_cpu_s"] = totals["all_cpu_s"] - cpu["idle"] - cpu.get("iowait", 0)
        if "iowait" in cpu:
            totals["io_wait_s"] = cpu["iowait"]
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        disks = psutil.disk_io_counters()
        if disks is not None:
            totals.update(read_bytes=disks.read_bytes, write_bytes=disks.write_bytes)
    with contextlib.suppress(OSError):
        shm = shutil.disk_usage("/dev/shm")
        levels.update(shm_used_bytes=shm.used, shm_total_bytes=shm.total)
    with contextlib.suppress(OSError):
        # Not psutil.swap_memory(): it warns on the job's stderr where a counter is missing.
        if pages := re.search(r"^pswpin (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            totals["swap_in_bytes"] = int(pages[1]) * mmap.PAGESIZE
    return levels, totals


def _queued_processes() -> dict[str, int]:
    """vmstat's r and b. The reader itself is one of those that run."""
    with contextlib.suppress(OSError):
        text = Path("/proc/stat").read_text()
        if found := re.search(r"procs_running (\d+)\nprocs_blocked (\d+)", text):
            return {"runnable": max(int(found[1]) - 1, 0), "blocked": int(found[2])}
    return {}


class _Family:
    def __init__(self, pid: int, tasks: Path) -> None:
        self._pid, self._tasks, self._queues = pid, tasks, RunQueues()
        self._members: list[psutil.Process] = []
        self._due_s = 0.0

    def read(self, levels: dict[str, Any], totals: dict[str, float]) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            job, began_s = psutil.Process(self._pid), time.thread_time()
            # Finding children means reading every process of the machine.
            if time.monotonic() >= self._due_s:
                self._members = _members(job, self._tasks)
                self._due_s = time.monotonic() + (time.thread_time() - began_s) / MOST_TIME_SHARE
            totals["job_cpu_s"] = sum(map(_cpu_s, self._members))
            levels.update(self._queues.read([process.pid for process in self._members]))
            has_affinity = hasattr(job, "cpu_affinity")
            levels["usable_cores"] = len(job.cpu_affinity()) if has_affinity else psutil.cpu_count()


def _members(job: psutil.Process, tasks: Path) -> list[psutil.Process]:
    family = {process.pid: process for process in (job, *job.children(recursive=True))}
    for pid in map(int, tasks.read_text().split() if tasks.exists() else ()):
        with contextlib.suppress(psutil.Error):
            if pid not in family:
                rank = psutil.Process(pid)
                family.update({each.pid: each for each in (rank, *rank.children(recursive=True))})
    return list(family.values())


def _cpu_s(process: psutil.Process) -> float:
    try:
        times = process.cpu_times()
    except psutil.Error:
        return 0.0
    # Workers that have ended live on in their parent's count.
    return times.user + times.system + times.children_user + times.children_system
