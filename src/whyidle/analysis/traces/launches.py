"""Joins a device's kernels to the calls that launched them, and finds the host's waits."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.intervals import Intervals
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.trace import COPY, GRAPH, KERNEL, Events, Trace

# A thread that launches fewer of the kernels only prefetches or communicates.
TRAINER_SHARE = 0.05
# torch makes a copy block by a sync that follows it at once.
AT_ONCE_US = 100
# However short a wait was, the host takes up to this long to launch anything after it.
RESTART_US = 200


class Launches:
    """One device's work, joined to the calls that launched it. With no device, only the calls."""

    def __init__(self, trace: Trace, device: int | None) -> None:
        self.trace = trace
        self.device = device
        self.names = names.Names(trace.names)
        is_own = trace.work.device == device
        work = trace.work
        if not is_own.all():  # Selecting copies every column.
            work = work[is_own]
        self.work = work
        self.computes: Mask = (work.kind == KERNEL) | (work.kind == GRAPH)
        self.communicates = self.computes & self.names.match(work, names.COMMUNICATION)
        self.computes &= ~self.communicates
        self.uploads = (work.kind == COPY) & self.names.match(work, names.TO_THE_DEVICE)
        self.downloads = (work.kind == COPY) & self.names.match(work, names.TO_THE_HOST)
        self.is_the_models: Mask = ~(self.communicates | self.uploads | self.downloads)
        self.busy = Intervals.of(work)
        self.call = _rows_of(work.key, trace.calls.key)  # -1 where it was not recorded.
        self.has_a_call: Mask = self.call >= 0

    def of_the_call(self, column: Floats, otherwise: Floats) -> Floats:
        """Return for each piece of work its call's value, or `otherwise` if it has no call."""
        values = otherwise.copy()
        values[self.has_a_call] = column[self.call[self.has_a_call]]
        return values

    def calls_of(self, work: Mask) -> Mask:
        chosen = np.zeros(len(self.trace.calls), dtype=bool)
        chosen[self.call[work & self.has_a_call]] = True
        return chosen

    @cached_property
    def launched_us(self) -> Floats:
        """Return each launch's time. Leading work with no call was launched before the trace."""
        start_us = self.work.start_us
        launched_us = np.minimum(self.of_the_call(self.trace.calls.start_us, start_us), start_us)
        if len(self.work):
            launched_us[: self.has_a_call.argmax()] = -np.inf
        return launched_us

    @cached_property
    def trainer_threads(self) -> Ints:
        """Return the threads that run the loop and the model. Backward has its own."""
        ranges = self.trace.ranges
        in_the_loop = self.names.match(ranges, f"{names.STEP}|{names.OPTIMIZER}|{names.BACKWARD}")
        if self.computes.any():
            tracks = self.trace.calls.track[self.calls_of(self.computes)]
        elif len(self.work):
            tracks = self.trace.calls.track[self.calls_of(np.ones(len(self.work), dtype=bool))]
        else:
            tracks = ranges.track
        threads, counts = np.unique(tracks, return_counts=True)
        return np.union1d(threads[counts >= TRAINER_SHARE * len(tracks)], ranges.track[in_the_loop])

    def is_the_trainers(self, events: Events) -> Mask:
        return np.isin(events.track, self.trainer_threads)

    def named(self, events: Events, pattern: str) -> Mask:
        return self.of_the_trainer(events, self.names.match(events, pattern))

    def of_the_trainer(self, events: Events, chosen: Mask) -> Mask:
        """Return those of the chosen events that are the trainer's. They are usually few."""
        rows = np.flatnonzero(chosen)
        own = np.zeros(len(events), dtype=bool)
        own[rows] = np.isin(events.track[rows], self.trainer_threads)
        return own

    def during(self, events: Events, pattern: str) -> Intervals:
        return Intervals.of(events, self.named(events, pattern))

    @cached_property
    def loading(self) -> Intervals:
        trace = self.trace
        return self.during(trace.ranges, names.LOADER) | self.during(
            trace.frames, names.LOADER_FRAME
        )

    @cached_property
    def first_uses(self) -> tuple[Floats, Mask]:
        """Return when each kernel started, and whether it is the first of its name."""
        kernels = self.computes | self.communicates
        is_new = np.zeros(np.count_nonzero(kernels), dtype=bool)
        is_new[np.unique(self.work.name[kernels], return_index=True)[1]] = True
        return self.work.start_us[kernels], is_new

    @cached_property
    def main_stream(self) -> Mask:
        if not self.computes.any():
            return np.ones(len(self.work), dtype=bool)
        streams, stream = np.unique(self.work.track[self.computes], return_inverse=True)
        busiest = streams[np.bincount(stream, self.work.duration_us[self.computes]).argmax()]
        return self.work.track == busiest  # type: ignore[no-any-return]

    @cached_property
    def _progress_us(self) -> tuple[Floats, Floats]:
        rows = np.flatnonzero(self.main_stream)
        rows = rows[np.argsort(self.launched_us[rows], kind="stable")]
        done_us = np.maximum.accumulate(np.append(-np.inf, self.work.end_us[rows]))
        return self.launched_us[rows], done_us

    def reached_us(self, host_us: Floats) -> Floats:
        """Return what events recorded at these times on the model's stream would have read."""
        launched_us, done_us = self._progress_us
        return np.maximum(host_us, done_us[np.searchsorted(launched_us, host_us, "left")])


def is_among(keys: Ints, among: Ints) -> Mask:
    """Do as np.isin, but several times as fast on keys that are sparse and almost in order."""
    if not len(among):
        return np.zeros(len(keys), dtype=bool)
    ordered = np.sort(among, kind="stable")
    found: Mask = ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys
    return found


def _rows_of(keys: Ints, among: Ints) -> Ints:
    if not len(among):
        return np.full(len(keys), -1)
    order = np.argsort(among, kind="stable")
    rows = order[np.minimum(np.searchsorted(among[order], keys), len(among) - 1)]
    return np.where((among[rows] == keys) & (keys != 0), rows, -1)


class Waits(NamedTuple):
    """The calls in which the host waits for the device: syncs and blocking copies."""

    start_us: Floats
    end_us: Floats
    is_an_upload: Mask
    lead_us: Floats  # How far ahead of the device the host had been.


def find_waits(launches: Launches) -> Waits:
    calls = launches.trace.calls
    work = launches.work
    is_a_sync = launches.named(calls, names.SYNC)
    is_a_copy = launches.calls_of(launches.uploads | launches.downloads) & launches.is_the_trainers(
        calls
    )
    blocks = launches.calls_of(launches.names.match(work, names.PAGEABLE))
    blocks |= launches.names.match(calls, names.BLOCKING_COPY)
    rows = np.flatnonzero(is_a_sync | is_a_copy)
    start_us = calls.start_us[rows]
    end_us = calls.end_us[rows]
    is_awaited = np.zeros(len(rows), dtype=bool)
    is_awaited[:-1] = is_a_sync[rows[1:]] & (start_us[1:] - end_us[:-1] < AT_ONCE_US)
    is_awaited &= is_a_copy[rows]
    end_us = np.where(is_awaited, np.roll(end_us, -1), end_us)
    kept = (is_a_sync[rows] | blocks[rows] | is_awaited) & ~np.roll(is_awaited, 1)
    start_us = start_us[kept]
    end_us = end_us[kept]
    lead_us = Intervals.of(work, launches.computes | launches.communicates).within(start_us, end_us)
    return Waits(start_us, end_us, launches.calls_of(launches.uploads)[rows[kept]], lead_us)


def blamed_until_us(waits: Waits, idle: Intervals) -> Floats:
    """Return when each wait's blame ends: its lead would have run out, or the next begins."""
    if not len(idle) or not len(waits.end_us):
        return waits.end_us
    next_gap = np.minimum(np.searchsorted(idle.end_us, waits.end_us, "right"), len(idle) - 1)
    is_idle = idle.start_us[next_gap] <= waits.end_us
    restart_us = np.clip(idle.end_us[next_gap] - waits.end_us, 0, RESTART_US) * is_idle
    spent_us = idle.time_after(idle.before(waits.end_us) + np.maximum(waits.lead_us, restart_us))
    over_us: Floats = np.minimum(spent_us, np.append(waits.start_us[1:], np.inf))
    return over_us.clip(min=waits.end_us)
