"""Reads `vmstat N`, with or without -a, -t and -w."""

from __future__ import annotations

import re
from array import array

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.arrays import Mask
from whyidle.model.log import Layout, Log
from whyidle.model.readings import Series
from whyidle.readers.logs.cells import parse_time_s, unwrap_midnight
from whyidle.readers.logs.dmon import split_words
from whyidle.readers.logs.lines import Line, LogReader
from whyidle.readers.logs.rows import garbled_line_gaps

_HEADER = re.compile(r"\W*r\W+b\W+swpd\b.*\bus\W+sy\W+id\b")
_ROW = re.compile(r'[\s"]*\d[\d\s,;"]*')
_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[\sT,;]+\d\d:\d\d:\d\d")

_COLUMNS = ("r", "b", "si", "bi", "bo", "us", "sy", "id", "wa")
_CPU_SHARES = ("us", "sy", "id", "wa", "st", "gu")
# Those add up to 100 but for rounding, which tells vmstat's rows from other tools'.
ROUNDING_PCT = 5
KIB = 1024


class VmstatReader(LogReader):
    """Reads the rows of whole numbers under vmstat's header."""

    NEEDLES = ("swpd",)

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._names: list[str] = []
        self._values = array("d")  # Each row's _COLUMNS.
        self._times_s = array("d")
        self._garbled_lines = array("i")
        self._header_rows: list[int] = []

    @classmethod
    def starts_at(cls, text: str, layout: Layout) -> bool:
        return bool(_HEADER.match(text))

    def read(self, line: Line) -> bool:
        if _HEADER.match(line.text):
            # With -t, the last heading is the time zone.
            self._names = [name for name in split_words(line.text) if name.islower()]
            self._header_rows.append(len(self._times_s))
            return True
        timestamp = _TIMESTAMP.search(line.text)
        text = _TIMESTAMP.sub("", line.text)
        if not _ROW.fullmatch(text):
            return False
        cells = split_words(text)
        if len(cells) != len(self._names) or not all(map(_is_a_count, cells)):
            return False
        row = dict(zip(self._names, map(float, cells), strict=True))
        if abs(sum(row.get(name, 0) for name in _CPU_SHARES) - 100) > ROUNDING_PCT:
            return False
        self._values.extend(row.get(name, np.nan) for name in _COLUMNS)
        self._times_s.append(parse_time_s(timestamp[0] if timestamp else line.time))
        return True

    def pass_over(self, line: Line) -> None:
        if _ROW.fullmatch(_TIMESTAMP.sub("", line.text)):
            self._garbled_lines.append(line.number)

    def log(self) -> Log | None:
        for name in _COLUMNS:
            if name not in self._names:
                raise UnreadableError(f"a vmstat log without the column {name}")
        kept = ~_is_average_since_boot(len(self._times_s), self._header_rows)
        if not kept.any():
            raise UnreadableError("a vmstat log with only averages since boot; run `vmstat -t 1`")
        rows = np.array(self._values).reshape(-1, len(_COLUMNS))[kept]
        running, blocked, swapped, read, written, user, system, _, waiting = rows.T
        columns = {
            "runnable": running,
            "blocked": blocked,
            "swap_in_bytes_per_s": swapped * KIB,
            "disk_read_bytes_per_s": read * KIB,
            "disk_write_bytes_per_s": written * KIB,
            "cpu_pct": user + system,
            "io_wait_pct": waiting,
        }
        host = Series(unwrap_midnight(np.array(self._times_s)[kept]), columns)
        return Log("a vmstat log", host=host, gaps=garbled_line_gaps(self._garbled_lines))


def _is_a_count(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 20


def _is_average_since_boot(row_count: int, header_rows: list[int]) -> Mask:
    """Return a mask of the first row of each vmstat call, which is an average since boot.

    A long call repeats its header too, so headers mark calls only in a loop of short ones.
    """
    rows_per_header = np.diff([*header_rows, row_count])
    first_rows = [0]
    if len(rows_per_header) > 1 and rows_per_header.max() <= 2:
        first_rows = header_rows
    return np.isin(np.arange(row_count), first_rows)
