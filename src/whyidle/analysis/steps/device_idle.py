"""Estimates how long the device idled in each segment, and how long the host waited for it."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_clock import CAUGHT_UP_US, DeviceTimes, kernel_supply
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats

# Events bound the gaps between kernels and do not measure them. These shares of the bound are
# the estimates for a queue that was empty at the segment's end, and for one that was ambiguous.
STARVED_IDLE_SHARE = 0.9
UNCLEAR_IDLE_SHARE = 0.5
# A sync that lasts this share of the device's lag has waited for the queue to drain.
DRAINED_LAG_SHARE = 0.9


class DeviceIdle:
    """The device's idle time and the host's waits, as arrays with a row for each segment.

    With no device, nothing hides the host's time, so all of it counts as idle.
    """

    def __init__(self, table: StepTable) -> None:
        segment_count = len(table.timeline)
        nowhere = np.zeros(segment_count, dtype=bool)
        self.host_us = table.host_duration_us
        self.in_model = (table.phase >= phases.FORWARD) & (table.phase <= phases.OPTIMIZER)
        self.in_a_collective = table.phase == phases.COLLECTIVE
        self.bound_us = self.host_us  # The most that the device can have idled.
        self.estimate_us = self.host_us  # How long it probably did.
        self.waited_us: Floats = np.broadcast_to(0.0, segment_count)  # By the host, for the device.
        self.starved = nowhere  # In the model, and the queue was empty at the segment's end.
        self.unclear = nowhere  # In the model, and the device lagged too little to tell.
        self.drains = nowhere  # A sync or a blocking copy that waits for the queue to empty.
        if table.device is not None:
            self._estimate_idle_time(table, table.device)
            self._measure_host_waits(table)

    def _estimate_idle_time(self, table: StepTable, device: DeviceTimes) -> None:
        timeline = table.timeline
        self.bound_us, starved, unclear = kernel_supply(timeline.host_us, device)
        self.starved = starved & self.in_model
        self.unclear = unclear & self.in_model
        copies = timeline.begins(marks.H2D)
        is_busy = self.in_model | self.in_a_collective | copies | table.validation
        self.estimate_us = np.where(is_busy, 0.0, 1.0)
        self.estimate_us[self.unclear] = UNCLEAR_IDLE_SHARE
        self.estimate_us[self.starved] = STARVED_IDLE_SHARE
        self.estimate_us *= self.bound_us

    def _measure_host_waits(self, table: StepTable) -> None:
        timeline = table.timeline
        blocking_copies = timeline.begins(marks.H2D) & (timeline.key & marks.BLOCKING > 0)
        self.drains = timeline.about(marks.SYNC) | blocking_copies
        at = np.flatnonzero(self.drains)
        lag_us = table.clock_us[at] - timeline.host_us[at]
        # A sync that returned while the device was still behind did not wait for this stream.
        self.drains[at] = DRAINED_LAG_SHARE * lag_us <= self.host_us[at] + CAUGHT_UP_US
        self.waited_us = np.zeros(len(timeline))
        self.waited_us[at] = np.minimum(lag_us, self.host_us[at]) * self.drains[at]
