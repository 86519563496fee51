"""Picks the marks that a live view can let go, and sums up what it must still know of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from whyidle import marks
from whyidle.analysis.account import ledger_of
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.phases import COLLECTIVE
from whyidle.analysis.standstill import UNSETTLED_STEPS
from whyidle.analysis.steps import BY_HAND
from whyidle.model.run import Forgotten, Process, Timeline

FEWEST_STEPS = 20  # However long they take.
SHORTEST_SPAN_S = 15  # However many marks that is: ranks reach the disk at different times.


def what_to_forget(
    process: Process, span_s: float, most_marks: int
) -> Iterator[tuple[Timeline, int, Forgotten]]:
    """Timelines, each with how many of its first marks can go."""
    newest_us = max((timeline.host_us[-1] for timeline in process.timelines), default=0)
    oldest_us = newest_us - span_s * 1e6
    if all(t.host_us[0] >= oldest_us and len(t) <= most_marks for t in process.timelines):
        return
    if ledger := ledger_of(process):
        host_us, edges = ledger.timeline.host_us, ledger.steps.edges
        oldest_us = min(oldest_us, host_us[edges[-FEWEST_STEPS - 1 :][0]])
    for timeline in process.timelines:
        least, most = np.searchsorted(
            timeline.host_us, [oldest_us, newest_us - SHORTEST_SPAN_S * 1e6]
        )
        count = int(min(max(least, min(len(timeline) - most_marks, most)), len(timeline) - 1))
        if ledger and timeline is ledger.timeline:
            count, forgotten = _whole_steps(ledger, count)
        else:
            forgotten = _adding(timeline, count)
        if count:
            yield timeline, count, forgotten


def _whole_steps(ledger: Ledger, count: int) -> tuple[int, Forgotten]:
    timeline, edges = ledger.timeline, ledger.steps.edges
    steps = min(int(np.searchsorted(edges, count)), len(ledger.steps))
    if 0 < steps < len(ledger.steps):
        # A call of whyidle.step() at the end of a turn must go with that turn.
        ends_a_turn = ledger.steps.found_by == BY_HAND and ledger.steps.last_is_whole
        count = int(edges[steps]) + ends_a_turn
    waits = np.flatnonzero(ledger.phase[edges[0] : edges[steps]] == COLLECTIVE) + edges[0]
    settled = 0 if timeline.forgotten.steps else edges[: UNSETTLED_STEPS + 2][-1]
    return count, _adding(
        timeline,
        count,
        steps=steps,
        warmup_steps=ledger.warmup_count if steps else 0,
        rounds=len(np.unique(ledger.step_of(waits))),
        pause_us=int(np.diff(timeline.host_us[settled : count + 1]).max(initial=0)),
    )


def _adding(
    timeline: Timeline,
    count: int,
    steps: int = 0,
    warmup_steps: int = 0,
    rounds: int = 0,
    pause_us: int = 0,
) -> Forgotten:
    before, fetches = timeline.forgotten, timeline.begins(marks.INPUT)
    asked = Counter(before.fetches)
    asked.update(timeline.key[:count][(fetches & ~timeline.has(marks.OPENING))[:count]].tolist())
    open_passes = np.unique(timeline.key[count:][fetches[count:]]).tolist()
    return Forgotten(
        steps=before.steps + steps,
        warmup_steps=before.warmup_steps or warmup_steps,
        rounds=before.rounds + rounds,
        collectives=before.collectives + int(timeline.begins(marks.COLLECTIVE)[:count].sum()),
        longest_pause_us=max(before.longest_pause_us, pause_us),
        fetches={key: asked[key] for key in open_passes if asked[key]},
    )
