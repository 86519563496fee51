"""Reads the text tables of torch's profiler, `nsys stats` and Lightning, wherever they stand."""

from __future__ import annotations

from dataclasses import replace

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.model.table import Table
from whyidle.readers.logs.blocks import Block
from whyidle.readers.logs.scanner import Scanner
from whyidle.readers.stream import InputFile, OverTheLimit
from whyidle.readers.tables.key_averages import KeyAverages
from whyidle.readers.tables.lightning import AdvancedReport, SimpleReport
from whyidle.readers.tables.nsys_stats import NsysStats
from whyidle.readers.tables.reader import TableReader

MOST_ROWS = 500_000  # In one file, with the headers.


def scan_for_tables(layout: Layout) -> Scanner[TableReader]:
    return Scanner([KeyAverages, NsysStats, SimpleReport, AdvancedReport], layout)


def feed_within_limits(scanner: Scanner[TableReader], block: Block, file: InputFile) -> None:
    try:
        scanner.feed(block)
    except UnreadableError as error:
        raise OverTheLimit(f"{file.path}: {error}") from None
    if sum(reader.row_count for _, reader in scanner.finish()) > MOST_ROWS:
        limit = f"{MOST_ROWS:,} rows for a profiler's tables"
        raise OverTheLimit(f"{file.path}: over the limit of {limit}")


def tables_in(
    file: InputFile, scanner: Scanner[TableReader]
) -> tuple[list[Table], UnreadableError | None]:
    """Return the file's tables in order, and why one of them could not be read."""
    tables = []
    for source, reader in scanner.finish():
        tables += [replace(table, file=file.path.name, source=source) for table in reader.tables]
    tables.sort(key=lambda table: table.line)
    empty = next((table for table in tables if not table.rows), None)
    error = None
    if empty:
        error = file.error(
            f"a table of {empty.tool.value} begins at line {empty.line:,}, but none of its rows "
            "fits its header; save it as it was printed, with no line wrapped or cut"
        )
    return [table for table in tables if table.rows], error
