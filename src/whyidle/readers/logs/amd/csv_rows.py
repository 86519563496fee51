"""Reads `rocm-smi --csv` and `amd-smi --csv`, whose headers are repeated in a loop."""

from __future__ import annotations

import csv
import itertools
import re
from dataclasses import replace

from whyidle.model.log import Layout, Log
from whyidle.readers.logs.amd.cards import Cards
from whyidle.readers.logs.amd.names import AMD_SMI, ROCM_SMI, plain
from whyidle.readers.logs.batches import check_gpu_count
from whyidle.readers.logs.fields import Field
from whyidle.readers.logs.lines import Line, LogReader

_CARD_CELL = re.compile(r'"?\bcard\d{1,4}"?(?:[,;\t]|$)')
# Columns that a script adds.
_TIME_COLUMN = re.compile(
    r"(?:utc_|unix_)?(?:timestamp|time|date|datetime|epoch|ts)(?:_s|_ms|_utc)?"
)
_HOST_COLUMN = re.compile(r"(?:host|node)(?:_?name)?")
_OWN_UTILIZATION = re.compile("util|load|busy|gpu_us|gpu_p(?:ct|ercent)|gpu%")
_TIME = re.compile(r"\d:\d\d|\d{4}-\d\d-|^1\d{9}(?:\.|$)")
_HOST = re.compile(r"[A-Za-z][\w.-]*")


class _CsvReader(LogReader):
    """Rows under a header that holds `CARD_COLUMN`, and one of the tool's own names."""

    FORMAT: str
    NAMES: dict[str, Field]
    CARD_COLUMN: str
    CARD: re.Pattern[str]

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cards_by_host: dict[str, Cards] = {}
        self._delimiter = ","
        self._columns: list[str] = []
        self._named_count = 0  # The header may end in a delimiter that its rows lack.
        self._time_columns: list[str] = []
        self._host_column = ""

    def read(self, line: Line) -> bool:
        if self.layout.columns:  # The user's names override the header's.
            return False
        if self.CARD_COLUMN in line.text.lower() and self._read_header(line.text):
            return True
        if not self._columns:
            return False
        is_a_row = False
        for text in dict.fromkeys((line.stamped, line.text)):
            in_front, cells = self._cells_of(text)
            named = dict(zip(self._columns, cells, strict=False))
            card = self.CARD.fullmatch(named.get(self.CARD_COLUMN, ""))
            if card and len(cells) in (len(self._columns), self._named_count):
                self._add_each_card(line, cells, in_front)
                return True
            is_a_row = is_a_row or bool(card and len(cells) > 1)
        if is_a_row:
            cards = self._cards_of(next(iter(self._cards_by_host), ""))
            cards.readings.garbled_lines.append(line.number)
        return is_a_row

    def _cells_of(self, text: str) -> tuple[list[str], list[str]]:
        """Return the cells that a script put in front of the header's, and the header's."""
        return [], _split(text, self._delimiter)

    def _add_each_card(self, line: Line, cells: list[str], in_front: list[str]) -> None:
        """A script may put the cards side by side, each under the same names."""
        pairs = list(zip(self._columns, cells, strict=False))
        starts = [at for at, name in enumerate(self._columns) if name == self.CARD_COLUMN]
        for start, end in itertools.pairwise([*starts, len(pairs)]):
            named = dict(pairs[: starts[0]] + pairs[start:end])
            card = self.CARD.fullmatch(named[self.CARD_COLUMN])
            if card:
                self._add(line, int(card[1]), named, in_front)

    def _add(self, line: Line, card: int, named: dict[str, str], in_front: list[str]) -> None:
        times = [named[name] for name in self._time_columns if name in named]
        host = named.get(self._host_column, "")
        for cell in in_front:
            if _HOST.fullmatch(cell):
                host = host or cell
            elif _TIME.search(cell) and not self._time_columns:
                times.append(cell)
        self._cards_of(host).add(line.number, " ".join(times) or line.time, card, named.items())

    def _cards_of(self, host: str) -> Cards:
        if host not in self._cards_by_host:
            check_gpu_count(len(self._cards_by_host) + 1)
            self._cards_by_host[host] = Cards(self.FORMAT, self.NAMES, self.layout)
        return self._cards_by_host[host]

    def _read_header(self, text: str) -> bool:
        delimiter = max(",;\t", key=text.count)
        columns = [plain(heading) for heading in _split(text, delimiter)]
        if len(columns) < 2 or self.CARD_COLUMN not in columns:
            return False
        self._columns = []  # The rows under another header are not this tool's.
        if not self._is_from_the_tool(columns):
            return False
        self._columns = columns
        self._named_count = len(columns) - (not columns[-1])
        self._delimiter = delimiter
        self._time_columns = list(filter(_TIME_COLUMN.fullmatch, columns))
        self._host_column = next(filter(_HOST_COLUMN.fullmatch, columns), "")
        return True

    def _is_from_the_tool(self, columns: list[str]) -> bool:
        """Return whether it has the tool's names, and not a person's own for utilization."""
        has_own_name = any(needle in name for name in columns for needle in self._own_names())
        if any(self.NAMES.get(name) == Field("util_pct") for name in columns):
            return has_own_name
        return has_own_name and not any(map(_OWN_UTILIZATION.search, columns))

    def _own_names(self) -> list[str]:
        return [plain(needle) for needle in self.NEEDLES]

    def log(self) -> Log | None:
        logs = {host: cards.log() for host, cards in self._cards_by_host.items()}
        found = {host: log for host, log in logs.items() if log}
        if len(found) < 2:
            return next(iter(found.values()), None)
        gpus = [replace(gpu, host=host) for host, log in found.items() for gpu in log.gpus]
        return Log(self.FORMAT, gpus, gaps=[gap for log in found.values() for gap in log.gaps])


class RocmSmiCsvReader(_CsvReader):
    """The rows of `rocm-smi --csv`."""

    NEEDLES = ("gpu use (%)", "graphics package power", "temperature (sensor", "vram total")
    FORMAT = "a rocm-smi CSV log"
    NAMES = ROCM_SMI
    CARD_COLUMN = "device"
    CARD = re.compile(r"(?:card)?(\d{1,4})")
    _has_named_a_card = False

    def _cells_of(self, text: str) -> tuple[list[str], list[str]]:
        """It prints no time, so scripts put one before each row, and often not in the header."""
        card = _CARD_CELL.search(text)
        if not card:
            if self._has_named_a_card:  # Then a row of bare numbers is a job's print.
                return [], []
            return super()._cells_of(text)
        self._has_named_a_card = True
        before = text[: card.start()].replace("\t", self._delimiter).strip()
        in_front = _split(before.removesuffix(self._delimiter), self._delimiter)
        own = _split(text[card.start() :], self._delimiter)
        headed_count = self._columns.index(self.CARD_COLUMN)
        if len(in_front) == headed_count:
            return in_front, in_front + own
        return in_front, [""] * headed_count + own


class AmdSmiCsvReader(_CsvReader):
    """The rows of `amd-smi metric --csv` and `amd-smi monitor --csv`."""

    NEEDLES = ("gfx_activity", "gfx_usage", "gfx_cl", "gfx_0_", "socket_power", "hotspot", "xcp")
    FORMAT = "an amd-smi CSV log"
    NAMES = AMD_SMI
    CARD_COLUMN = "gpu"
    CARD = re.compile(r"(\d{1,4})(?:\.0)?")

    def _is_from_the_tool(self, columns: list[str]) -> bool:
        is_static = "slowdown_hotspot_temperature" in columns  # There, socket_power is the limit.
        return not is_static and super()._is_from_the_tool(columns)


def _split(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
