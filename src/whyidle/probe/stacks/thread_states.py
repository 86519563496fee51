"""Reads what Linux knows of other threads, and keeps the GIL meanwhile.

Releasing it would change what is read, and cost the job's threads a turn.
"""

from __future__ import annotations

import ctypes
import functools
import os
import time

Clocks = dict[int, int]  # CPU time in microseconds, by native thread id.

HOLD_US = 120
# Policies. Giving the GIL up takes a thread less time than this, and asking for it less of a core.
MIN_RUN_US = 90
MIN_RUN_SHARE = 0.3

_READ_BYTES = 64

_clock_ns = time.clock_gettime_ns  # The job may mock it.


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Return the C library. Calls through a PyDLL keep the GIL."""
    return ctypes.PyDLL(None)


def read_clocks(native_ids: list[int]) -> Clocks:
    """Return the CPU time of those threads that still exist."""
    clocks = {}
    for native_id in native_ids:
        try:
            # Linux's id of a thread's clock. pthread_getcpuclockid can crash if the thread ends.
            clocks[native_id] = _clock_ns(~native_id << 3 | 6) // 1000
        except OSError:
            continue
    return clocks


def increase(before: Clocks, after: Clocks) -> Clocks:
    return {native_id: time_us - before.get(native_id, 0) for native_id, time_us in after.items()}


def run_without_the_gil(native_ids: list[int]) -> set[int]:
    """Return the threads that go on running while this one sleeps, and keeps the GIL."""
    began_ns = _clock_ns(time.CLOCK_MONOTONIC)
    before = read_clocks(native_ids)
    _libc().usleep(HOLD_US)
    ran_us = increase(before, read_clocks(native_ids))
    held_us = (_clock_ns(time.CLOCK_MONOTONIC) - began_ns) / 1000
    least_us = max(MIN_RUN_US, MIN_RUN_SHARE * held_us)
    return {native_id for native_id, time_us in ran_us.items() if time_us >= least_us}


def _read(native_id: int, name: bytes) -> bytes:
    libc = _libc()
    descriptor = libc.open(b"/proc/self/task/%d/%b" % (native_id, name), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    buffer = ctypes.create_string_buffer(_READ_BYTES + 1)
    libc.read(descriptor, buffer, ctypes.c_size_t(_READ_BYTES))
    libc.close(descriptor)
    return buffer.value


def is_runnable(native_id: int) -> bool:
    return _read(native_id, b"stat").rpartition(b") ")[2][:1] == b"R"


def sleeps_on_no_lock(native_id: int) -> bool:
    """Return whether the thread is known to sleep on something that cannot be the GIL."""
    function = _read(native_id, b"wchan")
    return function not in (b"", b"0") and b"futex" not in function


def awake_us(native_id: int) -> int:
    """Return how long the thread has run, or has waited for a core."""
    time_us = read_clocks([native_id]).get(native_id, 0)
    fields = _read(native_id, b"schedstat").split()
    if len(fields) == 3:
        time_us += int(fields[1]) // 1000
    return time_us
