"""Finds the rows of a block that are shaped like rows that were read, and converts them at once.

Every other line still goes to the readers, in order. So does the last row before each such line,
which leaves a reader in the state that it would have had after reading them all.
"""

from __future__ import annotations

import bisect
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.readers.logs.batches import Fields
from whyidle.readers.logs.blocks import Block
from whyidle.readers.logs.byte_columns import (
    CellCutter,
    Cells,
    can_convert,
    convert_columns,
    distinct,
    times_in,
)
from whyidle.readers.logs.cells import parse_time_s
from whyidle.readers.logs.lines import MAX_SHAPES, Line, LineReader, LogReader
from whyidle.readers.logs.prefixes import split_prefix
from whyidle.readers.logs.rows import Readings

# Fewer rows of one source in a block are read sooner one by one.
FEWEST_ROWS = 64
MAX_KNOWN_SHAPES = 4 * MAX_SHAPES  # Of all sources.

_DIGIT = re.compile(rb"\d")


class RowFormat(NamedTuple):
    """Where a reader puts its rows, and what it takes their cells for."""

    readings: Readings
    fields: Fields
    state: object  # Whatever else decides which lines are rows.


class RowReader(LogReader):
    """Reads a format in which each row is a line, and a line's shape tells whether it is one."""

    def row_format(self) -> RowFormat | None:
        """Return how the next row would be read, or None if it must be looked at."""
        raise NotImplementedError

    def cells_of(self, line: Line) -> Sequence[str] | None:
        """Return the cells of the line just taken, if any line of its shape is such a row."""
        raise NotImplementedError

    def count_rows(self, row_count: int) -> None:
        """Take note of rows that went to the readings without being offered."""


class _Prefix(NamedTuple):
    """What stands before a row."""

    end: int
    time_start: int
    time_end: int
    names_a_source: bool


@dataclass
class _Known:
    """The shapes of one source's rows in one format."""

    reader: RowReader
    format: RowFormat
    # By shape, the start and width of the prefix's time and of each cell, as 16-bit integers.
    spans: dict[bytes, bytes] = field(default_factory=dict)
    # A reader that is offered lines sooner may begin to want one of those shapes, after a line
    # of a new kind, such as its header. So the next row of each is then offered.
    still_its_own: set[bytes] = field(default_factory=set)
    of_others: set[bytes] = field(default_factory=set)  # Of the lines that other readers took.


class _Rows:
    """One source's rows of known shapes in a block, and how far its readers have got."""

    def __init__(self, known: _Known, block: Block, lines: Ints) -> None:
        self.known = known
        self.lines: list[int] = lines.tolist()
        self.shapes = [block.shapes[number] for number in block.shape_numbers[lines].tolist()]
        self.passed_count = 0
        self.runs: list[tuple[int, int, str]] = []  # Start, end and date of those not offered.


class Bulk:
    """Learns rows' shapes from what the readers take, and spares them the later ones."""

    def __init__(self, offer: Callable[[int], None], dates: dict[str, str]) -> None:
        self.row_count = 0  # Of those that were not offered.
        self._offer = offer  # Takes a line's position in the block.
        self._dates = dates
        self._known: dict[tuple[str, RowFormat], _Known] = {}
        self._latest: dict[str, _Known] = {}  # By source.
        self._prefixes: dict[bytes, _Prefix] = {}  # By shape.
        self._shape_count = 0
        self._rows: dict[str, _Rows] = {}  # By source.
        self._first_number = 0

    def note_taken(
        self, reader: LineReader, line: Line, raw: str, in_turn: Iterable[LineReader]
    ) -> None:
        """`in_turn` has the source's readers, in the order in which they are offered a line."""
        latest = self._latest.get(line.source)
        if latest and latest.reader is not reader and line.shape not in latest.of_others:
            readers = list(in_turn)
            if readers.index(reader) < readers.index(latest.reader):
                self.doubt(line.source)
            if line.shape and self._shape_count < MAX_KNOWN_SHAPES:
                self._shape_count += 1
                latest.of_others.add(line.shape)
        if not (line.shape and isinstance(reader, RowReader)) or line.is_open:
            return
        row_format = reader.row_format()
        if row_format is None:
            return
        known = latest
        if latest and latest.format != row_format:
            known = self._known.get((line.source, row_format))
        if known is None or line.shape not in known.spans:
            known = self._learn(_Known(reader, row_format), line, raw)
        if known:
            known.still_its_own.add(line.shape)
            self._latest[line.source] = known

    def doubt(self, source: str) -> None:
        """Offer the next row of each shape."""
        if source in self._latest:
            self._latest[source].still_its_own.clear()
        if source in self._rows:
            self._rows[source].known.still_its_own.clear()

    def _learn(self, new: _Known, line: Line, raw: str) -> _Known | None:
        if self._shape_count >= MAX_KNOWN_SHAPES or not raw.endswith(line.text):
            return None
        cells = new.reader.cells_of(line)
        if cells is None or not can_convert(new.format.fields, cells):
            return None
        data = raw.encode()
        _, time, source, _ = split_prefix(raw, line.source.split())
        end = len(data) - len(line.text.encode())
        time_start = data.rfind(time.encode(), 0, end)
        prefix = _Prefix(end, time_start, time_start + len(time.encode()), bool(source))
        # A cell may be the time that was taken for a prefix.
        spans = _spans(data, end, cells) or _spans(data, time_start, cells)
        if spans is None or (time and data.count(time.encode(), 0, end) > 1):
            return None
        known = self._known.setdefault((line.source, new.format), new)
        known.spans[line.shape] = array("h", [time_start, len(time.encode()), *spans]).tobytes()
        self._prefixes[line.shape] = prefix
        self._shape_count += 1
        return known

    def begin(self, block: Block) -> Mask:
        """Return which lines are held back. `catch_up` and `finish` see to them."""
        self._first_number = block.first_number
        is_held = np.zeros(len(block), dtype=bool)
        if not self._latest or block.is_open:
            return is_held
        for source, lines in self._lines_by_source(block):
            known = self._latest.get(source)
            if known and len(lines) >= FEWEST_ROWS:
                is_known = np.array(list(map(known.spans.__contains__, block.shapes)))
                rows = lines[is_known[block.shape_numbers[lines]]]
                if len(rows) >= FEWEST_ROWS:
                    self._rows[source] = _Rows(known, block, rows)
                    is_held[rows] = True
        return is_held

    def _lines_by_source(self, block: Block) -> Iterator[tuple[str, Ints]]:
        unknown = _Prefix(-1, 0, 0, False)
        table = np.array([self._prefixes.get(shape, unknown) for shape in block.shapes])
        ends, time_starts, time_ends, are_named = table.T
        yield "", np.flatnonzero(((ends >= 0) & (are_named == 0))[block.shape_numbers])
        lines = np.flatnonzero(are_named[block.shape_numbers])
        if not len(lines):
            return
        shapes = block.shape_numbers[lines]
        starts = block.starts[lines]
        cutter = CellCutter(block.text)
        examples, kinds = distinct(
            cutter.cut(starts, time_starts[shapes]),
            cutter.cut(starts + time_ends[shapes], (ends - time_ends)[shapes]),
        )
        hosts = {word for source in self._latest for word in source.split()}
        names = [split_prefix(block.line(at)[0], hosts)[2] for at in lines[examples].tolist()]
        sources, numbers = np.unique(names, return_inverse=True)
        order = np.argsort(numbers[kinds], kind="stable")
        groups = np.split(lines[order], np.cumsum(np.bincount(numbers[kinds]))[:-1])
        yield from zip(sources.tolist(), groups, strict=True)

    def catch_up(self, source: str, line_number: int) -> None:
        """Bring the source's readers up to this line."""
        rows = self._rows.get(source)
        if rows is None:
            return
        known = rows.known
        end = bisect.bisect_left(rows.lines, line_number - self._first_number, rows.passed_count)
        while rows.passed_count < end:
            start = stop = rows.passed_count
            if start < end - 1 and known.reader.row_format() == known.format:
                stop = _first_not_in(known.still_its_own, rows.shapes, start, end - 1)
                rows.runs.append((start, stop, self._dates.get(source, "")))
                known.reader.count_rows(stop - start)
            rows.passed_count = stop + 1
            self._offer(rows.lines[stop])

    def finish(self, block: Block) -> None:
        """Convert the rows that were not offered."""
        if not self._rows:
            return
        cutter = CellCutter(block.text)
        for source, rows in self._rows.items():
            self.catch_up(source, block.first_number + len(block))
            if any(start < stop for start, stop, _ in rows.runs):
                self.row_count += _convert(rows, block, cutter)
        self._rows = {}


def _first_not_in(allowed: set[bytes], shapes: list[bytes], start: int, end: int) -> int:
    for at in range(start, end):
        if shapes[at] not in allowed:
            return at
    return end


def _spans(line: bytes, at: int, cells: Sequence[str]) -> list[int] | None:
    """Return each cell's start and width, unless the line has a digit that is in none of them."""
    spans = []
    for cell in map(str.encode, cells):
        start = line.find(cell, at)
        if start < 0 or _DIGIT.search(line, at, start):
            return None
        spans += [start, len(cell)]
        at = start + len(cell)
    if _DIGIT.search(line, at):
        return None
    return spans


def _convert(rows: _Rows, block: Block, cutter: CellCutter) -> int:
    """Add the rows of the runs to their readings, and return how many there are."""
    run_starts, run_stops, dates = zip(*rows.runs, strict=True)
    lengths = np.subtract(run_stops, run_starts)
    skipped_counts = np.array(run_stops) - np.cumsum(lengths)
    lines = np.array(rows.lines)[np.arange(lengths.sum()) + np.repeat(skipped_counts, lengths)]
    readings, row_fields, _ = rows.known.format
    unknown = bytes(4 * (1 + len(row_fields)))
    packed = b"".join([rows.known.spans.get(shape, unknown) for shape in block.shapes])
    spans = np.frombuffer(packed, np.int16).reshape(len(block.shapes), -1, 2).T.astype(np.intp)
    shapes = block.shape_numbers[lines]
    starts = block.starts[lines]

    def cells_at(position: int) -> Cells:
        return cutter.cut(starts + spans[0, position][shapes], spans[1, position][shapes])

    def line_times_s() -> Floats:
        dates_s = np.repeat(list(map(parse_time_s, dates)), lengths)
        has_a_time = spans[1, 0][shapes] > 0
        if not has_a_time.any():
            return dates_s
        return np.where(has_a_time, times_in(cells_at(0)), dates_s)

    columns = [(each, cells_at(at)) for at, each in enumerate(row_fields, 1) if each]
    readings.add_batch(
        block.first_number + lines, convert_columns(columns, line_times_s, len(lines))
    )
    return len(lines)
