"""Puts the device's clock on the host's axis, and reads from their gap who waited for whom."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.arrays import in_pieces
from whyidle.model.run import Floats, Ints, Mask, Stamps, Timeline

# The most that NTP may slew the host's clock; crystals differ by less.
MOST_DRIFT = 500e-6

# A device this close behind the host at the end of a phase had nothing left in its queue.
CAUGHT_UP_SHARE = 0.01
CAUGHT_UP_US = 50
# One this far behind was never short of work, unless its kernels are very uneven.
FAR_BEHIND_SHARE = 0.2
# A full launch queue caps the lag, however long the phase is.
FULL_QUEUE_US = 2000


class DeviceTimes(NamedTuple):
    reached_us: Floats  # When the device reached each mark, on the host's clock.
    drift_us: NDArray[np.float32]  # How much of its lag at each mark was put down to drift.


def device_times(timeline: Timeline, stamps: Stamps) -> DeviceTimes:
    # The device reaches no mark before the host does, nor while its event still reads as
    # pending. So each stamp gives a lower bound on the offset, which drift loosens with distance.
    bound_us = (timeline.host_us[stamps.mark] + stamps.pending_us - stamps.device_us).astype(float)
    highest_us = bound_us.max()
    offset_us = _loosened(bound_us, stamps.device_us.astype(float) * MOST_DRIFT)
    reached_us, drift_us = timeline.host_us.astype(float), np.zeros(len(timeline), np.float32)
    reached_us[stamps.mark] = stamps.device_us + offset_us
    drift_us[stamps.mark] = highest_us - offset_us
    return DeviceTimes(np.maximum.accumulate(reached_us, out=reached_us), drift_us)


def _loosened(bound_us: Floats, slack_us: Floats) -> Floats:
    """The highest of all bounds at each stamp. In place, since a long run has millions."""
    from_earlier = bound_us + slack_us
    np.maximum.accumulate(from_earlier, out=from_earlier)
    from_earlier -= slack_us
    bound_us -= slack_us
    np.maximum.accumulate(bound_us[::-1], out=bound_us[::-1])
    bound_us += slack_us
    return np.maximum(from_earlier, bound_us, out=bound_us)


class Supply(NamedTuple):
    """For each segment: how long the device can have idled, and what its lag says of that."""

    idle_bound_us: Floats
    starved: Mask
    unclear: Mask


def kernel_supply(host_us: Ints, device: DeviceTimes) -> Supply:
    whole = Supply(*(np.empty(len(host_us), kind) for kind in (float, bool, bool)))
    for piece in in_pieces(len(host_us)):
        seen = slice(piece.start, piece.stop + 2)  # A segment is judged by the next one too.
        its = _supply(host_us[seen], DeviceTimes(device.reached_us[seen], device.drift_us[seen]))
        for column, values in zip(whole, its, strict=True):
            column[piece] = values[: piece.stop - piece.start]
    return whole


def _supply(host_us: Ints, device: DeviceTimes) -> Supply:
    def following(values: NDArray[Any]) -> Floats:
        return np.append(values[1:], values[-1]).astype(float)

    device_us, end_us = device.reached_us, following(host_us)
    span_us = following(device_us) - device_us
    lag_before_us = device_us - host_us
    lag_us = following(lag_before_us)
    # Once the host has launched a phase's last kernel, the device has no reason to idle.
    idle_bound_us = np.clip(end_us - device_us, 0, span_us)

    caught_up_us = np.maximum(CAUGHT_UP_SHARE * span_us, CAUGHT_UP_US)
    # A lag that never changes looks, in the long run, like drift. But a device that has really
    # caught up sits through the host's next pause, where a busy one skips it.
    skips_the_pause = following(span_us) < following(end_us - host_us) / 4
    in_doubt = (lag_us + following(device.drift_us) > caught_up_us) & skips_the_pause
    starved = (lag_us <= caught_up_us) & ~in_doubt
    fed = (lag_us >= FAR_BEHIND_SHARE * span_us) | (
        (lag_before_us >= FULL_QUEUE_US) & (lag_us >= 0.8 * lag_before_us)
    )
    return Supply(idle_bound_us, starved, ~starved & ~fed)
