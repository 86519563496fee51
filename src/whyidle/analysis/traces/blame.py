"""Names what the trainer was in at given times: the user's line, or else an operator."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple, TypeVar

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.launches import Launches
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.trace import Events

T = TypeVar("T")

SAMPLE_COUNT = 500
# A place that has less of the time is not the one to blame.
LEADING_SHARE = 0.3


class Blame(NamedTuple):
    """The user's line and function, and the operator or annotation, that some time was spent in."""

    where: str | None = None
    function: str | None = None
    range: str | None = None


def blame_for(launches: Launches, intervals: Intervals) -> Blame:
    if not len(intervals):
        return Blame()
    return blame_at(launches, intervals.time_after(_evenly(intervals.total_us)))


def blame_by_weight(launches: Launches, times_us: Floats, weights: Floats) -> Blame:
    if not weights.any():
        return Blame()
    return blame_at(launches, times_us[np.searchsorted(np.cumsum(weights), _evenly(weights.sum()))])


def _evenly(total: float) -> Floats:
    return (np.arange(SAMPLE_COUNT) + 0.5) * total / SAMPLE_COUNT


def blame_at(launches: Launches, times_us: Floats) -> Blame:
    """Return where the trainer mostly was at these times, which are in order."""
    texts = launches.names.texts
    frames, ranges = (
        _at(launches, events, times_us) for events in (launches.trace.frames, launches.trace.ranges)
    )
    if len(launches.trace.frames):
        places = {number: names.users_frame(texts[number]) for number in set(frames.name.tolist())}
        events = frames
        numbers = frames.name
    else:  # Older profilers give each operator its stack, innermost frame first.
        places = {
            number: next(filter(None, map(names.users_frame, texts[number].split(";"))), None)
            for number in set(ranges.key.tolist())
        }
        events = ranges
        numbers = ranges.key
    is_the_users = np.isin(numbers, [number for number, place in places.items() if place])
    place = _leader([places.get(n) for n in _innermost(events, is_the_users, numbers, times_us)])
    is_telling = ~launches.names.match(ranges, f"{names.STEP}|{names.NAMED_STEP}")
    inside = _leader(
        [texts[n] or None for n in _innermost(ranges, is_telling, ranges.name, times_us)]
    )
    where, function = place or (None, None)
    return Blame(where, function, inside and re.sub(r"\s+", " ", inside)[:60])


def _at(launches: Launches, events: Events, times_us: Floats) -> Events:
    begun = np.searchsorted(events.start_us, times_us, "right")
    next_us = np.repeat(np.append(times_us, np.inf), np.diff(begun, prepend=0, append=len(events)))
    return events[np.flatnonzero(launches.of_the_trainer(events, next_us < events.end_us))]


def _innermost(events: Events, chosen: Mask, labels: Ints, times_us: Floats) -> list[int]:
    found = np.zeros(len(times_us), dtype=int)
    first, last = (np.searchsorted(times_us, us) for us in (events.start_us, events.end_us))
    for row in np.flatnonzero(chosen)[np.argsort(-events.duration_us[chosen], kind="stable")]:
        found[first[row] : last[row]] = labels[row]
    return found.tolist()


def _leader(values: list[T | None]) -> T | None:
    for value, count in Counter(filter(None, values)).most_common(1):
        if count >= LEADING_SHARE * len(values):
            return value
    return None
