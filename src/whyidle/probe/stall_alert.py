"""Signals the launchers when this process has made no mark for long, and when it resumes.

They then read the run to judge whether it hangs. Until then they need only look for one file.
"""

from __future__ import annotations

import contextlib
import os
import time

from whyidle import journal, probe
from whyidle.journal import marks
from whyidle.probe import membership

# The signal is repeated whenever the pause has grown by this factor.
REPEAT_FACTOR = 1.25

_monotonic = time.monotonic  # The job may mock it.


class PauseSignal:
    """Watches the number of marks, and signals a pause that is longer than is usual for the job."""

    def __init__(self) -> None:
        self.is_training = False  # Until it is, a long pause says nothing of what is usual.
        self._threshold_s = float(os.environ.get(probe.HANG_VARIABLE) or marks.HANG_AFTER_S)
        self._mark_count = 0
        self._last_progress_s = 0.0
        self._signal_after_s = self._threshold_s
        self._has_signalled = False
        self._was_training = False  # When the current pause began.

    def check(self, mark_count: int) -> None:
        now_s = _monotonic()
        pause_s = now_s - self._last_progress_s
        if mark_count != self._mark_count:
            self._end_pause(pause_s)
            self._mark_count = mark_count
            self._last_progress_s = now_s
        elif mark_count and pause_s >= self._signal_after_s:
            self._has_signalled = True
            self._signal_after_s = pause_s * REPEAT_FACTOR
            _create_signal_file()

    def _end_pause(self, pause_s: float) -> None:
        if self._has_signalled:
            _create_signal_file()
        if self._was_training:
            self._threshold_s = max(self._threshold_s, pause_s)
        self._signal_after_s = self._threshold_s
        self._has_signalled = False
        self._was_training = self.is_training


def _create_signal_file() -> None:
    path = os.path.join(probe.run_folder or "", journal.FOLDER, journal.PAUSE_SIGNAL)
    with contextlib.suppress(OSError):
        if not membership.run_has_ended():
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
