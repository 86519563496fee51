"""Finds a pipeline's marks on one timeline: its schedule's passes, and its sends and receives."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from whyidle.analysis.arrays import any_between
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Collective, Process
from whyidle.model.timeline import Timeline


def pass_ends(timeline: Timeline) -> Mask:
    """Return the marks at which a library's schedule has run all its micro-batches."""
    ends: Mask = timeline.about(marks.INSTANT) & (timeline.key == marks.PIPELINE_PASS)
    return ends


def passes_and_which_train(timeline: Timeline) -> tuple[Ints, Mask]:
    """Return each pass's end, and whether it ran backward."""
    at = np.flatnonzero(pass_ends(timeline))
    if not len(at):
        return at, np.zeros(0, dtype=bool)
    return at, any_between(timeline.about(marks.BACKWARD), np.append(-1, at[:-1]), at)


def collectives(timeline: Timeline, process: Process, test: Callable[[Collective], bool]) -> Mask:
    """Return the marks that begin the collectives which pass the test."""
    found = timeline.begins(marks.COLLECTIVE)
    keys = [key for key, collective in process.collectives.items() if test(collective)]
    found[found] = np.isin(timeline.key[found], keys)
    return found


def is_a_transfer(collective: Collective) -> bool:
    return collective.is_point_to_point


def has_transfers(process: Process) -> bool:
    return any(map(is_a_transfer, process.collectives.values()))
