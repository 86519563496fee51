"""Set operations on intervals of time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from whyidle.model.arrays import Floats, Mask
from whyidle.model.trace import Events


@dataclass(frozen=True)
class Intervals:
    """A set of intervals of time, in order, of which none overlaps another."""

    start_us: Floats
    end_us: Floats

    @classmethod
    def between(cls, start_us: ArrayLike, end_us: ArrayLike) -> Intervals:
        starts, ends = np.atleast_1d(np.asarray(start_us, float), np.asarray(end_us, float))
        lasts = ends > starts
        if not (lasts.all() and (starts[1:] >= starts[:-1]).all()):
            (rows,) = np.nonzero(lasts)
            rows = rows[np.argsort(starts[rows], kind="stable")]
            starts = starts[rows]
            ends = ends[rows]
        reach = np.maximum.accumulate(ends)
        opens = np.ones(len(starts), dtype=bool)
        opens[1:] = starts[1:] > reach[:-1]
        return cls(starts[opens], reach[np.roll(opens, -1)])

    @classmethod
    def of(cls, events: Events, rows: Mask | slice = slice(None)) -> Intervals:
        return cls.between(events.start_us[rows], events.end_us[rows])

    def __len__(self) -> int:
        return len(self.start_us)

    def __getitem__(self, rows: Mask) -> Intervals:
        return Intervals(self.start_us[rows], self.end_us[rows])

    def __invert__(self) -> Intervals:
        return Intervals(np.append(-np.inf, self.end_us), np.append(self.start_us, np.inf))

    def __or__(self, other: Intervals) -> Intervals:
        starts = np.append(self.start_us, other.start_us)
        return Intervals.between(starts, np.append(self.end_us, other.end_us))

    def __and__(self, other: Intervals) -> Intervals:
        if len(other) < len(self):  # Each of its own intervals costs two searches.
            return other & self
        first = np.searchsorted(other.end_us, self.start_us, "right")
        counts = np.maximum(np.searchsorted(other.start_us, self.end_us, "left") - first, 0)
        own = np.repeat(np.arange(len(self)), counts)
        theirs = np.arange(len(own)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        both = Intervals(
            np.maximum(self.start_us[own], other.start_us[theirs]),
            np.minimum(self.end_us[own], other.end_us[theirs]),
        )
        return both[both.duration_us > 0]

    def __sub__(self, other: Intervals) -> Intervals:
        if not len(other):
            return self
        return self & ~other

    @property
    def duration_us(self) -> Floats:
        return self.end_us - self.start_us

    @property
    def total_us(self) -> float:
        return float(self.duration_us.sum())

    def longer_than(self, duration_us: float) -> Intervals:
        return self[self.duration_us >= duration_us]

    @cached_property
    def _sums_us(self) -> Floats:
        return np.append(0, np.cumsum(self.duration_us))

    def before(self, times_us: Floats) -> Floats:
        """Return how much of the set lies before each time."""
        begun = np.searchsorted(self.start_us, times_us, "right")
        still_to_come_us = np.maximum(np.append(-np.inf, self.end_us)[begun] - times_us, 0)
        covered_us: Floats = self._sums_us[begun] - still_to_come_us
        return covered_us

    def within(self, start_us: Floats, end_us: Floats) -> Floats:
        return self.before(end_us) - self.before(start_us)

    def time_after(self, covered_us: Floats) -> Floats:
        """Return the times by which so much of the set has gone by. It must not be empty."""
        row = np.clip(np.searchsorted(self._sums_us, covered_us, "left") - 1, 0, len(self) - 1)
        return np.minimum(self.start_us[row] + covered_us - self._sums_us[row], self.end_us[row])


EMPTY = Intervals(np.zeros(0), np.zeros(0))
