"""Reads the logs of GPU and host monitors, recognizing each format by its content."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import dcgm_exporter, dmon, smi_csv, smi_tables, vmstat
from whyidle.readers.stream import InputFile

LARGEST_BYTES = 512 << 20
LONGEST_LINE_CHARS = 1 << 15
# The format is recognized from this many lines at the start.
SNIFFED_LINES = 2000

Reader = Callable[[list[str], Layout], Log]

# Terminal escape codes, and characters that print as nothing.
_INVISIBLE = re.compile(r"\x1b[\[(][0-9;?]*[A-Za-z]|[\ufeff\u200b\0]")
_LINE_END = re.compile(r"\r\n|\r|\n")
_READERS_BY_PATTERN: tuple[tuple[re.Pattern[str], Reader], ...] = (
    (smi_tables.XML_ROOT, smi_tables.read_xml),
    (dcgm_exporter.METRIC, dcgm_exporter.read_exporter),
    (vmstat.HEADER, vmstat.read_vmstat),
    (dmon.DMON_HEADER, dmon.read_dmon),
    (smi_tables.TABLE_TITLE, smi_tables.read_table),
    (smi_tables.TOPOLOGY_HEADER, smi_tables.read_topology),
    (dmon.DCGMI_HEADER, dmon.read_dcgmi),
)


def read_log(file: InputFile, layout: Layout) -> Log | None:
    """Return the log, or None if the file is not one."""
    start = [line[:LONGEST_LINE_CHARS] for line in lines_of(file.head)[:SNIFFED_LINES]]
    try:
        reader = _reader_for(start, layout)
        if reader is None:
            return None
        lines = lines_of(b"".join(file.chunks("a log", LARGEST_BYTES)))
        if max(map(len, lines)) > LONGEST_LINE_CHARS:
            raise UnreadableError(
                f"over the limit of {LONGEST_LINE_CHARS:,} characters for a log's line"
            )
        log = reader(lines, layout)
    except (UnreadableError, csv.Error) as error:
        raise file.error(str(error).removeprefix(f"{file.path}: ")) from None
    if file.is_cut_short:
        log.gaps.append(file.truncation_gap())
    return log


def lines_of(data: bytes) -> list[str]:
    """Return the lines of UTF-8 text, without terminal colours and invisible characters."""
    text = data.decode(errors="replace").replace("\xa0", " ")
    return _LINE_END.split(_INVISIBLE.sub("", text))


def _reader_for(lines: list[str], layout: Layout) -> Reader | None:
    if smi_csv.find_header(lines):  # First, since people put a table or the topology above it.
        return smi_csv.read_query_csv
    for pattern, reader in _READERS_BY_PATTERN:
        if any(map(pattern.search, lines)):
            return reader
    if layout.columns:
        if {"sm", "pwr"} & set(layout.columns):
            return dmon.read_dmon
        return smi_csv.read_query_csv
    error = smi_csv.missing_header_error(lines)
    if error:
        raise error
    return None
