"""Decodes what the profiler says of a collective: its operation, size, group and peer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from whyidle.journal import marks
from whyidle.model.process import ProcessGroup
from whyidle.model.trace import Message, element_bytes
from whyidle.readers.json_values import value_at
from whyidle.readers.traces.events import CollectiveArguments

MAX_RANKS = 1 << 20
MAX_ELEMENTS = 1 << 56
MAX_NAME_CHARS = 40
_NUMBER = re.compile(r"\d{1,17}")
_NUMBERS = re.compile(r"\[\d{1,17}(?:, ?\d{1,17})*\]")
# Of a list of over 30 items, the profiler writes the first 29 and the last.
_CUT_LIST = re.compile(r"(\[[\d, ]{1,400}), \.\.\., (\d{1,17})\]")


class MessageReader:
    """Reads events' arguments, given the header's `distributedInfo`."""

    def __init__(self, distributed: Any, world_size: int | None) -> None:
        self._world = range(world_size or 0)
        self._groups: dict[str, ProcessGroup | None] = {}
        listed = value_at(distributed, "pg_config")
        if not isinstance(listed, list):
            return
        for fields in listed:
            group = self._group(value_at(fields, "ranks"), value_at(fields, "pg_desc"))
            if group:
                self._groups[str(value_at(fields, "pg_name"))] = group

    def read(
        self, args: CollectiveArguments, start_us: float, end_us: float, track: int, key: int
    ) -> Message:
        name = str(args.group_name or args.group_ranks)
        if name not in self._groups:
            self._groups[name] = self._group(args.group_ranks, args.group_description)
        elements = max(_count(args.input_elements) or 0, _count(args.output_elements) or 0)
        received = _numbers(args.output_splits)
        sent = _numbers(args.input_splits)
        rows = None
        if received and sent:
            rows = min(sum(received), MAX_ELEMENTS), min(sum(sent), MAX_ELEMENTS)
        peer = _count(args.target_rank)
        if peer is None:
            peer = _count(args.source_rank)
        size_bytes = elements * element_bytes(str(args.dtype))
        operation = str(args.operation)[:MAX_NAME_CHARS]
        return Message(
            start_us, end_us, track, key, operation, size_bytes, self._groups[name], peer, rows
        )

    def _group(self, listed: Any, description: Any) -> ProcessGroup | None:
        ranks: Sequence[int] = sorted(set(_numbers(listed))) or _spread_out(listed)
        if listed in ([], "[]"):  # Some releases list no ranks for a group of all.
            ranks = self._world
        if not ranks or ranks[-1] >= (len(self._world) or MAX_RANKS):
            return None
        name = None
        if isinstance(description, str) and description not in marks.NO_GROUP_DESCRIPTION:
            name = description.removeprefix("mesh_")[:MAX_NAME_CHARS]
        if isinstance(ranks, range) and len(ranks) > 1:  # It may hold a million.
            return ProcessGroup((ranks,), name)
        strides = {later - earlier for earlier, later in pairwise(ranks)}
        if len(strides) == 1:
            return ProcessGroup((range(ranks[0], ranks[-1] + 1, strides.pop()),), name)
        return ProcessGroup(tuple(range(rank, rank + 1) for rank in ranks), name)


def _count(value: Any) -> int | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = int(value)  # A tool that saves a trace again may quote it.
    if isinstance(value, int | float) and 0 <= value < MAX_ELEMENTS:
        return int(value)
    return None


def _numbers(value: Any) -> list[int]:
    """Return a whole list of counts, which an event has as text and the header as JSON."""
    if isinstance(value, str) and _NUMBERS.fullmatch(value):
        return [int(item) for item in value[1:-1].split(",")]
    if isinstance(value, list) and None not in map(_count, value):
        return [int(item) for item in value]
    return []


def _spread_out(value: Any) -> range:
    """Return the ranks of a list that was cut, if those that it shows are evenly spaced."""
    cut = _CUT_LIST.fullmatch(str(value))
    shown = _numbers(f"{cut[1]}]") if cut else []
    if cut is None or len(shown) < 2 or not shown[0] < shown[1] < int(cut[2]) < MAX_RANKS:
        return range(0)
    ranks = range(shown[0], int(cut[2]) + 1, shown[1] - shown[0])
    if list(ranks[: len(shown)]) != shown or ranks[-1] != int(cut[2]):
        return range(0)
    return ranks
