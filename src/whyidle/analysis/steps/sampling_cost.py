"""Finds the steps that looking inside the model slowed so much that they must not be timed."""

from __future__ import annotations

import numpy as np

from whyidle.model.arrays import Floats, Ints, Mask

MIN_TIMED_STEPS = 3
# A sample's own work may be this share of a step, beyond which the step would stand out,
MAX_SHARE_OF_A_STEP = 0.1
# and this share of all the timed steps, beyond which it would move their mean.
MAX_SHARE_OF_THE_RUN = 0.002
# A step with a pause of its own, such as a checkpoint, is worth more than it spoils. The pause is
# this many times the sample's work, and at least this share of a usual step.
MIN_PAUSE_RATIO = 3
MIN_PAUSE_SHARE = 0.5


def slowed_by_sampling(
    edges_us: Ints, timed: Mask, sampled_us: list[tuple[int, int, int]], outside_us: Floats
) -> Mask:
    """Return the steps to leave out, the most slowed first, for as long as enough are left.

    `outside_us` is each step's time outside the model.
    """
    slowed = np.zeros_like(timed)
    if not sampled_us or not timed.any():
        return slowed
    step_us = np.diff(edges_us)[timed]
    limit_us = min(MAX_SHARE_OF_A_STEP * np.median(step_us), MAX_SHARE_OF_THE_RUN * step_us.sum())
    pause_us = outside_us - np.median(outside_us[timed])
    is_long = pause_us > MIN_PAUSE_SHARE * np.median(step_us)
    for began_us, ended_us, own_us in sorted(sampled_us, key=lambda sample: -sample[2]):
        if own_us <= limit_us:
            break
        has_a_pause = is_long & (pause_us > MIN_PAUSE_RATIO * own_us)
        with_it = slowed | (edges_us[:-1] < ended_us) & (edges_us[1:] > began_us) & ~has_a_pause
        if np.count_nonzero(timed & ~with_it) >= MIN_TIMED_STEPS:
            slowed = with_it
    return slowed
