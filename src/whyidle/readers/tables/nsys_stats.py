"""Reads the summaries of `nsys stats`, as columns, a table or CSV, in any locale and unit."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass

from whyidle.model.log import Layout
from whyidle.model.table import Row, Section, Table, Tool
from whyidle.readers.logs.lines import Line
from whyidle.readers.tables.reader import (
    UNIT,
    US_PER_UNIT,
    TableReader,
    adds_up,
    decimal,
    without_markup,
)

# Under this sum of percentages, rows were left out. Rounding alone loses less.
WHOLE_PCT = 95

_HEADINGS = {
    "total": r"Total Time|Time(?= \((?!%))",
    "pct": r"Time ?\(%\)|Time",
    "calls": r"Num Calls|Calls|Instances|Operations|Count",
    "mean": r"Average|Avg",
    "median": r"Median|Med",
    "min": r"Minimum|Min",
    "max": r"Maximum|Max",
    "spread": r"StdDev",
    "label": r"Style|Category|GridXYZ|BlockXYZ",
    "name": r"Name|Operation|Range",
}
_HEADING = re.compile(
    "(?:"
    + "|".join(f"(?P<{name}>{text})" for name, text in _HEADINGS.items())
    + rf")(?: ?\((?P<unit>{UNIT})\))?"
)
_TIMES = ("total", "mean", "median", "min", "max")
_COUNTED = ("pct", "total", "calls")  # A line with two of these is a row, if a garbled one.
_TITLE = re.compile(r"^\W*\w[\w /()+]{0,60} (?:Summary|Statistics)\b|Executing '\w+' stats report")
_TITLE_OF_OTHERS = re.compile(
    r"(?i)OS Runtime|Operating System|osrt|mpi|open(acc|mp|gl)|vulkan|dx1|khr|ucx|wddm|syscall"
    r"|cublas|cudnn|nvvideo"
)
_CELL_END = re.compile(r" *\t *| {2,}")
_NUMBER = re.compile(rf"([\d.,'\u2019 \u202f\u2009]*\d(?:[eE][-+]?\d+)?) ?({UNIT}|%)?")
_GROUPED = {".": re.compile(r"\d{1,3}(\.\d{3})+"), ",": re.compile(r"\d{1,3}(,\d{2,3})+")}
_CUDA_CALL = re.compile(r"(cu|cuda)[A-Z]\w*")
_COPY = re.compile(r"\[CUDA .*mem(cpy|set)")
_SECTIONS = {
    "CUDA_API": Section.CALLS,
    "CUDA_KERNEL": Section.KERNELS,
    "MEMORY_OPER": Section.COPIES,
}


@dataclass
class _Report:
    """The layout of the report that is being read."""

    line: int
    columns: list[str]
    us_per_unit: dict[str, float]
    delimiter: str | None  # None for columns.
    section: Section
    decimal_mark: str | None = None
    is_begun: bool = False
    listed_pct: float = 0.0
    listed_us: float = 0.0


class NsysStats(TableReader):
    """The summaries by name. Each is one table."""

    NEEDLES = ("time (%)", "time(%)", "time\ttotal time")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._report: _Report | None = None
        self._is_of_others = False

    def read(self, line: Line) -> bool:
        text = without_markup(line.text).strip()
        if self._report and self._read_row(self._report, text):
            return True
        if _TITLE.search(text):
            self._report = None
            self._is_of_others = bool(_TITLE_OF_OTHERS.search(text))
            return False
        if "Time" not in text and "Total" not in text:
            return False
        return self._read_header(text, line.number)

    def _read_header(self, text: str, number: int) -> bool:
        headings: list[re.Match[str] | None] = list(_HEADING.finditer(text))
        if not 4 <= len(headings) <= 2 * len(_HEADINGS):
            return False
        self._report = None  # Any report's header ends the last one's rows.
        is_of_others = self._is_of_others
        self._is_of_others = False
        rest = _HEADING.sub("", text)
        delimiter = next((mark for mark in "|;," if mark in rest), None)
        if delimiter:  # A spreadsheet may have added columns, or moved them.
            headings = [_HEADING.fullmatch(cell.strip()) for cell in _split(text, delimiter)]
        elif re.search(r"[^\W_]", rest):
            return False
        columns = [
            next((name for name in _HEADINGS if each and each[name]), "") for each in headings
        ]
        if not {"pct", "total", "calls", "name"} <= set(columns):
            return False
        section = Section.KERNELS
        if is_of_others:
            section = Section.OTHERS
        elif "Range" in text:
            section = Section.RANGES
        elif "Calls" in text:
            section = Section.CALLS
        elif "Instances" not in text:
            section = Section.COPIES
        units = [US_PER_UNIT[(each and each["unit"]) or "ns"] for each in headings]
        scales = dict(zip(columns, units, strict=True))
        self._report = _Report(number, columns, scales, delimiter, section)
        return True

    def _read_row(self, report: _Report, text: str) -> bool:
        cells = _cells_of(report, text)
        if sum(bool(_NUMBER.fullmatch(cells.get(name, ""))) for name in _COUNTED) < 2:
            return False
        section = _section_of(report, cells)
        if not report.is_begun:
            self.begin(Table(Tool.NSYS, report.line))
            report.is_begun = True
        table = self.tables[-1]
        # A percentage is never grouped, so it shows the locale's decimal mark.
        mark = next((mark for mark in ",." if mark in cells["pct"]), report.decimal_mark)
        row = _row_of(report, cells, section, mark or ".")
        pct = _number(cells["pct"].removesuffix("%"), mark or ".")
        if row is None or pct is None:
            table.unreadable_count += 1
            return True
        self.add(row)
        report.decimal_mark = mark
        report.listed_pct += pct
        report.listed_us += row.self_device_us or row.host_us or 0
        _total(table, report, section)
        return True


def _total(table: Table, report: _Report, section: Section) -> None:
    """Set the time of all the report's rows. A report of mixed rows gives none."""
    whole_us = report.listed_us
    if 0 < report.listed_pct < WHOLE_PCT:
        whole_us *= 100 / report.listed_pct
    if section is Section.CALLS and "label" not in report.columns:
        table.host_us = whole_us
    elif section in (Section.KERNELS, Section.COPIES) and "label" not in report.columns:
        table.device_us = whole_us


def _split(text: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return text.strip("|").split("|")
    return next(csv.reader([text], delimiter=delimiter), [])


def _cells_of(report: _Report, text: str) -> dict[str, str]:
    count = len(report.columns)
    if report.delimiter:
        cells = _split(text, report.delimiter)
        if len(cells) > count and report.columns[-1] == "name":
            cells[count - 1 :] = [report.delimiter.join(cells[count - 1 :])]
    elif report.columns.count("label") == 2:  # A grid and a block are three numbers each.
        cells = text.split(None, count + 3)
        cells[-7:] = ["", "", *cells[-1:]]
    else:
        cells = _CELL_END.split(text, count - 1)
        if len(cells) < count:  # A web page has run the spaces together.
            cells = text.split(None, count - 1)
    if len(cells) != count:
        return {}
    return dict(zip(report.columns, map(str.strip, cells), strict=True))


def _section_of(report: _Report, cells: dict[str, str]) -> Section:
    """Go by the row's name too, since the report's title may be gone."""
    name = cells["name"]
    if cells.get("label") in _SECTIONS:
        return _SECTIONS[cells["label"]]
    if report.section in (Section.RANGES, Section.OTHERS):
        return report.section
    if _COPY.match(name):
        return Section.COPIES
    if report.section is Section.CALLS and _CUDA_CALL.match(name):
        return Section.CALLS
    if report.section is Section.KERNELS and not name.startswith("MPI_"):
        return Section.KERNELS
    return Section.OTHERS


def _row_of(report: _Report, cells: dict[str, str], section: Section, mark: str) -> Row | None:
    times_us: dict[str, float] = {}
    last_digit_us = 0.0
    for column in _TIMES:
        if column not in cells:
            continue
        found = _NUMBER.fullmatch(cells[column])
        if found is None:
            return None
        scale = US_PER_UNIT.get(found[2], report.us_per_unit[column])
        time_us = _number(found[1], mark, scale)
        if time_us is None:
            return None
        times_us[column] = time_us
        if column == "mean":
            last_digit_us = scale * 10.0 ** -len(found[1].partition(mark)[2])
    calls = _number(cells["calls"], mark)
    total_us = times_us["total"]
    if not calls or calls % 1:
        return None
    if "mean" in times_us and not adds_up(total_us, calls, times_us["mean"], last_digit_us):
        return None
    host_us = None
    device_us = None
    if section in (Section.KERNELS, Section.COPIES):
        device_us = total_us
    else:
        host_us = total_us
    return Row(
        cells["name"].removeprefix(":"),  # A range has its domain before a colon.
        round(calls),
        host_us=host_us,
        self_device_us=device_us,
        section=section,
        min_us=times_us.get("min"),
        median_us=times_us.get("median"),
        max_us=times_us.get("max"),
    )


def _number(text: str, mark: str, scale: float = 1) -> float | None:
    """Return a number with this decimal mark, whatever parts its thousands."""
    whole, _, fraction = re.sub(r"['\u2019\s]", "", text).partition(mark)
    other = ",.".replace(mark, "")
    if _GROUPED[other].fullmatch(whole):
        whole = whole.replace(other, "")
    return decimal(f"{whole}.{fraction}".removesuffix("."), scale)
