"""Parses a log's numbers and times, as tools print them and as spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import functools
import math
import re
from datetime import datetime, timezone

import numpy as np

from whyidle.model.arrays import Floats

DAY_S = 86_400
# The days since 1900 with which a spreadsheet dates the years from 1982 to 2118.
SPREADSHEET_DAYS = (30_000, 80_000)
CTIME = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}")
# DCGM's values for "not supported" begin here: for 32-bit fields, and for all the others.
_DCGM_BLANK_32 = 0x7FFFFFF0
_DCGM_BLANK = 2**47
_SPREADSHEET_DAYS_TO_1970 = 25_569

_NUMBER = re.compile(r"([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)[.,]?\s*([a-zA-Z%°/]*)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,]\d{3})+")
_SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NO_VALUE = re.compile(r"\[.*\]|#?n/?a|-*|\u2013|\u2014|nan|null|none|err!|not .*|unknown.*", re.I)
_DATE = re.compile(r"(\d{4})[/.-]?(\d\d|(?<=\D)\d)[/.-]?(\d\d?)(?!\d)")
_LAST_DATE = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)\D{0,3}$")  # A print may be joined to it.
_SMI_STAMP = re.compile(r"\d{4}/\d\d/\d\d \d\d:")
_DOTTED_DATE = re.compile(r"(?<!\d)(\d\d?)\.(\d\d?)\.(\d{4})")
_NAMED_DATE = re.compile(r"([A-Z][a-z]{2}) +(\d\d?)\b|(\d\d?) ([A-Z][a-z]{2})")
_COMPACT_TIME = re.compile(r"(\d{4}-?\d\d-?\d\d)[_T -](\d\d)[-_.]?(\d\d)[-_.]?(\d\d(?:\.\d+)?)")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d)")  # All that Excel saves of a time with milliseconds.
# Among spaces, a time stays with its date, and a unit with its number or heading.
_SPACED_CELL = re.compile(r"\S+(?: \d\d?:\d\d\S*| [\[(]\S*| (?:%|MiB|W|MHz)(?!\S))?")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?", re.IGNORECASE)


def split_cells(text: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return _SPACED_CELL.findall(text.replace('"', ""))
    cells = text.split(delimiter)
    if '"' in text:
        cells = next(csv.reader([text.strip()], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1:  # A spreadsheet took the whole line for one cell.
            cells = cells[0].split(delimiter)
    return list(map(str.strip, cells))


@functools.lru_cache(maxsize=1 << 12)
def is_blank(cell: str) -> bool:
    """Return whether the cell is empty or says that there is no value, as "[N/A]" does."""
    return bool(_NO_VALUE.fullmatch(cell))


@functools.lru_cache(maxsize=1 << 14)
def parse_quantity(cell: str, is_whole: bool = False) -> tuple[float, str] | None:
    """Return the cell's value and unit, or None if it is not a number. A blank's value is NaN.

    In a field that is always whole, the separator in 24.564 or 24,564 can only mark thousands.
    """
    if is_blank(cell):
        return math.nan, ""
    if re.fullmatch("0x[0-9a-fA-F]{1,16}", cell):
        return _nan_if_blank(int(cell, 16)), ""
    number = _NUMBER.fullmatch(_SPACE_IN_A_NUMBER.sub("", cell))
    if not number:
        return None
    digits, unit = number.groups()
    if is_whole and _GROUPED.fullmatch(digits):
        digits = re.sub("[.,]", "", digits)
    # Only the last separator can be the decimal.
    whole, point, fraction = digits.replace(",", ".").rpartition(".")
    try:
        return _nan_if_blank(float(whole.replace(".", "") + point + fraction)), unit
    except ValueError:
        return None


def _nan_if_blank(value: float) -> float:
    if not 0 <= value < _DCGM_BLANK or _DCGM_BLANK_32 <= value < 2**31:
        return math.nan
    return value


def parse_time_s(cell: str) -> float:
    """Return the cell's Unix time, or NaN. No zone is known, so every time is taken as UTC.

    If the date is missing or ambiguous, the result is the time since midnight.
    """
    if cell[-7:-6] == ":" and cell[-4] == "." and cell[-3:].isdecimal():  # As nvidia-smi writes it.
        return _parse_time_s(cell[:-4]) + int(cell[-3:]) / 1000
    return _parse_time_s(cell)


@functools.lru_cache(maxsize=1 << 12)
def _parse_time_s(cell: str) -> float:
    minutes = _MINUTES.fullmatch(cell)
    if minutes:
        return int(minutes[1]) * 60 + float(minutes[2].replace(",", "."))
    clock = _CLOCK.search(cell, _end_of_a_print(cell))
    if clock is None:
        compact = _COMPACT_TIME.fullmatch(cell)
        if compact:
            return parse_time_s(compact.expand(r"\1 \2:\3:\4"))
        return _parse_numeric_time_s(cell)
    hours = int(clock[1])
    if clock[4]:
        hours %= 12
        if clock[4].upper() == "PM":
            hours += 12
    midnight_s = _midnight_s(cell[: clock.start()][-40:], cell[clock.end() :].strip()[-5:])
    seconds = clock[3] or "0"
    whole_s = midnight_s + hours * 3600 + int(clock[2]) * 60 + int(seconds[:2])
    return whole_s + float(f"0.{seconds[3:]}")


def _end_of_a_print(cell: str) -> int:
    """Return where nvidia-smi's timestamp begins, since a print before it may hold a time too."""
    stamp = _SMI_STAMP.search(cell)
    return stamp.start() if stamp else 0


@functools.lru_cache(maxsize=64)
def _midnight_s(before: str, after: str) -> float:
    """Return the Unix time of the date in the text before and after a time of day, or else 0."""
    with contextlib.suppress(ValueError):
        ordered = _DOTTED_DATE.sub(r"\3-\2-\1", before)
        date = _LAST_DATE.search(ordered) or _DATE.search(ordered)
        if date:
            year, month, day = map(int, date.groups())
            return datetime(year, month, day, tzinfo=timezone.utc).timestamp()
        named = _NAMED_DATE.search(re.sub("^(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? ", "", before))
        in_year = re.search(r"(?<![-+\d])\d{4}", f"{before} {after}")
        if named and in_year:
            text = f"{named[1] or named[4]} {named[2] or named[3]} {in_year[0]} +0000"
            return datetime.strptime(text, "%b %d %Y %z").timestamp()
    return 0.0


def _parse_numeric_time_s(cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    while 1e11 < value < 1e20:  # Milliseconds, or finer.
        value /= 1000
    if SPREADSHEET_DAYS[0] < value < SPREADSHEET_DAYS[1] and not value.is_integer():
        return (value - _SPREADSHEET_DAYS_TO_1970) * DAY_S
    if 0 <= value <= 1e11:
        return value
    return math.nan


def unwrap_midnight(times_s: Floats) -> Floats:
    """Return the times with a day added wherever a time with no date wraps around midnight."""
    if not (times_s < DAY_S).any():
        return times_s
    steps_back = np.diff(times_s, prepend=times_s[:1]) < -DAY_S / 2
    return times_s + DAY_S * np.cumsum(steps_back & (times_s < DAY_S))
