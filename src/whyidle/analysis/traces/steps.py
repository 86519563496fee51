"""A trace's steps, and their phases on the same device clock as a live run's."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.launches import Launches, Waits
from whyidle.model.run import Floats, Ints

# Leaving the profiler just after profiler.step() records a stub of a step.
STUB_SHARE = 0.1
# Backward's operators follow one another more closely than this.
BETWEEN_OPERATORS_US = 1000


@dataclass(frozen=True)
class TracedStepEdges:
    edges_us: Floats  # On the host's clock.
    numbers: Ints  # The same for the same step on every rank.
    found_by: str | None

    def __len__(self) -> int:
        return len(self.numbers)


NO_TURNS = TracedStepEdges(np.zeros(0), np.zeros(0, dtype=int), None)


def find_step_ends(feed: Launches) -> TracedStepEdges:
    ranges = feed.trace.ranges
    steps = ranges[feed.names.match(ranges, names.STEP)]
    if len(steps):
        steps = steps[np.sort(np.unique(steps.name, return_index=True)[1])]
        numbers = [int(feed.names.texts[name].partition("#")[2][:18]) for name in steps.name]
        edges_us = np.append(steps.start_us, steps.end_us[-1])
        return _whole(feed, TracedStepEdges(edges_us, np.array(numbers), "profiler steps"))
    named = ranges[feed.named(ranges, names.NAMED_STEP)]
    # A loop may mark both "batch" and "step". The longer holds the turn.
    families = np.array([re.sub(r"\d", "", feed.names.texts[name]) for name in named.name])
    kinds = (named[families == family] for family in np.unique(families))
    longest = max(kinds, key=lambda its: its.duration_us.sum(), default=named)
    if len(longest) > 1:
        return _counted(feed, np.append(longest.start_us, longest.end_us.max()), "annotations")
    updates = feed.named(ranges, names.OPTIMIZER)
    if updates.any():
        # Of several optimizers, one is called most often, or else last.
        called = ranges.name[updates][::-1]
        chosen = called[np.bincount(called)[called].argmax()]
        ends_us = Intervals.of(ranges, updates & (ranges.name == chosen)).end_us
        if len(ends_us) > 1:
            return _counted(feed, ends_us, "optimizer")
    if len(feed.loading) > 2:
        return _counted(feed, feed.loading.start_us, "batches")
    return NO_TURNS


def _counted(feed: Launches, edges_us: Floats, found_by: str) -> TracedStepEdges:
    # Steps that are a small part of the trace would hide what the rest of it does.
    if feed.launched_us.max(initial=0) - edges_us[-1] > 1.5 * (edges_us[-1] - edges_us[0]):
        return NO_TURNS
    return _whole(feed, TracedStepEdges(edges_us, np.arange(len(edges_us) - 1), found_by))


def _whole(feed: Launches, turns: TracedStepEdges) -> TracedStepEdges:
    count, lengths_us = len(turns), np.diff(turns.edges_us)
    if count > 1 and lengths_us[-1] < STUB_SHARE * np.median(lengths_us[:-1]):
        count -= 1
    if len(feed.work):
        edges_us = turns.edges_us[1:] if feed.trace.is_cut_short else turns.edges_us[:-1]
        count = min(count, int(np.count_nonzero(edges_us <= feed.launched_us.max())))
    if not count or turns.edges_us[count] <= turns.edges_us[0]:
        return NO_TURNS
    return TracedStepEdges(turns.edges_us[: count + 1], turns.numbers[:count], turns.found_by)


def host_phases(feed: Launches, turns: TracedStepEdges, waits: Waits) -> dict[str, Intervals]:
    """When the host was in each phase. What is in none is residual."""
    calls, ranges = feed.trace.calls, feed.trace.ranges
    backward = _backward(feed)
    optimizer = feed.during(ranges, names.OPTIMIZER) - backward
    loading = feed.loading - backward - optimizer
    known = backward | optimizer | loading
    uploads = Intervals.of(calls, feed.calls_of(feed.uploads) & feed.is_the_trainers(calls))
    uploads |= Intervals.between(
        waits.start_us[waits.is_an_upload], waits.end_us[waits.is_an_upload]
    )

    rest = Intervals(turns.edges_us[:-1], turns.edges_us[1:]) - known
    launches = Intervals.of(calls, feed.calls_of(feed.computes) & feed.is_the_trainers(calls))
    if not len(feed.work):
        launches = feed.during(ranges, names.OPERATOR)
    rest = rest[launches.within(rest.start_us, rest.end_us) > 0]
    first_us = launches.start_us[np.searchsorted(launches.end_us, rest.start_us, "right")]
    last_us = launches.end_us[np.searchsorted(launches.start_us, rest.end_us, "left") - 1]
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


def _backward(feed: Launches) -> Intervals:
    calls, ranges = feed.trace.calls, feed.trace.ranges
    is_backward = feed.names.match(ranges, names.BACKWARD)
    loop = ranges.lane[feed.names.match(ranges, f"{names.STEP}|{names.OPTIMIZER}")]
    engine = np.setdiff1d(ranges.lane[is_backward], loop) if len(loop) else loop
    # The engine's threads also run DDP's last copies, after the last operator.
    backward = Intervals.of(ranges, is_backward) | Intervals.of(calls, np.isin(calls.lane, engine))
    pauses = Intervals(backward.end_us[:-1], backward.start_us[1:])
    others = Intervals.of(calls, feed.calls_of(feed.computes)) | feed.during(
        ranges, names.OPTIMIZER
    )
    is_empty = (others | feed.loading).within(pauses.start_us, pauses.end_us) == 0
    if not len(feed.work):
        is_empty &= pauses.duration_us < BETWEEN_OPERATORS_US
    return backward | pauses[is_empty]
