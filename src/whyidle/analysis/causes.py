"""Everything that is known of why one process's steps take as long as they do."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.loader.waits import LoaderWaits, measure_loader_waits
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.classify import BATCHES
from whyidle.analysis.stacks.host_work import HostWork, find_host_work
from whyidle.analysis.stacks.hotspots import Hotspot, Weights, hottest, where_of
from whyidle.analysis.stacks.request_waits import find_request_waits
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.recompiles import Recompiles, Shapes, find_recompiles, find_shapes
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_chart import chart_steps
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.transfers import (
    CopyCost,
    SyncCost,
    find_sync_costs,
    sampled_waits_ms,
    slowest_copies,
)
from whyidle.analysis.steps.trends import Slowdown, find_slowdown
from whyidle.journal import marks
from whyidle.model.charts import StepChart
from whyidle.model.run import Floats, Mask, Process


@dataclass(frozen=True)
class Overlap:
    """How host and device share a step, in milliseconds."""

    starved_ms: float  # The model's time in segments that ended with an empty queue.
    unclear_ms: float
    model_idle_bound_ms: float
    host_model_ms: float  # The host's own work, without its waits for the device.
    host_other_ms: float


@dataclass(frozen=True)
class Causes:
    sample_count: int
    parts: list[HostWork]
    loading: LoaderWaits | None
    overlap: Overlap | None  # None on the host's clock.
    stalls: list[SyncCost]
    copies: CopyCost | None
    slowdown: Slowdown | None
    recompiles: Recompiles | None
    shapes: Shapes
    input_spot: Hotspot | None
    forward_spot: Hotspot | None
    model_lines: list[tuple[Hotspot, float]]  # With each one's milliseconds, on the host's clock.
    anomaly_ms: float | None  # None while anomaly detection is off.
    autocast: bool
    course: StepChart
    idle_ms: float  # The part of the residual in which a server waits for a request.
    idle_share: float | None  # The same, as a share of the time between calls of generate().


def find_causes(table: StepTable, process: Process, steady: SteadyState) -> Causes:
    idle = DeviceIdle(table)
    profile = StackSamples(table, idle)
    awaiting = find_request_waits(table, profile, process)
    return Causes(
        course=chart_steps(table, idle, profile, process),
        idle_ms=awaiting.residual_share * steady.phases_ms["residual"],
        idle_share=awaiting.between_requests_share,
        sample_count=len(profile.segment),
        parts=find_host_work(table, idle, profile, process, awaiting.samples),
        loading=measure_loader_waits(table, profile, process, steady.loader),
        overlap=None if table.device is None else _overlap(table, idle, profile),
        stalls=find_sync_costs(table, idle, profile, process),
        copies=slowest_copies(table, process),
        slowdown=find_slowdown(table, profile),
        recompiles=find_recompiles(table, process),
        shapes=find_shapes(table, process),
        input_spot=hottest(profile.weights((profile.phase == phases.INPUT) & profile.working)),
        forward_spot=hottest(profile.weights((profile.phase == phases.FORWARD) & profile.working)),
        model_lines=_model_lines(table, profile) if process.world_size else [],
        anomaly_ms=_anomaly_ms(table, profile),
        autocast=process.settings.autocast or bool(profile.where(classify.uses_autocast).any()),
    )


def hand_made_batches(steady: SteadyState, causes: Causes) -> HostWork | None:
    made = (part for part in causes.parts if part.cause == BATCHES)
    return None if steady.loader else next(made, None)


def with_hand_made_batches(steady: SteadyState, causes: Causes) -> SteadyState:
    """With no loader to time, the sampled share of the code that feeds the model is input."""
    part = hand_made_batches(steady, causes)
    if part is None:
        return steady
    phases_ms = dict(steady.phases_ms)
    for phase, time_ms in part.phases_ms.items():
        moved_ms = min(time_ms, phases_ms[phase])
        phases_ms[phase] -= moved_ms
        phases_ms["input"] = phases_ms.get("input", 0.0) + moved_ms
    return replace(steady, phases_ms=phases_ms, host_input_ms=steady.host_input_ms + part.host_ms)


def _overlap(table: StepTable, idle: DeviceIdle, profile: StackSamples) -> Overlap:
    at = profile.segment
    host_us = np.maximum(idle.host_us[at], 1)

    def less_hidden_waits_ms(time_us: Floats, segments: Mask) -> float:
        waits_ms = sampled_waits_ms(table, profile, time_us[at] * segments[at] / host_us)
        return max(table.mean(time_us, segments) / 1000 - waits_ms, 0)

    working_us = idle.host_us - idle.waited_us
    return Overlap(
        starved_ms=less_hidden_waits_ms(idle.bound_us, idle.starved),
        unclear_ms=less_hidden_waits_ms(idle.bound_us, idle.unclear),
        model_idle_bound_ms=less_hidden_waits_ms(idle.bound_us, idle.in_model),
        host_model_ms=less_hidden_waits_ms(working_us, idle.in_model),
        host_other_ms=less_hidden_waits_ms(working_us, ~idle.in_model & ~idle.in_a_collective),
    )


def _model_lines(table: StepTable, profile: StackSamples) -> list[tuple[Hotspot, float]]:
    if table.device is not None:
        return []  # The host is blocked wherever the device's queue happens to fill.
    by_line: dict[str | None, Weights] = {}
    for pair in profile.weights(np.isin(profile.phase, phases.IN_THE_MODEL)):
        by_line.setdefault(where_of(pair[0]), []).append(pair)
    lines = [
        (spot, table.per_step_ms(sum(time_us for _, time_us in weights)))
        for weights in by_line.values()
        if (spot := hottest(weights)) and spot.where
    ]
    return sorted(lines, key=lambda pair: -pair[1])


def _anomaly_ms(table: StepTable, profile: StackSamples) -> float | None:
    backward = table.timeline.begins(marks.BACKWARD) & table.in_steady
    checked = backward & table.timeline.has(marks.ANOMALY_MODE)
    if np.count_nonzero(checked) * 2 <= np.count_nonzero(backward):
        return None
    return table.per_step_ms(profile.own_us[profile.where(classify.captures_a_traceback)].sum())
