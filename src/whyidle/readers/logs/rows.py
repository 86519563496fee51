"""Collects a log's rows, and sorts them into a series for each GPU."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Log
from whyidle.model.run import Floats, Gpu, Ints, Series
from whyidle.readers.logs import fields
from whyidle.readers.logs.cells import DAY_S, is_blank, parse_quantity, parse_time_s
from whyidle.readers.logs.fields import Field
from whyidle.units import count

MAX_GPUS = 4096


@dataclass(frozen=True)
class Identity:
    """What a row says about the GPU that it describes."""

    host: str | None = None
    index: int | None = None
    uuid: str | None = None
    bus: str | None = None
    name: str | None = None

    @property
    def is_unique(self) -> bool:
        return self.index is not None or bool(self.uuid or self.bus)


class Readings:
    """The rows of a GPU log, stored by column, and the numbers of the lines that were garbled."""

    def __init__(self, format: str) -> None:
        self.format = format
        self.identities: dict[Identity, int] = {}
        self.garbled_lines: list[int] = []
        self._identity_numbers = array("i")
        self._times_s = array("d")
        self._columns: dict[str, array[float]] = {}

    def __len__(self) -> int:
        return len(self._identity_numbers)

    def add(self, line: int, cells: Iterable[tuple[Field | None, str]]) -> None:
        """Add a row. If one cell is garbled, skip the whole row: its columns may have shifted."""
        words: dict[str, str] = {}
        values: dict[str, float] = {}
        for field, cell in cells:
            if field is None:
                continue
            if field.column in fields.TEXT_COLUMNS:
                if not is_blank(cell):
                    words.setdefault(field.column, cell)
                continue
            value = fields.value_of(field, cell)
            if value is None:
                self.garbled_lines.append(line)
                return
            earlier = values.get(field.column, math.nan)
            if math.isnan(earlier):
                values[field.column] = value
            elif field.column == fields.REASONS and not math.isnan(value):
                values[field.column] = int(earlier) | int(value)
        index = parse_quantity(words.get(fields.INDEX, ""))
        if index is None or index[0] > MAX_GPUS:
            self.garbled_lines.append(line)
        elif math.isnan(index[0]):
            self._append(words, None, values)
        else:
            self._append(words, int(index[0]), values)

    def _append(self, words: dict[str, str], index: int | None, values: dict[str, float]) -> None:
        host, uuid, bus, name = map(words.get, (fields.HOST, fields.UUID, fields.BUS, fields.NAME))
        identity = Identity(host, index, uuid, bus, name)
        identity_number = self.identities.setdefault(identity, len(self.identities))
        if identity_number >= MAX_GPUS:
            raise UnreadableError(f"over the limit of {MAX_GPUS:,} GPUs in a log")
        if fields.COUNT in words:
            gpu_count = parse_quantity(words[fields.COUNT])
            if gpu_count:
                values[fields.COUNT] = gpu_count[0]
        for column in values.keys() - self._columns.keys():
            self._columns[column] = array("d", [math.nan]) * len(self)
        for column, cells in self._columns.items():
            cells.append(values.get(column, math.nan))
        when = " ".join(words[part] for part in (fields.DATE, fields.TIME) if part in words)
        self._times_s.append(parse_time_s(when) if when else math.nan)
        self._identity_numbers.append(identity_number)

    @property
    def identity_numbers(self) -> Ints:
        """Each row's position in `identities`."""
        return np.array(self._identity_numbers)

    @property
    def series(self) -> Series:
        """The rows of all GPUs together, in the log's order."""
        columns = {name: np.array(cells) for name, cells in self._columns.items()}
        return Series(unwrap_midnight(np.array(self._times_s)), columns)

    def log(self, gpu_count: int | None = None) -> Log:
        """Return the rows split by GPU: by identity, or in rotation among `gpu_count` GPUs."""
        if not len(self):
            raise UnreadableError(f"{self.format} with {_why_no_rows(self.garbled_lines)}")
        identities = list(self.identities)
        gpu_of_row = self.identity_numbers
        if gpu_count:
            gpu_count = min(gpu_count, len(self), MAX_GPUS)
            identities = [identities[number] for number in gpu_of_row[:gpu_count]]
            gpu_of_row = np.arange(len(self)) % gpu_count
        series = self.series
        _add_total_memory(series.columns)
        gpus = _split_by_gpu(series, identities, gpu_of_row)
        return Log(self.format, gpus, gaps=garbled_line_gaps(self.garbled_lines))


def _split_by_gpu(series: Series, identities: list[Identity], gpu_of_row: Ints) -> list[Gpu]:
    order = np.argsort(gpu_of_row, kind="stable")
    rows_by_gpu = np.split(order, np.cumsum(np.bincount(gpu_of_row))[:-1])
    count_by_host = {identity.host: 0 for identity in identities}
    gpus = []
    for identity, rows in zip(identities, rows_by_gpu, strict=True):
        index = identity.index
        if index is None:
            index = count_by_host[identity.host]
        count_by_host[identity.host] += 1
        columns = {name: column[rows] for name, column in series.columns.items()}
        host = identity.host if len(count_by_host) > 1 else None
        readings = Series(series.unix_s[rows], columns)
        gpus.append(Gpu(index, identity.uuid, identity.name, readings, host=host))
    return sorted(gpus, key=lambda gpu: (gpu.host or "", gpu.index))


def _add_total_memory(columns: dict[str, Floats]) -> None:
    if "memory_total_bytes" not in columns and "memory_used_bytes" in columns:
        free_bytes = columns.get("memory_free_bytes", np.nan)
        columns["memory_total_bytes"] = columns["memory_used_bytes"] + free_bytes


def unwrap_midnight(times_s: Floats) -> Floats:
    """Return the times with a day added wherever a time with no date wraps around midnight."""
    steps_back = np.diff(times_s, prepend=times_s[:1]) < -DAY_S / 2
    return times_s + DAY_S * np.cumsum(steps_back & (times_s < DAY_S))


def _why_no_rows(garbled_lines: list[int]) -> str:
    if garbled_lines:
        return f"no row that fits its columns (the first is line {garbled_lines[0]:,})"
    return "no readings"


def garbled_line_gaps(lines: list[int]) -> list[Gap]:
    """Return the report's note on these skipped lines, if there are any."""
    if not lines:
        return []
    why = f"Such a line is cut short or does not fit the columns. The first is line {lines[0]:,}."
    return [Gap(GapId.UNREADABLE_LINES, what=count(len(lines), "unreadable line"), why=why)]
