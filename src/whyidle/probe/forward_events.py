"""Extra device stamps inside a forward pass, made while the device may be short of work.

With stamps at its ends alone, a forward that starts starved and ends busy looks busy throughout.
"""

from __future__ import annotations

from whyidle.journal import marks
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.recorder import Lane, recorder

SPACING_NS = 1_000_000
MOST_IN_A_ROW = 16


def arm(lane: Lane) -> None:
    if lane.events is not None:
        lane.ticks_left, lane.tick_due_ns = MOST_IN_A_ROW, recorder.clock_ns() + SPACING_NS


def tick(lane: Lane) -> None:
    lane.tick_due_ns = 0
    if lane.activity != marks.FORWARD or lane.events is None or captures:
        return
    lane.resolve_events()
    if not device_clock.is_behind():
        lane.mark(marks.TICK)
        lane.ticks_left -= 1
    if lane.ticks_left:
        lane.tick_due_ns = recorder.clock_ns() + SPACING_NS
