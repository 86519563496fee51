"""Measures how far the host's work and the device's overlap within a step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE
from whyidle.analysis.steps.steps_with_stacks import SampledSteps
from whyidle.analysis.steps.transfers import sampled_waits_ms
from whyidle.model.run import Floats, Mask

# Of starved time, the share that is truly idle. These are about the median and the tenth
# percentile, both in random simulated phases and in the launch-bound traces of real GPUs.
USUAL_IDLE_SHARE = 0.8
LOW_IDLE_SHARE = 0.38


@dataclass(frozen=True)
class Overlap:
    """How host and device share a step, in milliseconds."""

    starved_ms: float  # The model's time in segments that ended with an empty queue.
    unclear_ms: float  # Its time in segments where the device lagged only a little.
    model_idle_bound_ms: float  # The most that the device can have idled inside the model.
    host_model_ms: float  # The host's own work in the model, without its waits for the device.
    host_other_ms: float


def idle_between_kernels(starved: float, unclear: float) -> float:
    """Estimate the device's idle time inside the model, in the unit of the arguments."""
    return USUAL_IDLE_SHARE * starved + UNCLEAR_IDLE_SHARE * unclear


def measure_overlap(sampled: SampledSteps) -> Overlap | None:
    """Return None for steps that were timed on the host's clock."""
    table = sampled.table
    idle = sampled.idle
    if table.device is None:
        return None
    sampled_segment = sampled.samples.segment
    host_us = np.maximum(idle.host_us[sampled_segment], 1)

    def less_hidden_waits_ms(time_us: Floats, segments: Mask) -> float:
        weights = time_us[sampled_segment] * segments[sampled_segment] / host_us
        waits_ms = sampled_waits_ms(table, sampled.samples, weights)
        return max(table.mean(time_us, segments) / 1000 - waits_ms, 0)

    working_us = idle.host_us - idle.waited_us
    return Overlap(
        starved_ms=less_hidden_waits_ms(idle.bound_us, idle.starved),
        unclear_ms=less_hidden_waits_ms(idle.bound_us, idle.unclear),
        model_idle_bound_ms=less_hidden_waits_ms(idle.bound_us, idle.in_model),
        host_model_ms=less_hidden_waits_ms(working_us, idle.in_model),
        host_other_ms=less_hidden_waits_ms(working_us, ~idle.in_model & ~idle.in_a_collective),
    )
