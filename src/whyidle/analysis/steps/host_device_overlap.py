"""Measures how far the host's work and the device's overlap within a step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.backward_waits import in_the_engine, while_the_device_is_busy
from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE
from whyidle.analysis.steps.steps_with_stacks import SampledSteps
from whyidle.analysis.steps.transfers import sampled_waits_ms
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Mask

# Of starved time, the share that is truly idle. These are about the median and the tenth
# percentile, both in random simulated phases and in the launch-bound traces of real GPUs.
USUAL_IDLE_SHARE = 0.8
LOW_IDLE_SHARE = 0.38
# Backward launches about twice forward's kernels, and needs no Python for it. This is twice that.
MAX_BACKWARD_TO_FORWARD = 4
# A host that waits for a core looks held up too, so most of the starved time must be.
MIN_HELD_UP_SHARE = 0.5


@dataclass(frozen=True)
class Overlap:
    """How host and device share a step, in milliseconds."""

    starved_ms: float  # The model's time in segments that ended with an empty queue.
    unclear_ms: (
        float  # Its time in segments where the device lagged only a little, or `held_up_ms`.
    )
    held_up_ms: float  # The queue ended empty, but the host was not busy launching.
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
    working_us = idle.host_us - idle.waited_us
    waiting = sampled.samples.in_a_hidden_sync

    def less_hidden_waits_ms(time_us: Floats, segments: Mask, among: Mask | bool = True) -> float:
        weights = time_us[sampled_segment] * segments[sampled_segment] / host_us
        waits_ms = sampled_waits_ms(table, sampled.samples, weights * among)
        return max(table.mean(time_us, segments) / 1000 - waits_ms, 0)

    starved_ms = less_hidden_waits_ms(idle.bound_us, idle.starved)
    held_up_ms = min(_held_up_ms(sampled), starved_ms)
    if held_up_ms < MIN_HELD_UP_SHARE * starved_ms:
        held_up_ms = 0.0
    return Overlap(
        starved_ms=starved_ms - held_up_ms,
        unclear_ms=less_hidden_waits_ms(idle.bound_us, idle.unclear) + held_up_ms,
        held_up_ms=held_up_ms,
        model_idle_bound_ms=less_hidden_waits_ms(idle.bound_us, idle.in_model),
        host_model_ms=less_hidden_waits_ms(working_us, idle.in_model, waiting),
        host_other_ms=less_hidden_waits_ms(working_us, ~idle.in_model & ~idle.in_a_collective),
    )


def _held_up_ms(sampled: SampledSteps) -> float:
    """Return the starved time that launches cannot explain.

    The host may be in a sync inside an operator, or wait for another card or stream.
    """
    table = sampled.table
    idle = sampled.idle
    samples = sampled.samples
    at = samples.segment
    starved_us = samples.own_us * idle.bound_us[at] / np.maximum(idle.host_us[at], 1)
    starved_us *= idle.starved[at] & samples.working & ~while_the_device_is_busy(table, samples)
    in_one_call = (samples.state == marks.HELD_UP) & ~samples.where(classify.is_own_python)
    engine_ms = table.per_step_ms(starved_us[in_the_engine(samples) & ~in_one_call].sum())
    forward_ms = table.mean(idle.host_us - idle.waited_us, table.phase == phases.FORWARD) / 1000
    excess_ms = max(engine_ms - MAX_BACKWARD_TO_FORWARD * forward_ms, 0)
    return table.per_step_ms(starved_us[in_one_call].sum()) + excess_ms
