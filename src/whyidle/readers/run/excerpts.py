"""Reads a long timeline as an excerpt: the marks of some steps, and the times of them all.

docs/architecture.md says why.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from whyidle import journal
from whyidle.journal import marks
from whyidle.model.arrays import Ints
from whyidle.model.timeline import DeviceMarks, Excerpt, Timeline
from whyidle.readers.run.mark_pieces import (
    NEAR_MARKS,
    device_marks,
    mark_columns,
    mark_pieces,
    wanted_pieces,
)
from whyidle.readers.run.step_choice import Choice, choose_steps, stride_for
from whyidle.readers.run.step_scan import Anchor, Scan, find_anchor, scan_steps
from whyidle.readers.run.tables import batches, decode, extent, first_row_of, row_count

PROBES = 3  # The anchor is looked for in this many places, since one may be a long validation.
PROBED_MARKS = (1 << 15, 1 << 18)  # The second is for steps of which the first holds too few.
_SCANNED_COLUMNS = 3


class Plan(NamedTuple):
    """What an excerpt must allow for."""

    noted_us: Callable[[], list[list[int]]]  # For each kind of note, the times that it is about.
    has_peers: bool  # It will be compared with other ranks' excerpts.
    cuts_at_first_work: bool = False


class LongTimeline(NamedTuple):
    """What a look at a few of a long timeline's blocks shows."""

    anchor: Anchor
    step_count: int  # An estimate.


def probe_if_long(bodies: list[bytes], has_peers: bool = True) -> LongTimeline | None:
    """Return None unless the timeline has enough steps for an excerpt, and they can be told."""
    if not bodies:
        return None
    mark_count = first_row_of(bodies[-1]) + row_count(bodies[-1])
    if stride_for(mark_count, mark_count, has_peers) == 1:
        return None
    starts = [len(bodies) * place // (PROBES + 1) for place in range(1, PROBES + 1)]
    for count in PROBED_MARKS:
        probes = [decode(next(batches(bodies[at:], count)), journal.MARKS)[0] for at in starts]
        if anchor := find_anchor(probes):
            break
    if anchor is None:
        return None
    steps_a_mark = max(len(anchor.find(rows[1], rows[2])) / rows.shape[1] for rows in probes)
    if stride_for(mark_count, mark_count * steps_a_mark, has_peers) == 1:
        return None
    return LongTimeline(anchor, round(mark_count * steps_a_mark))


def read_excerpt(
    bodies: list[bytes],
    anchor: Anchor,
    plan: Plan,
    device_bodies: list[bytes],
    samples: Ints | None,
    fetches: Ints | None,
) -> Timeline:
    """Return the kept marks and their device times. Samples and fetches are changed to match."""
    if plan.cuts_at_first_work:
        anchor = anchor._replace(lead=None)
    asked = [rows[1] for rows in (samples, fetches) if rows is not None]
    reader = _Reader(bodies, anchor, np.sort(np.concatenate([[0], *asked])), plan)
    if samples is not None:
        reader.move_samples(samples)
    if fetches is not None:
        reader.move(fetches[1])
    return reader.timeline(device_bodies)


class _Reader:
    """Scans one thread's marks, and then cuts each of its tables down to the kept steps.

    `asked` are the marks that its samples and fetches refer to, in order.
    """

    def __init__(self, bodies: list[bytes], anchor: Anchor, asked: Ints, plan: Plan) -> None:
        self._bodies = bodies
        self._anchor = anchor
        self._asked = asked[asked >= 0]
        self._scan = scan_steps(mark_pieces(bodies, 0, _SCANNED_COLUMNS), anchor, self._asked)
        self._choice = choose_steps(self._scan, plan.noted_us(), plan.has_peers)
        self._starts, self._stops = _kept_ranges(self._scan, self._choice)
        self._kept_marks = _indices(self._starts, self._stops)
        self._timeline = _marks_at(bodies, self._kept_marks)
        self._sample_steps: Ints = np.zeros(0, np.int32)
        self._sample_shifts_us: Ints = np.zeros(0, np.int64)

    def timeline(self, device_bodies: list[bytes]) -> Timeline:
        """Return the kept marks. Samples must have been moved before."""
        scan = self._scan
        timeline = self._timeline
        numbers = np.flatnonzero(self._choice.kept)
        kept_keys = timeline.key[timeline.begins(marks.COLLECTIVE)]
        moments = None
        if len(scan.moments):
            events = _events_in(device_bodies, scan.moments, scan.moments + 1, scan.moments)
            moments = replace(_marks_at(self._bodies, scan.moments), device_marks=events)
        excerpt = Excerpt(
            edges_us=scan.edges_us,
            stand_in=self._choice.stand_in,
            numbers=numbers,
            anchors=self._place_of(scan.anchors[numbers]),
            draw_weights=self._choice.draw_weight[numbers],
            are_evenly_drawn=self._choice.is_evenly_drawn[numbers],
            seams=np.cumsum(self._stops - self._starts)[:-1] - 1,
            skipped_collectives=dict(scan.collectives - Counter(kept_keys.tolist())),
            request_places=self._request_places(),
            sample_steps=self._sample_steps,
            sample_shifts_us=self._sample_shifts_us,
            is_cut_at_first_work=self._anchor.lead is None,
            moments=moments,
        )
        events = _events_in(device_bodies, self._starts, self._stops, self._kept_marks)
        return replace(timeline, device_marks=events, excerpt=excerpt)

    def move_samples(self, rows: Ints) -> None:
        """Let each stack sample refer to a kept mark, and note in which step it was taken."""
        steps, moved, mark_us = self.move(rows[1])
        host_us = self._timeline.host_us
        segments = rows[1, moved]
        since_us = np.minimum(rows[0, moved] - mark_us, host_us[segments + 1] - host_us[segments])
        self._sample_steps = np.full(rows.shape[1], -1, np.int32)
        self._sample_steps[moved] = steps
        self._sample_shifts_us = np.zeros(rows.shape[1], np.int64)
        self._sample_shifts_us[moved] = host_us[segments] + since_us - rows[0, moved]

    def move(self, at: Ints) -> tuple[Ints, Ints, Ints]:
        """Overwrite marks with their places in the excerpt, or with those of their stand-ins.

        Return the steps, the rows and the old marks' times of those that went to a stand-in.
        """
        scan = self._scan
        stand_in = self._choice.stand_in
        steps = (np.searchsorted(scan.edges, at, "right") - 1).clip(0, len(stand_in) - 1)
        moved = np.flatnonzero(stand_in[steps] != steps)
        steps = steps[moved]
        asked = np.searchsorted(self._asked, at[moved])
        first = scan.edges[stand_in[steps]]
        last = scan.edges[stand_in[steps] + 1] - 1
        since = at[moved] - scan.edges[steps]
        until = scan.edges[steps + 1] - 1 - at[moved]
        # Large steps of one kind differ in their middles, such as in their number of tokens.
        at[moved] = np.where(since < until, first + since, last - until).clip(first, last)
        at[at >= 0] = self._place_of(at[at >= 0])
        at[moved] = _nearest_with_code(self._timeline, at[moved], scan.asked_codes[asked])
        return steps, moved, scan.asked_us[asked]

    def _place_of(self, kept_marks: Ints) -> Ints:
        return np.searchsorted(self._kept_marks, kept_marks)

    def _request_places(self) -> Ints:
        """Return, for each kept request for a batch, how many its pass had made before it."""
        keys = self._scan.request_keys
        order = np.argsort(keys, kind="stable")
        at = _indices(*np.searchsorted(self._scan.requests, [self._starts, self._stops]))
        rank = np.empty(len(keys), np.int32)
        rank[order] = np.arange(len(keys), dtype=np.int32)
        return rank[at] - np.searchsorted(keys[order], keys[at])


def _marks_at(bodies: list[bytes], wanted: Ints) -> Timeline:
    return Timeline(*mark_columns(wanted_pieces(bodies, wanted)))


def _events_in(bodies: list[bytes], starts: Ints, stops: Ints, kept: Ints) -> DeviceMarks | None:
    """Return the device times of `kept`, the marks in these ranges, from only their blocks."""
    if not bodies:
        return None
    near = list(batches(bodies, NEAR_MARKS))
    first_marks = [extent(batch[0]).first[0] for batch in near[1:]]
    firsts = np.searchsorted(first_marks, starts, "right")
    lasts = np.searchsorted(first_marks, stops)
    wanted = [body for at in np.unique(_indices(firsts, lasts + 1)) for body in near[at]]
    pieces = []
    for batch in batches(wanted):
        rows = decode(batch, journal.DEVICE_TIMES)[0]
        ranges = slice(np.searchsorted(stops, rows[0, 0]), np.searchsorted(starts, rows[0, -1] + 1))
        rows = rows.take(_indices(*np.searchsorted(rows[0], [starts[ranges], stops[ranges]])), 1)
        rows[0] = np.searchsorted(kept, rows[0])
        if rows.size:
            pieces.append(rows)
    if not pieces:
        return None
    return device_marks(np.concatenate(pieces, axis=1))


def _kept_ranges(scan: Scan, choice: Choice) -> tuple[Ints, Ints]:
    """Return the first mark of each stretch of kept steps, and the mark after its last."""
    changes = scan.edges[np.flatnonzero(np.diff(choice.kept)) + 1]
    return np.append(0, changes[1::2]), np.append(changes[::2], scan.mark_count)


def _indices(starts: Ints, stops: Ints) -> Ints:
    """Return all the numbers in these ranges."""
    lengths = stops - starts
    indices: Ints = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
    return indices


def _nearest_with_code(timeline: Timeline, at: Ints, codes: Ints) -> Ints:
    """Return the nearest mark that has each code. Large steps of one kind differ in their marks."""
    for code in np.unique(codes[timeline.code[at] != codes]):
        having = np.flatnonzero(timeline.code[:-1] == code)
        if len(having):
            own = codes == code
            at[own] = having[np.searchsorted((having[1:] + having[:-1]) / 2, at[own])]
    return at
