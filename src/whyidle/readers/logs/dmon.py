"""Reads `nvidia-smi dmon` and `dcgmi dmon`, which print columns under a heading."""

from __future__ import annotations

import functools
import itertools
import re
from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import fields
from whyidle.readers.logs.batches import Fields
from whyidle.readers.logs.bulk import RowFormat, RowReader
from whyidle.readers.logs.fields import DCGM, DMON, Field
from whyidle.readers.logs.lines import Line
from whyidle.readers.logs.nodes import FEWEST_ROUNDS
from whyidle.readers.logs.parts import check_undated_parts
from whyidle.readers.logs.rows import Readings
from whyidle.readers.logs.scanner import EARLIER_LINES
from whyidle.readers.logs.strays import of_lone_gpus, prints_among

ROW_CHARS = 200
# A print may well end with fewer numbers than this.
FEWEST_JOINED_COLUMNS = 5

_INDEX = Field(fields.INDEX)
_DMON_HEADER = re.compile(
    r"\W*(?:date\W+)?(?:time\W+)?gpu\W.*\b(?:sm|pwr|fb|pclk|gract)\b", re.IGNORECASE
)
_NOT_PLAIN = re.compile('[,;"#]')
_DMON_ROW = re.compile(r'[\s"]*\d[-\d\s:.,;"/]*')
_INDENTED_END = re.compile(r" {3,4}\d\d? [-\d ]+$")
_DCGMI_HEADER = re.compile(r"\W*(?:entity|gpu)\b.*\b(?-i:[A-Z]{5,})\b", re.IGNORECASE)
_DCGMI_NAME = re.compile(r"[A-Z][A-Z\d_]+|dcgm_fi_\w+")
_DCGMI_ROW = re.compile(r"\s*(?:(GPU(?:-C?I)?)\s+)?(\d+)\s+((?:\d|N/A).*)")


def split_words(line: str) -> list[str]:
    """Return a line's cells, split at spaces or at the delimiter that a spreadsheet put in."""
    if not _NOT_PLAIN.search(line):
        return line.split()
    separators = '[,"]+'
    if re.search(r"[\s;]", line.strip()):
        separators = r',?[\s;"]+'
    return [word for word in re.split(separators, line.strip().rstrip(",")) if word.strip("#")]


@functools.lru_cache(maxsize=1 << 6)  # It repeats its header.
def _dmon_names(text: str) -> list[str] | None:
    """Return the names of the columns, if this is dmon's or pmon's header."""
    if not _DMON_HEADER.match(text):
        return None
    names = [word.lstrip("#").lower() for word in split_words(text)]
    if not all(re.fullmatch(r"[a-z]\w*", name) for name in names):
        return None
    if "#" in text or "sm" in names or all(name in DMON for name in names):
        return names
    return None


def names_dmon_columns(layout: Layout) -> bool:
    return bool({"sm", "pwr"} & set(layout.columns))


class DmonReader(RowReader):
    """Reads rows of numbers and dashes, as many as the last header has names."""

    NEEDLES = (
        "pwr",
        "pclk",
        "gract",
        *(f"{gap}{name}" for gap in ' \t,;"' for name in ("sm", "fb")),
    )

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._readings = Readings("an nvidia-smi dmon log", layout)
        self._columns: Fields = ()
        if names_dmon_columns(layout):
            self._set_columns(layout.columns)
        self._before_header: deque[Line] = deque(maxlen=EARLIER_LINES)
        self._row_chars = 0
        self._is_indented = False
        self._has_pmon = False
        self._last_row: tuple[Line | None, list[str]] = (None, [])

    @classmethod
    def starts_at(cls, text: str, layout: Layout) -> bool:
        return bool(_dmon_names(text))

    @classmethod
    def is_asked_for(cls, layout: Layout) -> bool:
        return names_dmon_columns(layout)

    def _set_columns(self, names: Sequence[str]) -> None:
        self._columns = tuple(DMON.get(name.lower()) for name in names)

    def read(self, line: Line) -> bool:
        if _DMON_ROW.fullmatch(line.text):
            if not self._columns:
                self._before_header.append(line)
            return self._read_row(line)
        names = _dmon_names(line.text)
        if names is None:
            return self._read_after_a_print(line)
        if "pid" in names:
            self._has_pmon = True
            return True
        self._set_columns(names)
        self._readings.header_lines.append(line.number)
        while self._before_header:
            self._read_row(self._before_header.popleft())
        return True

    def _read_row(self, line: Line) -> bool:
        text = line.text
        if text != line.stamped and ":" not in text and Field(fields.TIME) in self._columns:
            text = line.stamped
        cells = split_words(text)
        is_torn = line.is_open and text.startswith(" ") and len(text.rstrip()) < self._row_chars
        is_a_print = self._is_indented and not text.startswith(" ")
        if len(cells) != len(self._columns) or is_torn or is_a_print:
            return False
        self._is_indented = text.startswith("   ")
        self._row_chars = len(text.rstrip())
        self._readings.add_row(line.number, self._columns, cells, line.time)
        self._last_row = (line, cells)
        return True

    def row_format(self) -> RowFormat:
        return RowFormat(self._readings, self._columns, self._is_indented)

    def cells_of(self, line: Line) -> list[str] | None:
        last_line, cells = self._last_row
        return cells if last_line is line else None

    def _read_after_a_print(self, line: Line) -> bool:
        """Read a row that is joined to a print with no newline. Its indentation shows its start."""
        row = _INDENTED_END.search(line.text, max(len(line.text) - ROW_CHARS, 0))
        if row is None or len(self._columns) < FEWEST_JOINED_COLUMNS:
            return False
        return self._read_row(line._replace(text=row[0], stamped=row[0]))

    def pass_over(self, line: Line) -> None:
        """Count a row that is cut short, or that cannot be parted from a print."""
        if not self._columns:
            return
        end = line.text.split()[-len(self._columns) :]
        if _DMON_ROW.fullmatch(" ".join(end)):
            self._readings.garbled_lines.append(line.number)

    def log(self) -> Log | None:
        if self._has_pmon and not self._columns:
            raise UnreadableError(
                "nvidia-smi pmon lists processes; log the GPUs with nvidia-smi dmon"
            )
        if names_dmon_columns(self.layout) and not len(self._readings):
            raise UnreadableError(f"--columns names {len(self._columns)}, but no row has as many")
        readings = self._readings
        if len(readings) and not self._is_indented:  # Then a print of numbers looks like a row.
            readings.drop_as_garbled(of_lone_gpus(readings.identity_numbers))
            readings.drop_as_garbled(prints_among(readings.series, readings.identity_numbers))
        readings.header_lines = _starts(readings)
        log = readings.log()
        if not self.layout.gpu_count:
            log.gaps += check_undated_parts(log, readings, readings.header_rows)
        return log


def _starts(readings: Readings) -> array[int]:
    """Return the lines of the headers at which dmon began, and not those that it repeated."""
    if not len(readings) or len(readings.header_lines) < 2:
        return readings.header_lines
    *lengths, last_length = np.diff([*readings.header_rows, len(readings)])
    if lengths == [last_length]:  # A log seldom ends just as its header is due.
        return readings.header_lines
    gpu_count = len(readings.identities)
    shortest_period = max(max(lengths) - gpu_count, FEWEST_ROUNDS * gpu_count)
    is_a_start = [True, *(length < shortest_period for length in lengths)]
    return array("q", itertools.compress(readings.header_lines, is_a_start))


@functools.lru_cache(maxsize=1 << 6)
def _dcgmi_columns(text: str) -> Fields | None:
    """Return the columns after the entity's, if this is dcgmi's header."""
    if not _DCGMI_HEADER.match(text):
        return None
    names = split_words(text)[1:]
    if not all(map(_DCGMI_NAME.fullmatch, names)):
        return None
    columns = tuple(DCGM.get(re.sub("^dcgm_fi_(dev|prof)_", "", name.lower())) for name in names)
    if "entity" in text.lower() or ("#" in text and any(columns)):
        return columns
    return None


class DcgmiReader(RowReader):
    """Reads the rows of cards or, where there are none, those of MIG instances."""

    NEEDLES = ("entity", "# gpu", "#gpu")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cards = Readings("a dcgmi dmon log", layout)
        self._instances = Readings("a dcgmi dmon log of MIG instances", layout)
        self._columns: Fields = ()
        self._names_entities = False  # Each row begins with "GPU", as no print of numbers does.
        self._before_header: deque[Line] = deque(maxlen=EARLIER_LINES)

    @classmethod
    def starts_at(cls, text: str, layout: Layout) -> bool:
        return bool(_dcgmi_columns(text))

    def read(self, line: Line) -> bool:
        row = _DCGMI_ROW.match(line.text)
        if row is None:
            return self._read_header(line)
        entity, index, values = row.groups()
        if not self._columns:
            self._before_header.append(line)
            return False
        if self._names_entities and not entity:
            return False
        readings = self._cards if entity in (None, "GPU") else self._instances
        cells = values.split()
        if len(cells) == len(self._columns):
            readings.add_row(line.number, (_INDEX, *self._columns), [index, *cells], line.time)
            return True
        if entity:
            readings.garbled_lines.append(line.number)
        return bool(entity)

    def row_format(self) -> RowFormat:
        return RowFormat(self._cards, (_INDEX, *self._columns), self._names_entities)

    def cells_of(self, line: Line) -> list[str] | None:
        row = _DCGMI_ROW.match(line.text)
        if row and row[1] in (None, "GPU") and len(row[3].split()) == len(self._columns):
            return [row[2], *row[3].split()]
        return None

    def _read_header(self, line: Line) -> bool:
        columns = _dcgmi_columns(line.text)
        if not columns:
            return False
        self._columns = columns
        self._names_entities = "entity" in line.text.lower()
        while self._before_header:
            self.read(self._before_header.popleft())
        return True

    def log(self) -> Log | None:
        if not any(self._columns):
            raise UnreadableError("a dcgmi dmon log with no field of use; add -e 203,1002,155")
        if len(self._instances) and not len(self._cards):
            return self._instances.log()
        return self._cards.log()
