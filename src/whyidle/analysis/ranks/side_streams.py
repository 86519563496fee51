"""Recognises a rank whose waits for the others fall where no event times them."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.steps.alike_steps import same_for_alike_steps
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Process

# A call that only launches takes tens of microseconds. One that the stream waits for takes the
# exchange's time, and however much later than this rank the last one comes.
MIN_WAIT_US = 200
# Of two ranks, one comes first in at least half of the steps. This leaves room for chance.
MAX_WAITING_STEPS_SHARE = 0.25

# These are timed where the model's stream waits, so a short one is simply well overlapped.
_KNOWN_WAITS = (*marks.GRADIENT_REDUCTIONS, marks.FSDP_GATHER, marks.ZERO_GATHER)


@same_for_alike_steps
def _timed_collectives(table: StepTable) -> tuple[Ints, Mask]:
    """Return the marks that begin them, and which of those the model made."""
    timeline = table.timeline
    at = np.flatnonzero(timeline.begins(marks.COLLECTIVE) & table.in_steady & ~table.validation)
    return at, np.isin(timeline.activity[at], (*MODEL, marks.BACKWARD))


def never_waits_in_the_model(table: StepTable, process: Process) -> bool:
    """Return whether the model starts collectives in most steps that never hold up its device.

    The last rank to arrive is like that in any job. If all are, the waits are on a side stream.
    """
    timeline = table.timeline
    if table.device is None or not process.world_size or not table.timed_count:
        return False
    at, in_the_model = _timed_collectives(table)
    its_keys = timeline.key[at]

    def is_among(*operations: str) -> Mask:
        found = np.zeros(len(at), dtype=bool)
        for key, call in process.collectives.items():
            if call.operation in operations:
                found |= its_keys == key
        return found

    if is_among(*_KNOWN_WAITS).any() or (is_among(marks.WAIT_FOR_WORK) & ~in_the_model).any():
        return False
    at = at[in_the_model]
    calling_steps = np.count_nonzero(table.steps_with(at))
    waiting_steps = np.count_nonzero(table.steps_with(at[table.duration_us[at] >= MIN_WAIT_US]))
    if calling_steps < table.timed_count / 2:
        return False
    return bool(waiting_steps < MAX_WAITING_STEPS_SHARE * calling_steps)
