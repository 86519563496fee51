"""Reads one journal into notes and tables."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whyidle import journal, marks
from whyidle.model.run import Ints, Series, Stamps, Timeline, UnreadableError

BLOCKS_AT_ONCE = 512  # Decoding has a cost for each call, and needs memory for each row.
_NAME_AT = len(b'{"note":"')


@dataclass
class Lane:
    """One thread's tables. A loader's worker has no timeline."""

    timeline: Timeline | None
    samples: Ints | None
    fetches: Ints | None


class Contents:
    """Blocks are decoded each time that they are asked for, since most never are in a large run."""

    def __init__(self, data: bytes = b"") -> None:
        self._notes: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._tables: defaultdict[tuple[bytes, int], list[bytes]] = defaultdict(list)
        self.damaged = False
        for kind, payload, after_damage in journal.blocks(data):
            self.damaged |= after_damage
            if kind == journal.NOTE:
                self._notes[payload[_NAME_AT : payload.find(b'"', _NAME_AT)]].append(payload)
            else:
                self._tables[payload[: journal.LANE_BYTES], kind].append(payload)

    def __bool__(self) -> bool:
        return bool(self._notes or self._tables)

    def all(self, name: str) -> list[dict[str, Any]]:
        payloads = self._notes.get(name.encode())
        return json.loads(b"[%b]" % b",".join(payloads)) if payloads else []

    def last(self, name: str) -> dict[str, Any]:
        payloads = self._notes.get(name.encode())
        return json.loads(payloads[-1]) if payloads else {}

    def last_time_us(self) -> int | None:
        """Of any mark or stack sample. None if there is no mark."""
        if not any(kind == journal.MARKS for _, kind in self._tables):
            return None
        return max(
            int(_decode(payloads[-1:], kind)[0][0, -1])
            for (_, kind), payloads in self._tables.items()
            if kind in (journal.MARKS, journal.SAMPLES)
        )

    def lanes(self, with_causes: bool = True) -> Iterator[Lane]:
        for lane in dict.fromkeys(lane for lane, _ in self._tables):
            columns = _marks(self._tables.get((lane, journal.MARKS), []))
            count = len(columns[0]) if columns else 0
            stamps = self._rows(lane, journal.STAMPS, 0, count)
            timeline = None
            if columns:
                host_us, code, key, size = columns
                stamped = None if stamps is None else Stamps(*stamps)
                timeline = Timeline(host_us, code, key, size, stamped)
            samples, fetches = (
                self._rows(lane, kind, 1, count) if with_causes else None
                for kind in (journal.SAMPLES, journal.FETCHES)
            )
            yield Lane(timeline, samples, fetches)

    def _rows(self, lane: bytes, kind: int, mark_column: int, mark_count: int) -> Ints | None:
        """Less those that refer to marks which a torn file has lost."""
        pieces = [_decode(some, kind)[0] for some in _batched(self._tables.get((lane, kind), []))]
        if not pieces:
            return None
        rows = np.concatenate(pieces, axis=1)
        kept = rows[mark_column] < mark_count
        return rows if kept.all() else rows[:, kept] if kept.any() else None


def read_journal(path: Path, most_bytes: int = -1) -> Contents:
    with path.open("rb") as file:
        contents = Contents(file.read(most_bytes))
    version = contents.last("header").get("version", journal.VERSION)
    if version > journal.VERSION:
        raise UnreadableError(f"{path}: recorded by a newer whyidle (format {version}); upgrade")
    return contents


def _marks(payloads: list[bytes]) -> list[Any]:
    pieces, next_row = [], 0
    for some in _batched(payloads):
        rows, starts, first_rows = _decode(some, journal.MARKS)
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
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def _narrowed(rows: Ints) -> list[Any]:
    return [row.astype(kind) for row, kind in zip(rows, ("i8", "u2", "i4", "i4"), strict=True)]


def _batched(payloads: list[bytes]) -> Iterator[list[bytes]]:
    return (payloads[at : at + BLOCKS_AT_ONCE] for at in range(0, len(payloads), BLOCKS_AT_ONCE))


def series_of(samples: list[dict[str, Any]]) -> Series | None:
    if not samples:
        return None
    names = {name for sample in samples for name in sample} - {"note", "index"}
    columns = {name: np.array([s.get(name) for s in samples], dtype=float) for name in names}
    return Series(columns.pop("unix_s"), columns)


def _decode(payloads: list[bytes], kind: int) -> tuple[Ints, Ints, Ints]:
    """The blocks' columns; where each block starts in them; and the first row that each names."""
    columns = journal.COLUMNS[kind]
    first_rows, planes = zip(*map(journal.read_table, payloads), strict=True)
    counts = np.array([len(its) for its in planes]) // (8 * columns)
    blocks = [np.ndarray((8, columns, len(its) // (8 * columns)), np.uint8, its) for its in planes]
    differences = np.concatenate(blocks, axis=2).transpose(1, 2, 0).copy().view("<i8")[..., 0]
    # Each block starts with a value, not a difference, so take off where the last one ended.
    starts = np.cumsum(counts) - counts
    differences[:, starts[1:]] -= np.add.reduceat(differences, starts, axis=1)[:, :-1]
    return differences.cumsum(axis=1), starts, np.array(first_rows)
