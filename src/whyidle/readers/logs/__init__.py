"""The logs of GPU and host monitors. A log's format is told by its content."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import dcgm_exporter, dmon, smi_csv, smi_tables, vmstat
from whyidle.readers.stream import InputFile

LARGEST_BYTES = 512 << 20
LONGEST_LINE = 1 << 15
# A log is known by so many of its first lines.
TELLING_LINES = 2000

Reader = Callable[[list[str], Layout], Log]

_ESCAPE = re.compile(r"\x1b[\[(][0-9;?]*[A-Za-z]|[\ufeff\u200b\0]")
_LINE_END = re.compile(r"\r\n|\r|\n")
_SIGNS: tuple[tuple[re.Pattern[str], Reader], ...] = (
    (smi_tables.XML_ROOT, smi_tables.read_xml),
    (dcgm_exporter.METRIC, dcgm_exporter.read_exporter),
    (vmstat.HEADER, vmstat.read_vmstat),
    (dmon.DMON_HEADER, dmon.read_dmon),
    (smi_tables.TABLE_TITLE, smi_tables.read_table),
    (smi_tables.HEADER, smi_tables.read_topology),
    (dmon.DCGMI_HEADER, dmon.read_dcgmi),
)


def read_log(file: InputFile, layout: Layout) -> Log | None:
    """None if this is no log."""
    start = [line[:LONGEST_LINE] for line in lines_of(file.head)[:TELLING_LINES]]
    try:
        reader = _reader_for(start, layout)
        if reader is None:
            return None
        lines = lines_of(b"".join(file.chunks("a log", LARGEST_BYTES)))
        if max(map(len, lines)) > LONGEST_LINE:
            raise UnreadableError(f"over the limit of {LONGEST_LINE:,} characters for a log's line")
        log = reader(lines, layout)
    except (UnreadableError, csv.Error) as error:
        raise file.error(str(error).removeprefix(f"{file.path}: ")) from None
    if file.is_cut_short:
        log.gaps.append(file.truncation_gap())
    return log


def lines_of(data: bytes) -> list[str]:
    text = data.decode(errors="replace").replace("\xa0", " ")
    return _LINE_END.split(_ESCAPE.sub("", text))


def _reader_for(lines: list[str], layout: Layout) -> Reader | None:
    if smi_csv.find_header(lines):  # First, since people put a table or the topology above it.
        return smi_csv.read_query_csv
    for sign, reader in _SIGNS:
        if any(map(sign.search, lines)):
            return reader
    if layout.columns:
        is_dmon = {"sm", "pwr"} & set(layout.columns)
        return dmon.read_dmon if is_dmon else smi_csv.read_query_csv
    if refusal := smi_csv.lacks_a_header(lines):
        raise refusal
    return None
