"""Gathers a trace's events into columns, a batch at a time."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any, Generic

import numpy as np

from whyidle.model.run import Floats
from whyidle.model.trace import E

# No clock that a profiler reads, in microseconds, comes near this.
LATEST_US = 1e17

_TYPES = {"name": "i4", "lane": "i4", "key": "i8", "kind": "i1", "device": "i4"}


class Numbering(dict[Hashable, int]):
    """Numbers texts in the order in which they are met. 7 and "7" are the same."""

    def __init__(self) -> None:
        super().__init__({"": 0, None: 0})
        self.texts = [""]

    def __missing__(self, value: Hashable) -> int:
        if isinstance(value, str):
            self.texts.append(value)
            number = len(self.texts) - 1
        else:
            number = self[str(value)]
        self[value] = number
        return number


class Table(Generic[E]):
    def __init__(self, kind: type[E]) -> None:
        self._kind = kind
        self._parts: dict[str, list[Any]] = {column.name: [] for column in fields(kind)}
        self.earliest_us = np.inf
        self.dropped = 0

    def add(self, start_us: Floats, duration_us: Floats, **others: Any) -> None:
        """Columns that are not given are zero."""
        usable = (np.abs(start_us) < LATEST_US) & (duration_us >= 0) & (duration_us < LATEST_US)
        # CUPTI leaves the time at zero for work that it failed to time.
        usable &= (start_us != 0) | (start_us.max(initial=0) < 1e11)
        self.dropped += len(usable) - int(np.count_nonzero(usable))
        self.earliest_us = min(self.earliest_us, start_us[usable].min(initial=np.inf))
        # Ends wait for the origin: on an epoch's clock, a float keeps too few decimals.
        for name, column in {"start_us": start_us, "end_us": duration_us, **others}.items():
            self._parts[name].append(np.asarray(column, _TYPES.get(name, "f8"))[usable])

    def finish(self, origin_us: float) -> E:
        columns: dict[str, Any] = {}
        for name, parts in self._parts.items():
            if not parts:
                count = len(columns.get("start_us", ()))
                columns[name] = np.broadcast_to(np.zeros(1, _TYPES.get(name, "f8")), count)
                continue
            whole = np.concatenate(parts)
            parts.clear()
            if name == "start_us":
                order = np.argsort(whole, kind="stable")
            columns[name] = whole[order]
        columns["start_us"] = columns["start_us"] - origin_us
        columns["end_us"] = columns["end_us"] + columns["start_us"]
        return self._kind(**columns)


def origin_of(*tables: Table[Any]) -> float | None:
    earliest_us = min(table.earliest_us for table in tables)
    return float(earliest_us) if np.isfinite(earliest_us) else None
