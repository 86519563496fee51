"""For each segment of a timeline: how long the host waited for the device, and the reverse."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_clock import CAUGHT_UP_US, kernel_supply
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Floats

# Events bound the gaps between kernels and do not measure them. These shares of the bound are
# the estimates for a queue that was empty at the segment's end, and for one that was ambiguous.
STARVED_IDLE_SHARE = 0.9
UNCLEAR_IDLE_SHARE = 0.5


class DeviceIdle:
    """With no device, all of the host's time is exposed, and counts as idle here."""

    def __init__(self, table: StepTable) -> None:
        timeline = table.timeline
        self.host_us = table.host_duration_us
        self.in_model = (table.phase >= phases.FORWARD) & (table.phase <= phases.OPTIMIZER)
        self.in_a_collective = table.phase == phases.COLLECTIVE
        self.bound_us = self.estimate_us = self.host_us
        self.waited_us: Floats = np.broadcast_to(0.0, len(timeline))
        self.starved = self.unclear = self.drains = np.zeros(len(timeline), dtype=bool)
        if table.device is None:
            return

        self.bound_us, starved, unclear = kernel_supply(timeline.host_us, table.device)
        self.starved, self.unclear = starved & self.in_model, unclear & self.in_model
        copies = timeline.begins(marks.H2D)
        is_busy = self.in_model | self.in_a_collective | copies | table.validation
        self.estimate_us = np.where(is_busy, 0.0, 1.0)
        self.estimate_us[self.unclear] = UNCLEAR_IDLE_SHARE
        self.estimate_us[self.starved] = STARVED_IDLE_SHARE
        self.estimate_us *= self.bound_us
        self.drains = timeline.about(marks.SYNC) | (copies & (timeline.key & marks.BLOCKING > 0))
        at = np.flatnonzero(self.drains)
        lag_us = table.clock_us[at] - timeline.host_us[at]
        # One that came back while the device was still behind did not wait for this stream.
        self.drains[at] = 0.9 * lag_us <= self.host_us[at] + CAUGHT_UP_US
        self.waited_us = np.zeros(len(timeline))
        self.waited_us[at] = np.minimum(lag_us, self.host_us[at]) * self.drains[at]
