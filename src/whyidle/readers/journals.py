"""Reads one journal into notes and tables."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from whyidle import journal, marks
from whyidle.model.run import Ints, Series, Stamps, Timeline, UnreadableError


@dataclass
class Lane:
    """One thread's tables. A loader's worker has no timeline."""

    timeline: Timeline | None
    samples: Ints | None
    fetches: Ints | None


@dataclass
class Contents:
    notes: list[dict[str, Any]] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    damaged: bool = False

    def all(self, name: str) -> list[dict[str, Any]]:
        return [note for note in self.notes if note["note"] == name]

    def last(self, name: str) -> dict[str, Any]:
        return next((note for note in reversed(self.notes) if note["note"] == name), {})


class _LaneBuilder:
    def __init__(self) -> None:
        self._columns: tuple[list[Any], ...] = [], [], [], []
        self._tables: defaultdict[int, list[Ints]] = defaultdict(list)
        self._next_row = 0

    def add_marks(self, first_row: int, rows: Ints) -> None:
        if first_row < self._next_row:
            return  # A repeated block.
        if first_row > self._next_row:
            # Stand-ins keep later marks at the indices that the stamps refer to.
            lost = np.zeros((len(rows), first_row - self._next_row), dtype=np.int64)
            lost[0], lost[1] = rows[0, 0], marks.BREAK << marks.SUBJECT_SHIFT
            self._append(lost)
        self._append(rows)

    def _append(self, rows: Ints) -> None:
        for pieces, values, kind in zip(self._columns, rows, ("i8", "u2", "i4", "i4"), strict=True):
            pieces.append(values.astype(kind))
        self._next_row += rows.shape[1]

    def add_rows(self, kind: int, rows: Ints) -> None:
        self._tables[kind].append(rows)

    def build(self) -> Lane:
        samples, fetches = self._rows(journal.SAMPLES, 1), self._rows(journal.FETCHES, 1)
        if not self._next_row:
            return Lane(None, samples, fetches)
        stamps = self._rows(journal.STAMPS, 0)
        host_us, code, key, size = map(np.concatenate, self._columns)
        timeline = Timeline(host_us, code, key, size, None if stamps is None else Stamps(*stamps))
        return Lane(timeline, samples, fetches)

    def _rows(self, kind: int, mark_column: int) -> Ints | None:
        """Less those that refer to marks which a torn file has lost."""
        if not self._tables[kind]:
            return None
        rows = np.concatenate(self._tables[kind], axis=1)
        rows = rows[:, rows[mark_column] < self._next_row]
        return rows if rows.size else None


def read_journal(path: Path) -> Contents:
    contents = Contents()
    lanes: defaultdict[int, _LaneBuilder] = defaultdict(_LaneBuilder)
    for block in journal.blocks(path.read_bytes()):
        contents.damaged |= block.after_damage
        if block.kind == journal.NOTE:
            note = journal.read_note(block)
            if note["note"] == "header" and note["version"] > journal.VERSION:
                raise UnreadableError(
                    f"{path}: recorded by a newer whyidle (format {note['version']}); upgrade"
                )
            contents.notes.append(note)
        elif block.kind in journal.COLUMNS:
            table = journal.read_table(block)
            rows = _decode(table.planes, journal.COLUMNS[block.kind])
            if block.kind == journal.MARKS:
                lanes[table.lane].add_marks(table.first_row, rows)
            else:
                lanes[table.lane].add_rows(block.kind, rows)
    contents.lanes = [lane.build() for lane in lanes.values()]
    return contents


def series_of(samples: list[dict[str, Any]]) -> Series | None:
    if not samples:
        return None
    names = {name for sample in samples for name in sample} - {"note", "index"}
    columns = {name: np.array([s.get(name) for s in samples], dtype=float) for name in names}
    return Series(columns.pop("unix_s"), columns)


def _decode(planes: bytes, columns: int) -> Ints:
    differences = np.frombuffer(planes, dtype=np.uint8).reshape(8, -1).T.copy().view("<i8")
    return differences.reshape(columns, -1).cumsum(axis=1)
