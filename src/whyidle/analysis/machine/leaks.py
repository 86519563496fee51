"""Picks, of what the probe saw growing in a process, the object that explains a memory's growth."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from whyidle.analysis.machine.creep import Creep
from whyidle.model.process import Notes

# Policies. An object is blamed if it gained this share of what the memory did,
MOST_SHARE = 0.5
# or, if no graph with activations is kept, this share. Allocators round up and leave holes.
LEAST_SHARE = 0.25
# A graph holds less than this, for each tensor that keeps it, once backward has run.
ACTIVATIONS_BYTES = 16 << 10


@dataclass(frozen=True)
class Holder:
    """An object that keeps memory, and what it gained between the probe's last two searches."""

    variable: str
    lines: tuple[str, ...]  # Those that add to it.
    type: str
    item_type: str | None
    items: int
    added_items: int
    gained_bytes: float  # If it is copied, all that it holds.
    has_graph: bool
    is_copied: bool  # Forked workers copy it as they read it.
    over_s: float

    @property
    def where(self) -> str | None:
        """Return the line to blame, unless there are several."""
        if len(self.lines) == 1:
            return self.lines[0]
        return None

    @property
    def is_one_graph(self) -> bool:
        """Return whether it is one tensor whose graph grows. That is measured only in part."""
        return self.has_graph and not self.added_items

    @property
    def keeps_activations(self) -> bool:
        return self.has_graph and self.gained_bytes >= ACTIVATIONS_BYTES * max(self.added_items, 1)


def find_holder(notes: Notes, column: str, creep: Creep) -> Holder | None:
    """Return what keeps the memory in a column of readings, if anything seen is large enough."""
    searches = notes("leak_search")
    if not searches:
        return None
    search = searches[-1]
    holders = _holders_of(search, notes("holder"), column)
    over_s = _over_s(search)
    grown_bytes = creep.bytes_per_s * over_s
    if search.get(column, 0) > 0:
        grown_bytes = min(grown_bytes, search[column])
    holders.sort(key=lambda holder: -holder.gained_bytes)
    growing = [holder for holder in holders if not holder.is_copied]
    sized = [holder for holder in growing if not holder.is_one_graph]
    copied = [holder for holder in holders if holder.is_copied and column == "private_bytes"]
    likeliest_first = (
        *(holder for holder in sized if holder.gained_bytes >= MOST_SHARE * grown_bytes),
        *(holder for holder in growing if holder.keeps_activations),
        *(holder for holder in copied if holder.gained_bytes >= LEAST_SHARE * creep.grown_bytes),
        *(holder for holder in sized if holder.gained_bytes >= LEAST_SHARE * grown_bytes),
        # After backward a graph keeps only its nodes, and those are on the host.
        *(holder for holder in growing if holder.has_graph and column != "device_bytes"),
    )
    return next(iter(likeliest_first), None)


def _over_s(search: dict[str, Any]) -> float:
    return float(search["at_us"] - search["since_us"]) / 1e6


def _holders_of(search: dict[str, Any], notes: list[dict[str, Any]], column: str) -> list[Holder]:
    """Return the holders of one search. Each has a note for each of its lines."""
    by_holder: dict[tuple[int, bool], list[dict[str, Any]]] = {}
    for note in notes:
        if note["at_us"] == search["at_us"]:
            by_holder.setdefault((note["key"], note["is_copied"]), []).append(note)
    size_field = "host_bytes"
    if column == "device_bytes":
        size_field = "device_bytes"
    return [
        Holder(
            variable=first["variable"],
            lines=tuple(note["where"] for note in (first, *others) if note["where"]),
            type=first["type"],
            item_type=first["item_type"],
            items=first["items"],
            added_items=first["added_items"],
            gained_bytes=first[size_field],
            has_graph=first["has_graph"],
            is_copied=first["is_copied"],
            over_s=_over_s(search),
        )
        for first, *others in by_holder.values()
    ]
