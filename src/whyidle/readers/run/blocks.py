"""Decodes one journal's blocks into notes, and into NumPy tables for each thread."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whyidle import journal
from whyidle.errors import UnreadableError
from whyidle.journal import marks
from whyidle.model.run import DeviceMarks, Ints, Series, Timeline, Trimmed

BYTES_AT_ONCE = 1 << 17  # Decoding has a cost for each call, and needs memory for each row.
# For each kind of table, the column that holds an index into the thread's marks.
MARK_COLUMNS = {journal.DEVICE_TIMES: 0, journal.SAMPLES: 1, journal.FETCHES: 1}
_NAME_AT = len(b'K{"note":"')  # Where a note's name starts. K stands for the block's kind byte.


@dataclass
class ThreadTables:
    """One thread's tables. A DataLoader worker has no timeline."""

    timeline: Timeline | None
    samples: Ints | None
    fetches: Ints | None


class Contents:
    """A journal's blocks. They are decoded on each request, as in a large run most never are."""

    def __init__(self, data: bytes = b"") -> None:
        self.damaged = False
        self._notes: defaultdict[bytes, list[bytes]] = defaultdict(list)
        # By thread and kind of table.
        self._tables: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)
        # For threads whose oldest marks were trimmed: the first row kept, and what came before.
        self._starts: dict[int, tuple[int, Trimmed]] = {}
        self.add(data)

    def add(self, data: bytes) -> int:
        """Add the whole blocks in `data`, and return their size. The rest is an unfinished one."""
        bodies, damaged, end = journal.blocks(data)
        self.damaged |= damaged
        tables = defaultdict(list)
        # Locals, since the loop runs for every block of every rank.
        notes = self._notes
        note_kind = journal.NOTE
        prefix_bytes = journal.KIND_AND_THREAD_BYTES
        for body in bodies:
            if body[0] == note_kind:
                notes[body[_NAME_AT : body.find(b'"', _NAME_AT)]].append(body)
            else:
                tables[body[:prefix_bytes]].append(body)
        for key, table_bodies in tables.items():
            self._tables[int.from_bytes(key[1:], "little"), key[0]] += table_bodies
        return end

    def __bool__(self) -> bool:
        return bool(self._notes or self._tables)

    def all(self, name: str) -> list[dict[str, Any]]:
        """Return every note with this name, oldest first."""
        bodies = self._notes.get(name.encode())
        if not bodies:
            return []
        notes: list[dict[str, Any]] = json.loads(b"[%b]" % b",".join([body[1:] for body in bodies]))
        return notes

    def last(self, name: str) -> dict[str, Any]:
        """Return the newest note with this name, or an empty dict."""
        bodies = self._notes.get(name.encode())
        if not bodies:
            return {}
        note: dict[str, Any] = json.loads(bodies[-1][1:])
        return note

    def last_time_us(self) -> int | None:
        """Return the time of the last mark or stack sample, or None if there is no mark."""
        if not any(kind == journal.MARKS for _, kind in self._tables):
            return None
        return max(
            int(decode(bodies[-1:], kind)[0][0, -1])
            for (_, kind), bodies in self._tables.items()
            if kind in (journal.MARKS, journal.SAMPLES)
        )

    def threads(self, with_causes: bool = True) -> Iterator[ThreadTables]:
        """Yield each thread's tables. Stack samples and fetches are decoded only `with_causes`."""
        for thread in dict.fromkeys(thread for thread, _ in self._tables):
            first_row, trimmed = self._starts.get(thread, (0, Trimmed()))
            columns = _mark_columns(self._tables.get((thread, journal.MARKS), []), first_row)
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
            yield tables

    def _rows(self, thread: int, kind: int, marks_kept: range) -> Ints | None:
        """Return a table without the rows whose marks were trimmed, or lost from a torn file."""
        bodies = self._tables.get((thread, kind), [])
        pieces = [decode(batch, kind)[0] for batch in _batches(bodies)]
        if not pieces:
            return None
        rows = np.concatenate(pieces, axis=1)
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
    with path.open("rb") as file:
        contents = Contents(file.read(max_bytes))
    check_version(contents, path)
    return contents


def check_version(contents: Contents, path: Path) -> None:
    version = contents.last("header").get("version", journal.VERSION)
    if version > journal.VERSION:
        raise UnreadableError(f"{path}: recorded by a newer whyidle (format {version}); upgrade")


def _device_marks(rows: Ints | None) -> DeviceMarks | None:
    """Return the events of the last card that was timed. An earlier one's have another origin."""
    if rows is None:
        return None
    moves = np.flatnonzero(DeviceMarks(*rows).pending_us == marks.NEW_CARD)
    return DeviceMarks(*rows[:, moves.max(initial=0) :])


def _mark_columns(bodies: list[bytes], next_row: int) -> list[Any]:
    """Return the marks from `next_row` on, with lost blocks filled in and repeated ones dropped."""
    pieces = []
    for batch in _batches(bodies):
        rows, starts, first_rows = decode(batch, journal.MARKS)
        # A run is a stretch of blocks whose rows follow on from one another.
        runs = np.flatnonzero(np.append(True, np.diff(first_rows) != np.diff(starts)))
        for first_row, run in zip(
            first_rows[runs], np.split(rows, starts[runs[1:]], 1), strict=True
        ):
            if first_row > next_row:
                # Placeholders keep later marks at the indices that other tables refer to.
                lost = np.zeros((len(run), first_row - next_row), dtype=np.int64)
                lost[0] = run[0, 0]
                lost[1] = marks.BREAK << marks.SUBJECT_SHIFT
                pieces.append(_narrow_dtypes(lost))
            repeated_count = max(next_row - first_row, 0)
            pieces.append(_narrow_dtypes(run[:, repeated_count:]))
            next_row = max(next_row, first_row + run.shape[1])
    return _join_columns(pieces)


def _join_columns(pieces: list[list[Any]]) -> list[Any]:
    """Concatenate the pieces, emptying them column by column so that none is held twice."""
    if not pieces:
        return []
    column_count = len(pieces[0])
    return [np.concatenate([piece.pop(0) for piece in pieces]) for _ in range(column_count)]


def _narrow_dtypes(rows: Ints) -> list[Any]:
    return [row.astype(dtype) for row, dtype in zip(rows, ("i8", "u2", "i4", "i4"), strict=True)]


def _batches(bodies: list[bytes]) -> Iterator[list[bytes]]:
    at_once = BYTES_AT_ONCE * len(bodies) // max(sum(map(len, bodies)), 1) + 1
    return (bodies[at : at + at_once] for at in range(0, len(bodies), at_once))


def series_of(samples: list[dict[str, Any]]) -> Series | None:
    """Return the notes as a series with a column for each reading, or None if there are none."""
    if not samples:
        return None
    names = set().union(*samples) - {"note", "index"}
    columns = {name: np.array([note.get(name) for note in samples], dtype=float) for name in names}
    return Series(columns.pop("unix_s"), columns)


def decode(bodies: list[bytes], kind: int) -> tuple[Ints, Ints, Ints]:
    """Return the blocks' columns, each block's offset in them, and each block's first row number.

    A block stores the differences between rows, as 64-bit integers split into planes by byte.
    """
    columns = journal.COLUMNS[kind]
    first_rows, planes = zip(*map(journal.read_table, bodies), strict=True)
    counts = [len(data) // (8 * columns) for data in planes]
    shaped = [
        np.ndarray((8 * columns, count), "u1", data)
        for count, data in zip(counts, planes, strict=True)
    ]
    by_byte = np.concatenate(shaped, axis=1).reshape(8, columns, -1)
    interleaved = np.zeros((*by_byte.shape[1:], 8), np.uint8)
    for byte, column in np.argwhere(by_byte.any(axis=2)):  # Most are all zero.
        interleaved[column, :, byte] = by_byte[byte, column]
    differences = interleaved.view("<i8")[..., 0]
    # Each block starts with a value, not a difference, so take off where the last one ended.
    starts = np.cumsum(counts) - counts
    differences[:, starts[1:]] -= np.add.reduceat(differences, starts, axis=1)[:, :-1]
    return differences.cumsum(axis=1), starts, np.array(first_rows)
