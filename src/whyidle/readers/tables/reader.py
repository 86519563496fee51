"""What the readers of profilers' tables share."""

from __future__ import annotations

import re
from dataclasses import replace

from whyidle.model.log import Layout
from whyidle.model.table import Row, Table
from whyidle.readers.logs.lines import LineReader

NAME_END_CHARS = 200
# No profile lasts 30 years.
LONGEST_US = 1e15
US_PER_UNIT = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}
UNIT = "|".join(US_PER_UNIT)

_DECIMAL = re.compile(r"-?\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?")
_MARKUP = re.compile(r"\*\*|`")


class TableReader(LineReader):
    """Collects the tables of one tool."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.tables: list[Table] = []
        self.row_count = 0  # With the headers.

    def begin(self, table: Table) -> None:
        self.row_count += 1
        self.tables.append(table)

    def add(self, row: Row) -> None:
        """Add a row to the latest table."""
        self.row_count += 1
        if len(row.name) > 2 * NAME_END_CHARS:  # Both ends say what it is.
            row = replace(row, name=f"{row.name[:NAME_END_CHARS]}...{row.name[-NAME_END_CHARS:]}")
        self.tables[-1].rows.append(row)


def decimal(text: str, scale: float = 1) -> float | None:
    """Return a number as Python prints it, scaled. Anything else gives None."""
    if _DECIMAL.fullmatch(text) and abs(float(text) * scale) < LONGEST_US:
        return float(text) * scale
    return None


def without_markup(text: str) -> str:
    """Drop the bold and code marks with which people point at a row."""
    return _MARKUP.sub("", text)


def adds_up(total: float, calls: float, mean: float, last_digit: float = 0) -> bool:
    """Return whether a row's mean fits its total, as it does unless its cells were misread."""
    return abs(total - calls * mean) <= 0.02 * total + (calls + 1) * last_digit
