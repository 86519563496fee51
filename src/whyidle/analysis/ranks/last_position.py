"""Finds where one process was when its recording ends, and how long it had been there."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.ranks.device_position import (
    DevicePosition,
    Wait,
    calls_up_to,
    last_device_position,
    wait_at,
)
from whyidle.analysis.ranks.time_outs import (
    JobEnd,
    has_failed_by_itself,
    killed_by,
    ran_on,
    shortest_time_out_s,
)
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    beneath_the_user,
    hottest,
    totals,
    weights_by_stack,
    where_of,
)
from whyidle.analysis.steps.step_ends import StepEnds
from whyidle.analysis.steps.step_stats import trainer_of
from whyidle.journal import marks
from whyidle.model.arrays import Ints
from whyidle.model.process import Collective, Process
from whyidle.model.run import Run
from whyidle.model.stack import Stack
from whyidle.model.timeline import Timeline

# An exception that ends a wait unwinds through this many timed calls at most.
UNWINDING_MARKS = 6
# In a failed process, a last fetch that raised after this long was interrupted, and not empty.
LONG_FETCH_S = 2
RECENT_S = 10
# A thread that has lately been at more places than this is at work.
STUCK_PLACES = 3
# Stacks with less than this share of the recent samples were only passed through,
PASSING_SHARE = 0.03
# provided that the others have this share.
STAYING_SHARE = 0.8
# Pauses up to the end of the step with this index are start-up, and say nothing of the usual ones.
SLOW_FIRST_STEPS = 2
_WAITS_FOR_ALL_STREAMS = ("synchronize", "empty_cache")


@dataclass(frozen=True)
class LastPosition:
    """Where a process was last seen. Its times have the offset of the host's clock taken off."""

    process: Process
    steps: int
    trains: bool
    since_unix_s: float  # Its last mark, or when its device last moved.
    until_unix_s: float  # Its last sign of life, or when an exception ended the pause.
    last_sign_unix_s: float
    ended_unix_s: float | None  # When it left the group or exited.
    longest_pause_s: float  # Before this one, once it was training.
    min_time_out_s: float
    wait: Wait | None
    calls: Counter[Collective]  # Those that its device had reached, where that is known.
    device_is_idle: bool  # False if that is not known.
    was_interrupted: bool
    was_aborted: bool
    in_the_loop: bool
    spot: Hotspot | None
    is_at_work: bool
    slow_task: str | None  # What it does that is known to take long.
    was_stopped: bool = False  # By its supervisor, after another rank had failed.

    @property
    def rank(self) -> int:
        return self.process.rank or 0

    @property
    def finished(self) -> bool:
        """Return whether the process ended of its own accord."""
        failed = self.was_interrupted or self.process.error or self.process.failure
        return bool(self.ended_unix_s) and not failed

    @property
    def end_unix_s(self) -> float:
        return self.ended_unix_s or self.last_sign_unix_s

    @property
    def failed_while_waiting(self) -> bool:
        """Return whether an error, NCCL's watchdog or a watchdog of the job's ended its wait."""
        if self.wait is None or self.was_stopped:
            return False
        if self.was_interrupted or self.was_aborted:
            return True
        has_waited_long = self.until_unix_s - self.since_unix_s >= self.min_time_out_s
        return has_waited_long and killed_by(self.process, signal.SIGTERM)


def find_last_positions(
    run: Run, processes: list[Process], offsets_s: dict[str, float], end: JobEnd
) -> list[LastPosition]:
    """Return the positions of the processes that made a mark. `offsets_s` is by host."""

    def without_its_process(process: Process) -> LastPosition | None:
        position = find_last_position(process, offsets_s[process.host], end)
        return position and replace(position, process=Process(process.pid, process.host, 0, 0))

    found = zip(processes, run.map(without_its_process, processes), strict=True)
    return [replace(position, process=process) for process, position in found if position]


def find_last_position(packed: Process, offset_s: float, end: JobEnd) -> LastPosition | None:
    """Return None if the process made no mark. `offset_s` is how far its clock is ahead."""
    process = packed.unpacked()
    if not process.timelines:
        return None
    timeline, step_ends = trainer_of(process)
    host_us = timeline.host_us
    last_sign_unix_s = max(process.unix_s(int(host_us[-1])), process.last_seen_unix_s or 0)
    min_time_out_s = shortest_time_out_s(timeline, step_ends.at[SLOW_FIRST_STEPS:])
    may_be_aborted = end.launcher_saw_an_abort and not (process.failure or process.ended_unix_s)

    at = _last_before_unwinding(timeline, bool(process.error))
    device = last_device_position(process, timeline)
    may_have_timed_out = end.may_have_timed_out and not has_failed_by_itself(process)
    if device and may_have_timed_out and ran_on(process, timeline, device, min_time_out_s):
        at = device.host_mark
    if device and device.host_mark != at:
        device = None
    since_us = int(host_us[at])
    reached = at
    if device:
        since_us = device.since_us
        reached = device.mark
    until_unix_s = last_sign_unix_s
    interrupted = at + 1 < len(timeline)
    if interrupted:
        until_unix_s = process.unix_s(int(host_us[at + 1]))

    weights, recent = _stacks_since(timeline, at)
    spot = hottest(recent)
    is_at_work = len(totals(recent, _place_of)) > STUCK_PLACES
    slow_task = _slow_task(timeline, at, weights)
    wait = None
    if reached < at or timeline.begins(marks.COLLECTIVE)[at]:
        wait = wait_at(process, timeline, reached)
    elif device is None:
        wait = _wait_by_the_host(timeline, at, process, spot)
    elif not is_at_work and not slow_task and (device.is_busy or _waits_for_all_streams(recent)):
        wait = wait_at(process, timeline, at)
    trimmed = timeline.trimmed
    if step_ends.trains and not trimmed.trains:  # Those were batches of an evaluation.
        trimmed = replace(trimmed, steps=0)
    return LastPosition(
        process=packed,
        steps=int(np.count_nonzero(step_ends.at <= _last_of_its_steps(timeline, at, device)))
        + trimmed.steps
        + timeline.skipped_steps,
        trains=step_ends.trains,
        since_unix_s=process.unix_s(since_us) - offset_s,
        until_unix_s=until_unix_s - offset_s,
        last_sign_unix_s=last_sign_unix_s - offset_s,
        ended_unix_s=_ended_unix_s(process, offset_s),
        longest_pause_s=longest_pause_s(timeline, step_ends, at),
        min_time_out_s=min_time_out_s,
        wait=wait,
        calls=calls_up_to(process, timeline, reached),
        device_is_idle=device is not None and not device.is_busy,
        was_interrupted=interrupted,
        was_aborted=killed_by(process, signal.SIGABRT) or (may_be_aborted and wait is not None),
        in_the_loop=bool(timeline.activity[at] != marks.OTHER or _is_in_a_pass(timeline, at)),
        spot=spot,
        is_at_work=is_at_work,
        slow_task=slow_task,
    )


def _last_of_its_steps(timeline: Timeline, at: int, device: DevicePosition | None) -> int:
    """Return the mark up to which steps count. Those that are only queued do not."""
    if device and device.mark < at:
        return device.mark
    return len(timeline)


def _waits_for_all_streams(weights: Weights) -> bool:
    functions = (frame.function for stack, _ in weights for frame in beneath_the_user(stack))
    return any(function.endswith(_WAITS_FOR_ALL_STREAMS) for function in functions)


def _ended_unix_s(process: Process, offset_s: float) -> float | None:
    endings = [at_s for at_s in (process.left_unix_s, process.ended_unix_s) if at_s]
    if not endings:
        return None
    return min(endings) - offset_s


def longest_pause_s(timeline: Timeline, step_ends: StepEnds, at: int) -> float:
    """Return the longest time between two marks, from after the first steps up to mark `at`."""
    pauses_us = np.zeros(0)
    if len(step_ends.at) > SLOW_FIRST_STEPS:
        pauses_us = np.diff(timeline.host_us[: at + 1])
        if timeline.excerpt:
            pauses_us[timeline.excerpt.seams[timeline.excerpt.seams < at]] = 0
        pauses_us = pauses_us[step_ends.at[SLOW_FIRST_STEPS] :]
    return float(pauses_us.max(initial=timeline.trimmed.longest_pause_us) / 1e6)


def _is_in_a_pass(timeline: Timeline, at: int) -> bool:
    """Return whether the last fetch up to mark `at` left its loader unfinished."""
    fetched = np.flatnonzero(timeline.ends(marks.INPUT)[: at + 1])
    return len(fetched) > 0 and not timeline.has(marks.RAISED)[fetched[-1]]


def _wait_by_the_host(
    timeline: Timeline, at: int, process: Process, spot: Hotspot | None
) -> Wait | None:
    """Return the wait of a rank whose device was not asked, as in a pause that was too short.

    If the host is blocked at a sync or a copy, its last collective is taken to hold it.
    """
    begun = np.flatnonzero(timeline.begins(marks.COLLECTIVE)[: at + 1])
    is_blocked = timeline.begins(marks.H2D)[at] or _is_at_a_sync(timeline, at, process, spot)
    if timeline.device_marks is None or not is_blocked or not len(begun):
        return None
    if timeline.device_marks.mark[-1] > begun[-1]:  # The device got past it.
        return None
    if timeline.about(marks.SYNC)[begun[-1] : at].any():  # So too, though its events are unread.
        return None
    return wait_at(process, timeline, int(begun[-1]))


def _is_at_a_sync(timeline: Timeline, at: int, process: Process, spot: Hotspot | None) -> bool:
    """Return whether mark `at` is a sync, and the samples still show its line."""
    if spot is None or not timeline.about(marks.SYNC)[at]:
        return False
    sync_line = process.lines.get(int(timeline.key[at]))
    return bool(sync_line) and spot.where == sync_line


def _last_before_unwinding(timeline: Timeline, failed: bool) -> int:
    """Return the last mark, less those that an exception made on its way out.

    A time-out or Ctrl+C ends the stuck call, and those around it.
    """
    tail = np.arange(max(len(timeline) - UNWINDING_MARKS, 1), len(timeline))
    runs_out = timeline.about(marks.INPUT)[tail]  # StopIteration is no failure.
    if failed and len(tail) and np.ptp(timeline.host_us[-2:]) > LONG_FETCH_S * 1e6:
        runs_out[-1] = False
    raised = timeline.has(marks.RAISED)[tail] & ~runs_out
    if raised.any():
        return int(tail[raised][0]) - 1
    return len(timeline) - 1


def _stacks_since(timeline: Timeline, at: int) -> tuple[Weights, Weights]:
    """Return the stacks sampled since mark `at`, and those of the last few seconds."""
    samples = timeline.samples
    if samples is None:
        return [], []
    since = samples.mark == at
    if not since.any():
        return [], []
    recent = since & (samples.host_us >= samples.host_us[since][-1] - RECENT_S * 1e6)
    ones: Ints = np.ones(len(since), dtype=int)
    everything, lately = (
        weights_by_stack(samples.stacks, samples.stack[chosen], ones[chosen])
        for chosen in (since, recent)
    )
    # The way into the pause, and out of it as the job is killed, is not where it is stuck.
    count = np.count_nonzero(recent)
    often = [pair for pair in lately if pair[1] >= PASSING_SHARE * count]
    if sum(weight for _, weight in often) >= STAYING_SHARE * count:
        return everything, often
    return everything, lately


def _place_of(stack: Stack) -> tuple[str | None, str | None]:
    if not stack:
        return None, None
    return where_of(stack), stack[-1].function


def _slow_task(timeline: Timeline, at: int, weights: Weights) -> str | None:
    """Return what the process is doing, if that is known to take long."""
    if timeline.about(marks.BREAK)[at]:
        return classify.PAUSED
    for stack, _ in weights:
        task = classify.slow_task(stack)
        if task:
            return task
    # Scores are worked out after the last validation batch.
    calls = np.flatnonzero(timeline.about(marks.FORWARD, marks.BACKWARD)[: at + 1])[-1:]
    validated = timeline.ends(marks.FORWARD)[calls] & ~timeline.has(marks.GRAD)[calls]
    if validated.any() and timeline.activity[at] == marks.OTHER:
        return "validation"
    return None
