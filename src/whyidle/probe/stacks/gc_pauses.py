"""Times the garbage collector, and keeps it off the sampler's thread."""

from __future__ import annotations

import gc
import os
import time
from collections import deque
from functools import partial

_MOST_UNREAD = 4096
_POSTPONED_BY = 1_000_003  # Allocations.

_postponed_at: int | None = None


def postpone() -> None:
    """A collection would run the job's finalizers on the calling thread, where they may fail.

    Before Python 3.12, one in the middle of a stack walk can also deadlock or crash. The
    threshold is raised, as gc.disable() would undo or be undone by the job's own calls.
    """
    global _postponed_at
    threshold = gc.get_threshold()[0]
    if 0 < threshold < _POSTPONED_BY:
        _postponed_at = threshold + _POSTPONED_BY
        gc.set_threshold(_postponed_at)


def resume() -> None:
    global _postponed_at
    if _postponed_at and _postponed_at == gc.get_threshold()[0]:  # Or the job has set its own.
        gc.set_threshold(_postponed_at - _POSTPONED_BY)
    _postponed_at = None


class Pauses:
    """The callback is built of C functions: in Python code there, a Ctrl+C would be swallowed."""

    def __init__(self) -> None:
        self._starts_ns: deque[int] = deque(maxlen=_MOST_UNREAD)
        self._stops_ns: deque[int] = deque(maxlen=_MOST_UNREAD)

        def noting_the_time(times: deque[int]) -> property:
            return property(partial(next, map(times.append, iter(time.perf_counter_ns, None))))

        class Phases:
            start = noting_the_time(self._starts_ns)
            stop = noting_the_time(self._stops_ns)

        # The collector calls this with the name of a phase, and details that go unused.
        gc.callbacks.append(partial(getattr, Phases()))

    def take_us(self) -> int:
        """The length of the collections that have ended since the last call."""
        total_ns = 0
        while self._stops_ns:
            stop_ns, start_ns = self._stops_ns.popleft(), None
            while self._starts_ns and self._starts_ns[0] <= stop_ns:
                start_ns = self._starts_ns.popleft()
            total_ns += 0 if start_ns is None else stop_ns - start_ns
        return total_ns // 1000


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=resume)
