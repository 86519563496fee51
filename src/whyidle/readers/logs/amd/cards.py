"""Gathers the values that an AMD tool prints one by one into a row for each card and moment."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from whyidle.model.log import Layout, Log
from whyidle.model.readings import Gpu, Series
from whyidle.readers.logs import fields
from whyidle.readers.logs.amd.names import PARTITION
from whyidle.readers.logs.batches import check_gpu_count
from whyidle.readers.logs.fields import Field
from whyidle.readers.logs.rows import Readings

# An APU has a small part of the host's RAM set aside as its VRAM. No card that ROCm runs on has
# this little.
LARGEST_CARVE_OUT_BYTES = 2 << 30
# The driver's value for a sensor that it lacks, in a field of 16 bits.
_NO_SENSOR = 0xFFFF

# What stands for no value: "N/A (Secondary die)", "N/A W", "Unsupported" or a whole sentence.
_NO_NUMBER = re.compile(r"N/A.*|[^\d]*")
_CLOCK = re.compile(r"(?<![\d.,])[\d.,]+ ?mhz", re.IGNORECASE)
_THOUSANDS = re.compile(r"[.,](?=\d{3}(?:[.,]|$))")
_DEGREES = re.compile(r"(?<=\d) ?[^\d.,]{0,3}[cC]$")


@dataclass
class _Row:
    """One card's values so far, by the tool's names for them."""

    line: int
    time: str
    cells: dict[str, str] = field(default_factory=dict)


class Cards:
    """The readings of one tool in one of its formats. `names` is that tool's vocabulary."""

    def __init__(self, format: str, names: dict[str, Field], layout: Layout) -> None:
        self.readings = Readings(format, layout)
        self._names = names
        self._open_rows: dict[int, _Row] = {}
        self._models: dict[int, str] = {}
        self._later_partitions: set[int] = set()
        self._without_a_cap: set[int] = set()

    def add(self, line: int, time: str, card: int, cells: Iterable[tuple[str, str]]) -> None:
        """Add values of a card. One that its open row already has begins its next row."""
        check_gpu_count(card)
        values = {}
        for name, cell in cells:
            if name in self._names and not self._note_property(card, name, cell.strip()):
                values[name] = cell.strip()
        if not values:
            return
        row = self._open_rows.get(card)
        if row and self._repeats(row, values):
            self._close(card)
        self._open_rows.setdefault(card, _Row(line, time)).cells.update(values)

    def _note_property(self, card: int, name: str, cell: str) -> bool:
        """Note what the cell says of the card itself, and return whether that is all it says."""
        column = self._names[name].column
        if column == fields.NAME:
            if cell and not cell.startswith(("N/A", "0x")):
                self._models[card] = cell
        elif column == PARTITION:
            number = cell.rpartition(",")[2]
            if number.isdecimal() and number.strip("0"):
                self._later_partitions.add(card)
        elif column == "power_limit_w" and cell == "Unsupported":
            self._without_a_cap.add(card)
        return column in (fields.NAME, PARTITION)

    def _repeats(self, row: _Row, values: dict[str, str]) -> bool:
        if row.cells.keys() & values.keys():
            return True
        return self._has_utilization(values) and self._has_utilization(row.cells)

    def _has_utilization(self, cells: dict[str, str]) -> bool:
        return any(self._names[name].column == "util_pct" for name in cells)

    def _close(self, card: int) -> None:
        row = self._open_rows.pop(card)
        cells = [(Field(fields.INDEX), str(card))]
        for name, known in self._names.items():
            if name in row.cells:
                cells.append((known, _number_in(name, known, row.cells[name])))
        self.readings.add(row.line, cells, row.time)

    def log(self) -> Log | None:
        for card in list(self._open_rows):
            self._close(card)
        if not len(self.readings) and not self.readings.garbled_lines:
            return None
        log = self.readings.log()
        gpus = [self._as_amd(gpu) for gpu in log.gpus]
        some_have_a_cap = any(_has(gpu, "power_limit_w") for gpu in gpus)
        log.gpus = [
            replace(gpu, is_integrated=self._is_integrated(gpu, some_have_a_cap)) for gpu in gpus
        ]
        return log

    def _as_amd(self, gpu: Gpu) -> Gpu:
        columns = dict(gpu.series.columns)
        for name in ("power_w", "temperature_c", "sm_clock_mhz", "memory_clock_mhz"):
            if name in columns:
                columns[name] = np.where(columns[name] == _NO_SENSOR, np.nan, columns[name])
        # A card's first die or partition has all of its power. The others repeat it, or give 0.
        for name in ("power_w", "power_limit_w"):
            if gpu.index in self._later_partitions or not _has(gpu, name):
                columns.pop(name, None)
        series = Series(gpu.series.unix_s, columns)
        return replace(gpu, series=series, name=self._models.get(gpu.index), monitor="amd")

    def _is_integrated(self, gpu: Gpu, some_have_a_cap: bool) -> bool:
        if _has(gpu, "memory_total_bytes"):
            total_bytes = np.nanmax(gpu.series.column("memory_total_bytes"))
            if total_bytes <= LARGEST_CARVE_OUT_BYTES:
                return True
        if gpu.index in self._without_a_cap:
            return _has(gpu, "temperature_c")  # A card that has failed gives neither.
        return some_have_a_cap and _has(gpu, "power_w") and not _has(gpu, "power_limit_w")


def _has(gpu: Gpu, column: str) -> bool:
    return bool((gpu.series.column(column) > 0).any())


def _number_in(name: str, known: Field, cell: str) -> str:
    """Return the number and unit in a cell such as "1: (800Mhz)", or "" if it has none."""
    if _NO_NUMBER.fullmatch(cell):
        return ""
    if known.column.endswith("_bytes") and known.scale == 1:
        return _THOUSANDS.sub("", cell)
    if known.column == "temperature_c":
        return _DEGREES.sub("", cell)
    if known.column.endswith("_mhz"):
        clock = _CLOCK.search(cell)
        if clock:
            return clock[0]
        if name.endswith("_level"):  # In JSON and CSV, only the number of the clock's step.
            return ""
    return cell
