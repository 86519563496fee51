"""Thins a run's steps for drawing without losing their spikes, and lays out a typical step."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.stacks import classify
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.hand_made_input import input_shares
from whyidle.analysis.steps.phases import INPUT
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.steps_with_stacks import find_hand_made_batches
from whyidle.model.arrays import Floats, Ints
from whyidle.model.charts import MOST_POINTS, Block, StepChart
from whyidle.model.summary import PHASES

MIN_BLOCK_SHARE = 0.002  # Of a step. A narrower block would not be seen.


def stretch_starts(count: int, most: int) -> Ints:
    """Return the first index of each of at most `most` equal stretches of `count` items."""
    return np.unique(np.linspace(0, count, most, endpoint=False).astype(int))


def step_edges_unix_s(stats: StepStats) -> Floats:
    """Return when each step starts, and when the last ends."""
    assert stats.sampled
    table = stats.sampled.table
    first_us = float(table.clock_us[table.steps.edges[0]])
    edges_us: Floats = np.cumsum(np.append(first_us, table.phases_us.sum(axis=1, dtype=float)))
    return stats.process.clock_origin_unix_s + edges_us / 1e6


def chart_steps(stats: StepStats) -> StepChart:
    assert stats.sampled and stats.steady
    table = stats.sampled.table
    samples = stats.sampled.samples
    process = stats.process
    median_step = np.flatnonzero(table.timed)[_median_at(stats.steady.step_ms)]
    median_row = np.arange(len(table.steps))[table.rows][median_step]
    tracks, starved_track = _typical_step(table, stats.sampled.idle, median_row)
    phases_us = table.phases_us
    batches = find_hand_made_batches(stats.steady, stats.sampled)
    if batches:
        shares = input_shares(stats.sampled, batches)
        moved_us = phases_us * shares
        phases_us = phases_us - moved_us
        phases_us[:, INPUT] += moved_us.sum(axis=1)
        tracks["host"] = _with_input(tracks["host"], shares[median_step])
    rank = None
    if (process.world_size or 1) > 1:
        rank = process.rank
    starts = stretch_starts(len(phases_us), MOST_POINTS)
    bounds = np.append(starts, len(phases_us))
    means_ms = np.add.reduceat(phases_us, starts) / np.diff(bounds)[:, None] / 1000
    step_ms = phases_us.sum(axis=1, dtype=float) / 1000
    in_a_checkpoint = samples.where(lambda stack: classify.direct_cause(stack) == "checkpoint")
    trimmed_steps = table.trimmed.steps
    warmup_count = table.warmup_count
    if trimmed_steps:  # The warm-up was among the steps that a live view has dropped.
        warmup_count = 0
    steps = {
        "warm-up": np.arange(warmup_count),
        "checkpoint": samples.step[in_a_checkpoint],
        "validation": np.flatnonzero(table.steps_with(np.flatnonzero(table.validation))),
    }
    inside = {name: at[(at >= 0) & (at < len(phases_us))] for name, at in steps.items()}
    return StepChart(
        host=process.host,
        rank=rank,
        first_steps=(bounds + trimmed_steps + 1).tolist(),
        unix_s=step_edges_unix_s(stats)[bounds].tolist(),
        phases_ms={
            name: column_ms.round(3).tolist()
            for name, column_ms in zip(PHASES, means_ms.T, strict=True)
            if column_ms.any()
        },
        slowest_ms=np.maximum.reduceat(step_ms, starts).round(3).tolist(),
        events={
            name: np.unique(np.searchsorted(starts, at, "right") - 1).tolist()
            for name, at in inside.items()
            if len(at)
        },
        tracks=tracks,
        starved_track=starved_track,
    )


def _median_at(values: Floats) -> int:
    """Return the place of the middle value. Of equal ones, it is the middle one of those."""
    middle = len(values) // 2
    median = np.partition(values, middle)[middle]
    return int(np.flatnonzero(values == median)[middle - np.count_nonzero(values < median)])


def _with_input(blocks: list[Block], shares: Floats) -> list[Block]:
    """Return the blocks with these shares of each phase as input, taken from its longest."""
    least_ms = MIN_BLOCK_SHARE * sum(block.length_ms for block in blocks)
    left_ms = dict.fromkeys(PHASES, 0.0)
    for block in blocks:
        left_ms[block.phase] += block.length_ms * float(shares[PHASES.index(block.phase)])
    parts = []
    for phase, start_ms, length_ms in sorted(blocks, key=lambda block: -block.length_ms):
        input_ms = min(left_ms[phase], length_ms)
        left_ms[phase] -= input_ms
        parts.append(Block(phase, start_ms, length_ms - input_ms))
        parts.append(Block("input", start_ms + length_ms - input_ms, input_ms))
    seen = [block for block in parts if block.length_ms >= least_ms]
    return sorted(seen, key=lambda block: block.start_ms)


def _typical_step(
    table: StepTable, idle: DeviceIdle, row: int
) -> tuple[dict[str, list[Block]], list[Block]]:
    """Return one step's blocks for host and device.

    The second result is the device's blocks again, with its idle time inside the model cut out.
    """
    inside = slice(*table.steps.edges[[row, row + 1]])
    phase = table.phase[inside]
    host_us = table.timeline.host_us[inside].astype(float)
    host = _blocks(phase, host_us - host_us[0], idle.host_us[inside])
    if table.device is None:
        return {"host": host}, []
    device_us = table.clock_us[inside]
    duration_us = table.duration_us[inside]
    # A device that is more than a step behind is drawn from its own start.
    origin_us = device_us[0]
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
