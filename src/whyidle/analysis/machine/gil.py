"""Measures the training thread's wait for the GIL, and finds the thread that holds it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np

from whyidle.analysis.loader.batch_cost import is_in_a_fetch
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.hotspots import Hotspot, hottest, owner_of
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.journal import marks
from whyidle.model.process import Process
from whyidle.model.stack import Stack
from whyidle.model.summary import PHASES

# What fewer periods show may be chance.
MIN_PERIODS = 3
# The probe takes a few samples to notice contention, and the last note is never written.
MAX_EDGE_SHARE = 0.1
# The wait cannot exceed the holder's time, of which a crowded machine hides up to a third.
HELD_PER_SEEN = 1.5
# On a crowded machine, a thread that wakes to ask for the GIL then waits for a core. Measured with
# five threads to a core: that is up to twice its sleep, and this share of its time in the queue.
QUEUE_PER_SLEEP = 2
MAX_QUEUE_SHARE = 0.75

_STARTERS = ("threading", "concurrent.futures.thread")  # Their frames are in every thread.


@dataclass(frozen=True)
class _Period:
    """One `gil` note: a stretch of time in which the GIL was contended, within the steady state."""

    start_s: float
    end_s: float
    awake_s: float  # The training thread ran, or was ready to.
    blocked_s: float  # It slept for another reason.
    held_s: float  # It did not, and another thread held the GIL.
    thread: str
    stack: Stack


@dataclass(frozen=True)
class GilWait:
    """The training thread's wait for the GIL in the steady state."""

    share: float  # Of its time.
    queued_share: float  # The part of that in which it also had no core.
    blocked_share: float  # Of its time meanwhile: asleep for another reason. It is only sampled.
    phase_shares: dict[str, float]  # Where the wait falls. They add up to 1, if any is known.
    thread: str  # The name of the thread that held it most.
    thread_count: int  # Those that held it in the same function.
    spot: Hotspot
    loads_batches: bool  # That thread iterates over a DataLoader.
    is_awaited: bool  # The training thread also waits for what that thread makes.


def measure_gil_wait(rank: RankFacts) -> GilWait | None:
    """Return None unless another thread was seen to hold the GIL."""
    if rank.window is None:
        return None
    periods = _periods(rank.process, rank.window)
    held = [period for period in periods if period.held_s]
    spot = hottest([(period.stack, period.held_s) for period in held])
    if len(held) < MIN_PERIODS or spot is None:
        return None

    watched_s = _watched_s(periods, rank.window)
    held_share = min(HELD_PER_SEEN * sum(period.held_s for period in held) / watched_s, 1)
    blocked_s = [period.blocked_s for period in periods if period.blocked_s]
    blocked_share = 0.0
    if len(blocked_s) >= MIN_PERIODS:
        blocked_share = sum(blocked_s) / watched_s
    asleep_s = sum(period.end_s - period.start_s - period.awake_s for period in periods)
    asleep_share = min(max(asleep_s / watched_s - blocked_share, 0), held_share)
    queued_share = min(
        QUEUE_PER_SLEEP * asleep_share,
        MAX_QUEUE_SHARE * rank.step.share(rank.core_wait_ms),
        held_share - asleep_share,
    )

    owner = Counter(owner_of(period.stack) for period in held).most_common(1)[0][0]
    held = [period for period in held if owner_of(period.stack) == owner]
    names = Counter(period.thread for period in held)
    samples = rank.sampled.samples
    # A trainer that waits for a thread is sampled with that thread's stack.
    is_awaited = samples.where(lambda stack: owner_of(stack) == owner).any()
    return GilWait(
        share=min(asleep_share + queued_share, 1),
        queued_share=queued_share,
        blocked_share=blocked_share,
        phase_shares=_phase_shares(samples),
        thread=names.most_common(1)[0][0],
        thread_count=len(names),
        spot=spot,
        loads_batches=sum(is_in_a_fetch(period.stack) for period in held) > len(held) / 2,
        is_awaited=bool(is_awaited),
    )


def _periods(process: Process, window: tuple[float, float]) -> list[_Period]:
    periods = []
    for note in process.notes("gil"):
        start_s = max(process.unix_s(note["at_us"] - note["span_us"]), window[0])
        end_s = min(process.unix_s(note["at_us"]), window[1])
        if end_s <= start_s:
            continue
        s_per_us = (end_s - start_s) / note["span_us"]
        times_s = (note[name] * s_per_us for name in ("awake_us", "blocked_us", "held_us"))
        awake_s, blocked_s, held_s = times_s
        stack = tuple(dropwhile(lambda frame: frame.module in _STARTERS, note["stack"]))
        periods.append(_Period(start_s, end_s, awake_s, blocked_s, held_s, note["thread"], stack))
    return periods


def _watched_s(periods: list[_Period], window: tuple[float, float]) -> float:
    """Return the window's length, less a short start or end that the notes could not cover."""
    window_s = window[1] - window[0]
    edges_s = (periods[0].start_s - window[0], window[1] - periods[-1].end_s)
    return window_s - sum(edge_s for edge_s in edges_s if edge_s < MAX_EDGE_SHARE * window_s)


def _phase_shares(samples: StackSamples) -> dict[str, float]:
    waiting = samples.state == marks.WAITS_FOR_THE_GIL
    totals_us = np.bincount(samples.phase[waiting], samples.own_us[waiting])
    return {PHASES[i]: float(us / totals_us.sum()) for i, us in enumerate(totals_us) if us}
