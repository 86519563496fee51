"""Finds the steps that are no part of the steady state: warm-up, and a few late compiles."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.arrays import higher_quantile, quantiles, thinned
from whyidle.analysis.steps.work_per_step import MIN_WORK_GROWTH, MODEL_EXPONENT
from whyidle.model.arrays import Floats, Mask

# Among this many first steps, autotuning and the allocator can slow one even after a normal one.
EARLY_STEPS = 5
# More than this share of a run is how the job runs, not how it starts.
MAX_WARMUP_SHARE = 0.25
MAX_LATE_COMPILES = 4
# An early step is unusual if one of its phases passes this quantile of the later steps,
USUAL_QUANTILE = 0.98
# by this share of a typical step.
EXCESS_SHARE = 0.2
# Policy: an early step with a large input may take this factor more than its size predicts.
SIZE_MARGIN = 1.4


def count_warmup(phases_us: Floats, compiles: Mask, elements: Floats) -> int:
    """Return how many steps are warm-up. `phases_us` has a row per step, a column per phase."""
    count = len(phases_us)
    if count < 3:
        return min(count, 1)
    longest = max(min(EARLY_STEPS, count // 2), int(count * MAX_WARMUP_SHARE))
    # Measured against the worst that each phase does later, a recurring pause is not unusual.
    later_us = thinned(phases_us[count // 2 :])
    usual_us = higher_quantile(later_us, USUAL_QUANTILE)
    margin_us = EXCESS_SHARE * quantiles(later_us.sum(axis=1), 0.5)[0]
    unusual = np.asarray((phases_us[:longest] > usual_us + margin_us).any(axis=1))
    unusual[0] = True
    unusual &= ~_slow_for_their_size(phases_us, elements, longest)
    warmup = int(np.flatnonzero(unusual[:EARLY_STEPS]).max(initial=-1)) + 1
    if compiles[:longest].any() and not compiles[count // 2 :].any():
        warmup = max(warmup, int(np.flatnonzero(compiles[:longest])[-1]) + 1)
    settled = warmup
    while settled < longest and unusual[settled]:
        settled += 1
    # Slow steps that outlast all the rest are a stage of the job, not its warm-up.
    is_a_stage = phases_us[max(warmup, EARLY_STEPS) : settled].sum() > phases_us[settled:].sum()
    if is_a_stage:
        return warmup
    return settled


def _slow_for_their_size(phases_us: Floats, elements: Floats, early_count: int) -> Mask:
    """Return which early steps have larger inputs than later ones, and the time to match."""
    usual = higher_quantile(thinned(elements[len(elements) // 2 :]), USUAL_QUANTILE)
    explained: Mask = elements[:early_count] > MIN_WORK_GROWTH * usual
    if not explained.any():
        return explained
    step_us = phases_us.sum(axis=1)
    if not (elements.all() and step_us.all()):
        return np.zeros_like(explained)
    exponent = 1.0
    if np.ptp(elements[1:]):
        # Weighted, since the fixed costs of a step flatten the curve among the small ones.
        slope = np.polyfit(np.log(elements[1:]), np.log(step_us[1:]), 1, w=step_us[1:])[0]
        exponent = float(np.clip(slope, 0, MODEL_EXPONENT))
    # The very first steps may be both large and cold, so each is held against those after it.
    for step in np.flatnonzero(explained[:EARLY_STEPS]):
        following = slice(step + 1, step + 1 + EARLY_STEPS)
        predicted_us = step_us[following] * (elements[step] / elements[following]) ** exponent
        explained[step] = step_us[step] <= SIZE_MARGIN * np.median(predicted_us)
    return explained


def late_compiles(compiles: Mask) -> Mask:
    """Return the few steady steps that compile once more, as for a short last batch.

    If many do, compiling is part of the steady state, and none is returned.
    """
    count = np.count_nonzero(compiles)
    if count > MAX_LATE_COMPILES or count > len(compiles) * MAX_WARMUP_SHARE:
        return np.zeros_like(compiles)
    return compiles
