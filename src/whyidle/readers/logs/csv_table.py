"""The rows under one CSV header, told from a job's own prints by their likeness to the first."""

from __future__ import annotations

import functools
import re
from array import array
from collections.abc import Callable

from whyidle.readers.logs import fields
from whyidle.readers.logs.batches import Fields
from whyidle.readers.logs.bulk import RowFormat
from whyidle.readers.logs.cells import is_blank, parse_quantity, split_cells
from whyidle.readers.logs.csv_columns import borne_out
from whyidle.readers.logs.fields import Field
from whyidle.readers.logs.headings import Column, has_times
from whyidle.readers.logs.lines import MAX_SHAPES, Line
from whyidle.readers.logs.rows import Readings

SAMPLED_ROWS = 200  # The headings are checked against so many.

_SUMMARY = re.compile(r"(?i)(?:grand )?(?:totals?|sum|mean|average|avg|min|max|median|std|peak):?")
_DESCRIBED = ("count", "25%", "50%", "75%")  # The other rows of pandas' describe().
# `date --iso-8601=ns` and Python's logging put a comma before the fraction of a second.
_COMMA_IN_A_TIME = re.compile(r"(?<=\d:\d\d),(?=\d{3}(?:\d{6})?[-+Z,])")
_DECIMAL_COMMA = re.compile(r"((?:^|, )\d+),(?=\d+(?: ?[A-Za-z%]+)?(?:, |$))")
_IDENTITIES = (fields.INDEX, fields.UUID, fields.BUS, fields.HOST)
_TIME_FORM = re.compile(r"\d{4}\D\d\d?\D\d|\d\D\d\d?\D\d{4}|^\d{10}")  # Of a time with a date.


@functools.lru_cache(maxsize=1 << 16)
def _form(cell: str) -> str | None:
    """Return how a number is written, or None if the cell is blank."""
    if is_blank(cell):
        return None
    quantity = parse_quantity(cell)
    if quantity is None:
        return "text"
    if quantity[1]:
        return "with a unit"
    return "decimal" if "." in cell else "whole"


class Table:
    """Holds its first rows back until they have shown what the columns are."""

    def __init__(
        self, delimiter: str, columns: list[Column], readings_for: Callable[[Table], Readings]
    ) -> None:
        self.delimiter = delimiter
        self.columns = columns
        self.row_count = 0
        self.last_line = 0  # Of its last header or row.
        self.is_verbatim = False  # As nvidia-smi wrote it.
        self.has_stamped_header = False
        self.needs_every_cell = False
        self.has_only_whole_numbers = False  # And so do many prints.
        self.garbled_lines = array("i")
        self._header_lines = array("q")
        self._readings_for = readings_for
        self._readings: Readings | None = None
        self._sample: list[tuple[Line, list[str]]] = []
        self._sound_shapes: set[bytes] = set()
        self._numeric = [
            at
            for at, column in enumerate(columns)
            if column.is_a_reading and not column.holds(fields.REASONS)
        ]
        known = [at for at, column in enumerate(columns) if column.field]
        self._fewest_cells = max(known) + 1
        self._begins_with_a_time = columns[0].holds(fields.TIME) or columns[0].holds(fields.DATE)
        self._forms: list[str | None] = []
        self._above: list[str] = []
        self._is_spaced = False  # Its rows have nvidia-smi's space after each comma.
        # These are known once the sample has been checked.
        self._fields: Fields = ()
        self._by_gpu: dict[int, list[int]] = {}
        self._is_numbered = False
        self._required: list[int] = []
        self._dated: list[int] = []

    def note_a_header(self, line: Line) -> None:
        self.last_line = line.number
        self._forms = []
        self._above = []
        self._header_lines.append(line.number)

    def read(self, line: Line) -> bool:
        """Return whether the line is a row of this table, sound or not."""
        is_known = line.shape in self._sound_shapes and self._forms and not line.is_open
        if is_known:
            cells: list[str] | None = split_cells(line.text, self.delimiter)
        else:
            cells = self._fitting_cells(line)
        if cells is None:
            return False
        self._above = cells
        self.last_line = line.number
        self.row_count += 1
        if self._readings is None:
            self._sample.append((line, cells))
            if self.row_count >= SAMPLED_ROWS:
                self.settle()
        elif is_known:
            self._readings.add_row(line.number, self._fields, cells, line.time)
        else:
            self._add(self._readings, line, cells)
        return True

    def row_format(self) -> RowFormat | None:
        if self._readings is None or not self._forms:
            return None
        return RowFormat(self._readings, self._fields, self)

    def cells_of(self, line: Line) -> list[str] | None:
        if line.number == self.last_line and line.shape in self._sound_shapes:
            return self._above
        return None

    def _fitting_cells(self, line: Line) -> list[str] | None:
        texts: tuple[str, ...] = (line.text,)
        if len(line.stamped) > len(line.text):
            texts = (line.text, line.stamped)
            if self._begins_with_a_time and not self.has_stamped_header:
                texts = texts[::-1]
        if self._above and self._is_spaced and ", " not in line.stamped:
            return None
        for text in texts:
            cells = self._cells(text, line)
            if cells and self._is_like_the_first(cells, line):
                self._is_spaced = self.is_verbatim and ", " in line.stamped
                return cells
        return None

    def _cells(self, text: str, line: Line) -> list[str] | None:
        cells = split_cells(text, self.delimiter)
        width = len(self.columns)
        if len(cells) == width:
            return cells
        if self.delimiter == " " and len(cells) == width + 1 and cells[0].isdecimal():
            return cells[1:]  # pandas prints no heading above its index.
        while len(cells) > width and not cells[-1]:
            cells.pop()
        if len(cells) > width and self.delimiter == ",":
            cells = split_cells(_COMMA_IN_A_TIME.sub(".", text), ",")
            if len(cells) > width:  # A decimal comma has no space after it.
                cells = split_cells(_DECIMAL_COMMA.sub(r"\1.", text), ",")
            if len(cells) > width > 2 and self.is_verbatim and re.search("[a-z]{3}", cells[0]):
                cells = cells[-width:]  # A print with no newline stands before the row.
        elif len(cells) == width - 1 and self._follows_a_dated_row(cells, line):
            cells.insert(0, self._above[0])
        if len(cells) == width:
            return cells
        # A header may name more than its rows hold, if nothing of use is missing.
        is_short_too = not self._above or not any(self._above[len(cells) :])
        if self._fewest_cells <= len(cells) < width and is_short_too and not self.needs_every_cell:
            return cells + [""] * (width - len(cells))
        return None

    def _follows_a_dated_row(self, cells: list[str], line: Line) -> bool:
        """`echo "$(date),$(nvidia-smi ...)"` puts the time before the first GPU's row only."""
        return (
            self._begins_with_a_time
            and not (self.is_verbatim or line.is_open)
            and line.number == self.last_line + 1
            and [*map(_form, cells)] == [*map(_form, self._above[1:])]
            and _form(cells[0]) != _form(self._above[0])
        )

    def _is_like_the_first(self, cells: list[str], line: Line) -> bool:
        forms = [_form(cells[at]) for at in self._numeric]
        if forms == self._forms:
            # With no final newline, the last line may have been cut within its unit.
            return (
                not line.is_open or _unit(cells[-1]) == _unit(self._above[-1]) or "[" in cells[-1]
            )
        if not any(form and form != "text" for form in forms):
            return not any(forms) and any(cell.startswith("[") for cell in cells)
        if line.is_open and self._above and not cells[-1] and self._above[-1]:
            return False
        firsts = self._forms or forms
        is_strict = bool(self._above) and self._is_spaced
        for form, first in zip(forms, firsts, strict=True):
            if not form or not first or form == first:
                continue
            if is_strict or (first == "with a unit" and (self.is_verbatim or line.is_open)):
                return False
        self._forms = [first or form for form, first in zip(forms, firsts, strict=True)]
        return True

    def settle(self) -> None:
        """Decide on the columns, and add the rows that were held back."""
        rows = [cells for _, cells in self._sample]
        if self._readings is not None or not rows:
            return
        self.columns = borne_out(self.columns, rows)
        self._fields = tuple(column.field for column in self.columns)
        for at, column in enumerate(self.columns):
            if column.field and column.gpu is not None:
                self._by_gpu.setdefault(column.gpu, []).append(at)
            is_usually_filled = 2 * sum(not is_blank(row[at]) for row in rows) > len(rows)
            if is_usually_filled and any(map(column.holds, (*_IDENTITIES, fields.TIME))):
                self._required.append(at)
            is_dated = 2 * sum(bool(_TIME_FORM.search(row[at])) for row in rows) > len(rows)
            if is_dated and column.holds(fields.TIME):
                self._dated.append(at)
        self._is_numbered = 2 * sum(_form(row[0]) == "whole" for row in rows) > len(rows)
        is_whole = all(map(str.isdecimal, rows[0]))
        self.has_only_whole_numbers = is_whole and not has_times(self.columns)
        self._readings = readings = self._readings_for(self)
        for line, cells in self._sample:
            self._add(readings, line, cells)
        self._sample = []
        readings.garbled_lines += self.garbled_lines
        self.garbled_lines = readings.garbled_lines
        readings.header_lines += self._header_lines
        self._header_lines = readings.header_lines

    def _add(self, readings: Readings, line: Line, cells: list[str]) -> None:
        if _SUMMARY.fullmatch(cells[0] or cells[len(cells) > 1]):
            return
        if cells[0] in _DESCRIBED and not self.columns[0].field:
            return
        if self._is_numbered and not parse_quantity(cells[0]):  # A label, in any language.
            readings.garbled_lines.append(line.number)
            return
        for at in self._required:
            if is_blank(cells[at]) or (at in self._dated and not _TIME_FORM.search(cells[at])):
                readings.garbled_lines.append(line.number)
                return
        if not self._by_gpu:
            readings.add_row(line.number, self._fields, cells, line.time)
            is_as_split = cells == split_cells(line.text, self.delimiter)
            if line.shape and is_as_split and len(self._sound_shapes) < MAX_SHAPES:
                self._sound_shapes.add(line.shape)
            return
        shared = [
            (column.field, cell)
            for column, cell in zip(self.columns, cells, strict=True)
            if any(map(column.holds, (fields.TIME, fields.DATE, fields.ELAPSED, fields.HOST)))
        ]
        for gpu, positions in self._by_gpu.items():
            own = [(self._fields[at], cells[at]) for at in positions if not is_blank(cells[at])]
            if own:
                readings.add(
                    line.number, [*shared, (Field(fields.INDEX), str(gpu)), *own], line.time
                )

    @property
    def is_wide(self) -> bool:
        """Whether each GPU has columns of its own."""
        return bool(self._by_gpu)


def _unit(cell: str) -> str:
    quantity = parse_quantity(cell)
    return quantity[1] if quantity else ""
