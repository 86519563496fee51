"""Times the garbage collector."""

from __future__ import annotations

import gc
import time
from collections import deque
from functools import partial

_MOST_UNREAD = 4096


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
