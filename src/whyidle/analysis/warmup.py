"""Decides how many of the first steps were warm-up."""

from __future__ import annotations

import numpy as np

from whyidle.model.run import Floats, Mask

# Autotuning and the allocator can upset a step even after an ordinary one.
UNSETTLED_STEPS = 5
# More than this share of a run is how the job runs, not how it starts.
LONGEST_SHARE = 0.25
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
    while warmup < longest and unusual[warmup]:
        warmup += 1
    return warmup
