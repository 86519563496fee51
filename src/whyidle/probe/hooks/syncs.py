"""Marks the moment before a model reads a value back from the device.

The read empties the device's queue, so afterwards a busy device looks like a starved one.
"""

from __future__ import annotations

from whyidle import marks
from whyidle.probe.device import captures, device_clock
from whyidle.probe.hooks.timing import Args, Hook, Kwargs
from whyidle.probe.recorder import Lane

METHODS = ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__")


class Sync(Hook):
    name = "syncs inside the model"
    within = frozenset({marks.FORWARD, marks.COMPILED})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> None:
        if lane is device_clock.lane and not captures:
            lane.mark(marks.SYNC)
