"""Cuts a text into blocks of whole lines, and groups each block's lines by their shape.

A line's shape is the line with 0 for each digit. A long log has few shapes, so whatever is asked
of each of its lines is asked of each shape instead.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from whyidle.model.arrays import Ints
from whyidle.readers.logs import limits
from whyidle.readers.logs.lines import visible_text
from whyidle.readers.stream import InputFile

_ZEROS = bytes.maketrans(b"123456789", b"000000000")


def shape_of(text: bytes) -> bytes:
    return text.translate(_ZEROS)


class Block:
    """Some lines of a text. The last, which follows the last newline, is usually empty."""

    def __init__(self, data: bytes, first_number: int, is_open: bool) -> None:
        self.data = data  # As in the file.
        self.first_number = first_number
        self.is_open = is_open  # The file ends within it.
        self.text = _as_shown(data)
        ends = np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord("\n"))
        self.starts: Ints = np.concatenate(([0], ends + 1, [len(self.text) + 1]))
        numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
        # Of each line, its position in `shapes`.
        self.shape_numbers: Ints = np.fromiter(
            map(numbers.__getitem__, shape_of(self.text).split(b"\n")), np.intp, len(ends) + 1
        )
        self.shapes = list(numbers)
        # It holds every word that the block does, so it is the place to look for one.
        self.outline = b"\n".join(self.shapes)

    def __len__(self) -> int:
        return len(self.shape_numbers)

    def line(self, at: int) -> tuple[str, bytes]:
        """Return a line's text and its shape."""
        shape = self.shapes[self.shape_numbers.item(at)]
        start = self.starts.item(at)
        return self.text[start : start + len(shape)].decode(), shape


def _as_shown(data: bytes) -> bytes:
    if not data.isascii() or b"\x1b" in data or b"\0" in data:
        data = visible_text(data).encode()
    if b"\r" in data:
        return data.replace(b"\r\n" if b"\n" in data else b"\r", b"\n")
    return data


def blocks_of(file: InputFile) -> Iterator[Block]:
    """Yield the whole text, or refuse it once it is over a limit."""
    number = 1
    for data, is_open in limits.whole_lines_of(file, limits.LOG):
        block = Block(data, number, is_open)
        number += len(block) - 1
        yield block
