"""Decodes a thread's marks piece by piece, so that no more of them are held than are wanted."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from whyidle import journal
from whyidle.journal import marks
from whyidle.model.arrays import Ints
from whyidle.model.timeline import DeviceMarks
from whyidle.readers.run.tables import ROWS_AT_ONCE, batches, decode, first_row_of, joined

# Wanted marks that are closer than this, or that share a block, are decoded together.
NEAR_MARKS = 4096


def mark_pieces(bodies: list[bytes], next_row: int, columns: int | None = None) -> Iterator[Ints]:
    """Yield the marks from `next_row` on, with lost blocks filled in and repeated ones dropped."""
    for batch in batches(bodies):
        rows, counts = decode(batch, journal.MARKS, columns)
        for first_row, run in _runs(rows, counts, batch):
            # Placeholders keep later marks at the indices that other tables refer to.
            for start in range(next_row, first_row, ROWS_AT_ONCE):
                lost = np.zeros((len(run), min(first_row - start, ROWS_AT_ONCE)), dtype=np.int64)
                lost[0] = run[0, 0]
                lost[1] = marks.BREAK << marks.SUBJECT_SHIFT
                yield lost
            yield run[:, max(next_row - first_row, 0) :]
            next_row = max(next_row, first_row + run.shape[1])


def _runs(rows: Ints, counts: list[int], bodies: list[bytes]) -> Iterator[tuple[int, Ints]]:
    """Yield the first row's number and the rows of each stretch of blocks that follow on."""
    first_row = first_row_of(bodies[0])
    start = 0
    stop = 0
    for count, its_first_row in zip(counts, map(first_row_of, bodies), strict=True):
        if its_first_row != first_row + stop - start:
            yield first_row, rows[:, start:stop]
            first_row = its_first_row
            start = stop
        stop += count
    yield first_row, rows[:, start:]


def wanted_pieces(bodies: list[bytes], wanted: Ints) -> Iterator[Ints]:
    """Yield the marks with these indices, in order. Blocks that hold none are not decoded."""
    first_rows = list(map(first_row_of, bodies))
    gaps = np.flatnonzero(np.diff(wanted) > NEAR_MARKS)
    before, after = np.searchsorted(first_rows, [wanted[gaps], wanted[gaps + 1]], "right")
    for near in np.split(wanted, gaps[after > before] + 1):  # So that none is decoded twice.
        row = int(near[0])
        first_block = max(bisect_right(first_rows, row) - 1, 0)
        stop_block = bisect_left(first_rows, near[-1] + 1)
        for rows in mark_pieces(bodies[first_block:stop_block], row):
            start, stop = np.searchsorted(near, [row, row + rows.shape[1]])
            yield rows.take(near[start:stop] - row, axis=1)
            row += rows.shape[1]


def mark_columns(pieces: Iterable[Ints]) -> list[Any]:
    """Return the pieces as a timeline's four columns, or nothing if there are none."""
    narrow = [
        [row.astype(dtype) for row, dtype in zip(rows, ("i8", "u2", "i4", "i4"), strict=True)]
        for rows in pieces
    ]
    if not narrow:
        return []
    # They are emptied column by column, so that none is held twice.
    return [joined([piece.pop(0) for piece in narrow]) for _ in range(len(narrow[0]))]


def device_marks(rows: Ints | None) -> DeviceMarks | None:
    """Return the events of the last card that was timed. An earlier one's have another origin."""
    if rows is None:
        return None
    moves = np.flatnonzero(DeviceMarks(*rows).pending_us == marks.NEW_CARD)
    return DeviceMarks(*rows[:, moves.max(initial=0) :])
