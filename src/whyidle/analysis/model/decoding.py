"""Finds decoding with no cache: model calls whose input is the last one's and one token more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import any_between
from whyidle.analysis.steps.step_ends import MODEL, main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process

# An input must grow by one token in so many calls in a row, if it was seen to repeat the last one,
MIN_GROWTHS = 2
# and else in so many, which sorted texts do not do by chance.
MIN_GROWTHS_UNSEEN = 16
MIN_CALLS = 4


@dataclass(frozen=True)
class RepeatedCalls:
    """The calls of one model that run a prefix again. Each array has a row for each call."""

    begins: Ints  # The mark of each.
    length: Floats  # Of its input, in tokens. NaN if it was not sampled.
    ms: Floats  # On the device's clock, if there is a device.
    host_ms: Floats
    is_cropped: Mask  # Its input is a window of the last tokens.
    is_sampled: Mask  # The probe looked inside it, which made it slower.
    rows: float
    source_length: float = 0.0  # Of an encoder's input, which each call encodes again too.


def find_repeated_calls(table: StepTable, process: Process) -> list[RepeatedCalls]:
    """Return the calls of each model that decodes with no cache. A request's first is left out."""
    timeline = table.timeline
    calls = main_model_calls(timeline)
    begins = np.flatnonzero(calls & timeline.begins(*MODEL))
    if timeline.about(marks.BACKWARD).any():  # Growing inputs that it learns from are a curriculum.
        begins = begins[~timeline.has(marks.GRAD)[begins]]
    if len(begins) < MIN_CALLS:
        return []
    repeats = [note["is_repeated"] for note in process.notes("prefix")]
    if repeats and not any(repeats):
        return []
    min_growths = MIN_GROWTHS_UNSEEN
    if repeats:
        min_growths = MIN_GROWTHS
    ends = calls & timeline.ends(*MODEL)
    new_requests = timeline.about(marks.INPUT, marks.BACKWARD, marks.STEP)
    if np.count_nonzero(timeline.about(marks.STEP)) > len(begins) / 2:  # A step for each token.
        new_requests = timeline.about(marks.INPUT, marks.BACKWARD)
    new_requests |= timeline.about(marks.INSTANT) & (timeline.key == marks.GENERATING)
    keys, counts = np.unique(timeline.key[begins], return_counts=True)
    found = []
    for key in keys[counts >= MIN_CALLS]:
        own_begins = begins[timeline.key[begins] == key]
        own = _Calls(table, process, own_begins, ends & (timeline.key == key), new_requests)
        repeated = own.by_first_input(min_growths)
        if repeated is None and repeats:
            repeated = own.by_decoder_input(int(key))
        if repeated:
            found.append(repeated)
    return found


class _Calls:
    """All the calls of one model that have ended."""

    def __init__(
        self, table: StepTable, process: Process, begins: Ints, is_an_end: Mask, new_requests: Mask
    ) -> None:
        all_ends = np.flatnonzero(is_an_end)
        following = np.searchsorted(all_ends, begins)
        has_ended = following < len(all_ends)
        self._table = table
        self._process = process
        self._begins = begins[has_ended]
        self._ends = all_ends[following[has_ended]]
        self._elements = table.timeline.size[self._ends].astype(np.int64)
        # Each of these compares a call with the one before it.
        self._added = np.diff(self._elements)
        self._goes_on = np.diff(table.timeline.size[self._begins]) == 0
        self._goes_on &= ~any_between(new_requests, self._ends[:-1], self._begins[1:])

    def by_first_input(self, min_growths: int) -> RepeatedCalls | None:
        elements = self._elements
        added = self._added
        goes_on = self._goes_on
        grows = goes_on & (added > 0) & (elements[1:] % np.maximum(added, 1) == 0)
        stretch = np.cumsum(np.append(True, (np.diff(added) != 0) | ~grows[1:] | ~grows[:-1]))
        grows &= np.bincount(stretch)[stretch] >= min_growths
        # A window stays as long as the last input that grew, until the request ends.
        changes = ~goes_on | (added != 0)
        last_change = np.maximum.accumulate(np.where(changes, np.arange(len(added)), 0))
        repeats = grows[last_change]
        if np.count_nonzero(repeats) < MIN_CALLS:
            return None
        length = elements[1:][repeats] / added[last_change][repeats]
        return self._picked(np.flatnonzero(repeats) + 1, length, ~grows[repeats])

    def by_decoder_input(self, key: int) -> RepeatedCalls | None:
        """Go by the sampled lengths of an input that is not the first, and so is in no mark."""
        notes = [note for note in self._process.notes("decoder_input") if note["key"] == key]
        if len(notes) < MIN_CALLS:
            return None
        began_us = self._table.timeline.host_us[self._begins]
        sampled = np.searchsorted(began_us, [note["at_us"] for note in notes])
        source_lengths, lengths = np.array([note["lengths"] for note in notes], dtype=float).T
        length = np.full(len(began_us) + 1, np.nan)
        length[sampled] = lengths
        picked = np.flatnonzero(self._goes_on & (self._added == 0)) + 1
        if np.count_nonzero(np.isfinite(length[picked])) < MIN_CALLS:
            return None
        is_cropped = np.zeros(len(picked), dtype=bool)
        return self._picked(picked, length[picked], is_cropped, float(source_lengths.mean()))

    def _picked(
        self, calls: Ints, length: Floats, is_cropped: Mask, source_length: float = 0.0
    ) -> RepeatedCalls:
        begins = self._begins[calls]
        ends = self._ends[calls]
        clock_us = self._table.clock_us
        host_us = self._table.timeline.host_us
        is_sampled = np.zeros(len(calls), dtype=bool)
        for began_us, ended_us, _ in self._process.sampled_us:
            is_sampled |= (host_us[ends] > began_us) & (host_us[begins] < ended_us)
        return RepeatedCalls(
            begins=begins,
            length=length,
            ms=(clock_us[ends] - clock_us[begins]) / 1000,
            host_ms=(host_us[ends] - host_us[begins]) / 1000,
            is_cropped=is_cropped,
            is_sampled=is_sampled,
            rows=float(np.median(self._table.timeline.size[begins])),
            source_length=source_length,
        )
