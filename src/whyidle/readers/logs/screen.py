"""Replays what `watch` drew on a terminal. After its first screen it writes only the changes."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from whyidle.readers.stream import DENSE_BYTES, OverTheLimit

LARGEST_BYTES = 128 << 20
# A screen of 10 KB on which only the clock moves is redrawn with about 25 characters.
MOST_DRAWN_PER_CHARACTER = 1000
# Far beyond any real terminal.
MAX_ROWS = 500
MAX_COLUMNS = 1000

# It clears the screen and then places the cursor, which a job's own output has no call to do.
_CLEARED = re.compile(rb"\x1b\[(?:H\x1b\[2?J|2J)")
_PLACED = re.compile(rb"\x1b\[\d+;\d+H")
_TOKEN = re.compile(
    r"\x1b\[([?>]?)([\d;]{0,40})([@-~])|\x1b[()][0-9A-B]|\x1b[=>78M]|([\r\n\b\t])|([^\0-\x1f]+)"
)
_UNFINISHED_CODE = re.compile(r"\x1b[\[(]?[?\d;]{0,40}\Z")


def is_drawn_on_a_screen(head: bytes) -> bool:
    cleared = _CLEARED.search(head, 0, 4096)
    return bool(cleared and _PLACED.search(head, cleared.end()))


def screens(chunks: Iterable[bytes], path: Path) -> Iterator[bytes]:
    """Yield the text of each screen in turn."""
    screen = _Screen()
    unfinished = ""
    room_bytes = DENSE_BYTES
    for text in codecs.iterdecode(chunks, "utf-8", errors="replace"):
        text = unfinished + text
        code = _UNFINISHED_CODE.search(text, max(len(text) - 50, 0))
        end = code.start() if code else len(text)
        unfinished = text[end:]
        for token in _TOKEN.finditer(text, 0, end):
            room_bytes += MOST_DRAWN_PER_CHARACTER * len(token[0])
            if screen.begins_anew(token):
                drawn = screen.take()
                room_bytes = min(room_bytes, DENSE_BYTES) - len(drawn)
                if room_bytes < 0:
                    limit = (
                        f"{MOST_DRAWN_PER_CHARACTER:,} times its size once its screens are drawn"
                    )
                    raise OverTheLimit(f"{path}: over the limit of {limit}")
                yield drawn
            screen.apply(token)
    yield screen.take()


class _Screen:
    """The characters on a terminal, with the cursor's moves that ncurses uses."""

    def __init__(self) -> None:
        self._rows: list[list[str]] = []
        self._row = 0
        self._column = 0
        self._last_character = " "
        self._written_to: tuple[int, int] | None = None  # Since the last screen was taken.

    def begins_anew(self, token: re.Match[str]) -> bool:
        """Return whether this starts the next screen. Each is drawn from the top down."""
        if self._written_to is None:
            return False
        if token[3] == "J":
            return token[2] == "2" or (self._row, self._column) == (0, 0)
        return bool(token[5]) and (self._row, self._column) < self._written_to

    def take(self) -> bytes:
        self._written_to = None
        return "".join("".join(row) + "\n" for row in self._rows).encode()

    def apply(self, token: re.Match[str]) -> None:
        is_private, numbers, command, control, text = token.groups()
        if text:
            self._write(text)
        elif control == "\r":
            self._column = 0
        elif control == "\n":
            self._move(self._row + 1, 0)
        elif control == "\b":
            self._move(self._row, self._column - 1)
        elif control == "\t":
            self._move(self._row, self._column // 8 * 8 + 8)
        elif token[0] == "\x1bM":
            self._move(self._row - 1, self._column)
        elif command and not is_private:
            first, second, *_ = (int(number or 0) for number in f"{numbers};".split(";"))
            self._obey(command, min(first, MAX_COLUMNS), second)

    def _obey(self, command: str, first: int, second: int) -> None:
        times = max(first, 1)
        places = {
            "H": (first - 1, second - 1),
            "d": (first - 1, self._column),
            "G": (self._row, first - 1),
            "A": (self._row - times, self._column),
            "B": (self._row + times, self._column),
            "C": (self._row, self._column + times),
            "D": (self._row, self._column - times),
        }
        if command in places:
            self._move(*places[command])
            return
        cells = self._cells()
        at = self._column
        if command == "b":
            self._write(self._last_character * times)
        elif command == "X":
            cells[at : at + times] = " " * times
        elif command == "P":
            del cells[at : at + times]
        elif command == "@":
            cells[at:] = [*" " * times, *cells[at:MAX_COLUMNS]]
        elif command == "K" and first == 1:
            cells[: at + 1] = " " * (at + 1)
        elif command == "J" and first == 2:
            self._rows = []
        elif command in "JK":
            del cells[at:]
            if command == "J":
                del self._rows[self._row + 1 :]

    def _move(self, row: int, column: int) -> None:
        self._row = min(max(row, 0), MAX_ROWS)
        self._column = min(max(column, 0), MAX_COLUMNS)

    def _cells(self) -> list[str]:
        """Return the cursor's row, filled out as far as the cursor."""
        self._rows += ([] for _ in range(self._row + 1 - len(self._rows)))
        cells = self._rows[self._row]
        cells += " " * (self._column - len(cells))
        return cells

    def _write(self, text: str) -> None:
        text = text[:MAX_COLUMNS]
        self._cells()[self._column : self._column + len(text)] = text
        self._last_character = text[-1]
        self._move(self._row, self._column + len(text))
        self._written_to = (self._row, self._column)
