"""Reads `prof.key_averages().table()`, with whichever columns its version or its user kept."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from whyidle.model.log import Layout
from whyidle.model.table import Row, Table, Tool
from whyidle.readers.logs.lines import Line
from whyidle.readers.tables.reader import UNIT, US_PER_UNIT, TableReader, decimal, without_markup

_DEVICE = r"(?:CUDA|XPU|GPU|NPU|HPU|MTIA|MUSA|MLU|PRIVATEUSE1)"
# Each column's headings, since torch 0.4. Where one begins another, the longer comes first.
_HEADINGS = {
    "self_host_pct": r"Self CPU (?:total )?%",
    "memory": rf"(?:Self )?(?:CPU|{_DEVICE}) Mem",
    "self_host_us": r"Self CPU(?: total(?! %))?",
    "host_pct": r"CPU total %",
    "host_us": r"CPU total",
    "mean_us": rf"(?:CPU|{_DEVICE}) time(?: avg)?",
    "self_device_pct": rf"Self {_DEVICE} %",
    "self_device_us": rf"Self {_DEVICE}(?: total)?",
    "device_pct": rf"{_DEVICE} total %",
    "device_us": rf"{_DEVICE} total",
    "calls": r"(?:# of |Number of )?Calls",
}
_HEADING = re.compile("|".join(f" (?P<{name}>{text})" for name, text in _HEADINGS.items()))
_NAME_HEADING = re.compile(r"(?:^| )Name(?: Overload Name)?(?= )")
_TIME = re.compile(rf"(-?[\d.]+)({UNIT})")
_MEMORY_UNIT = re.compile(r"(?<=\d) (?=[KMG]?[Bb](?: |$))")
_MEMORY = re.compile(r"-?[\d.]+[KMG]?[Bb]")
_PERCENT = re.compile(r"-?[\d.]+%|0|(?i:nan|inf)%?")
_CELL = re.compile(rf"\.\d\d%|\.\d\d\d(?:{UNIT})")
_FOOT = re.compile(rf"(Self )?(CPU|{_DEVICE}) time total: ?([\d.]+ ?(?:{UNIT}))\b")
_RULE = re.compile(r"[-=:+#─ ]*")

# A terminal or an editor may have wrapped a row into so many lines, within a word or at a space.
MOST_PIECES = 4
_JOINTS = ("", " ")


class _Piece(NamedTuple):
    """A line that is no row by itself, and how many rows were garbled before it."""

    text: str
    unreadable_count: int


class _Share(NamedTuple):
    """A row's time and its percentage of all rows', from which a lost foot is worked out."""

    pct: float
    time_us: float


class KeyAverages(TableReader):
    """The tables of torch.profiler, torch.autograd.profiler and Lightning's PyTorchProfiler."""

    NEEDLES = ("self cpu", "cpu total", "self cuda", "cuda total", "self xpu")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._columns: list[str] = []
        self._has_overloads = False
        self._largest: dict[str, _Share] = {}
        self._header = ""  # While the next line may continue it.
        self._header_line = 0
        self._pieces: list[_Piece] = []
        self._has_wrapped_counts = False

    def read(self, line: Line) -> bool:
        text = _plain(line.text)
        if self._continue_the_header(line):
            return True
        if "Name " in text and _columns_of(text):
            self._header_line = line.number
            self._has_wrapped_counts = False
            return self._read_header(line.text)
        if not self._columns:
            return False
        if "time total:" in text:
            return self._read_foot(text)
        if _RULE.fullmatch(text):
            self._pieces = []
            return True
        return self._read_piece(line.text)

    def _continue_the_header(self, line: Line) -> bool:
        header = self._header
        self._header = ""
        if not header:
            return False
        joined = (header + joint + line.text for joint in _JOINTS)
        longer = max(joined, key=lambda text: len(_columns_of(_plain(text))))
        if len(_columns_of(_plain(longer))) <= len(_columns_of(_plain(header))):
            return False
        self._has_wrapped_counts = "Calls".endswith(line.text.split()[0])
        if self.tables and self.tables[-1].line == self._header_line:
            self.tables.pop()
        self._read_header(longer)
        return True

    def _read_header(self, raw: str) -> bool:
        text = _plain(raw)
        columns = _columns_of(text)
        self._columns = []
        if len(columns) > 2 * len(_HEADINGS):
            return False
        self._header = raw
        if {"self_host_us", "host_us", "self_device_us", "device_us"}.isdisjoint(columns):
            return False
        self._columns = columns
        self._has_overloads = "Name Overload Name " in text
        self._largest = {}
        self._pieces = []
        # Only the legacy profiler gave a device's total time without its self time.
        is_legacy = "device_pct" in columns or "CUDA time Calls" in text
        self.begin(Table(Tool.TORCH, self._header_line, is_timed_by_events=is_legacy))
        return True

    def _read_piece(self, raw: str) -> bool:
        """Read a row, or the last of the lines into which one was wrapped."""
        table = self.tables[-1]
        if self._has_wrapped_counts and table.rows and not self._pieces:
            calls = f"{table.rows[-1].calls}{raw.partition(' ')[0]}"
            if raw[0].isdigit() and _is_a_cell_of("calls", calls):
                table.rows[-1] = replace(table.rows[-1], calls=int(calls))
                return True
        times = sum(bool(_TIME.fullmatch(word)) for word in _plain(raw).split())
        self._pieces = [*self._pieces[1 - MOST_PIECES :], _Piece(raw, table.unreadable_count)]
        for length in range(1, len(self._pieces) + 1):
            first, *others = self._pieces[-length:]
            if others and not _CELL.search(first.text):
                continue
            for joints in product(_JOINTS, repeat=len(others)):
                rest = (joint + piece.text for joint, piece in zip(joints, others, strict=True))
                text = _plain(first.text + "".join(rest))
                if self._read_row(_MEMORY_UNIT.sub("", text).split(" ")):
                    table.unreadable_count = first.unreadable_count
                    self._pieces = []
                    return True
        table.unreadable_count += times >= 3
        return False

    def _read_foot(self, text: str) -> bool:
        table = self.tables[-1]
        feet = _FOOT.findall(text)
        for is_self, side, time in feet:
            if side == "CPU":
                table.host_us = _time_us(time.replace(" ", ""))
            else:
                table.device_us = _time_us(time.replace(" ", ""))
                table.is_timed_by_events |= not is_self
        has_device = "self_device_us" in self._columns or "device_us" in self._columns
        if feet and (feet[-1][1] != "CPU" or not has_device):
            self._columns = []  # A later foot is of a table that was left out.
        return bool(feet)

    def _read_row(self, words: list[str]) -> bool:
        if words[0] == "#":  # As pasted into a script.
            del words[0]
        # A name holds no cell, unless two rows ran together.
        ends = (at for at in range(1, len(words)) if _CELL.search(words[at]))
        last = next(ends, len(words) - 1)
        first = next((at for at in range(1, last + 1) if self._fits(words, at)), None)
        if first is None:
            return False
        cells = dict(zip(self._columns, words[first:], strict=False))
        name = " ".join(words[:first])
        if self._has_overloads and name.startswith("aten::"):
            name = words[0]
        calls = None
        if "calls" in cells:
            calls = int(cells["calls"])
        row = Row(
            name,
            calls,
            host_us=_time_us(cells.get("host_us", "")),
            self_host_us=_time_us(cells.get("self_host_us", "")),
            device_us=_time_us(cells.get("device_us", "")),
            self_device_us=_time_us(cells.get("self_device_us", "")),
        )
        self.add(row)
        table = self.tables[-1]
        table.host_us = self._whole_us(cells, "self_host") or self._whole_us(cells, "host")
        table.device_us = self._whole_us(cells, "self_device")
        return True

    def _fits(self, words: list[str], first: int) -> bool:
        cells = words[first : first + len(self._columns)]
        if len(cells) < len(self._columns):
            return False
        return all(map(_is_a_cell_of, self._columns, cells))

    def _whole_us(self, cells: dict[str, str], column: str) -> float | None:
        """Return what the column's percentages are of, in case the foot was not copied."""
        pct = decimal(cells.get(f"{column}_pct", "").removesuffix("%"))
        time_us = _time_us(cells.get(f"{column}_us", ""))
        if pct and time_us and pct >= 0.5:  # Less has too few digits.
            share = _Share(pct, time_us)
            self._largest[column] = max(share, self._largest.get(column, share))
        if column not in self._largest:
            return None
        return 100 * self._largest[column].time_us / self._largest[column].pct


def _plain(raw: str) -> str:
    return " ".join(without_markup(raw).replace("|", " ").split())


def _columns_of(text: str) -> list[str]:
    name = _NAME_HEADING.search(text)
    if name is None:
        return []
    columns = []
    position = name.end()
    while heading := _HEADING.match(text, position):
        columns.append(heading.lastgroup or "")
        position = heading.end()
    return columns


def _is_a_cell_of(column: str, word: str) -> bool:
    if column == "calls":
        return word.isascii() and word.isdigit() and len(word) < 15
    if column == "memory":
        return bool(_MEMORY.fullmatch(word))
    if column.endswith("_pct"):
        return bool(_PERCENT.fullmatch(word))
    return _time_us(word) is not None


def _time_us(word: str) -> float | None:
    found = _TIME.fullmatch(word)
    if found is None:
        return None
    time_us = decimal(found[1], US_PER_UNIT[found[2]])
    return time_us and max(time_us, 0.0)  # Overlapping children can make a self time negative.
