"""The trainer's wait for a thread that drains a loader. Only jobs with such a thread get this.

Queues, futures, events and semaphores all block in Condition.wait. Whoever notifies the condition
tells a wait for a batch from, say, a wait for a checkpoint.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from whyidle.journal import marks
from whyidle.probe.device_clock import device_clock
from whyidle.probe.hooks.wrap import Args, Hook, Kwargs, timed
from whyidle.probe.objects import Tags
from whyidle.probe.recorder import Lane

_carries_batches: Tags[bool] = Tags()
_loading_lanes: Tags[bool] = Tags()


class _Waiting(Hook):
    name = "waits for a background loader"
    activity = marks.OTHER
    within = frozenset({marks.OTHER})


class Wait(_Waiting):
    def __init__(self) -> None:
        super().__init__()
        self.subject = marks.WAIT

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        return (0, 0, 0) if lane is device_clock.lane else None

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(marks.WAIT, flags | (marks.FOR_A_BATCH if _carries_batches.get(args[0]) else 0))


class Notify(_Waiting):
    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> None:
        is_loading = _loading_lanes.get(lane) and lane is not device_clock.lane
        if is_loading and not _carries_batches.get(args[0]):
            _carries_batches.put(args[0], True)


def saw_fetch_off_the_trainer(lane: Lane) -> None:
    if _loading_lanes.get(lane):
        return
    if device_clock.lane is not None or threading.get_ident() != threading.main_thread().ident:
        _loading_lanes.put(lane, True)
        _install()


@functools.cache
def _install() -> None:
    condition: Any = threading.Condition
    condition.wait = timed(condition.wait, Wait())
    condition.notify = timed(condition.notify, Notify())
