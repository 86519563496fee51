"""Shares out among the steps the input of a job that makes its batches without a DataLoader."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.stacks.host_work import MIN_PHASE_SAMPLES, HostWork
from whyidle.analysis.stacks.hotspots import where_of
from whyidle.analysis.steps.steps_with_stacks import SampledSteps
from whyidle.model.arrays import Floats
from whyidle.model.summary import PHASES


def input_shares(sampled: SampledSteps, work: HostWork) -> Floats:
    """Return the share of each step's phases that is this work, as `count_as_input` has it.

    A phase with enough samples goes by its own, so that a checkpoint does not pass for input.
    The others get one share, which makes the mean over the steady state the summary's.
    """
    table = sampled.table
    samples = sampled.samples
    shares = np.zeros_like(table.phases_us)
    is_the_work = samples.where(lambda stack: where_of(stack) in work.lines) & ~samples.validating
    for name, time_ms in work.phases_ms.items():
        phase = PHASES.index(name)
        inside = samples.phase == phase
        steps = samples.step[inside]
        counts = np.bincount(steps, minlength=len(shares))
        sampled_us = np.bincount(steps, samples.own_us[inside], len(shares))
        work_us = np.bincount(steps, (samples.own_us * is_the_work)[inside], len(shares))
        share = work_us / np.maximum(sampled_us, 1)
        timed_us = table.phases_us[:, phase] * table.timed
        total_us = 1000 * time_ms * table.timed_count
        has_few = counts < MIN_PHASE_SAMPLES
        left_us = total_us - (share * timed_us)[~has_few].sum()
        share[has_few] = np.clip(left_us / max(timed_us[has_few].sum(), 1), 0, 1)
        share = np.minimum(share * total_us / max((share * timed_us).sum(), 1), 1)
        # Warm-up has no samples. It gets no more than a usual step, since it may be compiling.
        usual_us = np.median((share * timed_us)[table.timed])
        untimed_us = np.maximum(table.phases_us[~table.timed, phase], 1)
        share[~table.timed] = np.minimum(usual_us / untimed_us, 1)
        shares[:, phase] = share
    return shares
