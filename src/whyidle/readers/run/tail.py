"""Follows a journal that is still being written, reading each byte once."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from whyidle import journal
from whyidle.journal import framing, readings
from whyidle.journal.scrapes import merge_scrapes
from whyidle.model.timeline import Trimmed
from whyidle.readers.run import notes
from whyidle.readers.run.blocks import MARK_COLUMNS, Contents
from whyidle.readers.run.stored import CHUNK_BYTES
from whyidle.readers.run.tables import extent, first_row_of, row_count

# A worker makes no marks, nor does a stuck trainer, so samples and fetches also go by their age.
# Those older than this go, but for the newest MIN_ROWS.
MAX_AGE_US = 640_000_000
MIN_ROWS = 1024
MAX_NOTES = 2048
MARKS_AT_ONCE = 1 << 15  # Measuring this many takes about 10 ms and 5 MB.

# Notes that come again and again. The others name things, and the probe limits their number.
_RECURRING = (
    *(b"vitals", b"loss", b"loader", b"workers", b"worker_ran_dry", b"gpu_programs"),
    *(b"compile_began", b"compile_ended", b"recompile", b"device_position"),
)


class Tail(Contents):
    """The recent part of a growing journal. Machine readings older than `span_s` are dropped.

    If that is infinite, the samples of a thread that makes marks go only with those.
    """

    takes_excerpts = False  # Its marks are trimmed by their indices.

    def __init__(self, span_s: float) -> None:
        self._span_s = span_s
        super().__init__()

    def catch_up(self, path: Path, chunk_bytes: int = 0) -> Iterator[None]:
        return super().catch_up(path, chunk_bytes or CHUNK_BYTES)

    def read_all(self, path: Path) -> None:
        for _ in self.catch_up(path):
            pass

    def oldest(self, mark_count: int) -> Tail:
        """Return the start, up to where a thread has that many marks. It is `self` if none has."""
        ends_us = []
        for thread, bodies in self._marks_by_thread().items():
            stop_row = self._starts.get(thread, (0,))[0] + mark_count
            stop = bisect_left(bodies, stop_row, 1, key=first_row_of)
            if stop < len(bodies):
                ends_us.append(_last_us(bodies[stop - 1]))
        if not ends_us:
            return self
        return self.up_to(min(ends_us))

    def up_to(self, host_us: int) -> Tail:
        """Return a copy to read from, without the blocks of marks that begin after that time."""
        start = copy.copy(self)
        start._tables = defaultdict(list)
        for thread, bodies in self._marks_by_thread().items():
            kept = bodies[: max(bisect_right(bodies, host_us, key=_first_us), 1)]
            start._tables[thread, journal.MARKS] = kept
            last = extent(kept[-1])
            for kind in MARK_COLUMNS:
                rows = self._tables.get((thread, kind), [])
                stop = bisect_left(rows, last.first_row + last.row_count, key=_first_mark)
                if stop:
                    start._tables[thread, kind] = rows[:stop]
        return start

    def forget_device_times(self) -> None:
        for thread in self._marks_by_thread():
            self._tables.pop((thread, journal.DEVICE_TIMES), None)

    def _marks_by_thread(self) -> dict[int, list[bytes]]:
        tables = self._tables.items()
        return {thread: bodies for (thread, kind), bodies in tables if kind == journal.MARKS}

    def _after_adding(self) -> None:
        self.forget_readings(self._span_s)
        for name in self._notes.keys() & _RECURRING:
            bodies = self._notes[name]
            del bodies[: _before_the_newest(MAX_NOTES, bodies, notes.note_count)]
        for (thread, kind), bodies in self._tables.items():
            goes_with_marks = math.isinf(self._span_s) and (thread, journal.MARKS) in self._tables
            if kind in (journal.SAMPLES, journal.FETCHES) and not goes_with_marks:
                count = _before_the_newest(MIN_ROWS, bodies, row_count)
                if count:
                    oldest_us = _last_us(bodies[-1]) - MAX_AGE_US
                    del bodies[: bisect_left(bodies, oldest_us, hi=count, key=_last_us)]

    def _drop_recent(self) -> None:
        oldest = self._notes.get(b"scrape", [])[:1]
        super()._drop_recent()
        if oldest and b"scrape" not in self._notes:
            # It has the values that stand still, which the merged scrapes will not repeat.
            scrape = notes.notes_in(oldest)[0]
            self._notes[b"scrape"] = [framing.note_body({**scrape, "unix_s": 0})]

    def forget(self, thread: int, mark_count: int, trimmed: Trimmed) -> None:
        """Drop a thread's oldest `mark_count` marks, and the rows that refer to them."""
        first_row = mark_count + self._starts.get(thread, (0,))[0]
        self._starts[thread] = first_row, trimmed
        bodies = self._tables[thread, journal.MARKS]
        del bodies[: max(bisect_right(bodies, first_row, key=first_row_of) - 1, 0)]
        for kind in MARK_COLUMNS:
            self._trim_rows(self._tables.get((thread, kind), []), first_row)

    def forget_blocks_before(self, host_us: int, trimmed: Trimmed) -> None:
        """Drop each thread's blocks that end before that time, without decoding their marks."""
        for thread, bodies in self._marks_by_thread().items():
            first = bisect_left(bodies, host_us, hi=len(bodies) - 1, key=_last_us)
            mark_count = first_row_of(bodies[first]) - self._starts.get(thread, (0,))[0]
            self.forget(thread, max(mark_count, 0), trimmed)

    def forget_blocks_of_readings(self, until_unix_s: float) -> None:
        """Drop the blocks that hold no later reading of the host or a GPU."""
        for name in self._notes.keys() & {b"gpu", b"host"}:
            bodies = self._notes[name]
            del bodies[: bisect_right(bodies, until_unix_s, key=notes.last_unix_s)]

    def _trim_rows(self, bodies: list[bytes], first_mark: int) -> None:
        def last_mark(body: bytes) -> int:
            return extent(body).last[MARK_COLUMNS[body[0] & framing.KIND_MASK]]

        del bodies[: bisect_left(bodies[:-1], first_mark, key=last_mark)]

    def forget_readings(self, span_s: float) -> None:
        """Drop the machine's readings that are older than its newest by more than `span_s`."""
        kept = {name: self._notes[name] for name in readings.THINNED if self._notes.get(name)}
        if not kept or math.isinf(span_s):
            return
        oldest_unix_s = max(notes.last_unix_s(bodies[-1]) for bodies in kept.values()) - span_s
        for name, bodies in kept.items():
            at = min(bisect_left(bodies, oldest_unix_s, key=notes.last_unix_s), len(bodies) - 1)
            if bodies[at][0] != framing.NOTE:  # Only some of its readings may be old.
                parsed = notes.notes_in([bodies[at]])
                parsed.sort(key=lambda note: note.get("unix_s") or 0)
                bodies[at : at + 1] = map(framing.note_body, parsed)
            first_kept = bisect_left(bodies, oldest_unix_s, at, key=notes.last_unix_s)
            if name == b"scrape":
                first_kept = min(first_kept, len(bodies) - 1)
                if first_kept:
                    scrapes = notes.notes_in(bodies[: first_kept + 1])
                    bodies[first_kept] = framing.note_body(merge_scrapes(scrapes))
            del bodies[:first_kept]


def _before_the_newest(count: int, bodies: list[bytes], count_of: Callable[[bytes], int]) -> int:
    """Return how many blocks come before those that hold the newest `count` rows or notes."""
    for at in reversed(range(len(bodies))):
        count -= count_of(bodies[at])
        if count <= 0:
            return at
    return 0


def _first_mark(body: bytes) -> int:
    return extent(body).first[MARK_COLUMNS[body[0] & framing.KIND_MASK]]


def _first_us(body: bytes) -> int:
    return extent(body).first[0]


def _last_us(body: bytes) -> int:
    return extent(body).last[0]
