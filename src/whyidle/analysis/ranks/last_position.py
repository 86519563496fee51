"""Where one process was when its recording ends, and how long it had been there."""

from __future__ import annotations

import signal
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    hottest,
    totals,
    weights_by_stack,
    where_of,
)
from whyidle.analysis.steps.step_stats import trainer_of
from whyidle.journal import marks
from whyidle.model.run import Collective, Ints, Process, Timeline
from whyidle.model.stack import Stack

# An exception that ends a wait unwinds through this many timed calls at most.
UNWINDING_MARKS = 6
LONG_FETCH_S = 2
RECENT_S = 10
# A thread that has lately been at more places than this is at work.
STUCK_PLACES = 3
PASSING_SHARE, STAYING_SHARE = 0.03, 0.8
UNSETTLED_STEPS = 2


@dataclass(frozen=True)
class LastPosition:
    """Its times have the offset of the host's clock taken off."""

    process: Process
    steps: int
    trains: bool
    since_unix_s: float  # Its last mark.
    until_unix_s: float  # Its last sign of life, or when an exception ended the pause.
    last_sign_unix_s: float
    ended_unix_s: float | None  # When it left the group or exited.
    longest_pause_s: float  # Before this one, once it was training.
    waits_in: Collective | None
    times_waited_there: int
    collectives: int
    was_interrupted: bool
    in_the_loop: bool
    spot: Hotspot | None
    is_at_work: bool
    chore: str | None  # What it does that is known to take long.

    @property
    def rank(self) -> int:
        return self.process.rank or 0

    @property
    def finished(self) -> bool:
        """It ended of its own accord."""
        failed = self.was_interrupted or self.process.error or self.process.failure
        return bool(self.ended_unix_s) and not failed

    @property
    def failed_while_waiting(self) -> bool:
        failure = self.process.failure
        # NCCL's watchdog ends a rank whose collective has timed out.
        was_aborted = failure is not None and failure.returncode == -signal.SIGABRT
        return self.waits_in is not None and (self.was_interrupted or was_aborted)


def find_last_position(packed: Process, offset_s: float) -> LastPosition | None:
    process = packed.unpacked()
    if not process.timelines:
        return None
    timeline, turns = trainer_of(process)
    host_us, at = timeline.host_us, _last_before_unwinding(timeline, bool(process.error))
    interrupted = at + 1 < len(timeline)
    last_sign_unix_s = max(process.unix_s(int(host_us[-1])), process.last_seen_unix_s or 0)
    weights, recent = _sampled(timeline, at)
    settled = turns.done[UNSETTLED_STEPS:]
    pauses_us = np.diff(host_us[settled[0] : at + 1]) if len(settled) else np.zeros(0)
    waits = timeline.begins(marks.COLLECTIVE)
    spot = hottest(recent)
    held = _collective_that_holds(timeline, at, process, spot)
    fetched = np.flatnonzero(timeline.ends(marks.INPUT)[: at + 1])
    in_a_pass = len(fetched) > 0 and not timeline.has(marks.RAISED)[fetched[-1]]
    endings = [at_s for at_s in (process.left_unix_s, process.ended_unix_s) if at_s]
    trimmed = timeline.trimmed
    return LastPosition(
        process=packed,
        steps=len(turns.done) + trimmed.steps,
        trains=turns.train,
        since_unix_s=process.unix_s(int(host_us[at])) - offset_s,
        until_unix_s=(process.unix_s(int(host_us[at + 1])) if interrupted else last_sign_unix_s)
        - offset_s,
        last_sign_unix_s=last_sign_unix_s - offset_s,
        ended_unix_s=min(endings) - offset_s if endings else None,
        longest_pause_s=float(pauses_us.max(initial=trimmed.longest_pause_us) / 1e6),
        waits_in=None if held is None else process.collectives.get(int(timeline.key[held])),
        times_waited_there=int(
            np.count_nonzero(waits & (timeline.key == timeline.key[held or at]))
        ),
        collectives=int(np.count_nonzero(waits[: at + 1])) + trimmed.collectives,
        was_interrupted=interrupted,
        in_the_loop=bool(timeline.activity[at] != marks.OTHER or in_a_pass),
        spot=spot,
        is_at_work=len(totals(recent, _place_of)) > STUCK_PLACES,
        chore=_chore(timeline, at, weights),
    )


def _collective_that_holds(
    timeline: Timeline, at: int, process: Process, spot: Hotspot | None
) -> int | None:
    """On a GPU the host runs past a collective, and blocks at its next sync or copy."""
    waits = timeline.begins(marks.COLLECTIVE)[: at + 1]
    if waits[at]:
        return at
    sync_line = process.lines.get(int(timeline.key[at])) if timeline.about(marks.SYNC)[at] else None
    is_blocked = timeline.begins(marks.H2D)[at] or (sync_line and spot and spot.where == sync_line)
    if timeline.stamps is None or not is_blocked or not waits.any():
        return None
    last = int(np.flatnonzero(waits)[-1])
    return last if timeline.stamps.mark[-1] <= last else None


def _last_before_unwinding(timeline: Timeline, failed: bool) -> int:
    """A time-out or Ctrl+C ends the stuck call, and those around it."""
    tail = np.arange(max(len(timeline) - UNWINDING_MARKS, 1), len(timeline))
    runs_out = timeline.about(marks.INPUT)[tail]  # StopIteration is no failure.
    if failed and len(tail) and np.ptp(timeline.host_us[-2:]) > LONG_FETCH_S * 1e6:
        runs_out[-1] = False
    raised = timeline.has(marks.RAISED)[tail] & ~runs_out
    return int(tail[raised][0]) - 1 if raised.any() else len(timeline) - 1


def _sampled(timeline: Timeline, at: int) -> tuple[Weights, Weights]:
    """The stacks seen since a mark, and those of the last few seconds."""
    samples = timeline.samples
    if samples is None or not (since := samples.mark == at).any():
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
    return everything, often if sum(n for _, n in often) >= STAYING_SHARE * count else lately


def _place_of(stack: Stack) -> tuple[str | None, str | None]:
    return where_of(stack), stack[-1].function if stack else None


def _chore(timeline: Timeline, at: int, weights: Weights) -> str | None:
    if timeline.about(marks.BREAK)[at]:
        return classify.PAUSED
    if chore := next(filter(None, (classify.long_chore(stack) for stack, _ in weights)), None):
        return chore
    # Scores are worked out after the last validation batch.
    calls = np.flatnonzero(timeline.about(marks.FORWARD, marks.BACKWARD)[: at + 1])[-1:]
    validated = timeline.ends(marks.FORWARD)[calls] & ~timeline.has(marks.GRAD)[calls]
    return "validation" if validated.any() and timeline.activity[at] == marks.OTHER else None
