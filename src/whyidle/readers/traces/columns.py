"""Collects a trace's events into NumPy columns, one batch at a time."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from typing import Any, Generic

import numpy as np

from whyidle.model.arrays import Floats, Ints
from whyidle.model.trace import E
from whyidle.readers.traces.limits import ENTRY_BYTES, LONGEST_NAME_CHARS

# No clock that a profiler reads, in microseconds, comes near this.
LATEST_US = 1e17
# CUPTI leaves the time at zero for work that it failed to time. A clock that reads this much, over
# a day, did not start with the trace.
LONG_RUNNING_CLOCK_US = 1e11

_DTYPES = {
    **dict.fromkeys(("name", "track", "device", "inputs"), "i4"),
    **dict.fromkeys(("key", "sequence_number"), "i8"),
    "forward_thread": "i2",
    "kind": "i1",
}
_DEFAULTS = {"sequence_number": -1}


class Numbering(dict[Hashable, int]):
    """Gives each distinct text a number, in order of first use. 7 and "7" get the same one."""

    def __init__(self) -> None:
        super().__init__({"": 0, None: 0})
        self.texts = [""]
        self.size_bytes = 0

    def __missing__(self, value: Hashable) -> int:
        if isinstance(value, str):
            self.texts.append(value[:LONGEST_NAME_CHARS])
            self.size_bytes += len(value) + ENTRY_BYTES
            number = len(self.texts) - 1
        else:
            number = self[str(value)]
        self[value] = number
        return number


class Table(Generic[E]):
    """Builds the columns of one kind of event, and drops events with impossible times."""

    def __init__(self, kind: type[E]) -> None:
        self._kind = kind
        self._parts: dict[str, list[Any]] = {column.name: [] for column in fields(kind)}
        self.dropped_count = 0  # Is known once the table is finished.
        self._earliest_us = np.inf
        self._earliest_nonzero_us = np.inf
        self._latest_us = 0.0

    @property
    def earliest_us(self) -> float:
        if self._latest_us < LONG_RUNNING_CLOCK_US:
            return self._earliest_us
        return self._earliest_nonzero_us

    def add(self, start_us: Floats, duration_us: Floats, **others: Any) -> None:
        """Append a batch of events. Columns that are not given are zero, or their default."""
        usable = (np.abs(start_us) < LATEST_US) & (duration_us >= 0) & (duration_us < LATEST_US)
        rows: Any = slice(None)
        if not usable.all():
            rows = usable
            self.dropped_count += len(usable) - int(np.count_nonzero(usable))
        kept_us = start_us[rows]
        self._earliest_us = kept_us.min(initial=self._earliest_us)
        self._earliest_nonzero_us = kept_us[kept_us != 0].min(initial=self._earliest_nonzero_us)
        self._latest_us = kept_us.max(initial=self._latest_us)
        # end_us holds durations until finish(): at Unix times, a float keeps too few decimals.
        for name, column in {"start_us": start_us, "end_us": duration_us, **others}.items():
            self._parts[name].append(np.asarray(column, _DTYPES.get(name, "f8"))[rows])

    def finish(self, origin_us: float) -> E:
        """Return the events sorted by start, with times since `origin_us`. Empties the table."""
        columns: dict[str, Any] = {}
        for name, parts in self._parts.items():
            if not parts:
                count = len(columns.get("start_us", ()))
                default = np.array([_DEFAULTS.get(name, 0)], _DTYPES.get(name, "f8"))
                columns[name] = np.broadcast_to(default, count)
                continue
            whole = np.concatenate(parts)
            parts.clear()
            if name == "start_us":
                order = self._in_order(whole)
            columns[name] = whole[order]
        columns["start_us"] = columns["start_us"] - origin_us
        columns["end_us"] = columns["end_us"] + columns["start_us"]
        return self._kind(**columns)

    def _in_order(self, start_us: Floats) -> Ints:
        """Return the rows by start, less the untimed ones. No one batch can tell those."""
        order = np.argsort(start_us, kind="stable")
        if self._latest_us >= LONG_RUNNING_CLOCK_US and not start_us.all():
            order = order[start_us[order] != 0]
            self.dropped_count += len(start_us) - len(order)
        return order


def earliest_start_us(*tables: Table[Any]) -> float | None:
    """Return the earliest start in these tables, or None if all are empty."""
    earliest_us = min(table.earliest_us for table in tables)
    if np.isfinite(earliest_us):
        return float(earliest_us)
    return None
