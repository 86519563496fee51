"""Reads `nvidia-smi --query-gpu=... --format=csv`, and the CSV files of people's own monitors."""

from __future__ import annotations

import re
from collections import deque

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import fields, headerless
from whyidle.readers.logs.bulk import RowFormat, RowReader
from whyidle.readers.logs.cells import is_blank, parse_quantity, split_cells
from whyidle.readers.logs.csv_header import HEADER_WORDS, header_in
from whyidle.readers.logs.csv_log import log_of
from whyidle.readers.logs.csv_table import Table
from whyidle.readers.logs.dmon import names_dmon_columns
from whyidle.readers.logs.headings import Column, columns_named
from whyidle.readers.logs.joining import fullest
from whyidle.readers.logs.lines import MAX_SHAPES, Line
from whyidle.readers.logs.rows import Readings, UnreadRows, no_rows
from whyidle.readers.logs.scanner import EARLIER_LINES

FORMAT = "an nvidia-smi CSV log"
OWN_FORMAT = "a CSV log of GPU readings"
# Rows are tried against so many of the last headers.
OPEN_TABLES = 4
MAX_TABLES = 256
# A header of someone's own has its first row within so many lines, or else it was a sentence.
FIRST_ROW_LINES = 6

_ELIDED = re.compile(r" *\.{2,3} +\.{2,3} ")
_QUERY = re.compile(r"""--query-gpu[= ]["']?([\w.]+(?:, ?[\w.]+)*)""")
_REDIRECTED = re.compile(r"--\w[^>]{0,1000}>| -f |--filename")
_PROCESSES = re.compile(r"\b(?:pid|process_name|used_gpu_memory)\b")
_SMI_UNIT = re.compile(r"\.\w+ \[(?:%|MiB|W|MHz)\]")


class CsvReader(RowReader):
    """Reads each row by the header, the command or the --columns that it fits."""

    NEEDLES = (*HEADER_WORDS, " %,", " mib,", " w,", "nvidia", "tesla")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._tables: dict[tuple[str, ...], Table] = {}  # By delimiter and headings.
        self._open: list[Table] = []  # The last to have had a header or a row is first.
        self._named: Table | None = None  # By --columns.
        self._readings: dict[tuple[object, ...], tuple[Readings, list[Table]]] = {}
        self._command = ""  # One that goes on in the next line.
        self._is_among_processes = False
        self._is_elided = False
        self._prose_shapes: set[bytes] = set()  # Of lines that are like no row.
        # The rows that no table has taken.
        self._bare: deque[Line] = deque(maxlen=EARLIER_LINES)
        self._bare_count = 0
        self._bare_cells: list[str] = []

    @classmethod
    def starts_at(cls, text: str, layout: Layout) -> bool:
        # Under nvidia-smi's table, rows of bare numbers are likely to be its log.
        if "--query-gpu" in text or "NVIDIA-SMI" in text or header_in(text):
            return True
        cells = headerless.bare_row(text)
        return bool(cells and headerless.is_surely_from_smi(cells))

    @classmethod
    def is_asked_for(cls, layout: Layout) -> bool:
        return bool(layout.columns) and not names_dmon_columns(layout)

    def read(self, line: Line) -> bool:
        if line.shape in self._prose_shapes and not self._command:
            return False
        if self.layout.columns and self._read_as_named(line):
            return True
        for table in self._open:
            if self._may_go_on(table, line) and table.read(line):
                if table is not self._open[0]:
                    self._put_first(table)
                return True
        return self._read_command(line) or self._read_header(line)

    @property
    def _first_table(self) -> Table | None:
        """The table that is offered the next line first."""
        if self.layout.columns:
            return self._named
        return next(iter(self._open), None)

    def row_format(self) -> RowFormat | None:
        table = self._first_table
        return table.row_format() if table else None

    def cells_of(self, line: Line) -> list[str] | None:
        table = self._first_table
        return table.cells_of(line) if table else None

    def count_rows(self, row_count: int) -> None:
        assert self._first_table
        self._first_table.row_count += row_count

    def _may_go_on(self, table: Table, line: Line) -> bool:
        if table.row_count or table.is_verbatim or table.needs_every_cell:
            return True
        return line.number <= table.last_line + FIRST_ROW_LINES

    def _put_first(self, table: Table) -> None:
        self._open = [table, *(each for each in self._open if each is not table)][:OPEN_TABLES]

    def _read_as_named(self, line: Line) -> bool:
        if self._named and self._named.row_count:
            return self._named.read(line)
        columns = columns_named(self.layout.columns)
        if columns is None:
            return False
        self._named = Table(headerless.delimiter_of(line.stamped), columns, self._readings_for)
        self._named.needs_every_cell = True
        return self._named.read(line)

    def _read_command(self, line: Line) -> bool:
        """Take the columns from a command that prints no header."""
        if not self._command and "--query-gpu" not in line.text:
            return False
        command = self._command + line.text.rstrip()
        self._command = ""
        if command.endswith("\\") and len(command) < 4096:
            self._command = command[:-1]
            return True
        query = _QUERY.search(command)
        columns = query and columns_named([name.strip() for name in query[1].split(",")])
        # Rows of bare numbers under a command that writes elsewhere are some other program's.
        is_unsure = "nounits" in command and "timestamp" not in command
        if columns and "noheader" in command and not (is_unsure and _REDIRECTED.search(command)):
            table = self._table(",", columns)
            table.needs_every_cell = table.is_verbatim = True
            table.note_a_header(line)
        return True

    def _read_header(self, line: Line) -> bool:
        header = header_in(line.text)
        has_util = header and any(column.holds("util_pct") for column in header[1])
        if not has_util and "," in line.text and _PROCESSES.search(line.text):
            self._is_among_processes = True
            return False
        if header is None:
            return False
        self._is_among_processes = False
        if self._named and self._named.row_count:
            self._named.note_a_header(line)
        is_new = not self._tables
        table = self._table(*header)
        table.has_stamped_header = line.stamped != line.text
        if ", " in line.text and _SMI_UNIT.search(line.text):
            table.is_verbatim = True
        if is_new and table.is_verbatim:
            for earlier in self._bare:
                cells = headerless.bare_row(earlier.stamped)
                if cells and headerless.is_surely_from_smi(cells) and table.read(earlier):
                    self._bare_count -= 1
        table.note_a_header(line)
        return True

    def _table(self, delimiter: str, columns: list[Column]) -> Table:
        key = (delimiter, *(column.heading for column in columns))
        if key not in self._tables:
            self._tables = {
                each: table for each, table in self._tables.items() if self._is_used(table)
            }
            if len(self._tables) >= MAX_TABLES:
                raise UnreadableError(f"over the limit of {MAX_TABLES} different headers in a log")
            self._tables[key] = Table(delimiter, columns, self._readings_for)
        if self._tables[key] not in self._open or not self._tables[key].row_count:
            self._prose_shapes.clear()
        self._put_first(self._tables[key])
        return self._tables[key]

    def _is_used(self, table: Table) -> bool:
        return bool(table.row_count) or table in self._open

    def _readings_for(self, table: Table) -> Readings:
        """Return where a table's rows go. Headers that name their GPUs alike share that."""
        telling = ("util_pct", fields.INDEX, fields.UUID, fields.BUS, fields.HOST, fields.NAME)
        key = (
            table.is_wide,
            *(any(each.holds(name) for each in table.columns) for name in telling),
        )
        format = FORMAT
        if all(each.is_own for each in table.columns if each.is_a_reading):
            format = OWN_FORMAT
        readings, tables = self._readings.setdefault(key, (Readings(format, self.layout), []))
        tables.append(table)
        return readings

    def pass_over(self, line: Line) -> None:
        if self._is_among_processes or line.shape in self._prose_shapes:
            return
        is_prose = bool(line.shape) and len(self._prose_shapes) < MAX_SHAPES
        tables = [self._named] if self._named and self._named.row_count else self._open
        table = next((each for each in tables if self._may_go_on(each, line)), None)
        if table and table.row_count and _ELIDED.match(line.text):
            self._is_elided = True
        if table:
            cells = split_cells(line.stamped, table.delimiter)
            numbers = [cell for cell in cells if parse_quantity(cell) and not is_blank(cell)]
            is_cut = line.is_open and line.stamped[0].isdigit()
            if 2 * len(numbers) >= len(cells) or is_cut:
                table.garbled_lines.append(line.number)
                is_prose = False
        bare = headerless.bare_row(line.stamped)
        if not bare and line.stamped != line.text:
            bare = headerless.bare_row(line.text)
        if not bare:
            if is_prose:
                self._prose_shapes.add(line.shape)
            return
        is_sure = headerless.is_surely_from_smi(bare)
        if is_sure and not headerless.is_surely_from_smi(self._bare_cells):
            self._bare_cells = bare
            self._bare_count = 0
        self._bare_cells = self._bare_cells or bare
        if is_sure == headerless.is_surely_from_smi(self._bare_cells):
            self._bare.append(line)
            self._bare_count += 1

    def log(self) -> Log | None:
        for table in (*self._tables.values(), *filter(None, [self._named])):
            table.settle()
        if not self._readings:
            self._refuse()
            return None
        if self._is_elided:
            raise UnreadRows("pandas left out its middle rows; save it with to_csv()", 0)
        found = sorted(self._readings.values(), key=lambda pair: -len(pair[0]))
        logs: list[Log] = []
        for readings, tables in found:
            if not logs or len(readings):
                logs.append(log_of(readings, tables, self.layout))
        if headerless.is_surely_from_smi(self._bare_cells) and self._bare_count > len(found[0][0]):
            self._refuse()
        return fullest(logs)

    def _refuse(self) -> None:
        """Raise an error for the rows that were not read, if there is any sign of a log."""
        if self.is_asked_for(self.layout) and columns_named(self.layout.columns) is None:
            message = "--columns names no reading that whyidle knows, such as utilization.gpu"
            raise UnreadRows(message, self._bare_count)
        if self.is_asked_for(self.layout) and self._bare_cells:
            names = f"--columns names {len(self.layout.columns)}"
            raise UnreadRows(
                f"{names}, but its rows have {len(self._bare_cells)}", self._bare_count
            )
        empty = [table for table in self._tables.values() if not table.row_count]
        table = max(empty, key=lambda each: len(each.garbled_lines), default=None)
        if table and table.garbled_lines and len(self._bare_cells) not in (0, len(table.columns)):
            why = f"its header names {len(table.columns)} columns, but its rows have"
            message = f"{why} {len(self._bare_cells)}; give the right names as --columns"
            raise UnreadRows(
                message, self._bare_count, headerless.is_surely_from_smi(self._bare_cells)
            )
        if table and (table.garbled_lines or (table.is_verbatim and not self._bare_cells)):
            raise no_rows(FORMAT, table.garbled_lines)
        if self._bare_cells:
            raise headerless.ambiguous_columns(self._bare_cells, self._bare_count)
