"""Reads `rocm-smi --json` and `amd-smi --json`. A loop writes one document after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from whyidle.model.log import Layout, Log
from whyidle.readers.logs.amd.cards import Cards
from whyidle.readers.logs.amd.names import AMD_SMI, ROCM_SMI, name_in_section, plain
from whyidle.readers.logs.lines import Line, LogReader

_CARD = re.compile(r"card(\d{1,4})")
_OPENING = re.compile(r'[\s\[,]*\{(?:\s*$|\s*")')
_INSIDE = re.compile(r'\s*(?:["{}\[\]]|-?[\d.]+,?\s*$|(?:null|true|false),?\s*$)')
_TIME_KEYS = ("timestamp", "time", "ts")
# Both tools nest less deeply, with room for a script's own wrapping.
MAX_DEPTH = 8
# That leaves 128 KiB for each of 64 partitions. A longer object is garbled.
MOST_OBJECT_CHARS = 8 << 20


class _JsonReader(LogReader):
    """Collects each outermost object, on one line or many, and passes it to `_add`."""

    def __init__(self, layout: Layout, cards: Cards) -> None:
        super().__init__(layout)
        self._cards = cards
        self._first: Line | None = None
        self._texts: list[str] = []
        self._char_count = 0
        self._depth = 0

    def read(self, line: Line) -> bool:
        text = line.text
        if _OPENING.match(text) and (not self._first or _indent(text) <= _indent(self._first.text)):
            self._drop_unfinished()
            self._first = line
        if not self._first or not _INSIDE.match(text):
            return False
        self._char_count += len(text)
        if self._char_count > MOST_OBJECT_CHARS:
            self._drop_unfinished()
            return False
        self._texts.append(text)
        self._depth += text.count("{") - text.count("}")
        if self._depth > 0:
            return True
        first = self._first
        whole = self._take_text()
        if not self._is_from_the_tool(whole):
            return False
        try:
            value = json.loads(f"[{whole[whole.find('{') : whole.rfind('}') + 1]}]")
        except (ValueError, RecursionError):
            self._cards.readings.garbled_lines.append(first.number)
            return True
        for time, members in _objects_in(value, first.time, MAX_DEPTH):
            self._add(first.number, time, members)
        return True

    def _take_text(self) -> str:
        whole = "\n".join(self._texts)
        self._first = None
        self._texts = []
        self._char_count = 0
        self._depth = 0
        return whole

    def _drop_unfinished(self) -> None:
        first = self._first
        if first and self._is_from_the_tool(self._take_text()):
            self._cards.readings.garbled_lines.append(first.number)

    def _is_from_the_tool(self, text: str) -> bool:
        text = text.lower()
        return any(needle in text for needle in self.NEEDLES)

    def _add(self, line: int, time: str, members: dict[str, Any]) -> None:
        raise NotImplementedError

    def log(self) -> Log | None:
        self._drop_unfinished()
        return self._cards.log()


class RocmSmiJsonReader(_JsonReader):
    """Objects such as {"card0": {"GPU use (%)": "96"}}."""

    NEEDLES = tuple(f'"card{number}' for number in range(10))

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, Cards("rocm-smi's JSON", ROCM_SMI, layout))

    def _add(self, line: int, time: str, members: dict[str, Any]) -> None:
        for key, values in members.items():
            card = _CARD.fullmatch(key)
            if card and isinstance(values, dict):
                cells = ((plain(name), str(value)) for name, value in values.items())
                self._cards.add(line, time, int(card[1]), cells)


class AmdSmiJsonReader(_JsonReader):
    """Objects such as {"gpu": 0, "usage": {"gfx_activity": {"value": 96, "unit": "%"}}}."""

    NEEDLES = ('"gfx_activity"', '"gfx_usage"', '"gfx_cl', '"socket_power"', '"hotspot', '"xcp"')

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, Cards("amd-smi's JSON", AMD_SMI, layout))

    def _add(self, line: int, time: str, members: dict[str, Any]) -> None:
        card = members.get("gpu")
        if isinstance(card, int) and card >= 0:
            self._cards.add(line, time, card, _values_in(members, "", MAX_DEPTH))


def holds_amd_json(head: bytes) -> bool:
    """Return whether a file that begins as JSON is the output of rocm-smi or amd-smi."""
    if re.search(rb'"card\d{1,4}": ?\{', head):
        return True
    has_names = any(needle.encode() in head for needle in AmdSmiJsonReader.NEEDLES)
    return has_names and bool(re.search(rb'"gpu": ?\d', head))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _objects_in(value: Any, time: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object down to those of cards, with its own time or that of one around it."""
    children = []
    if isinstance(value, list):
        children = value
    elif isinstance(value, dict):
        time = next((str(value[key]) for key in _TIME_KEYS if key in value), time)
        yield time, value
        if not isinstance(value.get("gpu"), int):
            children = list(value.values())
    if depth:
        for child in children:
            yield from _objects_in(child, time, depth - 1)


def _values_in(members: dict[str, Any], section: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in members.items():
        if not isinstance(value, dict):
            yield name_in_section(section, key), str(value)
        elif "value" in value:
            yield name_in_section(section, key), f"{value['value']} {value.get('unit', '')}"
        elif depth:
            yield from _values_in(value, key, depth - 1)
