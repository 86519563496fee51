"""Hands each line of a text to the reader of its format, wherever in the file it stands."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.arrays import Ints
from whyidle.model.log import Layout
from whyidle.readers.logs.blocks import Block, shape_of
from whyidle.readers.logs.bulk import Bulk
from whyidle.readers.logs.lines import LONGEST_LINE_CHARS, MAX_SHAPES, Line, LineReader
from whyidle.readers.logs.prefixes import only_a_time, possible_host, split_prefix

# A new reader first gets so many earlier lines, since rows may come before their header.
EARLIER_LINES = 200
MAX_SOURCES = 4096
PLAIN_CHARS = 1000  # A longer line's shape is not remembered.

Reader = TypeVar("Reader", bound=LineReader)


class Scanner(Generic[Reader]):
    """Is fed a text in blocks. Each host, task or pod in it gets readers of its own."""

    def __init__(self, kinds: Sequence[type[Reader]], layout: Layout) -> None:
        self.has_a_long_line = False
        self._kinds = kinds  # In the order in which they are offered a line.
        self._layout = layout
        self._asked_for = [kind for kind in kinds if kind.is_asked_for(layout)]
        needles = [needle for kind in kinds for needle in kind.NEEDLES]
        self._needle_shapes = {shape_of(needle.encode()).decode() for needle in needles}
        self._any_needle = re.compile("|".join(map(re.escape, needles)))
        self._starting: set[bytes] = set()  # The shapes in this block that may call for a reader.
        self._started: set[tuple[bytes, int, str]] = set()  # Of those, by part and source.
        self._plain_shapes: set[bytes] = set()  # They have no prefix, and their readers are made.
        self._readers: dict[str, dict[type[Reader], Reader]] = {}  # By source.
        self._earlier: deque[Line] = deque(maxlen=EARLIER_LINES)
        self._dates: dict[str, str] = {}  # By source.
        self._hosts: set[str] = set()
        self._taken_count = 0
        self._block = Block(b"", 1, is_open=False)
        self._bulk = Bulk(self._scan_line, self._dates)

    @property
    def taken_count(self) -> int:
        """How many lines the readers have taken."""
        return self._taken_count + self._bulk.row_count

    def feed(self, block: Block) -> None:
        self._block = block
        is_blank = np.diff(block.starts) == 1
        lines = np.flatnonzero(~(self._bulk.begin(block) | is_blank))
        self._starting = self._starting_shapes(lines)
        self._started.clear()
        if not (self._starting or self._readers):
            lines = lines[lines >= len(block) - EARLIER_LINES]
        for at in lines.tolist():
            self._scan_line(at)
        self._bulk.finish(block)

    def finish(self) -> list[tuple[str, Reader]]:
        """Return every reader that was made, with its source."""
        return [
            (source, reader)
            for source, readers in self._readers.items()
            for reader in readers.values()
        ]

    def _starting_shapes(self, lines: Ints) -> set[bytes]:
        block = self._block
        words = block.outline.decode().lower()
        if not (self._asked_for or any(needle in words for needle in self._needle_shapes)):
            return set()
        # Most lines differ only in their numbers, so one of each shape is searched.
        examples = np.full(len(block.shapes), -1)
        examples[block.shape_numbers[lines]] = lines
        pairs = map(block.line, examples[examples >= 0].tolist())
        return {shape for raw, shape in pairs if self._may_start_a_reader(shape, raw)}

    def _scan_line(self, at: int) -> None:
        block = self._block
        raw, shape = block.line(at)
        number = block.first_number + at
        if shape in self._plain_shapes:
            self._bulk.catch_up("", number)
            date = self._dates.get("", "")
            self._offer(Line(number, raw, date, "", raw, block.is_open, shape), raw)
        else:
            self._take_apart(number, raw, shape, block.is_open)

    def _may_start_a_reader(self, shape: bytes, raw: str) -> bool:
        if shape in self._plain_shapes:
            return False
        if self._asked_for:
            return True
        parts = (part for part in raw.split("\r") if 0 < len(part) <= LONGEST_LINE_CHARS)
        return bool(self._any_needle.search(raw.lower())) and any(
            self._kinds_starting_at(text) or self._host_of(text)
            for text, *_ in map(split_prefix, parts)
        )

    def _take_apart(self, number: int, raw: str, shape: bytes, is_open: bool) -> None:
        parts = raw.split("\r")
        source = ""  # Only the first part has the label.
        for at, part in enumerate(parts):
            if len(part) > LONGEST_LINE_CHARS:
                self.has_a_long_line = True
            elif part and not part.isspace():
                text, time, label, stamped = split_prefix(part, self._hosts)
                self._bulk.catch_up(label or source, number)
                if shape in self._starting and (shape, at, label) not in self._started:
                    self._started.add((shape, at, label))
                    self._start_readers(part, source)
                    text, time, label, stamped = split_prefix(part, self._hosts)
                source = label or source
                time = time or self._dates.get(source, "")
                if text and not text.isspace():
                    own_shape = shape if len(parts) == 1 and len(raw) < PLAIN_CHARS else b""
                    self._offer(Line(number, text, time, source, stamped, is_open, own_shape), raw)
                if text == raw and len(self._plain_shapes) < MAX_SHAPES and len(raw) < PLAIN_CHARS:
                    self._plain_shapes.add(shape)

    def _kinds_starting_at(self, text: str) -> list[type[Reader]]:
        lowered = text.lower()
        return [
            kind
            for kind in self._kinds
            if any(needle in lowered for needle in kind.NEEDLES)
            and kind.starts_at(text, self._layout)
        ]

    def _host_of(self, text: str) -> str | None:
        """Return the word before a colon, if a format begins after it."""
        word = possible_host(text)
        if word and word.islower() and self._kinds_starting_at(text[len(word) + 2 :]):
            return word
        return None

    def _start_readers(self, raw: str, source: str) -> None:
        text, _, label, _ = split_prefix(raw, self._hosts)
        host = self._host_of(text)
        if host and len(self._hosts) < MAX_SOURCES:
            self._hosts.add(host)
            self._plain_shapes.clear()
            text, _, label, _ = split_prefix(raw, self._hosts)
        source = label or source
        present = self._readers.get(source, {})
        wanted = self._asked_for + self._kinds_starting_at(text)
        for kind in self._kinds:
            if kind in wanted and kind not in present:
                self._add_reader(kind, source)

    def _add_reader(self, kind: type[Reader], source: str) -> None:
        if source not in self._readers and len(self._readers) >= MAX_SOURCES:
            raise UnreadableError(f"over the limit of {MAX_SOURCES:,} hosts in a log")
        self._bulk.doubt(source)
        reader = kind(self._layout)
        readers = {**self._readers.get(source, {}), kind: reader}
        self._readers[source] = {each: readers[each] for each in self._kinds if each in readers}
        left = [line for line in self._earlier if line.source != source or not reader.read(line)]
        self._earlier = deque(left, maxlen=EARLIER_LINES)

    def _offer(self, line: Line, raw: str) -> None:
        readers = self._readers.get(line.source, {}).values()
        for reader in readers:
            if reader.read(line):
                self._taken_count += 1
                self._bulk.note_taken(reader, line, raw, readers)
                return
        date = only_a_time(line.stamped)
        if date and (line.source in self._dates or len(self._dates) < MAX_SOURCES):
            self._dates[line.source] = date
        else:
            for reader in readers:
                reader.pass_over(line)
        self._earlier.append(line)
