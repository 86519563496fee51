"""Decides how many of the first steps were warm-up."""

from __future__ import annotations

import numpy as np

from whyidle.model.run import Floats, Mask

# Autotuning and the allocator can upset a step even after an ordinary one.
UNSETTLED_STEPS = 5
# More than this share of a run is how the job runs, not how it starts.
LONGEST_SHARE = 0.25
MOST_LATE_COMPILES = 4
# How far past its later high a phase must go, as a share of a typical step.
EXCESS_SHARE = 0.2


def count_warmup(phases_us: Floats, compiles: Mask) -> int:
    """`phases_us` has a row per step and a column per phase."""
    count = len(phases_us)
    if count < 3:
        return min(count, 1)
    longest = max(min(UNSETTLED_STEPS, count // 2), int(count * LONGEST_SHARE))
    # Measured against the worst that each phase does later, a recurring stall is not unusual.
    later_us = phases_us[count // 2 :]
    usual_us = np.quantile(later_us, 0.98, axis=0, method="higher")
    margin_us = EXCESS_SHARE * np.median(later_us.sum(axis=1))
    unusual = (phases_us[:longest] > usual_us + margin_us).any(axis=1)
    unusual[0] = True
    warmup = int(np.flatnonzero(unusual[:UNSETTLED_STEPS])[-1]) + 1
    if compiles[:longest].any() and not compiles[count // 2 :].any():
        warmup = max(warmup, int(np.flatnonzero(compiles[:longest])[-1]) + 1)
    settled = warmup
    while settled < longest and unusual[settled]:
        settled += 1
    # Slow steps that outlast all the rest are a stage of the job, not its warm-up.
    is_a_stage = phases_us[max(warmup, UNSETTLED_STEPS) : settled].sum() > phases_us[settled:].sum()
    return warmup if is_a_stage else settled


def compiles_late(compiles: Mask) -> Mask:
    """The few steady steps that compile once more, as for a short last batch. Many are a habit."""
    count = np.count_nonzero(compiles)
    return compiles & (count <= MOST_LATE_COMPILES and count <= len(compiles) * LONGEST_SHARE)
