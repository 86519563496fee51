"""Thins a run's steps for drawing without losing their spikes, and lays out a typical step."""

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

MIN_BLOCK_SHARE = 0.002  # Of a step. A narrower block would not be seen.


def stretch_starts(count: int, most: int) -> Ints:
    """Return the first index of each of at most `most` equal stretches of `count` items."""
    return np.unique(np.linspace(0, count, most, endpoint=False).astype(int))


def chart_steps(
    table: StepTable, idle: DeviceIdle, samples: StackSamples, process: Process
) -> StepChart:
    phases_us = table.phases_us
    starts = stretch_starts(len(phases_us), MOST_POINTS)
    bounds = np.append(starts, len(phases_us))
    means_ms = np.add.reduceat(phases_us, starts) / np.diff(bounds)[:, None] / 1000
    in_a_checkpoint = samples.where(lambda stack: classify.direct_cause(stack) == "checkpoint")
    trimmed_steps = table.trimmed.steps
    warmup_count = table.warmup_count
    if trimmed_steps:  # The warm-up was among the steps that a live view has dropped.
        warmup_count = 0
    steps = {
        "warm-up": np.arange(warmup_count),
        "checkpoint": table.step_of(samples.segment[in_a_checkpoint]),
        "validation": table.step_of(np.flatnonzero(table.validation)),
    }
    inside = {name: at[(at >= 0) & (at < len(phases_us))] for name, at in steps.items()}
    tracks, starved_track = _typical_step(table, idle)
    return StepChart(
        host=process.host,
        first_steps=(bounds + trimmed_steps + 1).tolist(),
        unix_s=[process.unix_s(us) for us in table.clock_us[table.steps.edges[bounds]].tolist()],
        phases_ms={
            name: column_ms.round(3).tolist()
            for name, column_ms in zip(PHASES, means_ms.T, strict=True)
            if column_ms.any()
        },
        slowest_ms=np.maximum.reduceat(phases_us.sum(axis=1) / 1000, starts).round(3).tolist(),
        events={
            name: np.unique(np.searchsorted(starts, at, "right") - 1).tolist()
            for name, at in inside.items()
            if len(at)
        },
        tracks=tracks,
        starved_track=starved_track,
    )


def _typical_step(table: StepTable, idle: DeviceIdle) -> tuple[dict[str, list[Block]], list[Block]]:
    """Return the median step's blocks for host and device.

    The second result is the device's blocks again, with its idle time inside the model cut out.
    """
    timed = np.flatnonzero(table.timed)
    step = timed[np.argsort(table.timed_phases_us.sum(axis=1))[len(timed) // 2]]
    inside = slice(*table.steps.edges[[step, step + 1]])
    phase = table.phase[inside]
    host_us = table.timeline.host_us[inside].astype(float)
    host = _blocks(phase, host_us - host_us[0], idle.host_us[inside])
    if table.device is None:
        return {"host": host}, []
    device_us = table.clock_us[inside]
    duration_us = table.duration_us[inside]
    origin_us = device_us[
        0
    ]  # A device that is more than a step behind is drawn from its own start.
    if device_us[0] - host_us[0] < duration_us.sum():
        origin_us = host_us[0]
    start_us = device_us - origin_us
    all_idle_us = np.minimum(idle.estimate_us[inside], duration_us)
    supplied, starved = (
        _blocks(phase, start_us + idle_us, duration_us - idle_us)
        for idle_us in (all_idle_us * ~idle.in_model[inside], all_idle_us)
    )
    return {"host": host, "device": supplied}, starved


def _blocks(phase: NDArray[np.uint8], start_us: Floats, length_us: Floats) -> list[Block]:
    """Return the segments as blocks: joined where a phase goes on, and dropped where too thin."""
    blocks: list[Block] = []
    least_ms = MIN_BLOCK_SHARE * float(start_us[-1] + length_us[-1]) / 1000
    columns = phase.tolist(), (start_us / 1000).tolist(), (length_us / 1000).tolist()
    for index, start_ms, length_ms in zip(*columns, strict=True):
        if blocks and _continues(blocks[-1], PHASES[index], start_ms, least_ms):
            last = blocks[-1]
            blocks[-1] = last._replace(length_ms=start_ms + length_ms - last.start_ms)
        elif length_ms >= least_ms:
            blocks.append(Block(PHASES[index], start_ms, length_ms))
    return blocks


def _continues(block: Block, phase: str, start_ms: float, max_gap_ms: float) -> bool:
    return block.phase == phase and start_ms - block.start_ms - block.length_ms < max_gap_ms
