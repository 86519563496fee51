"""Charges every instant in which a device had nothing to run to one cause."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.intervals import NEVER, Intervals
from whyidle.analysis.traces.launches import Launches, Waits, aftermath_us
from whyidle.model.run import Floats
from whyidle.model.trace import COPY, Trace

# The host launches more often than this while it runs a model, even with the profiler on.
LONG_US = 1000
# A gap must be this long to be a one-off of start-up.
ONE_OFF_US = 5000
# Once this many kernels have run that had run before, the job is under way.
SETTLED_KERNELS = 200
# Set-up that no new kernel follows is a habit if it comes more often.
MOST_SET_UPS = 2
# With fewer of the launches lost, what the host is seen to do still explains a gap.
LOST_SHARE = 0.1
# A pageable copy is staged by the host first, at no less than this.
STAGING_BYTES_PER_US = 1000

# These say nothing of the job, so their time is left out of every share.
NOT_THE_JOBS = ("unrecorded", "profiler", "lead_in", "one_off")


@dataclass(frozen=True)
class IdleCauses:
    causes: dict[str, Intervals]
    # For each wait: the idle time that follows from it, whatever the host then does.
    after_waits_us: Floats


def find_one_offs(feed: Launches, start_us: float, latest_us: float) -> Intervals:
    """Long gaps in which CUDA was set up, or a kernel was got ready for its first use."""
    calls, ranges = feed.trace.calls, feed.trace.ranges
    gaps = Intervals.between(start_us, feed.work.start_us.max()) - feed.busy
    gaps = (gaps - feed.loading).longer_than(ONE_OFF_US)
    recurring_us = gaps.duration_us[gaps.end_us > latest_us].max(initial=0)
    gaps = gaps.longer_than(2 * recurring_us)

    def share(spans: Intervals) -> Floats:
        return spans.within(gaps.start_us, gaps.end_us) / gaps.duration_us

    waiting = feed.during(calls, f"{names.SYNC}|{names.COPY}")
    in_a_library = feed.during(calls, "") | feed.during(ranges, names.OPERATOR)
    in_a_library |= _compiling(feed)
    starts_us, is_new = feed.first_uses
    is_before_one = np.append(is_new, False)[np.searchsorted(starts_us, gaps.end_us)]
    sets_up = share(feed.during(calls, names.SET_UP)) > 0
    if np.count_nonzero(sets_up & ~is_before_one) > MOST_SET_UPS:
        sets_up &= is_before_one
    return gaps[sets_up | (is_before_one & (share(in_a_library - waiting) >= 0.5))]


def end_of_start_up_us(feed: Launches, one_offs: Intervals, start_us: float) -> float:
    starts_us, is_new = feed.first_uses
    repeats = np.diff(np.searchsorted(starts_us[~is_new], one_offs.start_us), prepend=0)
    is_early = np.maximum.accumulate(repeats) < SETTLED_KERNELS
    return float(one_offs.end_us[is_early].max(initial=start_us))


def charge_idle(
    feed: Launches, window: Intervals, waits: Waits, repeats: bool, one_offs: Intervals = NEVER
) -> IdleCauses:
    """Unless the trace `repeats`, what precedes the first work may be rare, or hidden by more."""
    trace, gaps = feed.trace, window - feed.busy
    ready_us = _next_work_was_ready_us(feed, gaps)
    starved = gaps[ready_us > gaps.start_us]
    held_up = Intervals.between(np.maximum(ready_us, gaps.start_us), gaps.end_us)
    after_lost, lost_share = _after_lost_launches(feed, gaps)
    held_up |= gaps & feed.during(trace.calls, names.SYNC)
    held_up |= after_lost if lost_share >= LOST_SHARE else after_lost - feed.loading
    held_up = held_up.longer_than(LONG_US)
    pauses = (window - feed.during(trace.calls, "")).longer_than(LONG_US)
    if not feed.has_a_call.any():
        held_up = gaps.longer_than(LONG_US)

    causes, left = {}, gaps
    for cause, spans in (
        ("one_off", one_offs),
        ("other_gpu", held_up & _other_devices_busy(trace, feed.device)),
        ("unrecorded", held_up),
        ("between_kernels", ~starved),
        ("profiler", _in(feed, names.PROFILER, names.PROFILER_FRAME)),
        ("input", feed.loading | (pauses & _loading_elsewhere(feed))),
        ("lead_in", NEVER if repeats else Intervals.between(-np.inf, feed.work.start_us[0])),
        ("compiling", _compiling(feed)),
        ("checkpoint", feed.during(trace.frames, names.CHECKPOINT_FRAME)),
        ("gc", feed.during(trace.frames, names.GC_FRAME)),
        ("logging", feed.during(trace.frames, names.LOGGING_FRAME) & pauses),
        (
            "collective",
            Intervals.of(trace.ranges, feed.names.match(trace.ranges, names.HOST_COLLECTIVE)),
        ),
        ("allocator", feed.during(trace.calls, names.ALLOCATION)),
    ):
        causes[cause], left = left & spans, left - spans
    over_us = aftermath_us(waits, left)
    after_waits_us = left.within(waits.start_us, over_us)
    causes["python"], left = left & pauses, left - pauses
    for cause, own in (("copy", waits.is_an_upload), ("sync", ~waits.is_an_upload)):
        spans = Intervals.between(waits.start_us[own], over_us[own])
        causes[cause], left = left & spans, left - spans
    return IdleCauses({**causes, "launching": left}, after_waits_us)


def _next_work_was_ready_us(feed: Launches, gaps: Intervals) -> Floats:
    """For each gap, when the host first finished launching anything that ran after it."""
    calls, work = feed.trace.calls, feed.work
    ready_us = feed.of_the_call(calls.end_us, work.start_us)
    staged_us = feed.of_the_call(calls.start_us, work.start_us) + LONG_US
    staged_us += work.size_bytes / STAGING_BYTES_PER_US
    ready_us = np.where(work.kind == COPY, np.minimum(ready_us, staged_us), ready_us)
    earliest_us = np.minimum.accumulate(np.append(ready_us, np.inf)[::-1])[::-1]
    return earliest_us[np.searchsorted(work.start_us, gaps.end_us, "left")]


def _after_lost_launches(feed: Launches, gaps: Intervals) -> tuple[Intervals, float]:
    """A launch with no kernel on record: the profiler's buffer was full, or the file is cut."""
    calls = feed.trace.calls
    launches = feed.named(calls, names.LAUNCH)
    has_work = np.isin(calls.key, feed.trace.work.key)
    is_lost = launches & ~has_work
    # A runtime call may hold the driver's call that has the kernel's number.
    launching = Intervals.of(calls, has_work)
    is_lost[is_lost] = launching.within(calls.start_us[is_lost], calls.end_us[is_lost]) == 0
    lost_us = np.append(calls.start_us[is_lost], np.inf)
    after = Intervals.between(lost_us[np.searchsorted(lost_us, gaps.start_us)], gaps.end_us)
    return after, float(is_lost.sum() / max(launches.sum(), 1))


def _other_devices_busy(trace: Trace, device: int | None) -> Intervals:
    return Intervals.of(trace.work, trace.work.device != device)


def _in(feed: Launches, range_pattern: str, frame_pattern: str) -> Intervals:
    trace = feed.trace
    return feed.during(trace.ranges, range_pattern) | feed.during(trace.frames, frame_pattern)


def _compiling(feed: Launches) -> Intervals:
    return _in(feed, names.COMPILING, names.COMPILING_FRAME)


def _loading_elsewhere(feed: Launches) -> Intervals:
    """A thread that prefetches is always loading. That counts only while the trainer pauses."""
    ranges = feed.trace.ranges
    return (
        NEVER if len(feed.loading) else Intervals.of(ranges, feed.names.match(ranges, names.LOADER))
    )
