"""Reads `vmstat N`, with or without -a, -t and -w."""

from __future__ import annotations

import re

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.model.run import Mask, Series
from whyidle.readers.logs.cells import parse_time_s
from whyidle.readers.logs.dmon import split_words
from whyidle.readers.logs.rows import garbled_line_gaps, unwrap_midnight

HEADER = re.compile(r"^\W*r\W+b\W+swpd\b.*\bus\W+sy\W+id\b")

_COLUMNS = ("r", "b", "si", "bi", "bo", "us", "sy", "id", "wa")
_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[\sT,;]+\d\d:\d\d:\d\d")
KIB = 1024


def read_vmstat(lines: list[str], layout: Layout) -> Log:
    names = split_words(next(filter(HEADER.match, lines)))
    for name in _COLUMNS:
        if name not in names:
            raise UnreadableError(f"a vmstat log without the column {name}")
    positions = [names.index(name) for name in _COLUMNS]
    fewest_cells = max(positions) + 1
    if names[-1] != "wa":
        fewest_cells += 1  # A cell after the last that is used shows that it was not cut short.
    rows: list[list[float]] = []
    times_s = []
    garbled_lines = []
    header_rows = []
    for number, line in enumerate(lines, 1):
        timestamp = _TIMESTAMP.search(line)
        cells = split_words(_TIMESTAMP.sub("", line))
        if HEADER.search(line):
            header_rows.append(len(rows))
        elif cells and cells[0].isdecimal():
            is_whole = len(cells) >= fewest_cells
            if is_whole and all(cell.isdecimal() and len(cell) < 20 for cell in cells):
                rows.append([float(cells[position]) for position in positions])
                times_s.append(parse_time_s(timestamp[0]) if timestamp else np.nan)
            else:
                garbled_lines.append(number)
    kept = ~_is_average_since_boot(len(rows), header_rows)
    if not kept.any():
        raise UnreadableError("a vmstat log with only averages since boot; run `vmstat -t 1`")
    running, blocked, swapped, read, written, user, system, _, waiting = np.array(rows)[kept].T
    columns = {
        "runnable": running,
        "blocked": blocked,
        "swap_in_bytes_per_s": swapped * KIB,
        "disk_read_bytes_per_s": read * KIB,
        "disk_write_bytes_per_s": written * KIB,
        "cpu_pct": user + system,
        "io_wait_pct": waiting,
    }
    host = Series(unwrap_midnight(np.array(times_s)[kept]), columns)
    return Log("a vmstat log", host=host, gaps=garbled_line_gaps(garbled_lines))


def _is_average_since_boot(row_count: int, header_rows: list[int]) -> Mask:
    """Return a mask of the first row of each vmstat call, which is an average since boot.

    A long call repeats its header too, so headers mark calls only in a loop of short ones.
    """
    rows_per_header = np.diff([*header_rows, row_count])
    first_rows = [0]
    if len(rows_per_header) > 1 and rows_per_header.max() <= 2:
        first_rows = header_rows
    return np.isin(np.arange(row_count), first_rows)
