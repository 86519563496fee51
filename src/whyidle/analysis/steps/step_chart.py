"""A run's steps from first to last, thinned for drawing without losing its spikes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.model.charts import MOST_POINTS, Block, StepChart
from whyidle.model.run import Floats, Ints, Process
from whyidle.model.summary import PHASES

NARROWEST_SHARE = 0.002  # Of a step. A narrower block would not be seen.


def stretch_starts(count: int, most: int) -> Ints:
    return np.unique(np.linspace(0, count, most, endpoint=False).astype(int))


def chart_steps(
    table: StepTable, idle: DeviceIdle, profile: StackSamples, process: Process
) -> StepChart:
    phases_us = table.phases_us
    starts = stretch_starts(len(phases_us), MOST_POINTS)
    bounds = np.append(starts, len(phases_us))
    means_ms = np.add.reduceat(phases_us, starts) / np.diff(bounds)[:, None] / 1000
    saving = profile.where(lambda stack: classify.direct_cause(stack) == "checkpoint")
    earlier = table.timeline.trimmed.steps
    steps = {
        "warm-up": np.arange(0 if earlier else table.warmup_count),
        "checkpoint": table.step_of(profile.segment[saving]),
        "validation": table.step_of(np.flatnonzero(table.validation)),
    }
    inside = {name: at[(at >= 0) & (at < len(phases_us))] for name, at in steps.items()}
    lanes, starved_lane = _typical_step(table, idle)
    return StepChart(
        host=process.host,
        first_steps=(bounds + earlier + 1).tolist(),
        unix_s=[process.unix_s(us) for us in table.clock_us[table.steps.edges[bounds]].tolist()],
        phases_ms={
            name: its.round(3).tolist()
            for name, its in zip(PHASES, means_ms.T, strict=True)
            if its.any()
        },
        slowest_ms=np.maximum.reduceat(phases_us.sum(axis=1) / 1000, starts).round(3).tolist(),
        events={
            name: np.unique(np.searchsorted(starts, at, "right") - 1).tolist()
            for name, at in inside.items()
            if len(at)
        },
        lanes=lanes,
        starved_lane=starved_lane,
    )


def _typical_step(table: StepTable, idle: DeviceIdle) -> tuple[dict[str, list[Block]], list[Block]]:
    timed = np.flatnonzero(table.timed)
    step = timed[np.argsort(table.timed_phases_us.sum(axis=1))[len(timed) // 2]]
    inside = slice(*table.steps.edges[[step, step + 1]])
    phase, host_us = table.phase[inside], table.timeline.host_us[inside].astype(float)
    host = _blocks(phase, host_us - host_us[0], idle.host_us[inside])
    if table.device is None:
        return {"host": host}, []
    device_us, duration_us = table.clock_us[inside], table.duration_us[inside]
    # A device that is more than a step behind is drawn from its own start.
    is_near = device_us[0] - host_us[0] < duration_us.sum()
    start_us = device_us - (host_us[0] if is_near else device_us[0])
    all_us = np.minimum(idle.estimate_us[inside], duration_us)
    fed, starved = (
        _blocks(phase, start_us + idle_us, duration_us - idle_us)
        for idle_us in (all_us * ~idle.in_model[inside], all_us)
    )
    return {"host": host, "device": fed}, starved


def _blocks(phase: NDArray[np.uint8], start_us: Floats, length_us: Floats) -> list[Block]:
    blocks: list[Block] = []
    least_ms = NARROWEST_SHARE * float(start_us[-1] + length_us[-1]) / 1000
    columns = phase.tolist(), (start_us / 1000).tolist(), (length_us / 1000).tolist()
    for index, start_ms, length_ms in zip(*columns, strict=True):
        last = blocks[-1] if blocks else None
        touches = last and start_ms - last.start_ms - last.length_ms < least_ms
        if last and touches and last.phase == PHASES[index]:
            blocks[-1] = last._replace(length_ms=start_ms + length_ms - last.start_ms)
        elif length_ms >= least_ms:
            blocks.append(Block(PHASES[index], start_ms, length_ms))
    return blocks
