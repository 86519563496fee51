"""Reads one journal into notes and timelines."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from whyidle import journal, marks
from whyidle.model.run import Ints, Stamps, Timeline, UnreadableError

_COLUMNS = {journal.MARKS: journal.MARK_COLUMNS, journal.STAMPS: journal.STAMP_COLUMNS}


@dataclass
class Contents:
    notes: list[dict[str, Any]] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    damaged: bool = False

    def all(self, name: str) -> list[dict[str, Any]]:
        return [note for note in self.notes if note["note"] == name]

    def last(self, name: str) -> dict[str, Any]:
        return next((note for note in reversed(self.notes) if note["note"] == name), {})


class _LaneBuilder:
    def __init__(self) -> None:
        self._columns: tuple[list[Any], ...] = [], [], [], []
        self._stamps: list[Ints] = []
        self._next_row = 0

    def add_marks(self, first_row: int, rows: Ints) -> None:
        if first_row < self._next_row:
            return  # A repeated block.
        if first_row > self._next_row:
            # Stand-ins keep later marks at the indices that the stamps refer to.
            lost = np.zeros((journal.MARK_COLUMNS, first_row - self._next_row), dtype=np.int64)
            lost[0], lost[1] = rows[0, 0], marks.BREAK << marks.SUBJECT_SHIFT
            self._append(lost)
        self._append(rows)

    def _append(self, rows: Ints) -> None:
        for pieces, values, kind in zip(self._columns, rows, ("i8", "u2", "i4", "i4"), strict=True):
            pieces.append(values.astype(kind))
        self._next_row += rows.shape[1]

    def add_stamps(self, rows: Ints) -> None:
        self._stamps.append(rows)

    def build(self) -> Timeline | None:
        if not self._next_row:
            return None
        stamps = None
        if self._stamps:
            rows = np.concatenate(self._stamps, axis=1)
            rows = rows[:, rows[0] < self._next_row]
            stamps = Stamps(*rows) if rows.size else None
        host_us, code, key, size = map(np.concatenate, self._columns)
        return Timeline(host_us, code, key, size, stamps)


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
        elif block.kind in _COLUMNS:
            table = journal.read_table(block)
            rows = _decode(table.planes, _COLUMNS[block.kind])
            if block.kind == journal.MARKS:
                lanes[table.lane].add_marks(table.first_row, rows)
            else:
                lanes[table.lane].add_stamps(rows)
    contents.timelines = [built for lane in lanes.values() if (built := lane.build())]
    return contents


def _decode(planes: bytes, columns: int) -> Ints:
    differences = np.frombuffer(planes, dtype=np.uint8).reshape(8, -1).T.copy().view("<i8")
    return differences.reshape(columns, -1).cumsum(axis=1)
