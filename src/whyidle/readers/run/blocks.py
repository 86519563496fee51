"""Decodes one journal's blocks into notes, and into NumPy tables for each thread."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from whyidle import journal
from whyidle.model.arrays import Ints
from whyidle.model.timeline import Fetches, Timeline, Trimmed
from whyidle.readers.run.excerpts import Plan, probe_if_long, read_excerpt
from whyidle.readers.run.folded_fetches import Requested, read_fetches
from whyidle.readers.run.mark_pieces import device_marks, mark_columns, mark_pieces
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

    def first_fetches_us(self) -> list[int]:
        """Return when each thread that fetches began its first batch."""
        tables = self._tables.items()
        return [extent(each[0]).first[0] for (_, kind), each in tables if kind == journal.FETCHES]

    def long_step_count(self) -> int:
        """Return about how many steps its timelines have, of those that are read as excerpts."""
        timelines = (bodies for (_, kind), bodies in self._tables.items() if kind == journal.MARKS)
        return sum(long.step_count for long in map(probe_if_long, timelines) if long)

    def threads(
        self, with_causes: bool = True, plan: Plan | None = None, until_us: float = math.inf
    ) -> Iterator[ThreadTables]:
        """Yield each thread's tables. Stack samples and fetches are decoded only `with_causes`.

        With a plan, a long timeline is an excerpt. Any other has every mark of the blocks that
        begin by `until_us`.
        """
        for thread in dict.fromkeys(thread for thread, _ in self._tables):
            bodies = self._tables.get((thread, journal.MARKS), [])
            if plan and self.takes_excerpts and (long := probe_if_long(bodies, plan.has_peers)):
                yield self._excerpt(thread, long.anchor, with_causes, plan)
            else:
                yield self._whole(thread, with_causes, until_us)

    def fetching_threads(self, requested: Requested) -> Iterator[tuple[Fetches, Ints | None]]:
        """Yield the fetches and the stack samples of a loader's worker, which makes no marks."""
        for (thread, kind), bodies in self._tables.items():
            if kind == journal.FETCHES:
                samples = self._rows(thread, journal.SAMPLES, range(0))
                sampled_us: Ints = np.zeros(0, np.int64)
                if samples is not None:
                    sampled_us = samples[0]
                yield read_fetches(bodies, sampled_us, requested), samples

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
            on_device = device_marks(device_rows)
            tables.timeline = Timeline(
                host_us, code, key, size, on_device, thread=thread, trimmed=trimmed
            )
        if with_causes:
            tables.samples = self._rows(thread, journal.SAMPLES, marks_kept)
            tables.fetches = self._rows(thread, journal.FETCHES, marks_kept)
        return tables

    def _excerpt(self, thread: int, anchor: Anchor, with_causes: bool, plan: Plan) -> ThreadTables:
        bodies = self._tables[thread, journal.MARKS]
        last = extent(bodies[-1])
        all_marks = range(last.first_row + last.row_count)
        samples = None
        fetches = None
        if with_causes:
            samples = self._rows(thread, journal.SAMPLES, all_marks)
            fetches = self._rows(thread, journal.FETCHES, all_marks)
        device_bodies = self._tables.get((thread, journal.DEVICE_TIMES), [])
        timeline = read_excerpt(bodies, anchor, plan, device_bodies, samples, fetches)
        return ThreadTables(replace(timeline, thread=thread), samples, fetches)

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
