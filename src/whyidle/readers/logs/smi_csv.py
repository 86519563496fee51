"""Reads `nvidia-smi --query-gpu=... --format=csv`."""

from __future__ import annotations

import csv
import math
import re

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import fields
from whyidle.readers.logs.cells import is_blank, parse_quantity, parse_time_s
from whyidle.readers.logs.fields import Field, query_field
from whyidle.readers.logs.interleaving import count_gpus
from whyidle.readers.logs.rows import Readings

FORMAT = "an nvidia-smi CSV log"
DELIMITERS = ",;\t|"
TITLE_LINES = 200  # The header or the first row comes within this many lines.

Columns = list[Field | None]

# What is most often logged in each unit. These only fill in the example in an error message.
_LIKELY_FIELDS = {
    "%": ("utilization.gpu", "utilization.memory"),
    "MiB": ("memory.used", "memory.total"),
    "W": ("power.draw", "power.limit"),
    "MHz": ("clocks.sm", "clocks.mem"),
}


def _split(line: str, delimiter: str) -> list[str]:
    cells = line.split(delimiter)
    if '"' in line:
        cells = next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1:  # A spreadsheet took the whole line for one cell.
            cells = cells[0].split(delimiter)
    return [cell.strip() for cell in cells]


def _parse_header(cells: list[str]) -> Columns | None:
    """Return the columns that these cells name, or None if they are not a header."""
    columns = [query_field(cell) for cell in cells]
    if not any(field and field.column not in fields.TEXT_COLUMNS for field in columns):
        return None
    filled = list(filter(None, cells))
    if len(filled) == 1 and not re.fullmatch(r"\w+[._]\w.*", filled[0]):  # A title, or an XML tag.
        return None
    if any("--query-gpu" in cell for cell in cells):  # The command names the same fields.
        return None
    return columns


def find_header(lines: list[str]) -> tuple[str, Columns] | None:
    """Return the first header's delimiter and columns. The delimiter that names the most wins."""
    for line in lines[:TITLE_LINES]:
        candidates = []
        for delimiter in DELIMITERS:
            columns = _parse_header(_split(line, delimiter))
            if columns:
                candidates.append((delimiter, columns))
        if candidates and "--query-gpu" not in line:
            return max(candidates, key=lambda candidate: sum(map(bool, candidate[1])))
    return None


def _is_data(cells: list[str]) -> bool:
    return any(parse_quantity(cell) and not is_blank(cell) for cell in cells)


def _first_data_row(lines: list[str]) -> tuple[str, list[str]]:
    """Return the delimiter and cells of the first line with a number. There may be no cells."""
    for line in lines[:TITLE_LINES]:
        delimiter = next((character for character in ";\t|" if character in line), ",")
        cells = _split(line, delimiter)
        if _is_data(cells):
            return delimiter, cells
    return ",", []


def missing_header_error(lines: list[str]) -> UnreadableError | None:
    """Return an error that asks for --columns, if these look like nvidia-smi's rows.

    The columns are not guessed, since several fields share each unit.
    """
    _, cells = _first_data_row(lines)
    if not _looks_like_a_query_row(cells):
        return None
    unused = {unit: list(names) for unit, names in _LIKELY_FIELDS.items()}
    guesses = []
    for cell in cells:
        if _is_timestamp(cell):
            guesses.append("timestamp")
        elif unused.get(_unit_of(cell)):
            guesses.append(unused[_unit_of(cell)].pop(0))
        else:
            guesses.append("_")
    message = (
        f"its {len(cells)} columns are ambiguous, with no header that names nvidia-smi's fields; "
        "give the --query-gpu list as --columns, with _ for any to skip"
    )
    if "utilization.gpu" in guesses:
        message += f", perhaps {','.join(guesses)}"
    return UnreadableError(message)


def _looks_like_a_query_row(cells: list[str]) -> bool:
    if any(_unit_of(cell) in _LIKELY_FIELDS or re.search("NVIDIA|Tesla", cell) for cell in cells):
        return True
    return len(cells) >= 2 and all(_is_timestamp(cell) or parse_quantity(cell) for cell in cells)


def _is_timestamp(cell: str) -> bool:
    return ":" in cell and not math.isnan(parse_time_s(cell))


def _unit_of(cell: str) -> str:
    quantity = parse_quantity(cell)
    if quantity is None:
        return ""
    return quantity[1]


def read_query_csv(lines: list[str], layout: Layout) -> Log:
    """Return the log. Its columns are named by --columns if that is given, or by its headers."""
    own_header = None
    if not layout.columns:
        own_header = find_header(lines)
    delimiter, columns = own_header or _columns_from_layout(lines, layout)
    readings, header_rows = _read_rows(lines, delimiter, columns, follow_headers=bool(own_header))
    gpu_count = None
    count_note = None
    if not all(identity.is_unique for identity in readings.identities):
        gpu_count = layout.gpu_count
        if gpu_count is None:
            gpu_count, count_note = count_gpus(
                readings.series, readings.identity_numbers, header_rows
            )
    log = readings.log(gpu_count)
    unit_note = _rescale_fractions(log)
    log.gaps += filter(None, (count_note, unit_note))
    return log


def _read_rows(
    lines: list[str], delimiter: str, columns: Columns, follow_headers: bool
) -> tuple[Readings, list[int]]:
    """Return the readings, and how many rows came before each header."""
    readings = Readings(FORMAT)
    header_rows = []
    above = None  # The cells of the last good row since a header.
    for number, line in enumerate(lines, 1):
        cells = _split(line, delimiter)
        is_data = _is_data(cells)
        if not is_data:
            header = _parse_header(cells)
            if header:
                if follow_headers:
                    columns = header
                above = None
                header_rows.append(len(readings))
                continue
        while len(cells) > len(columns) and not cells[-1]:
            cells.pop()
        # With no final newline, the last line may have been cut within its last cell.
        is_torn = number == len(lines) and above and _lost_its_unit(cells[-1], above[-1])
        fits = not any(columns[len(cells) :]) and len(cells) <= len(columns) and not is_torn
        fits &= len(cells) == len(above or cells)
        if fits and (is_data or any(cell.startswith("[") for cell in cells)):
            row_count = len(readings)
            readings.add(number, zip(columns, cells, strict=False))
            if len(readings) > row_count:
                above = cells
        elif re.search(r"\d", line) and (header_rows or len(readings)):
            readings.garbled_lines.append(number)
    return readings, header_rows


def _rescale_fractions(log: Log) -> Gap | None:
    """Turn utilization that is all fractions into percentages, and return a note if it was.

    nvidia-smi's percentages are whole, and a spreadsheet may save 95% as 0.95.
    """
    columns = [gpu.series.column("util_pct") for gpu in log.gpus]
    utils = np.nan_to_num(np.concatenate(columns))
    if utils.max() > 1 or not (utils % 1).any():
        return None
    for column in columns:
        column *= 100
    why = "All of its values are fractions up to 1, so 0.95 is taken for 95%."
    return Gap(GapId.UTILIZATION_UNIT, what="utilization's unit (read as shares of 1)", why=why)


def _lost_its_unit(cell: str, cell_above: str) -> bool:
    unit_above = _unit_of(cell_above)
    if not unit_above:
        return False
    if not cell:
        return True
    return parse_quantity(cell) is not None and _unit_of(cell) != unit_above


def _columns_from_layout(lines: list[str], layout: Layout) -> tuple[str, Columns]:
    """Return the delimiter, and the columns that --columns names."""
    columns = _parse_header(list(layout.columns))
    if columns is None:
        raise UnreadableError(
            "--columns names no reading that whyidle knows, such as utilization.gpu"
        )
    delimiter, cells = _first_data_row(lines)
    if len(cells) == len(columns):
        return delimiter, columns
    own_header = find_header(lines)
    if own_header:  # The names are meant for another of the files.
        return own_header
    raise UnreadableError(f"--columns names {len(columns)}, but its rows have {len(cells)}")
