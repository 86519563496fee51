"""Thins a launcher's readings as a run ages: alike readings of one minute become one."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from itertools import chain
from operator import itemgetter
from typing import Any

Reading = dict[str, Any]

THINNED = (b"gpu", b"host", b"scrape", b"scrape_failed")
# Policies. A run's start and its newest readings are kept as they were taken.
WHOLE_FOR_S = 3600
NEWEST_S = 300
MERGED_S = 60

# The limits by which the analysis sorts a GPU's readings. None are merged across one.
IDLE_PCT = 20
BUSY_PCT = 70
# A GeForce runs at 0.88 of its highest clock with nothing holding it down.
LOWERED_SHARE = 0.85

# A merged reading has these too: how many it stands for, and how many of them were a GPU's first
# idle one after a busy one.
COUNT = "reading_count"
FALLS = "fall_count"
# The other columns are merged as means.
_LAST = ("unix_s", "energy_j", "index", "clock_reasons")
_SUMMED = ("period_s", FALLS)
_HIGHEST = ("temperature_c", "power_limit_w", "usable_cores", "open_cores")
_HIGHEST_ENDINGS = ("_bytes", "pcie_generation", "pcie_lanes")


def thinned_before(newest_unix_s: float) -> float:
    """Return the time before which readings may be merged."""
    return (newest_unix_s - NEWEST_S) // MERGED_S * MERGED_S


def columns_of(notes: list[Reading]) -> dict[str, list[Any]]:
    """Return the notes' fields as columns, with None where a note lacks one."""
    if len(set(map(len, notes))) == 1 and len(notes[0]) > 1:
        with contextlib.suppress(KeyError):  # Mostly they have the same fields, which is quicker.
            columns = zip(*map(itemgetter(*notes[0]), notes), strict=True)
            named = zip(notes[0], map(list, columns), strict=True)
            return {name: column for name, column in named if name != "note"}
    names = dict.fromkeys(chain.from_iterable(notes))
    return {name: [note.get(name) for note in notes] for name in names if name != "note"}


class Thinning:
    """Merges one journal's readings, which it must be given in order."""

    def __init__(self, from_unix_s: float) -> None:
        self._from_unix_s = from_unix_s
        # By the card's index.
        self._full_clocks_mhz: dict[int, float] = {}
        self._busy_cards: set[int] = set()
        self._utilized_cards: set[int] = set()

    def thin(self, notes: list[Reading]) -> list[Reading]:
        alike: defaultdict[object, list[Reading]] = defaultdict(list)
        for row, note in enumerate(notes):
            state: object = bool(note.get("swap_in_bytes_per_s"))
            has_fallen = False
            if note["note"] == "gpu":
                state = self._state_of(note)
                has_fallen = self._has_fallen(note)
            unix_s = note.get("unix_s") or 0
            if unix_s < self._from_unix_s:
                alike[row].append(note)
                continue
            if note["note"] == "gpu":
                note.setdefault(FALLS, int(has_fallen))
            alike[unix_s // MERGED_S, state].append(note)
        return sorted(map(_merge, alike.values()), key=lambda note: note.get("unix_s") or 0)

    def _state_of(self, note: Reading) -> object:
        """Return what the GPU readings that are merged must have in common."""
        index = note["index"]
        clock_mhz = note.get("sm_clock_mhz", 0)
        full_mhz = note.get("max_sm_clock_mhz") or self._full_clocks_mhz.get(index, 0)
        self._full_clocks_mhz[index] = full_mhz = max(full_mhz, clock_mhz)
        util_pct = self._busy_pct(note)
        level = (util_pct >= BUSY_PCT, util_pct <= IDLE_PCT, util_pct > 0)
        return index, level, note.get("clock_reasons"), clock_mhz < LOWERED_SHARE * full_mhz

    def _has_fallen(self, note: Reading) -> bool:
        """Return whether this is a card's first idle reading after a busy one."""
        util_pct = self._busy_pct(note)
        if util_pct >= BUSY_PCT:
            self._busy_cards.add(note["index"])
        elif util_pct <= IDLE_PCT and note["index"] in self._busy_cards:
            self._busy_cards.remove(note["index"])
            return True
        return False

    def _busy_pct(self, note: Reading) -> float:
        """Return utilization or, under MIG, where that is absent or a false 0, engine activity."""
        if note.get("util_pct"):
            self._utilized_cards.add(note["index"])
        name = "util_pct"
        if note["index"] not in self._utilized_cards and "engine_active_pct" in note:
            name = "engine_active_pct"
        return float(note.get(name, math.nan))


def _merge(notes: list[Reading]) -> Reading:
    if len(notes) == 1:
        return notes[0]
    merged: Reading = {"note": notes[0]["note"], COUNT: len(notes)}
    for name, column in columns_of(notes).items():
        values = [value for value in column if value is not None]
        if not values:
            continue
        if name in _LAST or isinstance(values[-1], str):
            merged[name] = values[-1]
        elif name in _SUMMED:
            merged[name] = round(sum(values), 3)
        elif name in _HIGHEST or name.endswith(_HIGHEST_ENDINGS):
            merged[name] = max(values)
        else:
            merged[name] = round(sum(values) / len(values), 2)
    return merged
