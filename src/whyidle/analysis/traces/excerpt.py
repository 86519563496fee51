"""Cuts out the few steps of a trace from which the inside of its model is worked out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.flops import TracedFlops
from whyidle.analysis.traces.launches import Launches
from whyidle.analysis.traces.steps import TracedStepEdges
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.trace import E, Trace

T = TypeVar("T")

# Each operator costs about 20 us to work out. Whole steps are taken until there are this many,
ENOUGH_EVENTS = 10_000
# and only a longer step than this, or a longer trace with no steps, is cut.
MOST_EVENTS = 100_000


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a trace's steady state, and what turns its amounts into those of a step."""

    trace: Trace  # With one device's work, and the ranges and frames that enclose the stretch.
    time_scale: float
    flops_scale: float
    step_ms: float  # On the host. If the trace marks no steps, it is all of its steady state.
    rate_ms: float  # How long a step's FLOPs take at the mean rate of the trace's whole span.
    uses_tf32: bool | None


def device_excerpt(
    launches: Launches, flops: TracedFlops, step_edges: TracedStepEdges, steady_us: Floats
) -> Excerpt | None:
    """Return None if nothing was computed between `steady_us`, the edges on the device's clock."""
    work = launches.work
    edges_us = np.array([-np.inf, np.inf])
    if len(step_edges):
        edges_us = step_edges.edges_us[-len(steady_us) :].copy()
    # Start-up may end within a step.
    started_up_us = launches.launched_us[launches.main_stream & (work.end_us <= steady_us[0])]
    if len(started_up_us):
        edges_us[0] = np.clip(np.nextafter(started_up_us.max(), np.inf), edges_us[0], edges_us[1])
    weights = work.duration_us * launches.is_the_models
    span_us = work.end_us.max() - work.start_us[0]
    return _excerpt(launches, flops, edges_us, launches.launched_us, weights, span_us)


def host_excerpt(
    launches: Launches, flops: TracedFlops, step_edges: TracedStepEdges
) -> Excerpt | None:
    """Return None if no operator ran, or if their times may be only those of their launches."""
    trace = launches.trace
    ranges = trace.ranges
    may_use_a_gpu = trace.cards or launches.names.match(ranges, names.GPU_OPERATOR).any()
    if may_use_a_gpu and not len(trace.calls):
        return None
    is_an_operator = launches.named(ranges, names.OPERATOR)
    if not is_an_operator.any():
        return None
    start_us = ranges.start_us[is_an_operator]
    edges_us = np.array([start_us[0], ranges.end_us[is_an_operator].max()])
    if len(step_edges):
        edges_us = step_edges.edges_us
    span_us = max(edges_us[-1], start_us[-1]) - min(edges_us[0], start_us[0])
    return _excerpt(launches, flops, edges_us, start_us, np.ones(len(start_us)), span_us)


def _excerpt(
    launches: Launches,
    flops: TracedFlops,
    edges_us: Floats,
    times_us: Floats,
    weights: Floats,
    span_us: float,
) -> Excerpt | None:
    """Cut at the host's edges of steps. Work is weighed by `weights`, and begins at `times_us`."""
    first_us, last_us = _stretch_us(launches, edges_us)
    is_inside = (times_us >= first_us) & (times_us < last_us) & (weights > 0)
    if not is_inside.any():
        return None
    step_count = len(edges_us) - 1
    step_weight = weights[(times_us >= edges_us[0]) & (times_us < edges_us[-1])].sum() / step_count
    time_scale = float(step_weight / weights[is_inside].sum())
    flops_scale = time_scale
    step_share = step_weight / weights.sum()
    if flops.between(first_us, last_us):
        step_flops = flops.between(edges_us[0], edges_us[-1]) / step_count
        flops_scale = step_flops / flops.between(first_us, last_us)
        step_share = step_flops / flops.flops.sum()
    work = np.zeros(0, dtype=int)
    if launches.device is not None:
        work = np.flatnonzero(is_inside)
    return Excerpt(
        trace=_cut(launches, work, first_us, last_us),
        time_scale=time_scale,
        flops_scale=flops_scale,
        step_ms=float(edges_us[-1] - edges_us[0]) / 1000 / step_count,
        rate_ms=float(span_us * step_share) / 1000,
        uses_tf32=flops.uses_tf32,
    )


def _stretch_us(launches: Launches, edges_us: Floats) -> tuple[float, float]:
    """Return when the last few steps begin and end. The first may still be warming up."""
    times_us = launches.trace.ranges.start_us
    if len(launches.work) > len(times_us):
        times_us = np.sort(launches.launched_us)
    before = np.searchsorted(times_us, edges_us)
    still_to_come = before[-1] - before[:-1]
    first = min(int(np.count_nonzero(still_to_come > ENOUGH_EVENTS)), len(still_to_come) - 1)
    if still_to_come[first] <= MOST_EVENTS:
        return edges_us[first], edges_us[-1]
    if len(edges_us) > 2 and still_to_come[first] <= 10 * MOST_EVENTS:
        return edges_us[first], edges_us[-1]  # A part of a step may be all backward.
    middle = (before[first] + before[-1]) // 2
    return times_us[middle - MOST_EVENTS // 2], times_us[middle + MOST_EVENTS // 2]


def _cut(launches: Launches, work: Ints, first_us: float, last_us: float) -> Trace:
    trace = launches.trace
    rows = launches.call[work]
    calls = trace.calls[np.unique(rows[rows >= 0])]

    def overlapping(events: E) -> E:
        chosen: Mask = (events.start_us < last_us) & (events.end_us > first_us)
        if launches.device is None:
            return events[chosen & launches.is_the_trainers(events)]
        return events[chosen & np.isin(events.track, calls.track)]

    ranges = overlapping(trace.ranges)
    frames = overlapping(trace.frames)
    frames = frames[~launches.names.match(frames, names.TORCH_FRAME)]
    kernels = launches.work[work]
    used = np.concatenate([kernels.name, ranges.name, ranges.key, frames.name])
    return replace(
        trace,
        work=kernels,
        calls=calls,
        ranges=ranges,
        frames=frames,
        names=_only(trace.names, used),
        inputs=_only(trace.inputs, ranges.inputs),
    )


def _only(table: list[T], used: Ints) -> list[T]:
    """Return the table with its first, empty entry in place of each that is not used."""
    kept = table[:1] * len(table)
    for number in np.unique(used).tolist():
        kept[number] = table[number]
    return kept
