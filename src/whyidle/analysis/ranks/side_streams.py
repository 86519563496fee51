"""Recognises a rank whose waits for the others fall where no event times them."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.arrays import is_any_of
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.process import Process

# A call that only launches takes tens of microseconds. One that the stream waits for takes the
# exchange's time, and however much later than this rank the last one comes.
MIN_WAIT_US = 200
# Of two ranks, one comes first in at least half of the steps. This leaves room for chance.
MAX_WAITING_STEPS_SHARE = 0.25

# These are timed where the model's stream waits, so a short one is simply well overlapped.
_KNOWN_WAITS = (*marks.GRADIENT_REDUCTIONS, marks.FSDP_GATHER, marks.ZERO_GATHER)


def never_waits_in_the_model(table: StepTable, process: Process) -> bool:
    """Return whether the model starts collectives in most steps that never hold up its device.

    The last rank to arrive is like that in any job. If all are, the waits are on a side stream.
    """
    timeline = table.timeline
    if table.device is None or not process.world_size or not table.timed_count:
        return False
    at = np.flatnonzero(timeline.begins(marks.COLLECTIVE) & table.in_steady & ~table.validation)
    in_the_model = is_any_of(timeline.activity[at], *MODEL, marks.BACKWARD)
    its_keys = timeline.key[at]

    def is_among(*operations: str) -> Mask:
        keys = (key for key, call in process.collectives.items() if call.operation in operations)
        return is_any_of(its_keys, *keys)

    if is_among(*_KNOWN_WAITS).any() or (is_among(marks.WAIT_FOR_WORK) & ~in_the_model).any():
        return False
    at = at[in_the_model]
    calling_steps = np.count_nonzero(table.steps_with(at))
    waiting_steps = np.count_nonzero(table.steps_with(at[table.duration_us[at] >= MIN_WAIT_US]))
    if calling_steps < table.timed_count / 2:
        return False
    return bool(waiting_steps < MAX_WAITING_STEPS_SHARE * calling_steps)
