"""Fits text and small charts into a terminal's cells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise

from whyidle.render.style import Style

_COLOUR_OR_CHARACTER = re.compile(r"\x1b\[[\d;]*m|.")
_LEVELS = {True: "▁▂▃▄▅▆▇", False: "_.-~=+*#"}


def _cells_of(piece: str) -> int:
    if len(piece) > 1 or unicodedata.category(piece) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(piece) in "WF" else 1


def fitted(line: str, width: int) -> str:
    """Cut or padded to exactly so many cells. Colours take none, and are all kept."""
    kept, left, is_full = [], width, False
    for piece in _COLOUR_OR_CHARACTER.findall(line):
        cells = _cells_of(piece)
        is_full |= cells > left
        if not is_full or len(piece) > 1:
            kept.append(piece)
            left -= cells
    return "".join(kept) + " " * left


def sparkline(
    values: Sequence[float | None],
    width: int,
    style: Style,
    merge: Callable[[list[float]], float],
    top: float | None = None,
) -> str:
    """From zero. An unknown value is a blank, and zero is the lowest mark."""
    count, levels = min(len(values), max(width, 0)), _LEVELS[style.block == "█"]
    bounds = [len(values) * cell // count for cell in range(count + 1)] if count else []
    groups = (values[start:stop] for start, stop in pairwise(bounds))
    known = ([value for value in group if value is not None] for group in groups)
    merged = [merge(its) if its else None for its in known]
    top = top or max(filter(None, merged), default=1)
    return "".join(
        " " if value is None else levels[round(min(value / top, 1) * (len(levels) - 1))]
        for value in merged
    )
