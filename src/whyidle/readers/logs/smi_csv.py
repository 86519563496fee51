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
from whyidle.readers.logs.cells import is_blank, quantity, time_s
from whyidle.readers.logs.fields import Field, query_field
from whyidle.readers.logs.interleaving import count_gpus
from whyidle.readers.logs.rows import Readings

FORMAT = "an nvidia-smi CSV log"
DELIMITERS = ",;\t|"
TITLE_LINES = 200

Columns = list[Field | None]

# What is most often logged in each unit. These only fill in the example of a refusal.
_LIKELY = {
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


def _header(cells: list[str]) -> Columns | None:
    columns = [query_field(cell) for cell in cells]
    has_readings = any(field and field.column not in fields.IDENTITIES for field in columns)
    filled = list(filter(None, cells))
    if len(filled) == 1 and not re.fullmatch(r"\w+[._]\w.*", filled[0]):  # A title, or an XML tag.
        return None
    # The command that made the log names the same fields.
    return columns if has_readings and not any("--query-gpu" in cell for cell in cells) else None


def find_header(lines: list[str]) -> tuple[str, Columns] | None:
    for line in lines[:TITLE_LINES]:
        found = [(d, header) for d in DELIMITERS if (header := _header(_split(line, d)))]
        if found and "--query-gpu" not in line:
            return max(found, key=lambda pair: sum(map(bool, pair[1])))
    return None


def _is_data(cells: list[str]) -> bool:
    return any(quantity(cell) and not is_blank(cell) for cell in cells)


def _first_row(lines: list[str]) -> tuple[str, list[str]] | None:
    for line in lines[:TITLE_LINES]:
        delimiter = next((each for each in ";\t|" if each in line), ",")
        if _is_data(cells := _split(line, delimiter)):
            return delimiter, cells
    return None


def lacks_a_header(lines: list[str]) -> UnreadableError | None:
    """The refusal, if these look like nvidia-smi's rows. No unit tells one field from another."""
    _, cells = _first_row(lines) or (",", [])
    units = [(quantity(cell) or (0, ""))[1] for cell in cells]
    is_timed = [":" in cell and not math.isnan(time_s(cell)) for cell in cells]
    is_telling = any(unit in _LIKELY for unit in units) or re.search("NVIDIA|Tesla", str(cells))
    if len(cells) < 2 and not is_telling:
        return None
    if not is_telling and not all(t or quantity(c) for c, t in zip(cells, is_timed, strict=True)):
        return None
    likely = {unit: iter(names) for unit, names in _LIKELY.items()}
    guesses = [
        "timestamp" if timed else next(likely.get(unit, iter(())), "_")
        for unit, timed in zip(units, is_timed, strict=True)
    ]
    example = f", perhaps {','.join(guesses)}" if "utilization.gpu" in guesses else ""
    return UnreadableError(
        f"its {len(cells)} columns are ambiguous, with no header that names nvidia-smi's fields; "
        f"give the --query-gpu list as --columns, with _ for any to skip{example}"
    )


def read_query_csv(lines: list[str], layout: Layout) -> Log:
    found = None if layout.columns else find_header(lines)
    delimiter, columns = found or _as_told(lines, layout)
    readings, header_rows, before = Readings(FORMAT), [], None
    # With no final newline, the last line may have been cut within its last cell.
    for number, line in enumerate(lines, 1):
        cells = _split(line, delimiter)
        if not _is_data(cells) and (header := _header(cells)):
            columns, before = header if found else columns, None
            header_rows.append(len(readings))
            continue
        while len(cells) > len(columns) and not cells[-1]:
            cells.pop()
        is_torn = number == len(lines) and before and _lost_its_unit(cells[-1], before[-1])
        fits = not any(columns[len(cells) :]) and len(cells) <= len(columns) and not is_torn
        fits &= len(cells) == len(before or cells)
        if fits and (_is_data(cells) or any(cell.startswith("[") for cell in cells)):
            count = len(readings)
            readings.add(number, zip(columns, cells, strict=False))
            before = cells if len(readings) > count else before
        elif re.search(r"\d", line) and (header_rows or len(readings)):
            readings.garbled_lines.append(number)
    gpu_count, note = None, None
    if not all(identity.is_unique for identity in readings.identities):
        gpu_count = layout.gpu_count
        if gpu_count is None:
            gpu_count, note = count_gpus(readings.series, readings.owners, header_rows)
    log = readings.log(gpu_count)
    log.gaps += filter(None, (note, _from_shares(log)))
    return log


def _from_shares(log: Log) -> Gap | None:
    """nvidia-smi's percentages are whole, and a spreadsheet may save 95% as 0.95."""
    columns = [gpu.series.column("util_pct") for gpu in log.gpus]
    utils = np.nan_to_num(np.concatenate(columns))
    if utils.max() > 1 or not (utils % 1).any():
        return None
    for column in columns:
        column *= 100
    why = "All of its values are fractions up to 1, so 0.95 is taken for 95%."
    return Gap(GapId.UTILIZATION_UNIT, what="utilization's unit (read as shares of 1)", why=why)


def _lost_its_unit(cell: str, cell_above: str) -> bool:
    value, above = quantity(cell), quantity(cell_above)
    return bool(above and above[1] and (not cell or (value and value[1] != above[1])))


def _as_told(lines: list[str], layout: Layout) -> tuple[str, Columns]:
    columns = _header(list(layout.columns))
    if columns is None:
        raise UnreadableError(
            "--columns names no reading that whyidle knows, such as utilization.gpu"
        )
    delimiter, cells = _first_row(lines) or (",", [])
    if len(cells) != len(columns):
        if own := find_header(lines):  # The names are meant for another of the files.
            return own
        raise UnreadableError(f"--columns names {len(columns)}, but its rows have {len(cells)}")
    return delimiter, columns
