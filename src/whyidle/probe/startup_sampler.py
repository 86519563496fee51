"""Samples the main thread's stack from the start of the process until its first step.

It runs before torch is imported, so it loads next to nothing and only collects. `hooks/startup.py`
writes the samples down. A process that gives no sign of using torch gets no thread.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

from whyidle.probe import postponed_gc
from whyidle.probe.hidden_thread import start_hidden_thread

# When its period began and ended, and each frame's code and offset, innermost first.
Sample = tuple[float, float, list[tuple[CodeType, int]]]

# The period is the time so far divided by PERIODS_SO_FAR, so a day takes under 600 samples.
MIN_PERIOD_S = 0.1
PERIODS_SO_FAR = 50
MAX_SAMPLES = 1000
MAX_SCRIPT_BYTES = 1 << 18

_IMPORTS_TORCH = (
    rb"(?m)^[ \t]*(?:from|import)[ \t](?:[\w., \t]*[ \t,])?"
    rb"(?:torch\w*|transformers|diffusers|accelerate|(?:pytorch_)?lightning)\b"
)
_NEEDS_ONE_THREAD = rb"\b(?:unshare|setns)\b"
_position = attrgetter("f_code", "f_lasti")
_time = time.time  # The job may mock it.


class StartupSampler:
    """Runs the thread that takes the samples, and holds them until they are taken."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        # Is given the seconds since it was last asked.
        self.is_over: Callable[[float], bool] = lambda elapsed_s: False
        self.has_started = False
        self._has_stopped = False
        self._main_ident = _thread.get_ident()
        self._started_unix_s = _time()
        self._last_unix_s = 0.0
        self._sample_count = 0
        self._wake = _thread.allocate_lock()  # Releasing it ends the thread.

    def start(self) -> None:
        if self.has_started or self._has_stopped:
            return
        self.has_started = True
        self._last_unix_s = _time()
        self._wake.acquire()
        try:
            start_hidden_thread(self._run)
        except RuntimeError:  # No more threads are allowed.
            self.stop()

    def stop(self) -> None:
        self._has_stopped = True
        with contextlib.suppress(RuntimeError):  # It has not started, or has been stopped.
            self._wake.release()

    def _run(self) -> None:
        try:
            while not self._wake.acquire(timeout=self._period_s()):
                self._sample()
        except Exception:  # noqa: BLE001  (No guard exists yet, and the report does without.)
            self._has_stopped = True

    def _period_s(self) -> float:
        return max((self._last_unix_s - self._started_unix_s) / PERIODS_SO_FAR, MIN_PERIOD_S)

    def _sample(self) -> None:
        postponed_gc.postpone()
        try:
            before_unix_s = self._last_unix_s
            self._last_unix_s = _time()
            self.samples.append((before_unix_s, self._last_unix_s, _stack_of(self._main_ident)))
            self._sample_count += 1
            if self._sample_count >= MAX_SAMPLES or self.is_over(self._last_unix_s - before_unix_s):
                self.stop()
        finally:
            postponed_gc.resume()

    def forget(self) -> None:
        """Drop what a forked child has inherited."""
        self._has_stopped = True
        self.samples.clear()


def _stack_of(ident: int) -> list[tuple[CodeType, int]]:
    """Do as `walk.stack_of`, which cannot be imported before torch."""
    top = map(methodcaller("get", ident), starmap(sys._current_frames, [()]))
    outwards: Iterator[Any] = accumulate(chain(top, repeat("f_back")), getattr)
    return list(map(_position, takewhile(bool, outwards)))


def _read_script() -> bytes:
    """Return the start of the script that Python is about to run, if that is a plain file."""
    script = sys.argv[0]
    if script.startswith("-") or not os.path.isfile(script):
        return b""
    try:
        with open(script, "rb") as file:
            return file.read(MAX_SCRIPT_BYTES)
    except OSError:
        return b""


def begin() -> Callable[[], None]:
    """Sample from now on if the script imports torch. Return what to call as that import begins."""
    script = _read_script()
    if re.search(_NEEDS_ONE_THREAD, script):
        startup_sampler.stop()
    if "torch" in sys.modules or re.search(_IMPORTS_TORCH, script):
        startup_sampler.start()
    return startup_sampler.start


startup_sampler = StartupSampler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=startup_sampler.forget)
