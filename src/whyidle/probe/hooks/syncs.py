"""Marks the moment before the job waits for the device."""

from __future__ import annotations

from _thread import get_ident

from whyidle.journal import marks
from whyidle.probe import forward_events
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

guard = Guard("syncs")


def line_key() -> int:
    """Return the key of the user's current line."""
    return recorder.key_of("line", frames.user_line(frames.callers()) or "")


def mark(method: int) -> None:
    """Mark a sync by the training thread. `method` is an index into marks.SYNC_METHODS."""
    thread = device_clock.trainer
    if thread is None or thread.activity in (marks.INPUT, marks.H2D) or captures:
        return
    if recorder.threads.get(get_ident()) is thread:
        thread.mark(marks.SYNC, 0, line_key(), method)
        forward_events.schedule(thread)
