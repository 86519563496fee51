"""Measures the training thread's wait for the GIL, and finds the thread that holds it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyidle.analysis.loader.batch_cost import is_in_a_fetch
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.hotspots import Hotspot, hottest, owner_of
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.journal import marks
from whyidle.model.run import Process
from whyidle.model.summary import PHASES

# With fewer notes that name a holder, one pause would pass for a steady cost.
MIN_NOTES = 3
# On a crowded machine, a thread that wakes to ask for the GIL then waits for a core. Measured with
# five threads to a core: that is up to twice its sleep, and this share of its time in the queue.
QUEUE_PER_SLEEP = 2
MAX_QUEUE_SHARE = 0.75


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
    window = rank.window
    samples = rank.sampled.samples
    if window is None:
        return None
    notes = _within(rank.process, window)
    held = [note for note in notes if note["held_us"] and note["stack"]]
    spot = hottest([(note["stack"], note["held_us"]) for note in held])
    if len(held) < MIN_NOTES or spot is None:
        return None

    def share(field: str) -> float:
        return float(sum(note[field] * note["inside"] for note in notes) / window_us)

    window_us = (window[1] - window[0]) * 1e6
    asleep_share = share("span_us") - share("awake_us") - share("blocked_us")
    asleep_share = min(max(asleep_share, 0), share("held_us"))
    queued_share = min(
        QUEUE_PER_SLEEP * asleep_share,
        MAX_QUEUE_SHARE * rank.step.share(rank.core_wait_ms),
        share("held_us") - asleep_share,
    )

    owner = Counter(owner_of(note["stack"]) for note in held).most_common(1)[0][0]
    held = [note for note in held if owner_of(note["stack"]) == owner]
    names = Counter(note["thread"] for note in held)
    # A trainer that waits for a thread is sampled with that thread's stack.
    is_awaited = samples.where(lambda stack: owner_of(stack) == owner).any()
    return GilWait(
        share=asleep_share + queued_share,
        queued_share=queued_share,
        blocked_share=share("blocked_us"),
        phase_shares=_phase_shares(samples),
        thread=names.most_common(1)[0][0],
        thread_count=len(names),
        spot=spot,
        loads_batches=sum(is_in_a_fetch(note["stack"]) for note in held) > len(held) / 2,
        is_awaited=bool(is_awaited),
    )


def _within(process: Process, window: tuple[float, float]) -> list[dict[str, Any]]:
    """Return the notes that overlap the window, each with the share of it that is `inside`."""
    notes = []
    for note in process.notes("gil"):
        start_s = max(process.unix_s(note["at_us"] - note["span_us"]), window[0])
        end_s = min(process.unix_s(note["at_us"]), window[1])
        if end_s > start_s:
            notes.append({**note, "inside": (end_s - start_s) * 1e6 / note["span_us"]})
    return notes


def _phase_shares(samples: StackSamples) -> dict[str, float]:
    waiting = samples.state == marks.WAITS_FOR_THE_GIL
    totals_us = np.bincount(samples.phase[waiting], samples.own_us[waiting])
    return {PHASES[i]: float(us / totals_us.sum()) for i, us in enumerate(totals_us) if us}
