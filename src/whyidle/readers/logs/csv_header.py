"""Tells a CSV's header from any other line, and finds its delimiter."""

from __future__ import annotations

import functools
import re

from whyidle.readers.logs.cells import split_cells
from whyidle.readers.logs.headings import Column, columns_named

DELIMITERS = ",;\t|"
# Of the headings in a header that only spaces divide.
KNOWN_SHARE = 0.6

HEADER_WORDS = ("util", "gpu", "vram", "power.", "memory.", "clocks")
_HEADER_WORD = re.compile("|".join(map(re.escape, HEADER_WORDS)), re.IGNORECASE)
_NOT_A_HEADER = re.compile(r"[:=] ?\d|--query-|, \d")
_UNNAMED = re.compile(r"Unnamed: [\d.]+")  # pandas' index, once it has been read back.
_LONE_HEADING = re.compile(r"[^\W_]+[._][\w.]+(?: ?[\[(].*)?")  # Such as "gpu_util (%)".


@functools.lru_cache(maxsize=1 << 6)  # A shell's loop repeats its header.
def header_in(text: str) -> tuple[str, list[Column]] | None:
    """Return a header's delimiter and columns. The delimiter that names the most wins."""
    if not _HEADER_WORD.search(text):
        return None
    text = _UNNAMED.sub("", text)
    if _NOT_A_HEADER.search(text):
        return None
    candidates = []
    for delimiter in [each for each in DELIMITERS if each in text] or ",":
        headings = split_cells(text.lstrip("# "), delimiter)
        filled = list(filter(None, headings))
        if len(filled) == 1 and not _LONE_HEADING.fullmatch(filled[0]):  # A title.
            continue
        columns = columns_named(headings)
        if columns:
            candidates.append((delimiter, columns))
    if not candidates:
        return _aligned_header(text)
    return max(candidates, key=lambda pair: sum(bool(each.field) for each in pair[1]))


def _aligned_header(text: str) -> tuple[str, list[Column]] | None:
    """A sentence is split by spaces too, so most of these words must be headings."""
    if any(delimiter in text for delimiter in DELIMITERS):
        return None
    columns = columns_named(split_cells(text, " ")) or []
    known_count = sum(bool(column.field) for column in columns)
    is_mostly_known = known_count >= max(2, KNOWN_SHARE * len(columns))
    if is_mostly_known and any(each.holds("util_pct") and each.names_a_gpu for each in columns):
        return " ", columns
    return None
