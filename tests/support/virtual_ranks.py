"""As support.ranks, but on the virtual clock, which time.sleep moves. The collectives are gloo's.

A rank leaves each one no sooner than the last has entered it, so all must make the same calls.
That goes by the probe's marks: only ranks on the real clock show that those enclose the waits.
"""

import itertools
import os
import time

from support import virtual
from support.ranks import DDP, DEVICE, Net, dist, learn, on_ranks, sharded
from support.virtual import block, clock
from whyidle.journal import marks
from whyidle.probe.recorder import ThreadRecord
from whyidle.probe.stacks import frames

__all__ = ["DDP", "DEVICE", "Net", "dist", "learn", "on_ranks", "sharded"]

LATENCY_US = 100
US_PER_KIB = 1  # Of DDP's gradients. Other calls give their size only as they end.

frames.declare_library(__file__, "whyidle/tests")
virtual.PERIOD_US = 4999  # These jobs sleep for seconds.
_sleep = time.sleep
time.sleep = lambda seconds: block(seconds * 1000)
_sequence = itertools.count()
_open = []


def _meet(name, size_kib):
    os.symlink(str(clock.us), f"{name}-{dist.get_rank()}")
    paths = [f"{name}-{rank}" for rank in range(dist.get_world_size())]
    while not all(map(os.path.islink, paths)):
        _sleep(0.0005)
    last_us = max(int(os.readlink(path)) for path in paths)
    block((last_us + LATENCY_US + US_PER_KIB * size_kib - clock.us) / 1000)


def _mark(thread, subject, flags=0, key=0, size=0, mark=ThreadRecord.mark):
    if _open:  # DDP's wait has no mark of its own at its end.
        _meet(*_open.pop())
    mark(thread, subject, flags, key, size)
    if subject == marks.COLLECTIVE and not flags & marks.END:
        _open.append((f".collective-{next(_sequence)}", size))


ThreadRecord.mark = _mark
