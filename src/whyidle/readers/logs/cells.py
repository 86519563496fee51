"""Numbers and times, as tools print them and as spreadsheets save them."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from datetime import datetime, timezone

DAY_S = 86_400
# DCGM's values for "not supported" begin here: for 32-bit fields, and for all the others.
_BLANK_32, _BLANK = 0x7FFFFFF0, 2**47

_NUMBER = re.compile(r"([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)[.,]?\s*([a-zA-Z%°/]*)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,]\d{3})+")
_SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NO_VALUE = re.compile(r"\[.*\]|#?n/?a|-*|\u2013|\u2014|nan|null|none|err!|not .*|unknown.*", re.I)
_DATE = re.compile(r"(\d{4})[/.-]?(\d\d)[/.-]?(\d\d)(?!\d)")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?", re.IGNORECASE)


def is_blank(cell: str) -> bool:
    return bool(_NO_VALUE.fullmatch(cell))


@functools.lru_cache(maxsize=1 << 14)
def quantity(cell: str, is_whole: bool = False) -> tuple[float, str] | None:
    """A value and its unit. It is NaN where the tool had none, and None if this is no number.

    In a field that is always whole, 24.564 and 24,564 can only be thousands.
    """
    if is_blank(cell):
        return math.nan, ""
    if re.fullmatch("0x[0-9a-fA-F]{1,16}", cell):
        return _unless_blank(int(cell, 16)), ""
    found = _NUMBER.fullmatch(_SPACE_IN_A_NUMBER.sub("", cell))
    if not found:
        return None
    digits, unit = found.groups()
    if is_whole and _GROUPED.fullmatch(digits):
        digits = re.sub("[.,]", "", digits)
    try:
        return _unless_blank(float(re.sub(r"[.,](?=.*[.,])", "", digits).replace(",", "."))), unit
    except ValueError:
        return None


def _unless_blank(value: float) -> float:
    return math.nan if not 0 <= value < _BLANK or _BLANK_32 <= value < 2**31 else value


def time_s(cell: str) -> float:
    """No zone is known, so all are taken as UTC. A date that is ambiguous is left out."""
    clock = _CLOCK.search(cell)
    if clock is None:
        return _since_the_epoch_s(cell)
    hours = int(clock[1]) % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else int(clock[1])
    seconds = hours * 3600 + int(clock[2]) * 60 + float((clock[3] or "0").replace(",", "."))
    return _midnight_s(cell[: clock.start()], cell[clock.end() :].strip()[-4:]) + seconds


@functools.lru_cache(maxsize=64)
def _midnight_s(before: str, after: str) -> float:
    with contextlib.suppress(ValueError):
        if date := _DATE.search(before):
            year, month, day = map(int, date.groups())
            return datetime(year, month, day, tzinfo=timezone.utc).timestamp()
        return datetime.strptime(f"{before} {after} +0000", "%a %b %d %Y %z").timestamp()
    return 0.0


def _since_the_epoch_s(cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    while 1e11 < value < 1e20:  # Milliseconds, or finer.
        value /= 1000
    if 30_000 < value < 80_000 and not value.is_integer():  # A spreadsheet's days since 1900.
        return (value - 25_569) * DAY_S
    return value if 0 <= value <= 1e11 else math.nan
