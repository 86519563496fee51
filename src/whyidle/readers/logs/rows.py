"""Collects a log's rows, and sorts them into a series for each GPU."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.errors import UnreadableError
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log
from whyidle.model.readings import Gpu, Series, fit_in_32_bits
from whyidle.readers.logs import limits
from whyidle.readers.logs.batches import MAX_GPUS, Batch, Fields, Identity, check_gpu_count, convert
from whyidle.readers.logs.cells import unwrap_midnight
from whyidle.readers.logs.fields import Field
from whyidle.readers.logs.interleaving import MAX_GPUS_PER_HOST, poll_starts
from whyidle.readers.logs.nodes import with_nodes_apart
from whyidle.readers.stream import OverTheLimit
from whyidle.units import count

BATCH_ROWS = 4096
MOST_ROWS = limits.LOG.line_count  # A line may hold a row for each GPU.


class UnreadRows(UnreadableError):
    """Rows that cannot be read. If they are most of a file's, the rest is not judged alone."""

    def __init__(self, message: str, row_count: int, are_sure: bool = True) -> None:
        super().__init__(message)
        self.are_sure = are_sure  # To be readings, and not a job's prints.
        self.row_count = row_count


class Readings:
    """The rows of a GPU log, stored by column, and the numbers of the lines that were garbled.

    Rows are converted a batch at a time, a column at once, since most cells repeat. A column has
    32 bits a row for as long as they hold each of its values exactly.
    """

    def __init__(self, format: str, layout: Layout | None = None) -> None:
        self.format = format
        self.identities: dict[Identity, int] = {}
        self.garbled_lines = array("i")
        self.header_lines = array("q")
        self._layout = layout or Layout()
        self._batch: list[tuple[int, str, Sequence[str]]] = []
        self._batch_fields: Fields = ()
        self._lines = array("i")
        self._identity_numbers = array("h")
        self._merged_count = 0  # Of the rows, as `add_batch` left them.
        self._times_s = array("d")
        self._has_own_times = False
        self._columns: dict[str, array[float]] = {}

    def __len__(self) -> int:
        """Return the number of sound rows."""
        self._convert_batch()
        if self._merged_count:
            self._merged_count = 0
            self._number_the_gpus(self.identity_numbers)
        return len(self._lines)

    def add(
        self, line: int, cells: Iterable[tuple[Field | None, str]], line_time: str = ""
    ) -> None:
        """Add a row. If one cell is garbled, skip the whole row: its columns may have shifted.

        `line_time` stands in where the row has no time of its own.
        """
        pairs = list(cells)
        self.add_row(line, tuple(pair[0] for pair in pairs), [pair[1] for pair in pairs], line_time)

    def add_row(self, line: int, row_fields: Fields, cells: Sequence[str], line_time: str) -> None:
        if row_fields != self._batch_fields or len(self._batch) >= BATCH_ROWS:
            self._convert_batch()
            self._batch_fields = row_fields
        self._batch.append((line, line_time, cells))

    def _convert_batch(self) -> None:
        if not self._batch:
            return
        lines, line_times, rows = zip(*self._batch, strict=True)
        self._batch = []
        self._store(np.array(lines), convert(self._batch_fields, rows, line_times))

    def add_batch(self, lines: Ints, batch: Batch) -> None:
        """Add rows that lie between those that were added one by one since the last call."""
        self._convert_batch()
        self._store(lines, batch)
        order = np.argsort(self.lines[self._merged_count :], kind="stable")
        arrays: list[array[Any]] = [self._lines, self._identity_numbers, self._times_s]
        for cells in (*arrays, *self._columns.values()):
            new = _view(cells)[self._merged_count :]
            new[:] = new[order]
        self._merged_count = len(self._lines)

    def _store(self, lines: Ints, batch: Batch) -> None:
        rows: Mask | slice = slice(None)
        if not batch.is_sound.all():
            rows = batch.is_sound
            _extend(self.garbled_lines, lines[~batch.is_sound])
        if len(self._lines) + len(lines) > MOST_ROWS:
            raise OverTheLimit(f"over the limit of {MOST_ROWS:,} readings in a log")
        self._has_own_times |= batch.has_own_times
        numbers = np.zeros(len(batch.identities), np.intp)
        for at in _in_order_of_appearance(batch.identity_numbers[rows]):
            identity = Identity(*batch.identities[at])
            numbers[at] = self.identities.setdefault(identity, len(self.identities))
        check_gpu_count(len(self.identities))
        for name in batch.values:
            if name not in self._columns:
                self._columns[name] = array("f", [math.nan]) * len(self._lines)
        missing = np.full(len(lines), np.nan)
        for name, cells in self._columns.items():
            values = batch.values.get(name, missing)[rows]
            if cells.typecode == "f" and not fit_in_32_bits(values):
                self._columns[name] = _extend(array("d"), _view(cells))
            _extend(self._columns[name], values)
        _extend(self._times_s, batch.times_s[rows])
        _extend(self._lines, lines[rows])
        _extend(self._identity_numbers, numbers[batch.identity_numbers[rows]])

    @property
    def header_rows(self) -> list[int]:
        """How many rows came before each header."""
        return list(map(int, np.searchsorted(self.lines, np.sort(self.header_lines))))

    @property
    def lines(self) -> Ints:
        return _view(self._lines)

    @property
    def identity_numbers(self) -> Ints:
        """Each row's position in `identities`."""
        return _view(self._identity_numbers)

    @property
    def times_s(self) -> Floats:
        times_s: Floats = _view(self._times_s)
        if not self._has_own_times and not np.isnan(times_s).all():
            # A date at the top of a job's output is not the time of each row below it.
            distinct_count = len(np.unique(times_s))
            rows_per_time = len(self) / max(len(self.identities) * distinct_count, 1)
            if rows_per_time > MAX_GPUS_PER_HOST or distinct_count == 1 < rows_per_time:
                return np.full(len(times_s), np.nan)
        return unwrap_midnight(times_s)

    @property
    def series(self) -> Series:
        """The rows of all GPUs together, in the log's order. It shares their memory."""
        columns = {name: _view(cells) for name, cells in self._columns.items()}
        return Series(self.times_s, columns)

    def sort_by_line(self) -> None:
        lines = self.lines
        if (lines[1:] < lines[:-1]).any():
            self.keep(np.argsort(lines, kind="stable"))

    def drop(self, is_dropped: Mask) -> None:
        if is_dropped.any():
            self.keep(~is_dropped)

    def drop_as_garbled(self, is_garbled: Mask) -> None:
        self.garbled_lines.extend(self.lines[is_garbled].tolist())
        self.drop(is_garbled)

    def keep(self, rows: Ints | Mask) -> None:
        """Keep only these rows, in this order, and the GPUs that they are of."""
        self._number_the_gpus(self.identity_numbers[rows])
        self._lines = _rows_of(self._lines, rows)
        self._times_s = _rows_of(self._times_s, rows)
        for name, cells in self._columns.items():
            self._columns[name] = _rows_of(cells, rows)

    def _number_the_gpus(self, numbers: Ints) -> None:
        """Take these for the rows' GPUs, and count those anew from the first that appears."""
        identities = list(self.identities)
        kept = _in_order_of_appearance(numbers)
        self.identities = {identities[old]: new for new, old in enumerate(kept)}
        renumbered = np.zeros(len(identities), np.int16)
        renumbered[kept] = range(len(kept))
        self._identity_numbers = _extend(array("h"), renumbered[numbers])

    def log(self, gpu_count: int | None = None) -> Log:
        """Return the rows split by GPU: by identity, or in rotation among each host's GPUs.

        The columns of readings move to the log, so that they are never held twice.
        """
        if not len(self):
            raise no_rows(self.format, self.garbled_lines)
        identities = list(self.identities)
        gpu_of_row = self.identity_numbers
        if gpu_count:
            identities, gpu_of_row = self._in_rotation(min(gpu_count, MAX_GPUS))
        series = self.series
        self._columns = {}
        gpus = _split_by_gpu(series, identities, gpu_of_row)
        if not (gpu_count and self._layout.gpu_count):
            try:
                gpus = with_nodes_apart(gpus, self.header_rows, self._layout.gpu_count)
            except UnreadableError as error:
                raise UnreadRows(f"{self.format} {error}", len(self)) from None
        return Log(self.format, gpus, gaps=garbled_line_gaps(self.garbled_lines))

    def _in_rotation(self, gpu_count: int) -> tuple[list[Identity], Ints]:
        """Return the GPUs, and each row's position among them."""
        identities = list(self.identities)
        numbers = self.identity_numbers
        hosts = host_of_row(identities, numbers)
        times_s = self.times_s
        keys = hosts * gpu_count
        for host in range(hosts.max() + 1):
            rows = np.flatnonzero(hosts == host)
            header_rows = np.searchsorted(rows, self.header_rows).tolist()
            starts = np.array(poll_starts(times_s[rows], header_rows, gpu_count))
            if np.diff([*starts, len(rows)]).max() < gpu_count:  # A header for each GPU.
                starts = starts[:1]
            turns = np.arange(len(rows))
            turns -= starts[np.searchsorted(starts, turns, side="right") - 1]
            keys[rows] += turns % gpu_count
        _, first_rows, gpu_of_row = np.unique(keys, return_index=True, return_inverse=True)
        return [identities[number] for number in numbers[first_rows]], gpu_of_row


def _view(cells: array[Any]) -> NDArray[Any]:
    return np.frombuffer(cells, cells.typecode)


def _extend(cells: array[Any], values: NDArray[Any]) -> array[Any]:
    cells.frombytes(np.ascontiguousarray(values, cells.typecode).view(np.uint8).data)
    return cells


def _rows_of(cells: array[Any], rows: Ints | Mask) -> array[Any]:
    return _extend(array(cells.typecode), _view(cells)[rows])


def _in_order_of_appearance(numbers: Ints) -> list[int]:
    found: dict[int, None] = {}
    for start in range(0, len(numbers), BATCH_ROWS):
        piece = numbers[start : start + BATCH_ROWS]
        if not found.keys() >= set(np.flatnonzero(np.bincount(piece)).tolist()):
            found |= dict.fromkeys(piece.tolist())
    return list(found)


def host_of_row(identities: Sequence[Identity], identity_numbers: Ints) -> Ints:
    """Return a number for each row's host, counted from the first that appears."""
    hosts: dict[str | None, int] = {}
    numbers = [hosts.setdefault(identity.host, len(hosts)) for identity in identities]
    return np.array(numbers)[identity_numbers]


def _split_by_gpu(series: Series, identities: list[Identity], gpu_of_row: Ints) -> list[Gpu]:
    """It empties `series`, a column at a time."""
    order = np.argsort(gpu_of_row, kind="stable")
    rows_by_gpu = np.split(order, np.cumsum(np.bincount(gpu_of_row))[:-1])
    parts = [Series(series.unix_s[rows], {}) for rows in rows_by_gpu]
    for name in list(series.columns):
        cells = series.columns.pop(name)
        for part, rows in zip(parts, rows_by_gpu, strict=True):
            part.columns[name] = cells[rows]
    count_by_host = {identity.host: 0 for identity in identities}
    gpus = []
    for identity, part in zip(identities, parts, strict=True):
        _add_total_memory(part)
        index = identity.number
        if index is None:
            index = count_by_host[identity.host]
        count_by_host[identity.host] += 1
        host = identity.host if len(count_by_host) > 1 else None
        gpus.append(Gpu(index, identity.uuid, identity.name, part, host=host))
    return sorted(gpus, key=lambda gpu: (gpu.host or "", gpu.index))


def _add_total_memory(series: Series) -> None:
    if "memory_total_bytes" not in series.columns and "memory_used_bytes" in series.columns:
        used_bytes = series.column("memory_used_bytes")
        series.columns["memory_total_bytes"] = used_bytes + series.column("memory_free_bytes")


def no_rows(format: str, garbled_lines: Sequence[int]) -> UnreadRows:
    why = "no readings"
    if garbled_lines:
        why = f"no row that fits its columns (the first is line {min(garbled_lines):,})"
    return UnreadRows(f"{format} with {why}", len(garbled_lines))


def garbled_line_gaps(lines: Sequence[int]) -> list[Gap]:
    """Return the report's note on these skipped lines, if there are any."""
    if not lines:
        return []
    why = f"Such a line is cut short or does not fit the columns. The first is line {min(lines):,}."
    return [Gap(GapId.UNREADABLE_LINES, what=count(len(lines), "unreadable line"), why=why)]
