"""Reads amd-smi's text: its default table, `monitor` and `metric`, once or with `-w`."""

from __future__ import annotations

import re

from whyidle.model.log import Layout, Log
from whyidle.readers.logs.amd.cards import Cards
from whyidle.readers.logs.amd.names import AMD_SMI, name_in_section, plain
from whyidle.readers.logs.lines import Line, LogReader

# The default table has two lines for each card. The first figure of the upper is the memory's
# activity, and that of the lower is utilization.
_UPPER = re.compile(r"\s*\|\s*[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.(\d)\s([^|]*)\|([^|]*)\|")
_LOWER = re.compile(r"\s*\|\s*(\d{1,4})\s([^|]*)\|([^|]*)\|")
_PARTITIONED = re.compile(r"[CDQT]PX")

_MONITOR_HEADER = re.compile(r"\s*(?:TIMESTAMP\s+)?GPU\s[A-Z_%\d\s]+$")
_MONITOR_ROW = re.compile(r"\s*(?:\d{10}\s+)?\d{1,4}\s.*(?:\d (?:W|%|MHz|[MG]B|\S{0,2}C)|N/A)")
_MONITOR_NAMES = {"gfx%", "gfx_util", "pwr_cap", "gpu_t", "mem_temp", "vram_usage", "vram_total"}
_COUNTS = ("_ecc", "_replay")
_UNITS = re.compile(r"W|%|MHz|[KMG]B|Mb/s|[^\d/]{0,2}C")
_PAIR = re.compile(r"(N/A|[\d.]+)/(N/A|[\d.]+)(W|[MG]B)?")

_NESTED = re.compile(r"\s*([A-Z][A-Z_\d]*):(?:\s(.*))?$")


class AmdSmiTableReader(LogReader):
    """The table that plain `amd-smi` prints, from ROCm 7 on."""

    NEEDLES = ("gfx-uti ",)

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cards = Cards("amd-smi's table", AMD_SMI, layout)
        self._upper: re.Match[str] | None = None

    def read(self, line: Line) -> bool:
        upper = _UPPER.match(line.text)
        if upper:
            self._upper = upper
            return True
        lower = _LOWER.match(line.text)
        if not lower or not self._upper:
            return False
        upper = self._upper
        self._upper = None
        above = _cells(upper[3])
        below = _cells(lower[3])
        if len(above) != 4 or len(below) != 3:
            self._cards.readings.garbled_lines.append(line.number)
            return True
        cells = [("market_name", upper[2]), ("gpu_t", above[1]), ("gfx%", below[0])]
        cells += _pair("power", "pwr_cap", above[3]) + _pair("vram_used", "vram_total", below[2])
        if upper[1] != "0" and _PARTITIONED.search(lower[2]):
            cells.append(("xcp", upper[1]))  # Partitions are the functions of one PCI device.
        self._cards.add(line.number, line.time, int(lower[1]), cells)
        return True

    def log(self) -> Log | None:
        return self._cards.log()


class AmdSmiMonitorReader(LogReader):
    """The rows of `amd-smi monitor`."""

    NEEDLES = ("gfx%", "gfx_util", "pwr_cap", "gpu_t ", "mem_temp", "vram_usage", "vram_total")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cards = Cards("an amd-smi monitor log", AMD_SMI, layout)
        self._columns: list[str] = []

    def read(self, line: Line) -> bool:
        if _MONITOR_HEADER.match(line.text):
            self._columns = [plain(name) for name in line.text.split()]
            # Under another header come the processes of `-q`, or another tool's rows.
            if not _MONITOR_NAMES.intersection(self._columns):
                self._columns = []
            return bool(self._columns)
        text = line.text
        if self._columns[:1] == ["timestamp"]:
            text = line.stamped
        if not self._columns or not _MONITOR_ROW.match(text):
            return False
        cells = _cells(text)
        named = dict(zip(self._columns, cells, strict=False))
        # Every figure that is read has a unit, so one without it was cut short.
        is_cut_short = cells[-1][-1] in "0123456789." and not self._columns[-1].endswith(_COUNTS)
        if len(cells) != len(self._columns) or is_cut_short or not named["gpu"].isdecimal():
            self._cards.readings.garbled_lines.append(line.number)
            return True
        values = [*named.items(), *_pair("vram_used", "vram_total", named.get("vram_usage", ""))]
        self._cards.add(line.number, named.get("timestamp", line.time), int(named["gpu"]), values)
        return True

    def log(self) -> Log | None:
        return self._cards.log()


class AmdSmiMetricReader(LogReader):
    """The nested lines of `amd-smi metric`, and those of `static` that name a card or a limit."""

    NEEDLES = ("gfx_activity:", "gfx_usage:", "socket_power:", "total_vram:", "market_name:")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cards = Cards("amd-smi's metrics", AMD_SMI, layout)
        self._card: int | None = None
        self._section = ""
        self._timestamp = ""

    def read(self, line: Line) -> bool:
        nested = _NESTED.match(line.text)
        if not nested:
            return False
        name = nested[1].lower()
        value = (nested[2] or "").strip()
        if name in ("gpu", "cpu", "core"):  # A CPU has a SOCKET_POWER too.
            self._card = None
            self._section = ""
            if name == "gpu" and value.isdecimal() and len(value) < 5:
                self._card = int(value)
        elif name == "timestamp":
            self._timestamp = value
        elif not value:
            self._section = name
        elif self._card is not None and self._section:
            cells = [(name_in_section(self._section, name), value)]
            if value[-1].isdigit() and name != "market_name":  # It was cut short before its unit.
                return False
            self._cards.add(line.number, self._timestamp or line.time, self._card, cells)
        return self._card is not None and bool(self._section)

    def log(self) -> Log | None:
        return self._cards.log()


def _cells(text: str) -> list[str]:
    """Return the words of a row, each with its unit, and with "60.9/ 96.0 GB" as one."""
    cells: list[str] = []
    for word in text.split():
        if cells and (_UNITS.fullmatch(word) or cells[-1].endswith("/")):
            cells[-1] += word
        else:
            cells.append(word)
    return cells


def _pair(first: str, second: str, cell: str) -> list[tuple[str, str]]:
    """Return the two named values in a cell such as "142/750W"."""
    pair = _PAIR.fullmatch(cell)
    if not pair:
        return []
    unit = pair[3] or ""
    return [(first, pair[1] + unit), (second, pair[2] + unit)]
