"""Recognizes nvidia-smi's rows where nothing names their columns, and says how to name them."""

from __future__ import annotations

import math
import re
from textwrap import shorten

from whyidle.errors import UnreadableError
from whyidle.readers.logs.cells import is_blank, parse_quantity, parse_time_s, split_cells
from whyidle.readers.logs.lines import LONGEST_LINE_CHARS, lines_of
from whyidle.readers.logs.prefixes import split_prefix
from whyidle.readers.logs.rows import UnreadRows

TITLE_LINES = 200  # In a file of nothing but numbers, the first row comes within this many lines.
LISTED_CHARS = 100

# What is most often logged in each unit. These only fill in the example in an error message.
_LIKELY_FIELDS = {
    "%": ("utilization.gpu", "utilization.memory"),
    "MiB": ("memory.used", "memory.total"),
    "W": ("power.draw", "power.limit"),
    "MHz": ("clocks.sm", "clocks.mem"),
}
# The title of a table, as in "| npu-smi 24.1" or "| HL-SMI Version".
_OTHER_TOOL = re.compile(r"\W{0,9}\b((?!nvidia|rocm|amd)[a-z]{1,9}-?[sg]mi|cnmon)\b.*version", re.I)
_CARD = re.compile(
    r"(?:NVIDIA|Tesla|GeForce|Quadro|GPU-)[\w .-]*|P\d\d?|0000[\w:.]+|(?:Not )?Active"
)


def delimiter_of(text: str) -> str:
    return next((character for character in ";\t|" if character in text), ",")


def bare_row(text: str) -> list[str] | None:
    """Return the cells, if the line holds nothing but what nvidia-smi puts in a row."""
    cells = split_cells(text, delimiter_of(text))
    if not all(parse_quantity(cell) or _CARD.fullmatch(cell) or _is_a_time(cell) for cell in cells):
        return None
    if not any(parse_quantity(cell) and not is_blank(cell) for cell in cells):
        return None
    if sum(map(bool, cells)) >= 2 or _unit_of(cells[0]) in _LIKELY_FIELDS:
        return cells
    return None


def is_surely_from_smi(cells: list[str]) -> bool:
    """Return whether a bare row has nvidia-smi's units, its timestamp or a card's name."""
    return any(
        (" " in cell and _unit_of(cell) in _LIKELY_FIELDS)
        or _CARD.fullmatch(cell)
        or re.match(r"\d{4}/\d\d/\d\d ", cell)
        for cell in cells
    )


def refuse_unknown_rows(head: bytes) -> None:
    """Raise an error that says why, if a text in which nothing was read begins as a log does."""
    above = ""
    for line in filter(None, lines_of(head)[:TITLE_LINES]):
        *_, text = split_prefix(line[:LONGEST_LINE_CHARS])
        tool = _OTHER_TOOL.match(text)
        if tool:
            raise UnreadableError(
                f"the output of {tool[1]}; only NVIDIA's and AMD's tools are read"
            )
        cells = split_cells(text, delimiter_of(text))
        if any(parse_quantity(cell) and not is_blank(cell) for cell in cells):
            if not (bare_row(text) or is_surely_from_smi(cells)):
                return
            headings = split_cells(above, delimiter_of(text))
            if len(headings) == len(cells) > 1:
                raise UnreadableError(
                    f"none of its headings ({shorten(', '.join(headings), LISTED_CHARS)}) names a "
                    "GPU's reading; if a column holds one, name them all with --columns"
                )
            raise ambiguous_columns(cells, 1)
        above = text


def ambiguous_columns(cells: list[str], row_count: int) -> UnreadRows:
    """Return the error. The columns are not guessed, since several fields share each unit."""
    unused = {unit: list(names) for unit, names in _LIKELY_FIELDS.items()}
    guesses = []
    for cell in cells:
        if _is_a_time(cell):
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
    return UnreadRows(message, row_count, is_surely_from_smi(cells))


def _is_a_time(cell: str) -> bool:
    return ":" in cell and len(cell) < 40 and not math.isnan(parse_time_s(cell))


def _unit_of(cell: str) -> str:
    quantity = parse_quantity(cell)
    if quantity is None:
        return ""
    return quantity[1]
