"""Joins a process's step table with its stack samples. Causes and lines are measured on this."""

from __future__ import annotations

from dataclasses import dataclass, replace

from whyidle.analysis.rollouts.cost import RolloutCost, measure_rollouts
from whyidle.analysis.stacks.classify import BATCHES
from whyidle.analysis.stacks.host_work import HostWork, find_host_work
from whyidle.analysis.stacks.request_waits import RequestWaits, find_request_waits
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.phases import INPUT
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_table import StepTable
from whyidle.model.process import Process

# Policy: marked input that is less than this share of the unmarked is not where batches are made.
MIN_MARKED_INPUT_SHARE = 0.25


@dataclass(frozen=True)
class SampledSteps:
    """One process's steps, the device's idle time in them, and what the host was doing."""

    table: StepTable
    idle: DeviceIdle
    samples: StackSamples
    request_waits: RequestWaits
    host_work: list[HostWork]
    rollouts: RolloutCost | None


def sample_steps(table: StepTable, process: Process) -> SampledSteps:
    idle = DeviceIdle(table)
    samples = StackSamples(table, idle)
    request_waits = find_request_waits(table, samples, process)
    rollouts = measure_rollouts(table, idle, samples)
    left_out = request_waits.samples
    if rollouts:
        left_out = left_out | rollouts.samples
    host_work = find_host_work(table, idle, samples, process, left_out)
    return SampledSteps(table, idle, samples, request_waits, host_work, rollouts)


def find_hand_made_batches(steady: SteadyState, sampled: SampledSteps) -> HostWork | None:
    """Return the code that feeds the model, in a job that has no DataLoader.

    Where the job marks its input with a span, what follows that span is other host work.
    """
    work = next((work for work in sampled.host_work if work.cause == BATCHES), None)
    if steady.loader or work is None:
        return None
    table = sampled.table
    if table.mean_ms(table.phase == INPUT) >= MIN_MARKED_INPUT_SHARE * work.ms:
        return None
    return work


def count_as_input(steady: SteadyState, work: HostWork) -> SteadyState:
    """Return the figures with this work's sampled time moved into the input phase."""
    phases_ms = dict(steady.phases_ms)
    for phase, time_ms in work.phases_ms.items():
        moved_ms = min(time_ms, phases_ms[phase])
        phases_ms[phase] -= moved_ms
        phases_ms["input"] = phases_ms.get("input", 0.0) + moved_ms
    return replace(steady, phases_ms=phases_ms)
