"""Picks the training thread's stack samples in the steady state, and weights them by time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import Weights, weights_by_stack
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.stack import Stack
from whyidle.model.timeline import Samples

# A line that was still running this long after the device had caught up was not waiting for it.
CAUGHT_UP_MARGIN_US = 1000
# A stack with more than this share of such samples does not sync at all.
MAX_LATE_SHARE = 0.25
# A thinned sample can stand for more than the time since the one before it. So can one that
# follows a garbage collection, but seldom for longer than the sampler sleeps.
LONGEST_SLEEP_US = 150_000
MIN_THINNED_SAMPLES = 10

_NO_SAMPLES = Samples(*np.zeros((6, 0), dtype=int), stacks={})  # type: ignore[misc]


class StackSamples:
    """The steady state's samples, as arrays with a row for each sample.

    `own_us` is the time that a sample stands for, less `gc_us`, the garbage collector's part.
    `working` leaves out the samples that wait for the device. In an excerpt, `segment` and
    `host_us` may be those of a stand-in, and `step` is still the sample's own.
    """

    def __init__(self, table: StepTable, idle: DeviceIdle) -> None:
        samples = table.timeline.samples or _NO_SAMPLES
        steps = table.step_of(samples.mark)
        host_us = samples.host_us
        if table.stand_ins and table.timeline.excerpt:
            table.stand_ins.move_to_their_steps(steps)
            host_us = host_us + table.timeline.excerpt.sample_shifts_us
        kept: Mask = np.append(table.timed, False)[steps]  # The last place is for no step.
        self.are_steady = kept[samples.mark >= 0]  # For each sample from the first mark on.
        self.step: Ints = steps[kept]
        self.is_thinned = _are_thinned(samples)
        self.stacks = samples.stacks
        self.stack = samples.stack[kept]
        self._keys, self._which = np.unique(self.stack, return_inverse=True)
        self.segment = samples.mark[kept]
        self.host_us = host_us[kept]
        self.state = samples.state[kept]
        self.phase = table.phase[self.segment]
        self.validating = table.validation[self.segment]
        self.gc_us = np.minimum(samples.gc_us, samples.elapsed_us)[kept].astype(float)
        self.own_us = samples.elapsed_us[kept] - self.gc_us

        ahead_us = table.clock_us[self.segment].astype(float) - self.host_us
        in_a_sync = idle.drains[self.segment] & (ahead_us > 0)
        self.in_a_hidden_sync = np.zeros(len(self.segment), dtype=bool)
        if table.device is not None:
            self.in_a_hidden_sync = ~in_a_sync & self._hidden_syncs(idle, ahead_us)
        self.working = ~in_a_sync & ~self.in_a_hidden_sync

    def _hidden_syncs(self, idle: DeviceIdle, ahead_us: Floats) -> Mask:
        """Return the samples that wait for the device in a call that has no mark.

        Functions and indexing cannot be hooked without harm, so their waits are sampled.
        """
        candidate = self.where(classify.may_wait_for_the_device) & ~self.validating
        candidate &= np.isin(self.state, (marks.HELD_UP, marks.BLOCKED)) & (self.phase > phases.H2D)
        late = candidate & ~idle.in_model[self.segment] & (ahead_us < -CAUGHT_UP_MARGIN_US)
        for key in np.unique(self.stack[late]):
            of_this_stack = candidate & (self.stack == key)
            if np.count_nonzero(of_this_stack & late) > MAX_LATE_SHARE * np.count_nonzero(
                of_this_stack
            ):
                candidate &= ~of_this_stack
        return candidate & ~late

    def map_stacks(self, describe: Callable[[Stack], Any], kind: type = object) -> Any:
        """Return an array of what `describe` says of each sample's stack."""
        described = [describe(self.stacks.get(key, ())) for key in self._keys]
        return np.array(described, dtype=kind)[self._which]

    def where(self, test: Callable[[Stack], bool]) -> Mask:
        """Return which samples have a stack that passes the test."""
        passes: Mask = self.map_stacks(test, bool)
        return passes

    def weights(self, chosen: Mask, time_us: Floats | None = None) -> Weights:
        """Return the chosen samples' time by stack. It is `own_us` unless another is given."""
        if time_us is None:
            time_us = self.own_us
        return weights_by_stack(self.stacks, self.stack[chosen], time_us[chosen])


def _are_thinned(samples: Samples) -> bool:
    """Return whether the run is so long that most of its steps may have no sample."""
    longest_us = np.maximum(np.diff(samples.host_us), LONGEST_SLEEP_US)
    own_us = samples.elapsed_us - samples.gc_us
    return bool(np.count_nonzero(own_us[1:] > longest_us) >= MIN_THINNED_SAMPLES)
