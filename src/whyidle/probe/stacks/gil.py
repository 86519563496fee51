"""Finds another thread of the job that holds the GIL, and times the training thread's wait for it.

It goes by the threads' CPU clocks. A thread that needs the GIL stops while the sampler holds it,
and one in native code does not. A thread that waits for the GIL wakes when it is released, and one
that is blocked on something else does not.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from whyidle.journal import marks
from whyidle.probe import autograd_threads
from whyidle.probe.metadata import procfs
from whyidle.probe.recorder import ThreadRecord, recorder
from whyidle.probe.stacks import walk

MAX_THREADS = 128
# A policy: other threads that together use less of a core than this are not looked at.
BUSY_SHARE = 0.05
# The GIL is contended while other threads held it for this much of the latest samples' time.
LATEST_SAMPLES = 200
MIN_HELD_SHARE = 0.03
MIN_HELD_US = 50_000
# Long enough to tell native code from the 20 us that a thread takes to give the GIL up.
HOLD_US = 120
MIN_NATIVE_US = 90
RECHECK_AFTER_S = 0.0002
# A wait of the sampler's that is this long shows in the clocks of its whole period.
LONG_WAIT_US = 2000
# The holder is on a core for at least this share of a wait, even on a crowded machine.
HOLDER_SHARE = 0.1
# A note sums up the time so far divided by NOTES_SO_FAR, within these limits.
MIN_NOTE_US = 40_000
MAX_NOTE_US = 5_000_000
NOTES_SO_FAR = 200

Clocks = dict[int, int]  # CPU time in microseconds, by native thread id.

_clock_ns = time.clock_gettime_ns  # The job may mock it.


class Holder(NamedTuple):
    """A thread that held the GIL, and the key of its stack."""

    name: str
    stack: int


class Totals:
    """Sums up the samples of a contended GIL, and notes them now and then."""

    def __init__(self) -> None:
        self._all_us = 0
        self._clear()

    def _clear(self) -> None:
        self._span_us = self._awake_us = self._blocked_us = self._held_us = 0
        self._holder: Holder | None = None

    def add(self, span_us: int, awake_us: int, is_blocked: bool, holder: Holder | None) -> None:
        """Add a period in which the training thread ran, or was ready to, for `awake_us`."""
        self._all_us += span_us
        self._span_us += span_us
        self._awake_us += awake_us
        if is_blocked:
            self._blocked_us += span_us
        elif holder:
            self._held_us += span_us
            self._holder = holder
        if self._span_us >= min(max(self._all_us / NOTES_SO_FAR, MIN_NOTE_US), MAX_NOTE_US):
            self.note()

    def note(self) -> None:
        if not self._span_us:
            return
        name, stack = self._holder or (None, None)
        recorder.note(
            "gil",
            at_us=recorder.clock_ns() // 1000,
            span_us=self._span_us,
            awake_us=self._awake_us,
            blocked_us=self._blocked_us,
            held_us=self._held_us,
            thread=name,
            stack=stack,
        )
        self._clear()


class GilWatch:
    """Looks, at each sample of the training thread, for another thread that holds the GIL."""

    def __init__(self, keys: walk.StackKeys, sleep: Callable[[float], int]) -> None:
        self._keys = keys
        self._sleep_and_take_the_gil = sleep
        self._clocks: Clocks = {}
        self._periods_us: deque[int] = deque(maxlen=LATEST_SAMPLES)
        self._held_us: deque[int] = deque(maxlen=LATEST_SAMPLES)
        self._totals = Totals()
        self._last: tuple[int, int, int] | None = None  # The trainer's id, the time, its awake_us.
        self.is_contended = False

    def trainer_state(
        self, trainer: ThreadRecord, state: int, elapsed_us: int, late_us: int
    ) -> int | None:
        """Return the training thread's state if `state`, the GIL's, was another thread's doing.

        `late_us` is how much longer than it had asked the sampler took to wake.
        """
        others = _other_threads(trainer)
        if not others and not self.is_contended:
            return None
        self._periods_us.append(elapsed_us)
        self._held_us.append(0)
        before = self._clocks
        self._clocks = _read_clocks([trainer.native_id, *others])
        ran_us = _increase(before, self._clocks)
        trainer_us = ran_us.pop(trainer.native_id, 0)

        native: set[int] = set()
        suspects: dict[int, threading.Thread] = {}
        if (
            before
            and state != marks.IN_NATIVE_CODE
            and sum(ran_us.values()) > BUSY_SHARE * elapsed_us
        ):
            busy = [native_id for native_id, time_us in ran_us.items() if time_us > HOLD_US]
            native = _run_without_the_gil([trainer.native_id, *busy])
            suspects = {each: others[each] for each in busy if each not in native}
        if not suspects and not self.is_contended:
            return None

        # A long call into C has ended by now, so the recheck would not find its thread.
        holder = None
        trainer_held_it = trainer.native_id not in native and elapsed_us - trainer_us < late_us / 2
        if late_us >= LONG_WAIT_US and not trainer_held_it:
            holder = self._busiest(suspects, ran_us, HOLDER_SHARE * late_us)

        recheck_state, recheck_us, ran_us = self._recheck([trainer.native_id, *suspects])
        trainer_us = ran_us.pop(trainer.native_id, 0)
        if holder is None and recheck_state != marks.IN_NATIVE_CODE:
            least_us = HOLDER_SHARE * recheck_us
            if trainer.native_id not in native:
                least_us = max(least_us, trainer_us)
            holder = self._busiest(suspects, ran_us, least_us)

        is_blocked = not trainer_us and procfs.is_blocked(trainer.native_id)
        if is_blocked and holder and recheck_state == marks.IN_PYTHON:
            is_blocked = not _backward_needs_the_gil(trainer)
        self._count(trainer, is_blocked, holder)
        if holder is None:
            return None
        if is_blocked:
            return _blocked_state(trainer)
        if trainer.native_id in native:
            return marks.IN_NATIVE_CODE
        if trainer_us < recheck_us / 2:
            return marks.WAITS_FOR_THE_GIL
        return state

    def _recheck(self, native_ids: list[int]) -> tuple[int, int, Clocks]:
        """Release the GIL briefly. Return its state, how long that took, and what each ran for."""
        began_ns = recorder.clock_ns()
        before = _read_clocks(native_ids)
        state = self._sleep_and_take_the_gil(RECHECK_AFTER_S)
        ran_us = _increase(before, _read_clocks(native_ids))
        return state, (recorder.clock_ns() - began_ns) // 1000, ran_us

    def _busiest(
        self, suspects: dict[int, threading.Thread], ran_us: Clocks, least_us: float
    ) -> Holder | None:
        native_id = max(suspects, key=lambda each: ran_us.get(each, 0), default=0)
        if ran_us.get(native_id, 0) <= least_us:
            return None
        fields = vars(suspects[native_id])  # Not its properties, which the job may override.
        return Holder(fields["_name"], self._keys.key_of(walk.stack_of(fields["_ident"])))

    def _count(self, trainer: ThreadRecord, is_blocked: bool, holder: Holder | None) -> None:
        if holder:
            self._held_us[-1] = self._periods_us[-1]
        least_us = max(MIN_HELD_US, MIN_HELD_SHARE * sum(self._periods_us))
        self.is_contended = sum(self._held_us) >= least_us
        last = self._last
        self._last = None
        if not self.is_contended:
            self._totals.note()
            return
        native_id = trainer.native_id
        awake_us = procfs.queue_us(native_id) + _read_clocks([native_id]).get(native_id, 0)
        now_us = recorder.clock_ns() // 1000
        self._last = (native_id, now_us, awake_us)
        if last and last[0] == native_id:
            self._totals.add(now_us - last[1], awake_us - last[2], is_blocked, holder)


def _other_threads(trainer: ThreadRecord) -> dict[int, threading.Thread]:
    """Return the threads that Python started, by native id. Autograd's are not among them."""
    # Not threading.enumerate(), whose lock a fork would leave held.
    active = threading._active  # type: ignore[attr-defined]
    if len(active) < 2 or sys.platform != "linux":
        return {}
    threads = {}
    for thread in list(active.values())[-MAX_THREADS:]:
        native_id = vars(thread).get("_native_id")
        if native_id and not isinstance(thread, threading._DummyThread):
            threads[native_id] = thread
    threads.pop(trainer.native_id, None)
    return threads


def _read_clocks(native_ids: list[int]) -> Clocks:
    """Return the CPU time of those threads that still exist. It does not release the GIL."""
    clocks = {}
    for native_id in native_ids:
        try:
            # Linux's id of a thread's clock. pthread_getcpuclockid can crash if the thread ends.
            clocks[native_id] = _clock_ns(~native_id << 3 | 6) // 1000
        except OSError:
            continue
    return clocks


def _increase(before: Clocks, after: Clocks) -> Clocks:
    return {native_id: time_us - before.get(native_id, 0) for native_id, time_us in after.items()}


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Return the C library, whose calls then keep the GIL."""
    return ctypes.PyDLL(None)


def _run_without_the_gil(native_ids: list[int]) -> set[int]:
    """Return the threads that go on running while this one sleeps, and keeps the GIL."""
    before = _read_clocks(native_ids)
    _libc().usleep(HOLD_US)
    ran_us = _increase(before, _read_clocks(native_ids))
    return {native_id for native_id, time_us in ran_us.items() if time_us > MIN_NATIVE_US}


def _backward_needs_the_gil(trainer: ThreadRecord) -> bool:
    """Return whether the trainer waits for Python code on one of autograd's threads."""
    return trainer.activity == marks.BACKWARD and bool(autograd_threads.current_stack())


def _blocked_state(trainer: ThreadRecord) -> int:
    """Return the state that the sampler gives a sleeping trainer when the GIL is free."""
    if trainer.activity in (marks.OTHER, marks.INPUT):
        return marks.BLOCKED
    if trainer.device_clock is None or trainer.activity in (marks.H2D, marks.BACKWARD):
        return marks.IN_NATIVE_CODE
    return marks.HELD_UP
