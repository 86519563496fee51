"""How long every GPU, and the job, have been idle. A command hangs on it, so doubt restarts it."""

from __future__ import annotations

import time

from whyidle.journal import Notes
from whyidle.model.gaps import GapId
from whyidle.readers.upgrade import read_gap

LONGEST_GAP_S = 5
_SIGNS_OF_WORK = ("util_pct", "engine_active_pct", "sm_active_pct")


def _now_s() -> float:
    """Unlike the monotonic clock, this one goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Idleness:
    def __init__(self) -> None:
        self.no_gpu: str | None = None  # Why there will never be a reading.
        self._doubt: str | None = "no reading yet"
        self._refused: str | None = None
        self._idle_s: tuple[float, float] | None = None  # The first and the last idle reading.
        self._job_is_at_work = False
        self._job_worked_s = 0.0

    def see(self, notes: Notes) -> None:
        for gap in (read_gap(fields) for name, fields in notes if name == "gap"):
            if gap.id is GapId.GPU_READINGS:
                self.no_gpu = gap.why
            elif gap.id is GapId.GPU_REFUSED:
                self._refused = f"{gap.what} cannot be read"
        cards = [fields for name, fields in notes if name == "gpu"]
        if not cards:
            return
        unknown = (f"GPU {c['index']} gives no utilization" for c in cards if "util_pct" not in c)
        self._doubt, now_s = self._refused or next(unknown, None), _now_s()
        if self._doubt or any(card.get(name) for card in cards for name in _SIGNS_OF_WORK):
            self._idle_s = None
        else:
            first_s, last_s = self._idle_s or (now_s, now_s)
            self._idle_s = (first_s if now_s - last_s <= LONGEST_GAP_S else now_s), now_s

    def see_the_job(self, is_at_work: bool) -> None:
        """A job can work while these GPUs idle: on the CPU, too briefly to show, or far away."""
        if is_at_work or self._job_is_at_work:
            self._job_worked_s = _now_s()
        self._job_is_at_work = is_at_work

    def state(self) -> float | str:
        """The seconds so far, or why they are not being counted."""
        idle_s = self._idle_s
        if idle_s is None:
            return self._doubt or "a GPU is at work"
        if self._job_is_at_work:
            return "the job is at work"
        if _now_s() - idle_s[1] > LONGEST_GAP_S:
            return "the driver does not answer"
        return max(idle_s[1] - max(idle_s[0], self._job_worked_s), 0)
