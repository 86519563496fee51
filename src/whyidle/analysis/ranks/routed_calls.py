"""One rank's all-to-alls with explicit splits, and the work that follows each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints
from whyidle.model.process import Collective, Process


@dataclass(frozen=True)
class RoutedCalls:
    """A row for each call in the timed steps, from a run or a trace."""

    step: Ints  # The same number on every rank.
    kind: Ints  # An index into `kinds`.
    received_rows: Ints
    sent_rows: Ints
    work_us: Floats  # Outside collectives, up to the next such call.
    kinds: list[Collective]


def find_routed_calls(table: StepTable, process: Process) -> RoutedCalls | None:
    if not process.world_size:
        return None
    timeline = table.timeline
    # The two counts come just before the call's own mark.
    counted = timeline.about(marks.INSTANT) & (timeline.key == marks.ROWS_RECEIVED)
    at = np.flatnonzero(counted[:-2] & timeline.begins(marks.COLLECTIVE)[2:]) + 2
    if not table.in_steady[at].any():
        return None
    own_so_far_us = np.cumsum(table.duration_us * (table.phase != phases.COLLECTIVE))[at]
    work_us = np.diff(own_so_far_us, append=own_so_far_us[-1])
    is_timed = table.in_steady[at] & ~table.validation[at]
    if table.stand_ins:  # Ranks are compared in an even draw of the steps, which they share.
        is_timed &= table.stand_ins.are_evenly_drawn[table.row_of(at)]
    at = at[is_timed]
    keys, kind = np.unique(timeline.key[at], return_inverse=True)
    return RoutedCalls(
        step=table.numbers_of(table.step_of(at)),
        kind=kind,
        received_rows=timeline.size[at - 2],
        sent_rows=timeline.size[at - 1],
        work_us=work_us[is_timed],
        kinds=[process.collectives.get(key, Collective("all_to_all", None)) for key in keys],
    )
