"""Charges every instant in which a device had nothing to run to one cause."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.intervals import EMPTY, Intervals
from whyidle.analysis.traces.launches import Launches, Waits, blamed_until_us, is_among
from whyidle.model.arrays import Floats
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
NOT_JUDGED = ("unrecorded", "profiler", "lead_in", "one_off")


@dataclass(frozen=True)
class IdleCauses:
    """A device's idle time, with each instant given to one cause."""

    causes: dict[str, Intervals]
    # For each wait: the idle time that follows from it, whatever the host then does.
    after_waits_us: Floats


def find_one_offs(launches: Launches, start_us: float, latest_us: float) -> Intervals:
    """Return the long gaps in which CUDA was set up, or a kernel was loaded for its first use."""
    calls = launches.trace.calls
    ranges = launches.trace.ranges
    gaps = Intervals.between(start_us, launches.work.start_us.max()) - launches.busy
    gaps = (gaps - launches.loading).longer_than(ONE_OFF_US)
    recurring_us = gaps.duration_us[gaps.end_us > latest_us].max(initial=0)
    gaps = gaps.longer_than(2 * recurring_us)

    def share(intervals: Intervals) -> Floats:
        return intervals.within(gaps.start_us, gaps.end_us) / gaps.duration_us

    waiting = launches.during(calls, f"{names.SYNC}|{names.COPY}")
    in_a_library = launches.during(calls, "") | launches.during(ranges, names.OPERATOR)
    in_a_library |= _compiling(launches)
    starts_us, is_new = launches.first_uses
    is_before_one = np.append(is_new, False)[np.searchsorted(starts_us, gaps.end_us)]
    sets_up = share(launches.during(calls, names.SET_UP)) > 0
    if np.count_nonzero(sets_up & ~is_before_one) > MOST_SET_UPS:
        sets_up &= is_before_one
    return gaps[sets_up | (is_before_one & (share(in_a_library - waiting) >= 0.5))]


def end_of_start_up_us(launches: Launches, one_offs: Intervals, start_us: float) -> float:
    starts_us, is_new = launches.first_uses
    repeats = np.diff(np.searchsorted(starts_us[~is_new], one_offs.start_us), prepend=0)
    is_early = np.maximum.accumulate(repeats) < SETTLED_KERNELS
    return float(one_offs.end_us[is_early].max(initial=start_us))


def charge_idle(
    launches: Launches, window: Intervals, waits: Waits, repeats: bool, one_offs: Intervals = EMPTY
) -> IdleCauses:
    """Give each idle instant in the window to the first cause that covers it.

    Unless the trace `repeats`, the time before the first kernel is not held against the job: it
    may be rare, or hidden by the work of an earlier step.
    """
    trace = launches.trace
    gaps = window - launches.busy
    ready_us = _next_work_was_ready_us(launches, gaps)
    starved = gaps[ready_us > gaps.start_us]
    held_up = Intervals.between(np.maximum(ready_us, gaps.start_us), gaps.end_us)
    after_lost, lost_share = _after_lost_launches(launches, gaps)
    held_up |= gaps & launches.during(trace.calls, names.SYNC)
    if lost_share < LOST_SHARE:
        after_lost -= launches.loading
    held_up |= after_lost
    held_up = held_up.longer_than(LONG_US)
    pauses = (window - launches.during(trace.calls, "")).longer_than(LONG_US)
    if not launches.has_a_call.any():
        held_up = gaps.longer_than(LONG_US)

    lead_in = EMPTY
    if not repeats:
        lead_in = Intervals.between(-np.inf, launches.work.start_us[0])
    causes = {}
    left = gaps
    for cause, intervals in (
        ("one_off", one_offs),
        ("other_gpu", held_up & _other_devices_busy(trace, launches.device)),
        ("unrecorded", held_up),
        ("between_kernels", ~starved),
        ("profiler", _during_either(launches, names.PROFILER, names.PROFILER_FRAME)),
        ("input", launches.loading | (pauses & _loading_elsewhere(launches))),
        ("lead_in", lead_in),
        ("compiling", _compiling(launches)),
        ("checkpoint", launches.during(trace.frames, names.CHECKPOINT_FRAME)),
        ("gc", launches.during(trace.frames, names.GC_FRAME)),
        ("logging", launches.during(trace.frames, names.LOGGING_FRAME) & pauses),
        (
            "collective",
            Intervals.of(trace.ranges, launches.names.match(trace.ranges, names.HOST_COLLECTIVE)),
        ),
        ("allocator", launches.during(trace.calls, names.ALLOCATION)),
    ):
        causes[cause] = left & intervals
        left = left - intervals
    over_us = blamed_until_us(waits, left)
    after_waits_us = left.within(waits.start_us, over_us)
    causes["python"] = left & pauses
    left = left - pauses
    for cause, own in (("copy", waits.is_an_upload), ("sync", ~waits.is_an_upload)):
        intervals = Intervals.between(waits.start_us[own], over_us[own])
        causes[cause] = left & intervals
        left = left - intervals
    return IdleCauses({**causes, "launching": left}, after_waits_us)


def _next_work_was_ready_us(launches: Launches, gaps: Intervals) -> Floats:
    """Return for each gap when the host first finished launching anything that ran after it."""
    calls = launches.trace.calls
    work = launches.work
    ready_us = launches.of_the_call(calls.end_us, work.start_us)
    staged_us = launches.of_the_call(calls.start_us, work.start_us) + LONG_US
    staged_us += work.size_bytes / STAGING_BYTES_PER_US
    ready_us = np.where(work.kind == COPY, np.minimum(ready_us, staged_us), ready_us)
    earliest_us = np.minimum.accumulate(np.append(ready_us, np.inf)[::-1])[::-1]
    return earliest_us[np.searchsorted(work.start_us, gaps.end_us, "left")]


def _after_lost_launches(launches: Launches, gaps: Intervals) -> tuple[Intervals, float]:
    """Return the idle time after launches with no kernel on record, and their share of all.

    Kernels are lost when the profiler's buffer is full, or the file is cut short.
    """
    calls = launches.trace.calls
    is_a_launch = launches.named(calls, names.LAUNCH)
    has_work = is_among(calls.key, launches.trace.work.key)
    is_lost = is_a_launch & ~has_work
    # A runtime call may hold the driver's call that has the kernel's number.
    launching = Intervals.of(calls, has_work)
    is_lost[is_lost] = launching.within(calls.start_us[is_lost], calls.end_us[is_lost]) == 0
    lost_us = np.append(calls.start_us[is_lost], np.inf)
    after = Intervals.between(lost_us[np.searchsorted(lost_us, gaps.start_us)], gaps.end_us)
    return after, float(is_lost.sum() / max(is_a_launch.sum(), 1))


def _other_devices_busy(trace: Trace, device: int | None) -> Intervals:
    return Intervals.of(trace.work, trace.work.device != device)


def _during_either(launches: Launches, range_pattern: str, frame_pattern: str) -> Intervals:
    trace = launches.trace
    return launches.during(trace.ranges, range_pattern) | launches.during(
        trace.frames, frame_pattern
    )


def _compiling(launches: Launches) -> Intervals:
    return _during_either(launches, names.COMPILING, names.COMPILING_FRAME)


def _loading_elsewhere(launches: Launches) -> Intervals:
    """Return when a prefetch thread is loading, which counts only while the trainer pauses."""
    ranges = launches.trace.ranges
    if len(launches.loading):
        return EMPTY
    return Intervals.of(ranges, launches.names.match(ranges, names.LOADER))
