"""Picks the marks that a live view can let go, and sums up what it must still know of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from whyidle.analysis.ranks.last_position import UNSETTLED_STEPS
from whyidle.analysis.steps.boundaries import BY_HAND
from whyidle.analysis.steps.phases import COLLECTIVE
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Process, Timeline, Trimmed

FEWEST_STEPS = 20  # However long they take.
SHORTEST_SPAN_S = 15  # However many marks that is: ranks reach the disk at different times.


def what_to_forget(
    process: Process, span_s: float, most_marks: int
) -> Iterator[tuple[Timeline, int, Trimmed]]:
    """Timelines, each with how many of its first marks can go."""
    newest_us = max((timeline.host_us[-1] for timeline in process.timelines), default=0)
    oldest_us = newest_us - span_s * 1e6
    if all(t.host_us[0] >= oldest_us and len(t) <= most_marks for t in process.timelines):
        return
    if table := step_table_of(process):
        host_us, edges = table.timeline.host_us, table.steps.edges
        oldest_us = min(oldest_us, host_us[edges[-FEWEST_STEPS - 1 :][0]])
    for timeline in process.timelines:
        least, most = np.searchsorted(
            timeline.host_us, [oldest_us, newest_us - SHORTEST_SPAN_S * 1e6]
        )
        count = int(min(max(least, min(len(timeline) - most_marks, most)), len(timeline) - 1))
        if table and timeline is table.timeline:
            count, trimmed = _whole_steps(table, count)
        else:
            trimmed = _adding(timeline, count)
        if count:
            yield timeline, count, trimmed


def _whole_steps(table: StepTable, count: int) -> tuple[int, Trimmed]:
    timeline, edges = table.timeline, table.steps.edges
    steps = min(int(np.searchsorted(edges, count)), len(table.steps))
    if 0 < steps < len(table.steps):
        # A call of whyidle.step() at the end of a turn must go with that turn.
        ends_a_turn = table.steps.found_by == BY_HAND and table.steps.last_is_whole
        count = int(edges[steps]) + ends_a_turn
    waits = np.flatnonzero(table.phase[edges[0] : edges[steps]] == COLLECTIVE) + edges[0]
    settled = 0 if timeline.trimmed.steps else edges[: UNSETTLED_STEPS + 2][-1]
    return count, _adding(
        timeline,
        count,
        steps=steps,
        warmup_steps=table.warmup_count if steps else 0,
        rounds=len(np.unique(table.step_of(waits))),
        pause_us=int(np.diff(timeline.host_us[settled : count + 1]).max(initial=0)),
    )


def _adding(
    timeline: Timeline,
    count: int,
    steps: int = 0,
    warmup_steps: int = 0,
    rounds: int = 0,
    pause_us: int = 0,
) -> Trimmed:
    before, fetches = timeline.trimmed, timeline.begins(marks.INPUT)
    asked = Counter(before.fetches)
    asked.update(timeline.key[:count][(fetches & ~timeline.has(marks.OPENING))[:count]].tolist())
    open_passes = np.unique(timeline.key[count:][fetches[count:]]).tolist()
    return Trimmed(
        steps=before.steps + steps,
        warmup_steps=before.warmup_steps or warmup_steps,
        rounds=before.rounds + rounds,
        collectives=before.collectives + int(timeline.begins(marks.COLLECTIVE)[:count].sum()),
        longest_pause_us=max(before.longest_pause_us, pause_us),
        fetches={key: asked[key] for key in open_passes if asked[key]},
    )
