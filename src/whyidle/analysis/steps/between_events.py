"""Works out when the device reached the marks that have no event.

The device ends a segment some time after the host has left it, or after it has ended the one
before, whichever is later. That time, the segment's tail, is taken from the nearest fully timed
steps. If the device reached the next event sooner or later than that, the difference is shared
among the tails by how much each varies.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from whyidle.analysis.alike_marks import same_for_alike_marks
from whyidle.analysis.arrays import PIECE, distinct, is_any_of
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.timeline import DeviceMarks, Timeline

# A policy: tails are means over this many fully timed steps on either side.
WINDOWS_ON_EACH_SIDE = 2
# The model's tails are taken to vary by at least this share, so it gets what nothing explains.
MIN_MODEL_SPREAD_SHARE = 0.05
# A policy: a lag under this share of its tail's spread is the estimate's error, and no queue.
ERROR_SHARE = 0.1
# Of the first steps, which are all timed, this share may be warm-up.
WARMUP_SHARE = 0.1


class _Kinds(NamedTuple):
    """A segment's kind is its mark's, and whether an extra mark cuts it short."""

    distinct: Ints
    of_segments: Ints  # Indices into those.


@same_for_alike_marks
def _kinds_in(timeline: Timeline) -> _Kinds:
    kinds = (timeline.key * ~timeline.about(*marks.KEY_IS_A_COUNT)).astype(np.int64)
    kinds <<= marks.CODE_BITS
    kinds += timeline.code
    kinds <<= 1
    kinds[:-1] += timeline.about(marks.INSTANT)[1:]
    found = distinct(kinds)
    return _Kinds(found, found.searchsorted(kinds).astype(np.min_scalar_type(len(found))))


def _spread(group: Ints, values: Floats, group_count: int) -> Floats:
    """Return each group's standard deviation."""
    counts = np.maximum(np.bincount(group, minlength=group_count), 1)
    deviations = values - (np.bincount(group, values, group_count) / counts)[group]
    spread: Floats = np.sqrt(np.bincount(group, deviations**2, group_count) / counts)
    return spread


class Tails:
    """The tails of the segments that have an event at each end, for look-up by kind and place."""

    def __init__(self, timeline: Timeline, events: DeviceMarks, reached_us: Floats) -> None:
        mark = events.mark
        is_a_guide = (mark[1:] - mark[:-1] == 1) & (events.pending_us[1:] != marks.UNUSUAL)
        is_sparse = events.pending_us <= marks.SPARSE
        is_a_guide[: int(WARMUP_SHARE * is_sparse.argmax())] = False
        at = mark[:-1][is_a_guide]
        if timeline.excerpt:
            at = np.setdiff1d(at, timeline.excerpt.seams, assume_unique=True)
        tails_us = reached_us[1:][at] - np.maximum(reached_us[at], timeline.host_us[1:][at])
        tails_us = np.maximum(tails_us, 0)
        kinds, self._kind_numbers = _kinds_in(timeline)
        numbers = self._kind_numbers[at]
        timed_kinds = kinds[np.bincount(numbers, minlength=len(kinds)) > 0]
        before = timeline.trimmed.device.tails_us
        # The kind 0 is no segment's. It stands for those that were never timed.
        self._kinds = np.array(sorted({0, *before, *timed_kinds.tolist()}))
        self._before_us, spread_before_us = np.array(
            [before.get(kind, (0.0, 0.0)) for kind in self._kinds.tolist()]
        ).T
        self._columns = self._kinds.searchsorted(kinds, "right") - 1  # By the kind's number.
        self._columns *= self._kinds[self._columns] == kinds
        column = self._columns.take(numbers)
        self._spread_us = np.maximum(_spread(column, tails_us, len(self._kinds)), spread_before_us)
        self._mark_count = len(timeline)
        order = column.astype(np.min_scalar_type(len(self._kinds))).argsort(kind="stable")
        self._places = (column * self._mark_count + at)[order]
        self._so_far_us = np.concatenate(([0], tails_us[order].cumsum()))
        in_windows = mark[~is_sparse]
        window_count = int(np.count_nonzero(in_windows[1:] - in_windows[:-1] > 2)) + 1
        # Marks in one stretch share their means, and there are never more means than marks.
        self._stretch = max((len(timeline) - len(in_windows)) // window_count, len(self._kinds))

    def of(self, at: Ints) -> tuple[Ints, Floats]:
        """Return the mean and the spread of the tails of these segments, which are in order."""
        column = self._columns.take(self._kind_numbers.take(at))
        row = at // self._stretch
        means_us = self._means_us(np.arange(row[0], row[-1] + 1) * self._stretch)
        row -= row[0]
        row *= len(self._kinds)
        row += column
        return means_us.round().astype(np.int64).take(row), self._spread_us.take(column)

    def latest(self) -> dict[int, tuple[float, float]]:
        """Return each kind's mean and spread at the timeline's end."""
        means_us = self._means_us(np.array([self._mark_count - self._stretch]))[0]
        pairs_us = zip(means_us.tolist(), self._spread_us.tolist(), strict=True)
        return dict(zip(self._kinds.tolist(), pairs_us, strict=True))

    def _means_us(self, starts: Ints) -> Floats:
        """Return a row for each stretch that starts at these marks, and a column for each kind."""
        reach = WINDOWS_ON_EACH_SIDE * self._stretch
        edges = np.array([[0, *(starts - reach).tolist()], [0, *(starts + reach).tolist()]])
        edges[1] += self._stretch
        edges[1, 0] = self._mark_count  # The first row is of the whole timeline.
        edges = np.minimum(np.maximum(edges, 0), self._mark_count)
        origins = np.arange(len(self._kinds)) * self._mark_count
        first, stop = np.searchsorted(self._places, origins + edges[:, :, None])
        means_us = (self._so_far_us[stop] - self._so_far_us[first]) / np.maximum(stop - first, 1)
        # A kind that was not timed nearby gets the whole timeline's mean.
        overall_us = np.where(stop[0] > first[0], means_us[0], self._before_us)
        nearby_us: Floats = np.where(stop[1:] > first[1:], means_us[1:], overall_us)
        return nearby_us


def fill_between_events(timeline: Timeline, events: DeviceMarks, reached_us: Floats) -> None:
    """Fill in `reached_us` at the marks that the probe chose to give no event."""
    mark = events.mark
    gaps = np.flatnonzero((mark[1:] - mark[:-1] > 1) & (events.pending_us[1:] <= marks.SPARSE))
    if not len(gaps):
        return
    tails = Tails(timeline, events, reached_us)
    piece = mark[gaps] // (PIECE // 4)  # Small enough to stay in the cache.
    for first, stop in pairwise([0, *np.flatnonzero(piece[1:] != piece[:-1]) + 1, len(gaps)]):
        before = gaps[first:stop]
        stalled = events.pending_us[1:][before] == marks.UNUSUAL
        _fill(timeline, tails, reached_us, mark[before], mark[1:][before], stalled)


def _fill(
    timeline: Timeline, tails: Tails, reached_us: Floats, starts: Ints, stops: Ints, stalled: Mask
) -> None:
    """Fill in the gaps from each of `starts` to its stop. Arrays have a row for each segment."""
    lengths = stops - starts
    last = lengths.cumsum() - 1
    first = last - lengths + 1
    at = np.arange(last[-1] + 1) + (starts - first).repeat(lengths)
    left_us = timeline.host_us[1:].take(at)
    tail_us, spread_us = tails.of(at)
    so_far_us = tail_us.cumsum()

    # Less the tails so far, each end is a running maximum, which starts anew in each gap.
    base_us = left_us.copy()
    base_us[first] = np.maximum(left_us[first], reached_us[starts])
    base_us -= so_far_us - tail_us
    lift_us = (np.arange(len(starts)) * (np.ptp(base_us) + 1)).repeat(lengths)
    base_us = np.fmax.accumulate(base_us + lift_us) - lift_us  # Quicker than np.maximum's.
    ends_us = (base_us + so_far_us).astype(float)

    # Each tail's share is its covariance with the whole. The model's tails vary together.
    in_the_model = is_any_of(timeline.activity.take(at), *MODEL, marks.BACKWARD)
    error_us = ERROR_SHARE * spread_us * in_the_model
    np.maximum(spread_us, MIN_MODEL_SPREAD_SHARE * tail_us * in_the_model, out=spread_us)
    # A host that took unusually long may have launched unusual work, unless it was fetching.
    long = last[stalled & (timeline.code[stops - 1] & marks.ACTIVITY_MASK != marks.INPUT)]
    spread_us[long] = np.maximum(spread_us[long], left_us[long] - timeline.host_us[at[long]])
    # An event says nothing of the work before the last time that the device waited for the host.
    spread_us *= base_us == base_us[last].repeat(lengths)
    together_us = np.add.reduceat(spread_us * in_the_model, first).repeat(lengths)
    weights = spread_us * np.where(in_the_model, together_us, spread_us)
    weights /= np.maximum(np.add.reduceat(weights, first), 1).repeat(lengths)
    shares = weights.cumsum()
    shares -= (shares[first] - weights[first]).repeat(lengths)
    stopped_us = reached_us[stops]
    ends_us += shares * (stopped_us - ends_us[last]).repeat(lengths)
    # A copy that stalled may have waited for any work since the last event, so it is not blamed.
    waited = stalled & (lengths > 1) & (timeline.code[stops - 1] & marks.ACTIVITY_MASK == marks.H2D)
    waited &= timeline.key[stops - 1] & marks.BLOCKING > 0
    ends_us[last[waited] - 1] = stopped_us[waited] - tail_us[last[waited]]
    np.minimum(ends_us, stopped_us.repeat(lengths), out=ends_us)
    np.copyto(ends_us, left_us, where=ends_us < left_us + error_us)
    ends_us[last] = stopped_us
    reached_us[1:][at] = ends_us
