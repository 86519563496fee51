"""Finds one rank's aligned steps in its step table."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from whyidle.analysis.arrays import distinct, is_any_of, sum_between
from whyidle.analysis.ranks.aligned_steps import AlignedSteps, DrawnSteps
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.alike_steps import same_for_alike_steps
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Collective, Process

LENGTH_CLASS_RATIO = 1.1  # A policy: steps of one class differ by less than this factor.
SHORTEST_CLASS = 70  # So that classes from 0.8 ms to 2 minutes fit in a byte.

_UNKNOWN = Collective("collective", None)


class _Cuts(NamedTuple):
    """Where a table's aligned steps end, and what they hold."""

    ends: Ints  # The mark after each step's last collective.
    calls: Ints  # The marks of the collectives between those.
    keys: list[int]  # Of each kind of call.
    without_times: AlignedSteps


def align_steps(table: StepTable, process: Process) -> AlignedSteps | None:
    """Return None unless the process is a rank, and at least two of its steps had a collective."""
    if not process.world_size:
        return None
    cuts = _cut(table)
    if cuts is None:
        return None
    phases_us = phases.phase_totals_us(table.phase, table.duration_us, cuts.ends)
    aligned = replace(
        cuts.without_times,
        phases_us=phases_us.astype(np.float32),
        ended_unix_s=process.clock_origin_unix_s + table.clock_us[cuts.ends[1:]] / 1e6,
        call_us=table.duration_us[cuts.calls].astype(np.float32),
        kinds=[process.collectives.get(key, _UNKNOWN) for key in cuts.keys],
    )
    if table.stand_ins:
        return _drawn(table, cuts.ends, aligned)
    return aligned


@same_for_alike_steps
def _cut(table: StepTable) -> _Cuts | None:
    timeline = table.timeline
    edges = table.steps.edges
    # Lost marks may have held whole steps, after which the ranks' counts no longer agree.
    lost = np.flatnonzero(timeline.about(marks.BREAK)[edges[0] :]) + edges[0]
    at = np.flatnonzero(table.phase == phases.COLLECTIVE)
    at = at[(at >= edges[0]) & (at < np.append(lost, edges[-1]).min())]
    step = table.row_of(at)
    last = np.flatnonzero(np.diff(step, append=-1))
    if len(last) < 2:
        return None
    ends = at[last] + 1
    end_step = table.step_of(at[last])
    at = at[last[0] + 1 :]

    in_training = timeline.has(marks.WEIGHTS) & ~table.validation
    inputs = np.flatnonzero(timeline.ends(marks.FORWARD, marks.COMPILED) & in_training)
    updates = np.flatnonzero(timeline.completes(marks.OPTIMIZER))
    keys = distinct(timeline.key[at])
    kind = keys.searchsorted(timeline.key[at])
    closes = timeline.ends(marks.COLLECTIVE)[at + 1]
    aligned = AlignedSteps(
        timed=_are_timed(table, end_step),
        steps=np.diff(end_step),
        phases_us=np.zeros(0, np.float32),
        input_elements=sum_between(ends, inputs, timeline.size[inputs]),
        updates=sum_between(ends, updates, np.ones(len(updates), dtype=int)),
        ended_unix_s=np.zeros(0),
        calls=np.diff(last),
        call_us=np.zeros(0, np.float32),
        call_kind=kind.astype(np.int32),
        call_kib=(timeline.size[at] + timeline.size[at + 1] * closes).astype(np.int32),
        kinds=[],
        kind_in_forward=np.bincount(kind, is_any_of(timeline.activity[at], *MODEL)) > 0,
        first=table.trimmed.collective_steps,
    )
    return _Cuts(ends, at, keys.tolist(), aligned)


def _drawn(table: StepTable, ends: Ints, aligned: AlignedSteps) -> DrawnSteps | None:
    timeline = table.timeline
    assert table.stand_ins and timeline.excerpt
    end_row = table.row_of(ends - 1)
    end_step = table.step_of(ends - 1)
    all_ends = np.flatnonzero(table.steps_with(ends - 1)[: end_step[-1] + 1])
    # A step next to a seam has a stand-in, and only the steps that are their own are compared.
    is_its_own = table.stand_ins.rows[end_step] == end_row
    has_no_seam = np.diff(np.searchsorted(timeline.excerpt.seams, ends)) == 0
    kept = is_its_own[1:] & is_its_own[:-1] & has_no_seam
    if not kept.any():
        return None
    steps = np.diff(all_ends)
    return DrawnSteps(
        **{
            **vars(aligned.only(kept)),
            "timed": _are_timed(table, all_ends),
            "steps": steps.astype(np.min_scalar_type(-steps.max() - 1)),
        },
        numbers=np.searchsorted(all_ends, end_step[1:][kept]) - 1,
        weights=table.stand_ins.draw_weights[end_row[1:][kept]],
        lengths=_length_classes(table, all_ends[1:]),
    )


def _length_classes(table: StepTable, steps: Ints) -> Ints:
    step_us = table.phases_us.sum(axis=1)[steps].clip(min=1)
    logs = np.log(step_us) / math.log(LENGTH_CLASS_RATIO)
    classes: Ints = (logs - SHORTEST_CLASS).clip(0, np.iinfo(np.int8).max).astype(np.int8)
    return classes


def _are_timed(table: StepTable, end_step: Ints) -> Mask:
    """Return whether all the steps from each of these to the next are timed."""
    untimed = np.append(0, np.cumsum(~table.timed))
    timed: Mask = untimed[end_step[1:] + 1] == untimed[end_step[:-1]]
    return timed
