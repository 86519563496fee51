"""Samples the stacks of the training thread, and of any thread that is loading a batch."""

from __future__ import annotations

import os
import random
import resource
import threading
import time

from whyidle.journal import marks
from whyidle.probe import autograd_threads
from whyidle.probe.guard import Guard
from whyidle.probe.hidden_thread import start_hidden_thread
from whyidle.probe.metadata import procfs
from whyidle.probe.recorder import ThreadRecord, recorder
from whyidle.probe.stacks import gc_pauses, switch_interval, walk
from whyidle.probe.stacks.gil import GilWatch

# Short jobs need enough samples, and long ones a low cost. So the period is the time so far
# divided by PERIODS_SO_FAR, within these limits.
MIN_PERIOD_S = 0.01
MAX_PERIOD_S = 0.1
PERIODS_SO_FAR = 400
SAMPLES_PER_THREAD_CHECK = 8
# A native call waits for the device if it is still there after this many short sleeps.
RECHECKS = 3
RECHECK_AFTER_S = 0.0002

# The job may mock these.
_sleep = time.sleep
_monotonic = time.monotonic


class Sampler:
    """Runs the background thread that takes the samples."""

    def __init__(self) -> None:
        self._pauses: gc_pauses.Pauses | None = None
        self.reset()

    def reset(self) -> None:
        self.trainer: ThreadRecord | None = None
        self.is_early = False  # No model has run yet, so samples serve only to place a hang.
        self._started = False
        self._keys = walk.StackKeys()
        self._guard = Guard("stack samples")
        self._gil = GilWatch(self._keys, _sleep_and_take_the_gil)
        self._gil_guard = Guard("waits for the GIL")
        self._positions: list[tuple[int, int]] = []

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._guard.run(start_hidden_thread, self._run)

    def _run(self) -> None:
        gc_pauses.postpone()
        self._guard.run(self._loop)
        switch_interval.restore()
        gc_pauses.resume()

    def _loop(self) -> None:
        if self._pauses is None:
            self._pauses = gc_pauses.Pauses()
        pauses = self._pauses
        pauses.take_us()
        jitter = random.Random()  # Evenly spaced samples could keep missing part of a loop.
        started_s = _monotonic()
        last_us = recorder.clock_ns() // 1000
        sample_count = 0
        while True:
            while self.is_early:
                _sleep_and_take_the_gil(MAX_PERIOD_S)
                started_s = _monotonic()
                last_us = recorder.clock_ns() // 1000
                self.sample(marks.IN_PYTHON, last_us, 0, pauses.take_us())
            if sample_count % SAMPLES_PER_THREAD_CHECK == 0:
                self._adjust_switch_interval()
            sample_count += 1
            period_s = (_monotonic() - started_s) / PERIODS_SO_FAR
            period_s = min(max(period_s, MIN_PERIOD_S), MAX_PERIOD_S)
            period_s *= 0.5 + jitter.random()
            due_us = recorder.clock_ns() // 1000 + int(period_s * 1e6)
            state = _sleep_and_take_the_gil(period_s)
            now_us = recorder.clock_ns() // 1000
            self.sample(state, now_us, now_us - last_us, pauses.take_us(), now_us - due_us)
            last_us = now_us

    def sample(
        self, state: int, now_us: int, elapsed_us: int, gc_us: int, late_us: int = 0
    ) -> None:
        """Record one sample of each watched thread. `state` is what taking the GIL revealed."""
        for ident, thread in list(recorder.threads.items()):
            if thread is not self.trainer and not thread.is_fetching:
                continue
            mark_index = thread.mark_count - 1
            stack = _stack_of(ident, thread)
            if not stack:
                continue
            native_id = thread.native_id
            if thread.activity == marks.OTHER:
                awaited = walk.awaited_by(stack)
                if awaited:
                    native_id, awaited_stack = awaited
                    stack = awaited_stack + stack
            thread_state = state
            if state == marks.IN_NATIVE_CODE:
                thread_state = _in_native_code(ident, native_id, thread, stack)
            if thread is self.trainer and elapsed_us:
                own_state = self._gil_guard.run(
                    self._gil.trainer_state, thread, state, elapsed_us, late_us
                )
                # A stack that is an awaited thread's goes with that thread's state.
                if own_state is not None and native_id == thread.native_id:
                    thread_state = own_state
            stack_key = self._keys.key_of(stack)
            thread.samples += (now_us, mark_index, stack_key, thread_state, elapsed_us, gc_us)

    def _adjust_switch_interval(self) -> None:
        """Shorten the GIL switch interval, unless another of the job's threads is running."""
        before = self._positions
        self._positions = [(id(code), at) for code, at in walk.positions_of_all_threads()]
        moved = sum(position not in before for position in self._positions)
        if not before:  # A busy thread would speed the job up until it was noticed.
            is_alone = len(threading._active) <= 1  # type: ignore[attr-defined]
        else:
            is_alone = moved <= 1 and not self._gil.take_whether_busy()
        if is_alone:
            switch_interval.shorten()
        else:
            switch_interval.restore()


def _stack_of(ident: int, thread: ThreadRecord) -> list[walk.Position]:
    """Return a thread's stack, with what its backward pass is running on another thread."""
    stack = walk.stack_of(ident)
    if stack and thread.activity == marks.BACKWARD and thread.device_clock is not None:
        return autograd_threads.current_stack() + stack
    return stack


def _in_native_code(
    ident: int, native_id: int, thread: ThreadRecord, stack: list[walk.Position]
) -> int:
    """Return the state of a thread that has released the GIL: blocked, held up or running."""
    activity = thread.activity
    if activity in (marks.OTHER, marks.INPUT) and procfs.is_blocked(native_id):
        return marks.BLOCKED
    if thread.device_clock is None or activity in (marks.INPUT, marks.H2D):
        return marks.IN_NATIVE_CODE
    if activity == marks.BACKWARD and stack == walk.stack_of(ident):  # It is all one native call.
        return marks.IN_NATIVE_CODE
    # A launch returns within microseconds. A call that is still there waits for the device.
    for _ in range(RECHECKS):
        state = _sleep_and_take_the_gil(RECHECK_AFTER_S)
        if state != marks.IN_NATIVE_CODE or _stack_of(ident, thread) != stack:
            return marks.IN_NATIVE_CODE
    return marks.HELD_UP


def _sleep_and_take_the_gil(time_s: float) -> int:
    """Sleep, and return the job's state, as told by how often this thread blocked on the GIL."""
    before = _times_blocked()
    gc_pauses.resume()
    _sleep(time_s)
    gc_pauses.postpone()
    waits = _times_blocked() - before - 1
    if waits <= 0:
        return marks.IN_NATIVE_CODE
    if waits == 1:
        return marks.BETWEEN_OPERATORS
    return marks.IN_PYTHON


def _times_blocked() -> int:
    if not hasattr(resource, "RUSAGE_THREAD"):
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


sampler = Sampler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sampler.reset)
