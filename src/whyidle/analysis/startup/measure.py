"""Splits the time before a job's first step into parts, each with the user's line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from whyidle.analysis.stacks.hotspots import users_frames
from whyidle.analysis.startup.activities import (
    Activity,
    activity_of,
    builds_a_data_set,
    generates_code,
    imported_library,
)
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.stack import Frame, Stack

K = TypeVar("K", bound=Hashable)

# Policy: each is read in full, and the rank that prepares a job is nearly always among the first.
MAX_PROCESSES = 8
# A function is blamed in place of the line that calls it if it has this share of the line's time.
LINE_SHARE = 0.5
# These are slow only at the start, even on a line that every step runs.
_ONLY_AT_THE_START = (
    Activity.COMPILING,
    Activity.IMPORTING_TORCH,
    Activity.LIBRARY_IMPORTS,
    Activity.FIRST_BATCH,
)
_UNNAMED = (Activity.OWN_CODE, Activity.OTHER)  # Neither a library nor a name says what it is.


@dataclass(frozen=True)
class Period:
    """A stretch of start-up that the main thread spent in one stack. It is empty if unknown."""

    began_unix_s: float
    ended_unix_s: float
    stack: Stack

    @property
    def time_s(self) -> float:
        return self.ended_unix_s - self.began_unix_s


@dataclass(frozen=True)
class Part:
    """The time of one activity, and where most of it is spent."""

    activity: Activity
    time_s: float
    frame: Frame | None
    frame_s: float  # The part of that which is spent at this line, or in what it calls.
    library: str | None  # The slowest to import.
    code_generation_s: float


@dataclass(frozen=True)
class Startup:
    """What holds a job up before its first step."""

    parts: tuple[Part, ...]  # Longest first.
    awaited_rank: int | None  # Set if other ranks wait for this one, which has twice their work.
    import_torch_s: float  # Its first import, which is also a measure of the machine's pace.

    def time_s(self, activity: Activity) -> float:
        return sum(part.time_s for part in self.parts if part.activity is activity)


def startup_ends_unix_s(stats: StepStats) -> float:
    """Return when the first step would have begun, had warm-up gone at the steady pace."""
    first_unix_s, warm_unix_s, _ = stats.edges_unix_s
    if stats.steady is None:
        return first_unix_s
    return max(first_unix_s, warm_unix_s - stats.warmup_count * stats.steady.mean_ms / 1000)


def measure_startup(run: Run, ranks: list[StepStats]) -> Startup | None:
    """Return the start-up of the rank that has most to do, or None if none was sampled."""
    by_rank = [_parts_of_a_rank(run, stats, len(ranks) > 1) for stats in ranks[:MAX_PROCESSES]]
    working = [
        tuple(part for part in parts if part.activity is not Activity.WAITING_FOR_RANKS)
        for parts in by_rank
    ]
    totals_s = [
        sum(part.time_s for part in parts if part.activity is not Activity.IMPORTING_TORCH)
        for parts in working
    ]
    if not any(working):
        return None
    # Where all have about as much to do, the first stands for them.
    busiest = next(index for index, time_s in enumerate(totals_s) if time_s >= 0.9 * max(totals_s))
    parts = working[busiest]
    awaited_rank = None
    if totals_s[busiest] - min(totals_s) > totals_s[busiest] / 2:
        awaited_rank = ranks[busiest].process.rank
    return Startup(parts, awaited_rank, ranks[busiest].process.import_torch_s or 0.0)


def _parts_of_a_rank(run: Run, stats: StepStats, has_other_ranks: bool) -> list[Part]:
    process = stats.process.unpacked()
    node = run.on(process.host)
    ends_unix_s = startup_ends_unix_s(stats)
    periods = _periods_of(process, ends_unix_s)
    sampled_from_unix_s = min((period.began_unix_s for period in periods), default=ends_unix_s)
    periods += _periods_of_a_forerunner(node, sampled_from_unix_s)
    if not periods:
        return []
    unsampled_s = sampled_from_unix_s - (node.started_unix_s or process.started_unix_s)
    unsampled_s -= sum(each.time_s for each in periods if each.began_unix_s < sampled_from_unix_s)
    periods.append(Period(0, max(unsampled_s, 0), ()))

    in_steps = _lines_in_steps(process, stats)
    loader_lines = {loader.built_at for loader in process.loaders.values() if loader.built_at}
    by_activity: defaultdict[Activity, list[Period]] = defaultdict(list)
    for period in periods:
        activity = activity_of(period.stack, has_other_ranks)
        if activity is Activity.EVALUATING and period.began_unix_s >= stats.edges_unix_s[0]:
            activity = Activity.OTHER  # The first step's own model calls.
        if activity in _UNNAMED and builds_a_data_set(period.stack, loader_lines):
            activity = Activity.PREPARING_DATA
        # What the steps repeat, such as a rollout, is their cost and not that of starting.
        if activity in _ONLY_AT_THE_START or _lines(period.stack) not in in_steps:
            by_activity[activity].append(period)
    parts = [_part(activity, periods) for activity, periods in by_activity.items()]
    return sorted(parts, key=lambda part: -part.time_s)


def _periods_of(process: Process, until_unix_s: float) -> list[Period]:
    periods = (
        Period(note["began_unix_s"], note["ended_unix_s"], note["stack"])
        for note in process.notes("startup")
    )
    return [
        replace(period, ended_unix_s=min(period.ended_unix_s, until_unix_s))
        for period in periods
        if period.began_unix_s < until_unix_s
    ]


def _periods_of_a_forerunner(node: Run, until_unix_s: float) -> list[Period]:
    """Return the periods of a process that ran first, such as the parent that spawns the ranks."""
    earlier = [
        process
        for process in node.processes
        if process.started_unix_s < until_unix_s and not process.has_marks
    ]
    found = (_periods_of(process, until_unix_s) for process in earlier[:MAX_PROCESSES])
    return max(found, key=lambda periods: sum(period.time_s for period in periods), default=[])


def _lines(stack: Stack) -> tuple[str | None, ...]:
    return tuple(frame.where for frame in users_frames(stack))


def _lines_in_steps(process: Process, stats: StepStats) -> set[tuple[str | None, ...]]:
    """Return the user's lines of each stack that was sampled after warm-up."""
    _, warm_us, last_us = (1e6 * (at - process.clock_origin_unix_s) for at in stats.edges_unix_s)
    found = set()
    for timeline in process.timelines:
        samples = timeline.samples
        if samples is not None:
            keys = np.unique(
                samples.stack[(samples.host_us > warm_us) & (samples.host_us < last_us)]
            )
            found |= {_lines(samples.stacks.get(key, ())) for key in keys.tolist()}
    return found - {()}


def _part(activity: Activity, periods: list[Period]) -> Part:
    frame, frame_s = _line_to_blame(periods)
    libraries = _times_s(periods, imported_library)
    return Part(
        activity,
        time_s=sum(period.time_s for period in periods),
        frame=frame,
        frame_s=frame_s,
        library=max(libraries, key=libraries.__getitem__),
        code_generation_s=_times_s(periods, generates_code)[True],
    )


def _times_s(periods: Iterable[Period], key: Callable[[Stack], K]) -> defaultdict[K, float]:
    times_s: defaultdict[K, float] = defaultdict(float)
    for period in periods:
        times_s[key(period.stack)] += period.time_s
    return times_s


def _line_to_blame(periods: list[Period]) -> tuple[Frame | None, float]:
    """Follow the slowest line into each function that it calls. Return the last, and its time."""
    stacks = [(users_frames(period.stack), period.time_s) for period in periods]
    frame = None
    call_s = sum(time_s for _, time_s in stacks)
    for depth in range(max(len(stack) for stack, _ in stacks)):
        lines_s: defaultdict[str | None, float] = defaultdict(float)
        for stack, time_s in stacks:
            if len(stack) > depth:
                lines_s[stack[depth].where] += time_s
        if sum(lines_s.values()) < LINE_SHARE * call_s or not lines_s:
            break
        line = max(lines_s, key=lines_s.__getitem__)
        stacks = [pair for pair in stacks if len(pair[0]) > depth and pair[0][depth].where == line]
        frame = stacks[0][0][depth]
        call_s = lines_s[line]
    return frame, call_s
