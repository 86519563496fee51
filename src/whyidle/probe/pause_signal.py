"""Tells the launchers when this process has made no mark for long, and when it moves again.

They then read the run to judge whether it hangs. Until then they need only look for one file.
"""

from __future__ import annotations

import contextlib
import os
import time

from whyidle import journal, probe
from whyidle.journal import marks
from whyidle.probe import membership

ASK_AGAIN_AFTER = 1.25  # Times the length of the pause so far.

_monotonic = time.monotonic  # The job may mock it.


class Stillness:
    def __init__(self) -> None:
        self.trains = False  # Until it does, a long pause says nothing of what is usual.
        self._patience_s = float(os.environ.get(probe.HANG_VARIABLE) or marks.HANG_AFTER_S)
        self._marks, self._since_s, self._due_s = 0, 0.0, self._patience_s
        self._has_told = self._trained_before = False

    def look(self, mark_count: int) -> None:
        now_s = _monotonic()
        quiet_s = now_s - self._since_s
        if mark_count != self._marks:
            if self._has_told:
                _tell()
            if self._trained_before:
                self._patience_s = max(self._patience_s, quiet_s)
            self._marks, self._since_s, self._due_s = mark_count, now_s, self._patience_s
            self._has_told, self._trained_before = False, self.trains
        elif mark_count and quiet_s >= self._due_s:
            self._has_told, self._due_s = True, quiet_s * ASK_AGAIN_AFTER
            _tell()


def _tell() -> None:
    path = os.path.join(probe.run_folder or "", journal.FOLDER, journal.STILL)
    with contextlib.suppress(OSError):
        if not membership.run_has_ended():
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
