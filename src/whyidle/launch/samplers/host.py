"""Reads the host's CPU, memory and disk use, and turns counters into rates."""

from __future__ import annotations

import contextlib
import mmap
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from whyidle.journal import Notes
from whyidle.launch.samplers.job_cpu import SLOW_PERIOD_S, JobCpu

# Each rate's name, the two counters whose increases it divides, and a scale.
_RATES = (
    ("job_cores", "job_cpu_s", "time_s", 1),
    ("busy_cores", "busy_s", "time_s", 1),  # Of those open to the job, by all but whyidle.
    ("stolen_cores", "stolen_s", "time_s", 1),
    ("cpu_pct", "busy_cpu_s", "all_cpu_s", 100),
    ("io_wait_pct", "io_wait_s", "all_cpu_s", 100),
    ("disk_read_bytes_per_s", "read_bytes", "time_s", 1),
    ("disk_write_bytes_per_s", "write_bytes", "time_s", 1),
    ("swap_in_bytes_per_s", "swap_in_bytes", "time_s", 1),
)


def sample_host(job: JobCpu | None) -> Iterator[Notes]:
    """Yield a reading of the host, and of the job if there is one, for ever."""
    before: dict[str, float] = {}
    slow = _sample_memory_and_disks()
    while True:
        levels, totals = _read_machine()
        levels.update(next(slow))
        if job:
            job_levels, job_totals = job.read()
            levels.update(job_levels)
            totals.update(job_totals)
        else:
            levels.update(_queued_processes())
        yield [("host", {**levels, **_rates(before, totals)})]
        before = totals


def _sample_memory_and_disks() -> Iterator[dict[str, Any]]:
    """Yield the latest reading, and take a new one when that is due."""
    before: dict[str, float] = {}
    while True:
        levels, totals = _read_memory_and_disks()
        reading = {**levels, **_rates(before, totals)}
        yield reading
        while before and time.monotonic() < totals["time_s"] + SLOW_PERIOD_S:
            yield reading
        before = totals


def _rates(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    increases = {name: max(after[name] - before[name], 0) for name in after.keys() & before.keys()}
    return {
        name: round(scale * increases[numerator] / increases[denominator], 2)
        for name, numerator, denominator, scale in _RATES
        if numerator in increases and increases.get(denominator)
    }


def _read_machine() -> tuple[dict[str, Any], dict[str, float]]:
    """Return the gauges and the cumulative counters. Any that a sandbox lacks are left out."""
    levels: dict[str, Any] = {}
    totals = {"time_s": time.monotonic()}
    with contextlib.suppress(OSError):
        cpu = psutil.cpu_times()._asdict()
        # Linux counts guest time under user time as well.
        totals["all_cpu_s"] = sum(
            time_s for name, time_s in cpu.items() if not name.startswith("guest")
        )
        totals["busy_cpu_s"] = totals["all_cpu_s"] - cpu["idle"] - cpu.get("iowait", 0)
        if "iowait" in cpu:
            totals["io_wait_s"] = cpu["iowait"]
    with contextlib.suppress(OSError):
        shm = shutil.disk_usage("/dev/shm")
        levels.update(shm_used_bytes=shm.used, shm_total_bytes=shm.total)
    return levels, totals


def _read_memory_and_disks() -> tuple[dict[str, Any], dict[str, float]]:
    levels: dict[str, Any] = {}
    totals = {"time_s": time.monotonic()}
    with contextlib.suppress(OSError):
        memory = psutil.virtual_memory()
        levels.update(ram_used_bytes=memory.total - memory.available, ram_total_bytes=memory.total)
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        disks = psutil.disk_io_counters()
        if disks is not None:
            totals.update(read_bytes=disks.read_bytes, write_bytes=disks.write_bytes)
    with contextlib.suppress(OSError):
        # Not psutil.swap_memory(): it warns on the job's stderr where a counter is missing.
        pages = re.search(r"^pswpin (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
        if pages:
            totals["swap_in_bytes"] = int(pages[1]) * mmap.PAGESIZE
    return levels, totals


def _queued_processes() -> dict[str, int]:
    """Return vmstat's r and b columns, without the process that reads them."""
    with contextlib.suppress(OSError):
        text = Path("/proc/stat").read_text()
        match = re.search(r"procs_running (\d+)\nprocs_blocked (\d+)", text)
        if match:
            return {"runnable": max(int(match[1]) - 1, 0), "blocked": int(match[2])}
    return {}
