"""Times how long every GPU and the job have been idle, for `watch --when-idle`.

The user's command may shut the machine down, so any doubt starts the time again.
"""

from __future__ import annotations

import time
from typing import Any

from whyidle.journal import Notes
from whyidle.model.gaps import Gap, GapId
from whyidle.readers.upgrade import read_gap

LONGEST_GAP_S = 5  # Between two readings. The GPUs may have worked during a longer one.
_SIGNS_OF_WORK = ("util_pct", "engine_active_pct", "sm_active_pct")


def _now_s() -> float:
    """Return the time on a clock that, unlike the monotonic one, runs during a suspend."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class IdleTimer:
    """Follows the samplers' notes on one thread, and tells another how long all has been idle."""

    def __init__(self) -> None:
        self.why_no_gpu: str | None = None  # Set when there will never be a reading.
        self._doubt: str | None = "no reading yet"
        self._refusal: str | None = None
        # The first and the last idle reading's time. One tuple, so that threads see both at once.
        self._idle_span_s: tuple[float, float] | None = None
        self._job_is_at_work = False
        self._job_last_worked_s = 0.0

    def add_notes(self, notes: Notes) -> None:
        """Take one round of the samplers' notes, which holds a reading of every GPU or of none."""
        for name, fields in notes:
            if name == "gap":
                self._add_gap(read_gap(fields))
        readings = [fields for name, fields in notes if name == "gpu"]
        if readings:
            self._add_gpu_readings(readings)

    def _add_gap(self, gap: Gap) -> None:
        if gap.id is GapId.GPU_READINGS:
            self.why_no_gpu = gap.why
        elif gap.id is GapId.GPU_REFUSED:
            self._refusal = f"{gap.what} cannot be read"

    def _add_gpu_readings(self, readings: list[dict[str, Any]]) -> None:
        self._doubt = self._refusal or _missing_utilization(readings)
        if self._doubt or any(gpu.get(name) for gpu in readings for name in _SIGNS_OF_WORK):
            self._idle_span_s = None
            return
        now_s = _now_s()
        first_s, last_s = self._idle_span_s or (now_s, now_s)
        if now_s - last_s > LONGEST_GAP_S:
            first_s = now_s
        self._idle_span_s = (first_s, now_s)

    def set_job_at_work(self, is_at_work: bool) -> None:
        """Note whether the job works. It may do so on the CPU, in brief bursts, or elsewhere."""
        if is_at_work or self._job_is_at_work:
            self._job_last_worked_s = _now_s()
        self._job_is_at_work = is_at_work

    def state(self) -> float | str:
        """Return the idle seconds so far, or why they are not being counted."""
        idle_span_s = self._idle_span_s
        if idle_span_s is None:
            return self._doubt or "a GPU is at work"
        if self._job_is_at_work:
            return "the job is at work"
        first_s, last_s = idle_span_s
        if _now_s() - last_s > LONGEST_GAP_S:
            return "the driver does not answer"
        return max(last_s - max(first_s, self._job_last_worked_s), 0)


def _missing_utilization(readings: list[dict[str, Any]]) -> str | None:
    for gpu in readings:
        if "util_pct" not in gpu:
            return f"GPU {gpu['index']} gives no utilization"
    return None
