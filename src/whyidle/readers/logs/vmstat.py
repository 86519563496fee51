"""Reads `vmstat N`, with or without -a, -t and -w."""

from __future__ import annotations

import re

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.model.run import Series
from whyidle.readers.logs.cells import time_s
from whyidle.readers.logs.dmon import words_of
from whyidle.readers.logs.rows import past_midnight, skipped

HEADER = re.compile(r"^\W*r\W+b\W+swpd\b.*\bus\W+sy\W+id\b")

_COUNTS = ("r", "b", "si", "bi", "bo", "us", "sy", "id", "wa")
_STAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[\sT,;]+\d\d:\d\d:\d\d")
KIB = 1024


def read_vmstat(lines: list[str], layout: Layout) -> Log:
    names = words_of(next(filter(HEADER.match, lines)))
    if missing := [name for name in _COUNTS if name not in names]:
        raise UnreadableError(f"a vmstat log without the column {missing[0]}")
    places = [names.index(name) for name in _COUNTS]
    rows: list[list[float]] = []
    times_s, garbled_lines, follows_a_header = [], [], []
    for number, line in enumerate(lines, 1):
        stamp = _STAMP.search(line)
        cells = words_of(_STAMP.sub("", line))
        if HEADER.search(line):
            follows_a_header.append(len(rows))
        elif cells and cells[0].isdecimal():
            is_whole = len(cells) > max(places) + (names[-1] != "wa")
            if is_whole and all(cell.isdecimal() and len(cell) < 20 for cell in cells):
                rows.append([float(cells[place]) for place in places])
                times_s.append(time_s(stamp[0]) if stamp else np.nan)
            else:
                garbled_lines.append(number)
    # Each call's first row is an average since boot. A loop of short calls has a header for each.
    calls = np.diff([*follows_a_header, len(rows)])
    since_boot = follows_a_header if len(calls) > 1 and calls.max() <= 2 else [0]
    kept = ~np.isin(np.arange(len(rows)), since_boot)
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
    host = Series(past_midnight(np.array(times_s)[kept]), columns)
    return Log("a vmstat log", host=host, gaps=skipped(garbled_lines))
