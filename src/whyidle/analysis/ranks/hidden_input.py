"""Gives back to each rank the loading that it does while its device waits for other ranks.

Under NCCL a host goes on while its stream waits. Of ranks whose loaders are equally slow, the one
that has fallen behind would look like a straggler, though the others could go no faster.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whyidle.analysis.ranks.comparison import RankComparison
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Floats


def with_hidden_input(comparison: RankComparison, overlapped_ms: Floats) -> RankComparison:
    """Return the comparison with such waiting counted as input.

    `overlapped_ms` has each rank's loading in a step that went on while its device was busy.
    """
    means_ms = comparison.means_ms
    inside_ms = means_ms[:, phases.COLLECTIVE]
    # Its own kernels and the communication would hide this much anyway.
    covered_ms = means_ms.sum(axis=1) - means_ms[:, phases.INPUT] - comparison.waiting_ms
    hidden_ms = np.clip(overlapped_ms - covered_ms, 0, comparison.waiting_ms)
    if not hidden_ms.any():
        return comparison
    share = np.divide(hidden_ms, inside_ms, out=np.zeros(len(inside_ms)), where=inside_ms > 0)
    phases_ms = comparison.phases_ms.copy()
    moved_ms = phases_ms[:, :, phases.COLLECTIVE] * share[:, None]
    phases_ms[:, :, phases.COLLECTIVE] -= moved_ms
    phases_ms[:, :, phases.INPUT] += moved_ms
    all_steps = comparison.all_steps
    if all_steps:
        means_ms = means_ms.copy()
        means_ms[:, phases.COLLECTIVE] -= hidden_ms
        means_ms[:, phases.INPUT] += hidden_ms
        own_ms = all_steps.own_ms.copy()
        ms_per_us = len(all_steps.rows) / comparison.step_count / 1000
        for row in np.flatnonzero(share):
            own_ms[row] += all_steps.ranks[row].inside_us()[all_steps.rows] * share[row] * ms_per_us
        all_steps = replace(all_steps, own_ms=own_ms, means_ms=means_ms)
    return replace(comparison, phases_ms=phases_ms, all_steps=all_steps)
