"""The calls in which the host waits for the device, and the idle time that follows from each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.feed import Feed
from whyidle.analysis.traces.spans import Spans
from whyidle.model.run import Floats, Mask

# torch makes a copy block by a sync that follows it at once.
AT_ONCE_US = 100
# However short a wait was, the host takes up to this long to launch anything after it.
RESTART_US = 200


class Waits(NamedTuple):
    start_us: Floats
    end_us: Floats
    is_an_upload: Mask
    lead_us: Floats  # How far ahead of the device the host had been.


def find_waits(feed: Feed) -> Waits:
    calls, work = feed.trace.calls, feed.work
    is_a_sync = feed.named(calls, names.SYNC)
    is_a_copy = feed.calls_of(feed.uploads | feed.downloads) & feed.is_the_trainers(calls)
    blocks = feed.calls_of(feed.names.match(work, names.PAGEABLE))
    blocks |= feed.names.match(calls, names.BLOCKING_COPY)
    rows = np.flatnonzero(is_a_sync | is_a_copy)
    start_us, end_us = calls.start_us[rows], calls.end_us[rows]
    is_awaited = np.zeros(len(rows), dtype=bool)
    is_awaited[:-1] = is_a_sync[rows[1:]] & (start_us[1:] - end_us[:-1] < AT_ONCE_US)
    is_awaited &= is_a_copy[rows]
    end_us = np.where(is_awaited, np.roll(end_us, -1), end_us)
    kept = (is_a_sync[rows] | blocks[rows] | is_awaited) & ~np.roll(is_awaited, 1)
    start_us, end_us = start_us[kept], end_us[kept]
    lead_us = Spans.of(work, feed.computes | feed.communicates).within(start_us, end_us)
    return Waits(start_us, end_us, feed.calls_of(feed.uploads)[rows[kept]], lead_us)


def aftermath_us(waits: Waits, idle: Spans) -> Floats:
    """When each wait stops being to blame: its lead would have run out, or the next one begins."""
    if not len(idle) or not len(waits.end_us):
        return waits.end_us
    next_gap = np.minimum(np.searchsorted(idle.end_us, waits.end_us, "right"), len(idle) - 1)
    is_idle = idle.start_us[next_gap] <= waits.end_us
    restart_us = np.clip(idle.end_us[next_gap] - waits.end_us, 0, RESTART_US) * is_idle
    spent_us = idle.time_after(idle.before(waits.end_us) + np.maximum(waits.lead_us, restart_us))
    over_us: Floats = np.minimum(spent_us, np.append(waits.start_us[1:], np.inf))
    return over_us.clip(min=waits.end_us)
