"""Picks the old marks that a live view can trim, and keeps the totals that it still needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from whyidle.analysis.ranks.last_position import SLOW_FIRST_STEPS
from whyidle.analysis.steps.cut_steps import BY_HAND
from whyidle.analysis.steps.device_clock import device_so_far
from whyidle.analysis.steps.phases import COLLECTIVE
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline, Trimmed

FEWEST_STEPS = 20  # Kept however long they take.
SHORTEST_SPAN_S = 15  # Kept however many marks that is: ranks reach the disk at different times.


def plan_trims(
    process: Process, span_s: float, most_marks: int
) -> Iterator[tuple[Timeline, int, Trimmed]]:
    """Yield each timeline to trim, how many of its first marks go, and its totals after that."""
    timelines = process.timelines
    newest_us = max((timeline.host_us[-1] for timeline in timelines), default=0)
    keep_from_us = newest_us - span_s * 1e6
    if all(_fits(timeline, keep_from_us, most_marks) for timeline in timelines):
        return
    table = step_table_of(process)
    if table:
        oldest_needed_edge = table.steps.edges[-FEWEST_STEPS - 1 :][0]
        keep_from_us = min(keep_from_us, table.timeline.host_us[oldest_needed_edge])
    for timeline in timelines:
        mark_count = _count_marks_to_trim(timeline, keep_from_us, newest_us, most_marks)
        if table and timeline is table.timeline:
            mark_count, trimmed = _trim_whole_steps(table, mark_count)
        else:
            trimmed = _totals_after_trimming(timeline, mark_count)
        if mark_count:
            yield timeline, mark_count, trimmed


def plan_trims_to_step(
    table: StepTable, process: Process, first_step: int
) -> Iterator[tuple[Timeline, int, Trimmed]]:
    """As `plan_trims`, to keep the table's steps from `first_step` on, however few they are."""
    edge = int(table.steps.edges[first_step])
    for timeline in process.timelines:
        if timeline is table.timeline:
            yield timeline, *_trim_whole_steps(table, edge)
        else:
            too_old = int(np.searchsorted(timeline.host_us, table.timeline.host_us[edge]))
            mark_count = min(too_old, len(timeline) - 1)
            yield timeline, mark_count, _totals_after_trimming(timeline, mark_count)


def _fits(timeline: Timeline, keep_from_us: float, most_marks: int) -> bool:
    return bool(timeline.host_us[0] >= keep_from_us) and len(timeline) <= most_marks


def _count_marks_to_trim(
    timeline: Timeline, keep_from_us: float, newest_us: float, most_marks: int
) -> int:
    too_old = int(np.searchsorted(timeline.host_us, keep_from_us))
    old_enough = int(np.searchsorted(timeline.host_us, newest_us - SHORTEST_SPAN_S * 1e6))
    too_many = min(len(timeline) - most_marks, old_enough)
    return min(max(too_old, too_many), len(timeline) - 1)  # The last mark always stays.


def _trim_whole_steps(table: StepTable, mark_count: int) -> tuple[int, Trimmed]:
    """Return the mark count rounded up to the end of a step, and the totals after that trim."""
    timeline = table.timeline
    edges = table.steps.edges
    step_count = min(int(np.searchsorted(edges, mark_count)), len(table.steps))
    if step_count == len(table.steps) and mark_count <= edges[-1]:
        step_count -= 1  # The last step's end would stay, and be counted again.
    if 0 < step_count < len(table.steps):
        mark_count = int(edges[step_count])
        if table.steps.found_by == BY_HAND and table.steps.last_is_whole:
            mark_count += 1  # A call of whyidle.step() that ends a step must go with that step.

    collectives = np.flatnonzero(table.phase[edges[0] : edges[step_count]] == COLLECTIVE) + edges[0]
    # Pauses in a run's very first steps are start-up, and say nothing about what is usual.
    first_settled_mark = 0
    if not table.trimmed.steps:
        first_settled_mark = edges[: SLOW_FIRST_STEPS + 2][-1]
    pauses_us = np.diff(timeline.host_us[first_settled_mark : mark_count + 1])

    totals = _totals_after_trimming(timeline, mark_count)
    if totals.trains and not table.trains:  # The window holds only a long validation.
        return mark_count, totals
    warmup_steps = table.trimmed.warmup_steps
    if step_count and not warmup_steps:
        warmup_steps = table.warmup_count
    return mark_count, replace(
        totals,
        steps=table.trimmed.steps + step_count,
        trains=table.trains,
        warmup_steps=warmup_steps,
        collective_steps=table.trimmed.collective_steps
        + len(np.unique(table.step_of(collectives))),
        longest_pause_us=max(totals.longest_pause_us, int(pauses_us.max(initial=0))),
    )


def _totals_after_trimming(timeline: Timeline, mark_count: int) -> Trimmed:
    """Return the timeline's totals, with the collectives and fetches of its first marks added."""
    before = timeline.trimmed
    is_fetch = timeline.begins(marks.INPUT)
    fetches_a_batch = is_fetch & ~timeline.has(marks.OPENING)
    fetches = Counter(before.fetches)
    fetches.update(timeline.key[:mark_count][fetches_a_batch[:mark_count]].tolist())
    # A pass over a loader needs its count only while some of its fetches are kept.
    open_passes = np.unique(timeline.key[mark_count:][is_fetch[mark_count:]]).tolist()
    collectives = Counter(before.collectives)
    begins_one = timeline.begins(marks.COLLECTIVE)[:mark_count]
    collectives.update(timeline.key[:mark_count][begins_one].tolist())
    return replace(
        before,
        collectives=dict(collectives),
        device=device_so_far(timeline),
        fetches={key: fetches[key] for key in open_passes if fetches[key]},
    )
