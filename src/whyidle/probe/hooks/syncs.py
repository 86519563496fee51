"""Marks the moment before a model reads a value back from the device.

The read empties the device's queue, so afterwards a busy device looks like a starved one.
"""

from __future__ import annotations

from _thread import get_ident

from whyidle import marks
from whyidle.probe.device import captures, device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder

METHODS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__")

guard = Guard("syncs inside the model")


def mark_if_in_the_model() -> None:
    lane = device_clock.lane
    if lane is None or lane.activity not in (marks.FORWARD, marks.COMPILED) or captures:
        return
    if recorder.lanes.get(get_ident()) is lane:
        lane.mark(marks.SYNC)
