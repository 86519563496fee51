"""Aligns the device's clock with the host's, and tells from the lag whether its queue ran dry."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.arrays import in_pieces, quantiles
from whyidle.analysis.steps.between_events import Tails, fill_between_events
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.timeline import DeviceMarks, DeviceSoFar, Timeline

# The most that NTP may slew the host's clock; crystals differ by less.
MAX_DRIFT = 500e-6
# A policy: with this many slopes between fully timed steps, their median is the drift.
MIN_SLOPES = 3

# A device this close behind the host at the end of a phase had nothing left in its queue.
CAUGHT_UP_SHARE = 0.01
CAUGHT_UP_US = 50
# One this far behind was never short of work, unless its kernels are very uneven.
FAR_BEHIND_SHARE = 0.2
# A full launch queue caps the lag, however long the phase is.
FULL_QUEUE_US = 2000
# A queue that keeps this share of its lag through a segment has stayed full.
STILL_FULL_SHARE = 0.8


class DeviceTimes(NamedTuple):
    """The device's progress through a timeline."""

    reached_us: Floats  # When the device reached each mark, on the host's clock.
    events: DeviceMarks
    events_drift_us: NDArray[np.float32]

    def drift_us(self) -> NDArray[np.float32]:
        """Return how much of its lag at each mark was put down to drift."""
        mark = self.events.mark
        drift_us = np.zeros(len(self.reached_us), np.float32)
        if self.events.pending_us.min() <= marks.SPARSE:
            drift_us[mark[0] : mark[-1]] = self.events_drift_us[:-1].repeat(np.diff(mark))
        drift_us[mark] = self.events_drift_us
        return drift_us


def device_times(timeline: Timeline, events: DeviceMarks) -> DeviceTimes:
    """Return when the device reached each mark, from the times of its events."""
    offset_us = _offsets_us(timeline, events)
    reached_us = timeline.host_us.astype(float)
    reached_us[events.mark] = events.device_us + offset_us
    fill_between_events(timeline, events, reached_us)
    if (reached_us[1:] < reached_us[:-1]).any():
        np.maximum.accumulate(reached_us, out=reached_us)
    return DeviceTimes(reached_us, events, (offset_us.max() - offset_us).astype(np.float32))


def device_so_far(timeline: Timeline) -> DeviceSoFar:
    """Return what the timeline's end would need, if its fully timed steps were trimmed."""
    events = timeline.device_marks
    if events is None:
        return timeline.trimmed.device
    offset_us = _offsets_us(timeline, events)
    reached_us = np.zeros(len(timeline))
    reached_us[events.mark] = events.device_us + offset_us
    return DeviceSoFar(float(offset_us[-1]), Tails(timeline, events, reached_us).latest())


def _offsets_us(timeline: Timeline, events: DeviceMarks) -> Floats:
    """Return what to add to each event's time, to put it on the host's clock."""
    # The device reaches no mark before the host does, nor while its event still reads as
    # pending. So each event gives a lower bound on the offset, which drift loosens with distance.
    is_sparse = events.pending_us <= marks.SPARSE
    bound_us = (timeline.host_us[events.mark] - events.device_us).astype(float)
    bound_us += events.pending_us * ~is_sparse
    # A mark that was lost from a damaged journal has the time of the next that was not.
    is_lost = timeline.code[events.mark] == marks.BREAK << marks.SUBJECT_SHIFT
    if is_lost.any():
        next_us = timeline.host_us.take(events.mark + 1, mode="clip")
        bound_us[is_lost & (timeline.host_us[events.mark] == next_us)] = bound_us.min()
    offset_us = _tightest_bound_us(bound_us, events.device_us.astype(float) * MAX_DRIFT)
    if not is_sparse.any():
        return offset_us
    # Other steps' events are where the device lags, so they bound it poorly. Drift is steady.
    if not is_sparse.all():
        line_us = _through_the_windows(events.device_us, offset_us, is_sparse)
        return np.maximum(offset_us, line_us, out=offset_us)
    if timeline.trimmed.device.offset_us is not None:
        np.maximum(offset_us, timeline.trimmed.device.offset_us, out=offset_us)
    return offset_us


def _through_the_windows(device_us: Ints, offset_us: Floats, is_sparse: Mask) -> Floats:
    """Return the offsets on straight lines through the best bound of each fully timed step."""
    timed = np.flatnonzero(~is_sparse)
    edges = np.concatenate(([0], np.flatnonzero(timed[1:] - timed[:-1] > 1) + 1, [len(timed)]))
    lengths = edges[1:] - edges[:-1]
    drift = 0.0
    for _ in range(2):  # Drift also decides which bound is the best.
        heights_us = offset_us[timed] - drift * device_us[timed]
        is_best = heights_us == np.maximum.reduceat(heights_us, edges[:-1]).repeat(lengths)
        best = np.maximum.reduceat(timed * is_best, edges[:-1])
        slopes = np.diff(offset_us[best]) / np.maximum(np.diff(device_us[best]), 1)
        if len(slopes) >= MIN_SLOPES:
            drift = quantiles(slopes, 0.5)[0]
        else:
            drift = float(slopes.min(initial=0))  # Too low an offset is still a lower bound.
    line_us: Floats = np.interp(device_us, device_us[best], offset_us[best])
    line_us[best[-1] :] += drift * (device_us[best[-1] :] - device_us[best[-1]])
    return line_us


def _tightest_bound_us(bound_us: Floats, slack_us: Floats) -> Floats:
    """Return the highest lower bound at each event, given every other event's bound.

    It overwrites `bound_us`, since a long run has millions of events.
    """
    from_earlier = bound_us + slack_us
    np.maximum.accumulate(from_earlier, out=from_earlier)
    from_earlier -= slack_us
    bound_us -= slack_us
    np.maximum.accumulate(bound_us[::-1], out=bound_us[::-1])
    bound_us += slack_us
    return np.maximum(from_earlier, bound_us, out=bound_us)


class KernelSupply(NamedTuple):
    """For each segment, how long the device can have idled, and whether it had kernels queued."""

    idle_bound_us: Floats
    starved: Mask  # The queue was empty at the segment's end.
    unclear: Mask  # The device lagged too little to tell.


def kernel_supply(host_us: Ints, device: DeviceTimes) -> KernelSupply:
    """Return how well the host kept the device supplied with kernels in each segment."""
    whole = KernelSupply(*(np.empty(len(host_us), kind) for kind in (float, bool, bool)))
    drift_us = device.drift_us()
    for piece in in_pieces(len(host_us)):
        rows = slice(piece.start, piece.stop + 2)  # A segment is judged by the next one too.
        in_piece = _supply_in_piece(host_us[rows], device.reached_us[rows], drift_us[rows])
        for column, values in zip(whole, in_piece, strict=True):
            column[piece] = values[: piece.stop - piece.start]
    return whole


def _supply_in_piece(host_us: Ints, device_us: Floats, drift_us: NDArray[Any]) -> KernelSupply:
    def following(values: NDArray[Any]) -> Floats:
        return np.append(values[1:], values[-1]).astype(float)

    end_us = following(host_us)
    span_us = following(device_us) - device_us
    lag_before_us = device_us - host_us
    lag_us = following(lag_before_us)
    # Once the host has launched a phase's last kernel, the device has no reason to idle.
    idle_bound_us = np.clip(end_us - device_us, 0, span_us)

    caught_up_us = np.maximum(CAUGHT_UP_SHARE * span_us, CAUGHT_UP_US)
    # A lag that never changes looks, in the long run, like drift. But a device that has really
    # caught up sits through the host's next pause, where a busy one skips it.
    skips_the_pause = following(span_us) < following(end_us - host_us) / 4
    in_doubt = (lag_us + following(drift_us) > caught_up_us) & skips_the_pause
    starved = (lag_us <= caught_up_us) & ~in_doubt
    supplied = (lag_us >= FAR_BEHIND_SHARE * span_us) | (
        (lag_before_us >= FULL_QUEUE_US) & (lag_us >= STILL_FULL_SHARE * lag_before_us)
    )
    return KernelSupply(idle_bound_us, starved, ~starved & ~supplied)
