"""Samples the stacks of the training thread, and of any thread that is loading a batch."""

from __future__ import annotations

import os
import random
import resource
import time

from whyidle.journal import marks
from whyidle.probe.guard import Guard
from whyidle.probe.metadata import procfs
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks import gc_pauses, switch_interval, walk
from whyidle.probe.writer import start_unseen_thread

# Short jobs need enough samples, and long ones low cost.
SHORTEST_PERIOD_S = 0.01
LONGEST_PERIOD_S = 0.1
PERIODS_SO_FAR = 400
THREAD_CHECK_EVERY = 8
SECOND_LOOKS, SECOND_LOOK_S = 3, 0.0002

_sleep, _monotonic = time.sleep, time.monotonic  # The job may mock them.


class Sampler:
    def __init__(self) -> None:
        self._pauses: gc_pauses.Pauses | None = None
        self.reset()

    def reset(self) -> None:
        self.trainer: Lane | None = None
        self.is_early = False  # No model has run yet, so samples serve only to place a hang.
        self._started = False
        self._keys = walk.StackKeys()
        self._guard = Guard("stack samples")
        self._positions: list[tuple[int, int]] = []

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._guard.run(start_unseen_thread, self._run)

    def _run(self) -> None:
        gc_pauses.postpone()
        self._guard.run(self._loop)
        switch_interval.restore()
        gc_pauses.resume()

    def _loop(self) -> None:
        pauses = self._pauses = self._pauses or gc_pauses.Pauses()
        pauses.take_us()
        jitter = random.Random()  # A loop with a steady beat must not hide between samples.
        started_s, last_us, turn = _monotonic(), recorder.clock_ns() // 1000, 0
        while True:
            while self.is_early:
                _sleep_and_take_the_gil(LONGEST_PERIOD_S)
                started_s, last_us = _monotonic(), recorder.clock_ns() // 1000
                self.sample(marks.IN_PYTHON, last_us, 0, pauses.take_us())
            if turn % THREAD_CHECK_EVERY == 0:
                self._set_handover()
            turn += 1
            period_s = (_monotonic() - started_s) / PERIODS_SO_FAR
            period_s = min(max(period_s, SHORTEST_PERIOD_S), LONGEST_PERIOD_S)
            state = _sleep_and_take_the_gil(period_s * (0.5 + jitter.random()))
            now_us = recorder.clock_ns() // 1000
            self.sample(state, now_us, now_us - last_us, pauses.take_us())
            last_us = now_us

    def sample(self, state: int, now_us: int, elapsed_us: int, gc_us: int) -> None:
        for thread, lane in list(recorder.lanes.items()):
            if lane is not self.trainer and not lane.is_fetching:
                continue
            mark, stack = lane.count - 1, walk.stack_of(thread)
            if not stack:
                continue
            thread_id, own = lane.thread_id, state
            if lane.activity == marks.OTHER and (awaited := walk.awaited_by(stack)):
                thread_id, stack = awaited[0], awaited[1] + stack
            if state == marks.IN_NATIVE_CODE:
                own = _in_native_code(thread, thread_id, lane, stack)
            lane.samples += (now_us, mark, self._keys.key_of(stack), own, elapsed_us, gc_us)

    def _set_handover(self) -> None:
        before = self._positions
        self._positions = [(id(code), at) for code, at in walk.positions_of_all_threads()]
        moved = sum(position not in before for position in self._positions)
        if moved <= 1 or not before:
            switch_interval.hasten()
        else:
            switch_interval.restore()


def _in_native_code(thread: int, thread_id: int, lane: Lane, stack: list[walk.Position]) -> int:
    activity = lane.activity
    if activity in (marks.OTHER, marks.INPUT) and procfs.is_blocked(thread_id):
        return marks.BLOCKED
    if lane.events is None or activity in (marks.INPUT, marks.H2D, marks.BACKWARD):
        return marks.IN_NATIVE_CODE
    # A launch returns within microseconds. A call that is still there waits for the device.
    for _ in range(SECOND_LOOKS):
        state = _sleep_and_take_the_gil(SECOND_LOOK_S)
        if state != marks.IN_NATIVE_CODE or walk.stack_of(thread) != stack:
            return marks.IN_NATIVE_CODE
    return marks.HELD_UP


def _sleep_and_take_the_gil(time_s: float) -> int:
    """The number of times that this thread had to block tells what the job was doing."""
    before = _times_blocked()
    gc_pauses.resume()
    _sleep(time_s)
    gc_pauses.postpone()
    waits = _times_blocked() - before - 1
    if waits <= 0:
        return marks.IN_NATIVE_CODE
    return marks.BETWEEN_OPERATORS if waits == 1 else marks.IN_PYTHON


def _times_blocked() -> int:
    if not hasattr(resource, "RUSAGE_THREAD"):
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


sampler = Sampler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sampler.reset)
