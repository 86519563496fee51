"""Finds how far a rank's device had come in its host's last pause, and what it waited for there."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from whyidle.journal import marks
from whyidle.model.process import Collective, Process
from whyidle.model.timeline import Timeline


@dataclass(frozen=True)
class DevicePosition:
    """What the probe last saw of the device while the host stood still."""

    host_mark: int
    mark: int  # The last that the device had reached.
    is_busy: bool
    since_us: int  # When the host or the device last moved.


@dataclass(frozen=True)
class Wait:
    """The collective that holds a rank up."""

    collective: Collective
    # The device is stuck in later work. That may wait for the collective, on another stream.
    is_presumed: bool = False
    size_kib: int | None = None


def last_device_position(process: Process, timeline: Timeline) -> DevicePosition | None:
    """Return the position in the last pause in which the device was asked, if there was one."""
    notes = process.notes("device_position")
    if not notes:
        return None
    last = notes[-1]
    host_mark = int(np.searchsorted(timeline.host_us, last["last_mark_us"], "right")) - 1
    if host_mark < 0 or timeline.host_us[host_mark] != last["last_mark_us"]:
        return None  # That mark was trimmed or lost.
    since_us = last["last_mark_us"]
    if len(notes) > 1 and notes[-2]["last_mark_us"] == since_us:  # Only changes are noted.
        since_us = last["at_us"]
    mark = max(host_mark - last["marks_behind"], 0)
    return DevicePosition(host_mark, mark, last["is_busy"], since_us)


def wait_at(process: Process, timeline: Timeline, mark: int) -> Wait | None:
    """Return the wait of a rank that is held up after this mark, or None before any collective."""
    begun = np.flatnonzero(timeline.begins(marks.COLLECTIVE)[: mark + 1])
    if not len(begun):
        return None
    last = process.collectives.get(int(timeline.key[begun[-1]]))
    if last is None:
        return None
    keys = [key for key, call in process.collectives.items() if _may_start(call, last)]
    starts = begun[np.isin(timeline.key[begun], keys)]
    start = int(begun[-1])
    if len(starts):
        start = int(starts[-1])
    size_kib = None
    if timeline.completes(marks.COLLECTIVE)[start + 1 : start + 2].any():
        size_kib = int(timeline.size[start + 1])
    collective = process.collectives[int(timeline.key[start])]
    return Wait(collective, is_presumed=bool(begun[-1] != mark), size_kib=size_kib)


def _may_start(call: Collective, wait: Collective) -> bool:
    """Return whether `wait` is a wait for the Work of such a call."""
    return (call.operation, call.group, call.peer) == (wait.awaits, wait.group, wait.peer)


def calls_up_to(process: Process, timeline: Timeline, mark: int) -> Counter[Collective]:
    """Return how often the rank had reached each collective by this mark."""
    begun = timeline.begins(marks.COLLECTIVE)[: mark + 1]
    keys, counts = np.unique(timeline.key[: mark + 1][begun], return_counts=True)
    by_key = Counter(timeline.trimmed.collectives)
    if timeline.excerpt:
        by_key.update(timeline.excerpt.skipped_collectives)
    by_key.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
    calls: Counter[Collective] = Counter()
    for key in by_key.keys() & process.collectives.keys():
        calls[process.collectives[key]] += by_key[key]
    return calls
