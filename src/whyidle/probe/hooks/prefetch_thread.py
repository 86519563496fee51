"""Times the training thread's waits for a background thread that drains a loader.

Only jobs with such a thread get these hooks. Queues, futures, events and semaphores all block in
Condition.wait. The thread that notifies the condition tells a wait for a batch from, say, a wait
for a checkpoint.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from whyidle.journal import marks
from whyidle.probe.device_clock import device_clock
from whyidle.probe.hooks.wrap import Args, Hook, Kwargs, timed
from whyidle.probe.recorder import ThreadRecord
from whyidle.probe.safe_inspect import Tags

_carries_batches: Tags[bool] = Tags()
_loading_threads: Tags[bool] = Tags()


class _ConditionHook(Hook):
    """The base of the two hooks on threading.Condition."""

    name = "waits for a background loader"
    activity = marks.OTHER
    within = frozenset({marks.OTHER})


class Wait(_ConditionHook):
    """Times the training thread's Condition.wait."""

    def __init__(self) -> None:
        super().__init__()
        self.subject = marks.WAIT

    def describe(
        self, thread: ThreadRecord, args: Args, kwargs: Kwargs
    ) -> tuple[int, int, int] | None:
        if thread is device_clock.trainer:
            return 0, 0, 0
        return None

    def finish(self, thread: ThreadRecord, args: Args, result: Any, flags: int, key: int) -> None:
        if _carries_batches.get(args[0]):
            flags |= marks.FOR_A_BATCH
        thread.mark(marks.WAIT, flags)


class Notify(_ConditionHook):
    """Tags a condition that a loading thread notifies. It makes no mark."""

    def describe(self, thread: ThreadRecord, args: Args, kwargs: Kwargs) -> None:
        is_loading = _loading_threads.get(thread) and thread is not device_clock.trainer
        if is_loading and not _carries_batches.get(args[0]):
            _carries_batches.put(args[0], True)


def observe_background_fetch(thread: ThreadRecord) -> None:
    """Remember that a background thread loads batches, and install the hooks."""
    if _loading_threads.get(thread):
        return
    if device_clock.trainer is not None or threading.get_ident() != threading.main_thread().ident:
        _loading_threads.put(thread, True)
        _install()


@functools.cache
def _install() -> None:
    condition: Any = threading.Condition
    condition.wait = timed(condition.wait, Wait())
    condition.notify = timed(condition.notify, Notify())
