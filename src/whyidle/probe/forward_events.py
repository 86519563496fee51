"""Records extra device events inside a forward pass, while the device may be short of work.

With events at its two ends alone, a forward that starts starved and ends busy looks busy
throughout.
"""

from __future__ import annotations

from whyidle.journal import marks
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.recorder import ThreadRecord, recorder

SPACING_NS = 1_000_000
MAX_IN_A_ROW = 16


def schedule(thread: ThreadRecord) -> None:
    """Start a new series of extra events. The forward hook checks when the next one is due."""
    if thread.device_clock is not None:
        thread.extra_events_left = MAX_IN_A_ROW
        thread.extra_event_due_ns = recorder.clock_ns() + SPACING_NS


def record_if_starved(thread: ThreadRecord) -> None:
    """Record an event if the device has caught up with the host, and schedule the next check."""
    thread.extra_event_due_ns = 0
    if thread.activity != marks.FORWARD or thread.device_clock is None or captures:
        return
    thread.resolve_events()
    if not device_clock.is_behind():
        thread.mark(marks.INSTANT)
        thread.extra_events_left -= 1
    if thread.extra_events_left:
        thread.extra_event_due_ns = recorder.clock_ns() + SPACING_NS
