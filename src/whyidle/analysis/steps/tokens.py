"""Counts the real tokens of the timed steps, from the batches that the probe looked into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from whyidle.analysis.steps.step_table import StepTable
from whyidle.model.arrays import Floats, Mask
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline

# Ids are padded if this share of their rows begin or end in a run of one id. In text, under 1% do.
PADDED_ROW_SHARE = 0.1
# Policy: a pad id counts if it told padding from tokens in this share of the batches read.
MIN_CLEAR_SHARE = 0.8


@dataclass(frozen=True)
class TokenCount:
    """The tokens of all the timed steps together."""

    source: Literal["loader", "model"]
    real: float
    padded: float  # The real ones and the padding.
    error: float  # The standard error of `real`, as a share of it.
    batches: int
    notes: list[dict[str, Any]] = field(repr=False)  # Of those that were counted.


def count_tokens(
    process: Process, table: StepTable, fetches: Mask, model_calls: Mask
) -> TokenCount | None:
    """Return the tokens in the batches of these marks: the ends of fetches, or else the calls."""
    timeline = table.timeline
    notes = process.notes("tokens")
    loaded = notes_at([note for note in notes if note["source"] == "loader"], timeline, fetches)
    if loaded:
        loaders = {process.loaders.get(note["key"]) for note in loaded}
        passes = [key for key, loader in process.loaders.items() if loader in loaders]
        passes += [note["key"] for note in loaded]
        return _scaled_up(loaded, _count(table, fetches, passes))
    given = notes_at([note for note in notes if note["source"] == "model"], timeline, model_calls)
    if not given or not all(note["padded"] for note in given):
        return None
    return _scaled_up(given, _count(table, model_calls, [note["key"] for note in given]))


def count_tokens_by_pad_id(
    process: Process, table: StepTable, model_calls: Mask, time_dim: int
) -> TokenCount | None:
    """Return the tokens of calls that got ids and no mask, if each that was read is clear."""
    notes = [note for note in process.notes("pad_id") if note["time_dim"] == time_dim]
    notes = notes_at(notes, table.timeline, model_calls)
    clear = [note for note in notes if "real" in note]
    if not notes or len(clear) < MIN_CLEAR_SHARE * len(notes):
        return None
    counted = [{**note, "source": "model", "weight": 1} for note in clear]
    return _scaled_up(counted, _count(table, model_calls, [note["key"] for note in notes]))


def _count(table: StepTable, where: Mask, keys: list[int]) -> int:
    return table.count(where & np.isin(table.timeline.key, keys))


def notes_at(notes: list[dict[str, Any]], timeline: Timeline, where: Mask) -> list[dict[str, Any]]:
    """Return the notes that belong to these marks. A mark follows its note at once."""
    if not notes:
        return []
    at = np.flatnonzero(np.isin(timeline.key, [note["key"] for note in notes]))
    times_us = timeline.host_us[at]
    notes_us = [note["at_us"] for note in notes]
    firsts = np.searchsorted(times_us, notes_us, "left")
    # Several marks may fall in one microsecond.
    stops = np.searchsorted(times_us, np.append(times_us, np.inf)[firsts], "right")
    return [
        note
        for note, first, stop in zip(notes, firsts, stops, strict=True)
        if first and (where[at[first:stop]] & (timeline.key[at[first:stop]] == note["key"])).any()
    ]


def _scaled_up(notes: list[dict[str, Any]], count: int) -> TokenCount | None:
    weights = [note["weight"] for note in notes]
    real = np.array([note["real"] for note in notes], dtype=float)
    if not real.sum() > 0:
        return None
    return TokenCount(
        source=notes[0]["source"],
        real=count * float(np.average(real, weights=weights)),
        padded=count * float(np.average([note["padded"] for note in notes], weights=weights)),
        error=error_of_mean(real),
        batches=count,
        notes=notes,
    )


def error_of_mean(values: Floats) -> float:
    """Return the standard error of the mean of positive values, as a share of that mean."""
    return float(values.std() / values.mean() / np.sqrt(max(len(values) - 1, 1)))


def ids_are_padded(process: Process, model_key: int, time_dim: int) -> bool | None:
    """Return whether the token ids that a model got with no mask hold padding, if any were seen."""
    notes = [
        note
        for note in process.notes("padded_rows")
        if note["key"] == model_key and note["time_dim"] == time_dim
    ]
    rows = sum(note["rows"] for note in notes)
    if not rows:
        return None
    return bool(sum(note["padded"] for note in notes) >= PADDED_ROW_SHARE * rows)
