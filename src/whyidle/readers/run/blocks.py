"""Decodes one journal's blocks into notes, and into NumPy tables for each thread."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from whyidle import journal
from whyidle.journal import marks
from whyidle.model.arrays import Ints
from whyidle.model.timeline import DeviceMarks, Timeline, Trimmed
from whyidle.readers.run.excerpts import probe_if_long, read_excerpt
from whyidle.readers.run.mark_pieces import mark_columns, mark_pieces
from whyidle.readers.run.step_scan import Anchor
from whyidle.readers.run.stored import Blocks
from whyidle.readers.run.tables import batches, decode, extent, joined

# For each kind of table, the column that holds an index into the thread's marks.
MARK_COLUMNS = {journal.DEVICE_TIMES: 0, journal.SAMPLES: 1, journal.FETCHES: 1}


@dataclass
class ThreadTables:
    """One thread's tables. A DataLoader worker has no timeline."""

    timeline: Timeline | None
    samples: Ints | None
    fetches: Ints | None


class Contents(Blocks):
    """A journal's notes, and the tables of each of its threads."""

    takes_excerpts = True

    def __init__(self, data: bytes = b"") -> None:
        # For threads whose oldest marks were trimmed: the first row kept, and what came before.
        self._starts: dict[int, tuple[int, Trimmed]] = {}
        super().__init__(data)

    def last_time_us(self) -> int | None:
        """Return the time of the last mark or stack sample, or None if there is no mark."""
        if not any(kind == journal.MARKS for _, kind in self._tables):
            return None
        return max(
            extent(bodies[-1]).last[0]
            for (_, kind), bodies in self._tables.items()
            if kind in (journal.MARKS, journal.SAMPLES)
        )

    def long_step_count(self) -> int:
        """Return about how many steps its timelines have, of those that are read as excerpts."""
        timelines = (bodies for (_, kind), bodies in self._tables.items() if kind == journal.MARKS)
        return sum(long.step_count for long in map(probe_if_long, timelines) if long)

    def threads(
        self,
        with_causes: bool = True,
        wanted_us: Callable[[], Ints] | None = None,
        until_us: float = math.inf,
    ) -> Iterator[ThreadTables]:
        """Yield each thread's tables. Stack samples and fetches are decoded only `with_causes`.

        With `wanted_us`, a long timeline is an excerpt, which has the steps at those times. Any
        other has every mark of the blocks that begin by `until_us`.
        """
        for thread in dict.fromkeys(thread for thread, _ in self._tables):
            bodies = self._tables.get((thread, journal.MARKS), [])
            if wanted_us and self.takes_excerpts and (long := probe_if_long(bodies)):
                yield self._excerpt(thread, long.anchor, with_causes, wanted_us())
            else:
                yield self._whole(thread, with_causes, until_us)

    def _whole(self, thread: int, with_causes: bool, until_us: float) -> ThreadTables:
        first_row, trimmed = self._starts.get(thread, (0, Trimmed()))
        bodies = self._tables.get((thread, journal.MARKS), [])
        if until_us < math.inf:
            bodies = bodies[
                : bisect_right(bodies, until_us, key=lambda body: extent(body).first[0])
            ]
        columns = mark_columns(mark_pieces(bodies, first_row))
        marks_kept = range(first_row, first_row)
        tables = ThreadTables(timeline=None, samples=None, fetches=None)
        if columns:
            host_us, code, key, size = columns
            marks_kept = range(first_row, first_row + len(host_us))
            device_rows = self._rows(thread, journal.DEVICE_TIMES, marks_kept)
            on_device = _device_marks(device_rows)
            tables.timeline = Timeline(
                host_us, code, key, size, on_device, thread=thread, trimmed=trimmed
            )
        if with_causes:
            tables.samples = self._rows(thread, journal.SAMPLES, marks_kept)
            tables.fetches = self._rows(thread, journal.FETCHES, marks_kept)
        return tables

    def _excerpt(
        self, thread: int, anchor: Anchor, with_causes: bool, wanted_us: Ints
    ) -> ThreadTables:
        bodies = self._tables[thread, journal.MARKS]
        last = extent(bodies[-1])
        all_marks = range(last.first_row + last.row_count)
        samples = None
        fetches = None
        if with_causes:
            samples = self._rows(thread, journal.SAMPLES, all_marks)
            fetches = self._rows(thread, journal.FETCHES, all_marks)
        device_bodies = self._tables.get((thread, journal.DEVICE_TIMES), [])
        timeline, device_rows = read_excerpt(
            bodies, anchor, wanted_us, device_bodies, samples, fetches
        )
        timeline = replace(timeline, thread=thread, device_marks=_device_marks(device_rows))
        return ThreadTables(timeline, samples, fetches)

    def _rows(self, thread: int, kind: int, marks_kept: range) -> Ints | None:
        """Return a table without the rows whose marks were trimmed, or lost from a torn file."""
        bodies = self._tables.get((thread, kind), [])
        pieces = []
        for batch in batches(bodies):
            pieces.append(decode(batch, kind)[0])
            if pieces[-1][MARK_COLUMNS[kind], 0] >= marks_kept.stop:
                break
        if not pieces:
            return None
        rows = joined(pieces)
        mark = rows[MARK_COLUMNS[kind]]
        kept = mark < marks_kept.stop
        if marks_kept.start:
            mark -= marks_kept.start
            kept &= mark >= 0
        if kept.all():
            return rows
        if kept.any():
            return rows[:, kept]
        return None


def read_journal(path: Path, max_bytes: int = -1) -> Contents:
    """Return a journal with its recent file, or else only its first `max_bytes`."""
    contents = Contents()
    if max_bytes < 0:
        contents.read(path)
        return contents
    with path.open("rb") as file:
        contents.add(file.read(max_bytes))
    contents.check_version(path)
    return contents


def _device_marks(rows: Ints | None) -> DeviceMarks | None:
    """Return the events of the last card that was timed. An earlier one's have another origin."""
    if rows is None:
        return None
    moves = np.flatnonzero(DeviceMarks(*rows).pending_us == marks.NEW_CARD)
    return DeviceMarks(*rows[:, moves.max(initial=0) :])
