"""Marks the moment before the job waits for the device."""

from __future__ import annotations

from _thread import get_ident

from whyidle.journal import marks
from whyidle.probe import forward_events
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

guard = Guard("syncs")


def line_key() -> int:
    return recorder.key_of("line", frames.user_line(frames.callers()) or "")


def mark(method: int) -> None:
    lane = device_clock.lane
    if lane is None or lane.activity in (marks.INPUT, marks.H2D) or captures:
        return
    if recorder.lanes.get(get_ident()) is lane:
        lane.mark(marks.SYNC, 0, line_key(), method)
        forward_events.arm(lane)
