"""Reads one journal into notes and tables."""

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
from whyidle.model.run import Ints, Series, Stamps, Timeline, Trimmed

BYTES_AT_ONCE = 1 << 17  # Decoding has a cost for each call, and needs memory for each row.
MARK_COLUMNS = {journal.STAMPS: 0, journal.SAMPLES: 1, journal.FETCHES: 1}
_NAME_AT = len(b'K{"note":"')  # K is the kind.


@dataclass
class Lane:
    """One thread's tables. A loader's worker has no timeline."""

    timeline: Timeline | None
    samples: Ints | None
    fetches: Ints | None


class Contents:
    """Blocks are decoded each time that they are asked for, since most never are in a large run."""

    def __init__(self, data: bytes = b"") -> None:
        self.damaged = False
        self._notes: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._tables: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)  # Lane, kind.
        self._starts: dict[int, tuple[int, Trimmed]] = {}  # Of lanes that begin past row 0.
        self.add(data)

    def add(self, data: bytes) -> int:
        """Returns how many bytes were used. The rest is a block that is not whole yet."""
        bodies, damaged, end = journal.blocks(data)
        self.damaged |= damaged
        notes, tables = self._notes, defaultdict(list)
        note, prefix = journal.NOTE, journal.KIND_AND_LANE_BYTES
        for body in bodies:
            if body[0] == note:
                notes[body[_NAME_AT : body.find(b'"', _NAME_AT)]].append(body)
            else:
                tables[body[:prefix]].append(body)
        for key, its in tables.items():
            self._tables[int.from_bytes(key[1:], "little"), key[0]] += its
        return end

    def __bool__(self) -> bool:
        return bool(self._notes or self._tables)

    def all(self, name: str) -> list[dict[str, Any]]:
        bodies = self._notes.get(name.encode())
        return json.loads(b"[%b]" % b",".join([body[1:] for body in bodies])) if bodies else []

    def last(self, name: str) -> dict[str, Any]:
        bodies = self._notes.get(name.encode())
        return json.loads(bodies[-1][1:]) if bodies else {}

    def last_time_us(self) -> int | None:
        """Of any mark or stack sample. None if there is no mark."""
        if not any(kind == journal.MARKS for _, kind in self._tables):
            return None
        return max(
            int(decode(bodies[-1:], kind)[0][0, -1])
            for (_, kind), bodies in self._tables.items()
            if kind in (journal.MARKS, journal.SAMPLES)
        )

    def lanes(self, with_causes: bool = True) -> Iterator[Lane]:
        for lane in dict.fromkeys(lane for lane, _ in self._tables):
            first_row, trimmed = self._starts.get(lane, (0, Trimmed()))
            columns = _marks(self._tables.get((lane, journal.MARKS), []), first_row)
            rows = range(first_row, first_row + (len(columns[0]) if columns else 0))
            stamps = self._rows(lane, journal.STAMPS, rows)
            timeline = None
            if columns:
                host_us, code, key, size = columns
                stamped = None if stamps is None else Stamps(*stamps)
                timeline = Timeline(host_us, code, key, size, stamped, lane=lane, trimmed=trimmed)
            samples, fetches = (
                self._rows(lane, kind, rows) if with_causes else None
                for kind in (journal.SAMPLES, journal.FETCHES)
            )
            yield Lane(timeline, samples, fetches)

    def _rows(self, lane: int, kind: int, marks_kept: range) -> Ints | None:
        """Less those that refer to marks which were forgotten, or which a torn file has lost."""
        pieces = [decode(some, kind)[0] for some in _batched(self._tables.get((lane, kind), []))]
        if not pieces:
            return None
        rows = np.concatenate(pieces, axis=1)
        mark = rows[MARK_COLUMNS[kind]]
        kept = mark < marks_kept.stop
        if marks_kept.start:
            mark -= marks_kept.start
            kept &= mark >= 0
        return rows if kept.all() else rows[:, kept] if kept.any() else None


def read_journal(path: Path, most_bytes: int = -1) -> Contents:
    with path.open("rb") as file:
        contents = Contents(file.read(most_bytes))
    check_version(contents, path)
    return contents


def check_version(contents: Contents, path: Path) -> None:
    version = contents.last("header").get("version", journal.VERSION)
    if version > journal.VERSION:
        raise UnreadableError(f"{path}: recorded by a newer whyidle (format {version}); upgrade")


def _marks(bodies: list[bytes], next_row: int) -> list[Any]:
    pieces = []
    for some in _batched(bodies):
        rows, starts, first_rows = decode(some, journal.MARKS)
        runs = np.flatnonzero(np.append(True, np.diff(first_rows) != np.diff(starts)))
        for first_row, run in zip(
            first_rows[runs], np.split(rows, starts[runs[1:]], 1), strict=True
        ):
            if first_row > next_row:
                # Stand-ins keep later marks at the indices that the stamps refer to.
                lost = np.zeros((len(run), first_row - next_row), dtype=np.int64)
                lost[0], lost[1] = run[0, 0], marks.BREAK << marks.SUBJECT_SHIFT
                pieces.append(_narrowed(lost))
            pieces.append(_narrowed(run[:, max(next_row - first_row, 0) :]))  # Less repeats.
            next_row = max(next_row, first_row + run.shape[1])
    return _joined(pieces)


def _joined(pieces: list[list[Any]]) -> list[Any]:
    """Empties the pieces column by column, so that a long run is not held twice."""
    widths = range(len(pieces[0]) if pieces else 0)
    return [np.concatenate([piece.pop(0) for piece in pieces]) for _ in widths]


def _narrowed(rows: Ints) -> list[Any]:
    return [row.astype(kind) for row, kind in zip(rows, ("i8", "u2", "i4", "i4"), strict=True)]


def _batched(bodies: list[bytes]) -> Iterator[list[bytes]]:
    at_once = BYTES_AT_ONCE * len(bodies) // max(sum(map(len, bodies)), 1) + 1
    return (bodies[at : at + at_once] for at in range(0, len(bodies), at_once))


def series_of(samples: list[dict[str, Any]]) -> Series | None:
    if not samples:
        return None
    names = set().union(*samples) - {"note", "index"}
    columns = {name: np.array([s.get(name) for s in samples], dtype=float) for name in names}
    return Series(columns.pop("unix_s"), columns)


def decode(bodies: list[bytes], kind: int) -> tuple[Ints, Ints, Ints]:
    """The blocks' columns; where each block starts in them; and the first row that each names."""
    columns = journal.COLUMNS[kind]
    first_rows, planes = zip(*map(journal.read_table, bodies), strict=True)
    counts = [len(its) // (8 * columns) for its in planes]
    shaped = [
        np.ndarray((8 * columns, n), "u1", its) for n, its in zip(counts, planes, strict=True)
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
