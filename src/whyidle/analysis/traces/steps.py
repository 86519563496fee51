"""A trace's steps, and their phases on the same device clock as a live run's."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.grouping import rows_by
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.launches import Launches, Waits
from whyidle.model.arrays import Floats, Ints

# Leaving the profiler just after profiler.step() records a stub of a step.
STUB_SHARE = 0.1
# Backward's operators follow one another more closely than this.
BETWEEN_OPERATORS_US = 1000


@dataclass(frozen=True)
class TracedStepEdges:
    """When each of a trace's steps starts, and when the last one ends."""

    edges_us: Floats  # On the host's clock.
    numbers: Ints  # The same for the same step on every rank.
    found_by: str | None

    def __len__(self) -> int:
        return len(self.numbers)


NO_STEPS = TracedStepEdges(np.zeros(0), np.zeros(0, dtype=int), None)


def find_step_edges(launches: Launches) -> TracedStepEdges:
    ranges = launches.trace.ranges
    steps = ranges[launches.names.match(ranges, names.STEP)]
    if len(steps):
        steps = steps[np.sort(np.unique(steps.name, return_index=True)[1])]
        numbers = [int(launches.names.texts[name].partition("#")[2][:18]) for name in steps.name]
        edges_us = np.append(steps.start_us, steps.end_us[-1])
        return _whole_steps(
            launches, TracedStepEdges(edges_us, np.array(numbers), "profiler steps")
        )
    named = ranges[launches.named(ranges, names.NAMED_STEP)]
    # A loop may mark both "batch" and "step". The longer is the whole step.
    families = np.array(
        [re.sub(r"\d", "", launches.names.texts[name]) for name in named.name], dtype=object
    )
    kinds = (named[rows] for rows in rows_by(families).values())
    longest = max(kinds, key=lambda kind: kind.duration_us.sum(), default=named)
    if len(longest) > 1:
        return _numbered_from_zero(
            launches, np.append(longest.start_us, longest.end_us.max()), "annotations"
        )
    updates = launches.named(ranges, names.OPTIMIZER)
    if updates.any():
        # Of several optimizers, one is called most often, or else last.
        called = ranges.name[updates][::-1]
        chosen = called[np.bincount(called)[called].argmax()]
        ends_us = Intervals.of(ranges, updates & (ranges.name == chosen)).end_us
        if len(ends_us) > 1:
            return _numbered_from_zero(launches, ends_us, "optimizer")
    if len(launches.loading) > 2:
        return _numbered_from_zero(launches, launches.loading.start_us, "batches")
    return NO_STEPS


def _numbered_from_zero(launches: Launches, edges_us: Floats, found_by: str) -> TracedStepEdges:
    # Steps that are a small part of the trace would hide what the rest of it does.
    if launches.launched_us.max(initial=0) - edges_us[-1] > 1.5 * (edges_us[-1] - edges_us[0]):
        return NO_STEPS
    return _whole_steps(launches, TracedStepEdges(edges_us, np.arange(len(edges_us) - 1), found_by))


def _whole_steps(launches: Launches, step_edges: TracedStepEdges) -> TracedStepEdges:
    """Drop a stub at the end, and steps whose GPU work is not on record."""
    count = len(step_edges)
    lengths_us = np.diff(step_edges.edges_us)
    if count > 1 and lengths_us[-1] < STUB_SHARE * np.median(lengths_us[:-1]):
        count -= 1
    if len(launches.work):
        edges_us = step_edges.edges_us[:-1]
        if launches.trace.is_cut_short:  # The step must have ended, and not just begun.
            edges_us = step_edges.edges_us[1:]
        count = min(count, int(np.count_nonzero(edges_us <= launches.launched_us.max())))
    if not count or step_edges.edges_us[count] <= step_edges.edges_us[0]:
        return NO_STEPS
    return TracedStepEdges(
        step_edges.edges_us[: count + 1], step_edges.numbers[:count], step_edges.found_by
    )


def host_phases(
    launches: Launches, step_edges: TracedStepEdges, waits: Waits
) -> dict[str, Intervals]:
    """Return when the host was in each phase. What is in none is residual."""
    calls = launches.trace.calls
    ranges = launches.trace.ranges
    backward = _backward(launches)
    optimizer = launches.during(ranges, names.OPTIMIZER) - backward
    loading = launches.loading - backward - optimizer
    known = backward | optimizer | loading
    uploads = Intervals.of(
        calls, launches.calls_of(launches.uploads) & launches.is_the_trainers(calls)
    )
    uploads |= Intervals.between(
        waits.start_us[waits.is_an_upload], waits.end_us[waits.is_an_upload]
    )

    rest = Intervals(step_edges.edges_us[:-1], step_edges.edges_us[1:]) - known
    launching = Intervals.of(
        calls, launches.calls_of(launches.computes) & launches.is_the_trainers(calls)
    )
    if not len(launches.work):
        launching = launches.during(ranges, names.OPERATOR)
    rest = rest[launching.within(rest.start_us, rest.end_us) > 0]
    first_us = launching.start_us[np.searchsorted(launching.end_us, rest.start_us, "right")]
    last_us = launching.end_us[np.searchsorted(launching.start_us, rest.end_us, "left") - 1]
    if len(backward):
        last_us = np.where(np.isin(rest.end_us, backward.start_us), rest.end_us, first_us)
    forward = Intervals.between(first_us, last_us) & rest
    return {
        "input": loading,
        "h2d": uploads - known,
        "forward": forward - uploads,
        "backward": backward,
        "optimizer": optimizer,
    }


def _backward(launches: Launches) -> Intervals:
    calls = launches.trace.calls
    ranges = launches.trace.ranges
    is_backward = launches.names.match(ranges, names.BACKWARD)
    loop = ranges.track[launches.names.match(ranges, f"{names.STEP}|{names.OPTIMIZER}")]
    engine = loop
    if len(loop):
        engine = np.setdiff1d(ranges.track[is_backward], loop)
    # The engine's threads also run DDP's last copies, after the last operator.
    backward = Intervals.of(ranges, is_backward) | Intervals.of(calls, np.isin(calls.track, engine))
    pauses = Intervals(backward.end_us[:-1], backward.start_us[1:])
    others = Intervals.of(calls, launches.calls_of(launches.computes)) | launches.during(
        ranges, names.OPTIMIZER
    )
    is_empty = (others | launches.loading).within(pauses.start_us, pauses.end_us) == 0
    if not len(launches.work):
        is_empty &= pauses.duration_us < BETWEEN_OPERATORS_US
    return backward | pauses[is_empty]
