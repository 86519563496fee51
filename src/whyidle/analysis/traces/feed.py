"""One device's work, joined to the calls and threads that gave it that work."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.spans import Spans
from whyidle.model.run import Floats, Ints, Mask
from whyidle.model.trace import COPY, GRAPH, KERNEL, Events, Trace

# A thread that launches fewer of the kernels only prefetches or communicates.
TRAINER_SHARE = 0.05


class Feed:
    """With no device, it is the host's side alone."""

    def __init__(self, trace: Trace, device: int | None) -> None:
        self.trace, self.device, self.names = trace, device, names.Names(trace.names)
        is_own = trace.work.device == device
        self.work = work = trace.work if is_own.all() else trace.work[is_own]
        self.computes: Mask = (work.kind == KERNEL) | (work.kind == GRAPH)
        self.communicates = self.computes & self.names.match(work, names.COMMUNICATION)
        self.computes &= ~self.communicates
        self.uploads = (work.kind == COPY) & self.names.match(work, names.TO_THE_DEVICE)
        self.downloads = (work.kind == COPY) & self.names.match(work, names.TO_THE_HOST)
        self.busy = Spans.of(work)
        self.call = _rows_of(work.key, trace.calls.key)  # -1 where it was not recorded.
        self.has_a_call: Mask = self.call >= 0

    def of_the_call(self, column: Floats, otherwise: Floats) -> Floats:
        """For each piece of work."""
        values = otherwise.copy()
        values[self.has_a_call] = column[self.call[self.has_a_call]]
        return values

    def calls_of(self, work: Mask) -> Mask:
        chosen = np.zeros(len(self.trace.calls), dtype=bool)
        chosen[self.call[work & self.has_a_call]] = True
        return chosen

    @cached_property
    def launched_us(self) -> Floats:
        """Work that leads the trace, with no call on record, was launched before it began."""
        start_us = self.work.start_us
        launched_us = np.minimum(self.of_the_call(self.trace.calls.start_us, start_us), start_us)
        launched_us[: self.has_a_call.argmax() if len(self.work) else 0] = -np.inf
        return launched_us

    @cached_property
    def trainer_threads(self) -> Ints:
        """Those that run the loop and the model. Backward has its own."""
        ranges = self.trace.ranges
        in_the_loop = self.names.match(ranges, f"{names.STEP}|{names.OPTIMIZER}|{names.BACKWARD}")
        work = self.computes if self.computes.any() else np.ones(len(self.work), dtype=bool)
        lanes = self.trace.calls.lane[self.calls_of(work)] if len(self.work) else ranges.lane
        threads, counts = np.unique(lanes, return_counts=True)
        return np.union1d(threads[counts >= TRAINER_SHARE * len(lanes)], ranges.lane[in_the_loop])

    def is_the_trainers(self, events: Events) -> Mask:
        return np.isin(events.lane, self.trainer_threads)

    def named(self, events: Events, pattern: str) -> Mask:
        return self.names.match(events, pattern) & self.is_the_trainers(events)

    def during(self, events: Events, pattern: str) -> Spans:
        return Spans.of(events, self.named(events, pattern))

    @cached_property
    def loading(self) -> Spans:
        trace = self.trace
        return self.during(trace.ranges, names.LOADER) | self.during(
            trace.frames, names.LOADER_FRAME
        )

    @cached_property
    def first_uses(self) -> tuple[Floats, Mask]:
        """When each kernel started, and whether it is the first of its name."""
        kernels = self.computes | self.communicates
        is_new = np.zeros(np.count_nonzero(kernels), dtype=bool)
        is_new[np.unique(self.work.name[kernels], return_index=True)[1]] = True
        return self.work.start_us[kernels], is_new

    @cached_property
    def main_stream(self) -> Mask:
        if not self.computes.any():
            return np.ones(len(self.work), dtype=bool)
        streams, stream = np.unique(self.work.lane[self.computes], return_inverse=True)
        busiest = streams[np.bincount(stream, self.work.duration_us[self.computes]).argmax()]
        return self.work.lane == busiest  # type: ignore[no-any-return]

    @cached_property
    def _progress_us(self) -> tuple[Floats, Floats]:
        rows = np.flatnonzero(self.main_stream)
        rows = rows[np.argsort(self.launched_us[rows], kind="stable")]
        done_us = np.maximum.accumulate(np.append(-np.inf, self.work.end_us[rows]))
        return self.launched_us[rows], done_us

    def reached_us(self, host_us: Floats) -> Floats:
        """What events recorded at these times on the model's stream would have read."""
        launched_us, done_us = self._progress_us
        return np.maximum(host_us, done_us[np.searchsorted(launched_us, host_us, "left")])


def _rows_of(keys: Ints, among: Ints) -> Ints:
    if not len(among):
        return np.full(len(keys), -1)
    order = np.argsort(among, kind="stable")
    rows = order[np.minimum(np.searchsorted(among[order], keys), len(among) - 1)]
    return np.where((among[rows] == keys) & (keys != 0), rows, -1)
