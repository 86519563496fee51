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
from whyidle.readers.logs.cells import DAY_S, is_blank, quantity, time_s
from whyidle.readers.logs.fields import Field
from whyidle.units import count

MOST_GPUS = 4096


@dataclass(frozen=True)
class Identity:
    host: str | None = None
    index: int | None = None
    uuid: str | None = None
    bus: str | None = None
    name: str | None = None

    @property
    def is_unique(self) -> bool:
        return self.index is not None or bool(self.uuid or self.bus)


class Readings:
    def __init__(self, format: str) -> None:
        self.format = format
        self.identities: dict[Identity, int] = {}
        self.garbled_lines: list[int] = []
        self._owners, self._times_s = array("i"), array("d")
        self._columns: dict[str, array[float]] = {}

    def __len__(self) -> int:
        return len(self._owners)

    def add(self, line: int, cells: Iterable[tuple[Field | None, str]]) -> None:
        """A row with a cell that makes no sense is left out whole: its columns may have slipped."""
        words: dict[str, str] = {}
        values: dict[str, float] = {}
        for field, cell in cells:
            if field is None:
                continue
            if field.column in fields.IDENTITIES:
                if not is_blank(cell):
                    words.setdefault(field.column, cell)
            elif (value := fields.value_of(field, cell)) is None:
                self.garbled_lines.append(line)
                return
            elif math.isnan(before := values.get(field.column, math.nan)):
                values[field.column] = value
            elif field.column == fields.REASONS and not math.isnan(value):
                values[field.column] = int(before) | int(value)
        index = quantity(words.get(fields.INDEX, ""))
        if index is None or index[0] > MOST_GPUS:
            self.garbled_lines.append(line)
            return
        self._append(words, None if math.isnan(index[0]) else int(index[0]), values)

    def _append(self, words: dict[str, str], index: int | None, values: dict[str, float]) -> None:
        host, uuid, bus, name = map(words.get, (fields.HOST, fields.UUID, fields.BUS, fields.NAME))
        owner = self.identities.setdefault(
            Identity(host, index, uuid, bus, name), len(self.identities)
        )
        if owner >= MOST_GPUS:
            raise UnreadableError(f"over the limit of {MOST_GPUS:,} GPUs in a log")
        if cards := quantity(words.get(fields.COUNT, "x")):
            values[fields.COUNT] = cards[0]
        for column in values.keys() - self._columns.keys():
            self._columns[column] = array("d", [math.nan]) * len(self)
        for column, cells in self._columns.items():
            cells.append(values.get(column, math.nan))
        when = " ".join(words[part] for part in (fields.DATE, fields.TIME) if part in words)
        self._times_s.append(time_s(when) if when else math.nan)
        self._owners.append(owner)

    @property
    def owners(self) -> Ints:
        return np.array(self._owners)

    @property
    def series(self) -> Series:
        """All rows, whichever GPU they are of."""
        columns = {name: np.array(cells) for name, cells in self._columns.items()}
        return Series(past_midnight(np.array(self._times_s)), columns)

    def log(self, gpu_count: int | None = None) -> Log:
        """With `gpu_count`, so many GPUs take turns, row by row."""
        if not len(self):
            raise UnreadableError(f"{self.format} with {_no_rows(self.garbled_lines)}")
        series, owners, identities = self.series, self.owners, list(self.identities)
        if gpu_count:
            gpu_count = min(gpu_count, len(self), MOST_GPUS)
            identities = [identities[owner] for owner in owners[:gpu_count]]
            owners = np.arange(len(self)) % gpu_count
        _add_the_total(series.columns)
        order = np.argsort(owners, kind="stable")
        rows_of = np.split(order, np.cumsum(np.bincount(owners))[:-1])
        hosts = list(dict.fromkeys(identity.host for identity in identities))
        gpus, on_the_host = [], dict.fromkeys(hosts, 0)
        for identity, rows in zip(identities, rows_of, strict=True):
            index = on_the_host[identity.host] if identity.index is None else identity.index
            on_the_host[identity.host] += 1
            own = Series(series.unix_s[rows], {n: c[rows] for n, c in series.columns.items()})
            host = identity.host if len(hosts) > 1 else None
            gpus.append(Gpu(index, identity.uuid, identity.name, own, host=host))
        gpus.sort(key=lambda gpu: (gpu.host or "", gpu.index))
        return Log(self.format, gpus, gaps=skipped(self.garbled_lines))


def _add_the_total(columns: dict[str, Floats]) -> None:
    if "memory_total_bytes" not in columns and "memory_used_bytes" in columns:
        free_bytes = columns.get("memory_free_bytes", np.nan)
        columns["memory_total_bytes"] = columns["memory_used_bytes"] + free_bytes


def past_midnight(times_s: Floats) -> Floats:
    """Times of day start again."""
    steps_back = np.diff(times_s, prepend=times_s[:1]) < -DAY_S / 2
    return times_s + DAY_S * np.cumsum(steps_back & (times_s < DAY_S))


def _no_rows(garbled_lines: list[int]) -> str:
    if garbled_lines:
        return f"no row that fits its columns (the first is line {garbled_lines[0]:,})"
    return "no readings"


def skipped(lines: list[int]) -> list[Gap]:
    if not lines:
        return []
    why = f"Such a line is cut short or does not fit the columns. The first is line {lines[0]:,}."
    return [Gap(GapId.UNREADABLE_LINES, what=count(len(lines), "unreadable line"), why=why)]
