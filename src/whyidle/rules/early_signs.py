"""Cheap signs of the faults that change a verdict before they move a long run's means.

Each is a coarse level, so that a job which goes on as before keeps equal ones.
"""

from __future__ import annotations

import math

import numpy as np

from whyidle.analysis.machine.creep import find_creep
from whyidle.analysis.series import Window, growth_of, last_of, max_of
from whyidle.analysis.steps.slow_stretch import find_slow_stretch
from whyidle.model.arrays import Floats
from whyidle.model.readings import Series
from whyidle.rules.machine.host_pressure import FULL_SHM_SHARE
from whyidle.rules.machine.memory import MIN_ALLOCATOR_RETRIES, MIN_GROWTH_BYTES

# Policies. A slow stretch or a leak is at a new level once it has grown by this factor,
LEVEL_FACTOR = 1.25
# and memory that is nearly full with each of this many parts of its limit.
FULL_LEVELS = 20

# The cgroup's memory stands for the DataLoader's workers.
_MAY_LEAK = ("device_bytes", "memory_bytes", "group_bytes")
_HOST_LIMITS = {"ram_used_bytes": "ram_total_bytes", "shm_used_bytes": "shm_total_bytes"}


def slowdown_level(step_ms: Floats) -> tuple[bool, int] | None:
    """Return whether a stretch of suddenly slower steps goes on, and the level of its length."""
    stretch = find_slow_stretch(step_ms)
    if stretch is None:
        return None
    return stretch.stop == len(step_ms), _level(stretch.stop - stretch.start)


def usage_levels(
    usage: Series | None, window: Window, device_total_bytes: float | None
) -> list[int]:
    """Return the levels of a process's leaks, full memory and retries of the allocator."""
    if usage is None:
        return []
    retries, _ = growth_of(usage, "allocator_retries", window) or (0, 0)
    levels = [
        int(retries >= MIN_ALLOCATOR_RETRIES),
        _full_level(max_of(usage, "device_peak_bytes"), device_total_bytes),
        _full_level(max_of(usage, "group_bytes"), last_of(usage, "group_limit_bytes")),
    ]
    for column in _MAY_LEAK:
        creep = find_creep(usage, column, window)
        levels.append(0)
        if creep and creep.grown_bytes >= min(MIN_GROWTH_BYTES.values()):
            levels[-1] = _level(creep.grown_bytes)
    return levels


def host_levels(host: Series | None) -> list[int]:
    """Return how full the host's memory and its shared memory have been."""
    if host is None:
        return []
    pairs = _HOST_LIMITS.items()
    return [_full_level(max_of(host, used), last_of(host, limit)) for used, limit in pairs]


def with_newer(old: Series | None, new: Series | None) -> Series | None:
    """Return the old readings, and those of the new ones that come after them."""
    if old is None or new is None:
        return old or new
    is_newer = new.unix_s > old.unix_s.max()
    columns = {
        name: np.append(old.column(name), new.column(name)[is_newer])
        for name in old.columns | new.columns
    }
    return Series(np.append(old.unix_s, new.unix_s[is_newer]), columns)


def _level(amount: float) -> int:
    return int(math.log(amount, LEVEL_FACTOR))


def _full_level(used_bytes: float | None, limit_bytes: float | None) -> int:
    if not used_bytes or not limit_bytes or used_bytes < FULL_SHM_SHARE * limit_bytes:
        return 0
    return int(FULL_LEVELS * used_bytes / limit_bytes)
