"""Finds the steps in a thread's samples, where those are dense enough to miss hardly any."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.passes import MIN_PAUSE_SHARE, Passes, at_usual_sites
from whyidle.analysis.attached.thread_time import ThreadTime, entries
from whyidle.analysis.stacks import classify
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Attachment

# py-spy samples at random times, so it misses a stretch of this many periods once in 55.
MIN_PERIODS = 4
MIN_STEPS = 3
# Policies. Updates are counted themselves if this share of the steps hold as many passes.
EQUAL_STEPS_SHARE = 0.95
# An update that is seen only now and then must be seen this often to tell the passes in a step,
MIN_SIGHTINGS = 8
# and this share of the sightings must lie whole steps apart.
WHOLE_STEPS_SHARE = 0.85
# Policies. A step holds a pause if it lasts this many usual ones, and this share of all the time
# more than they do. Shorter pauses hardly move the mean.
PAUSE_STEPS = 2
PAUSE_SHARE = 0.02


@dataclass(frozen=True)
class SampledStepTimes:
    """The steps that were counted."""

    count: int
    step_ms: Floats  # Of those that are timed.
    number: Ints  # Each row's step.
    found_by: str


def find_steps(
    thread: ThreadTime, passes: Passes, forward: Mask, attachment: Attachment
) -> SampledStepTimes | None:
    """Return None unless the samples support a count."""
    if passes.trains:
        found_by = "optimizer"
        starts = _training_steps(thread, passes, forward, attachment)
    else:
        found_by = "batches"
        starts = _batches(thread, forward, attachment.period_us)
    if starts is None or len(starts) <= MIN_STEPS:
        return None
    edges_us = [thread.start_us[0], *thread.start_us[starts], thread.end_us[-1]]
    if attachment.has_ended:  # What follows the last step is the job's end, and no pause.
        edges_us[-1] = edges_us[-2]
    step_ms = _representative(np.diff(edges_us) / 1000)
    if step_ms is None:
        return None
    number = np.searchsorted(starts, np.arange(len(forward)), "right")
    return SampledStepTimes(len(starts) - 1, step_ms, number, found_by)


def _representative(seen_ms: Floats) -> Floats | None:
    """Return steps whose mean is a long run's. The first and last given were seen only in part.

    Pauses count in that mean, so it takes whole stretches from one pause to the next.
    """
    usual_ms = np.median(seen_ms[1:-1])
    excess_shares = (seen_ms - usual_ms) / seen_ms.sum() * (seen_ms >= PAUSE_STEPS * usual_ms)
    pauses = np.flatnonzero(excess_shares[:-1] >= PAUSE_SHARE)
    if len(pauses) > 1:
        at_an_end = max(pauses[0], len(seen_ms) - 1 - pauses[-1])
        if at_an_end <= np.diff(pauses).max():
            return seen_ms[pauses[0] + 1 : pauses[-1] + 1]
    if excess_shares.max() >= MIN_PAUSE_SHARE:  # How often it recurs was not seen.
        return None
    return seen_ms[1:-1]


def _counted(thread: ThreadTime, one: Mask, other: Mask, period_us: float) -> Ints | None:
    """Return each entry into `one`, if both it and `other` last long enough not to be missed."""
    starts = entries(one, other)
    if len(starts) < 2:
        return None
    for rows in (one, other):
        each_us = np.add.reduceat(thread.length_us * rows, starts)[:-1]
        lower_us, median_us = np.quantile(each_us, (0.25, 0.5))
        if min(median_us, 2 * lower_us) < MIN_PERIODS * period_us:
            return None
    return starts


def _training_steps(
    thread: ThreadTime, passes: Passes, forward: Mask, attachment: Attachment
) -> Ints | None:
    """A step holds one update of the busiest optimizer, and any number of backward passes."""
    period_us = attachment.period_us
    updates = thread.is_in(Activity.UPDATE)
    backward = thread.is_in(Activity.BACKWARD)
    others = forward | thread.is_in(Activity.INPUT, Activity.UPDATE)
    passes_seen = _counted(thread, backward, others, period_us)
    if _each_pass_updates(thread, backward, attachment):
        if passes_seen is None:  # Forward is short, but the loop's other work parts the passes too.
            return _counted(thread, backward, others | thread.is_in(Activity.OTHER), period_us)
        return passes_seen
    if not updates.any():
        return None
    site = thread.number(activities.site_of)
    seen_in = np.unique(np.column_stack([site, passes.number])[updates], axis=0)
    updates &= site == np.bincount(seen_in[:, 0]).argmax()
    gaps: Ints = np.diff(np.unique(passes.number[updates])).astype(int)
    starts = _counted(thread, updates, backward, period_us)
    # A sampler that lacks a core misses even long updates, and the passes between them then vary.
    if starts is not None and np.mean(gaps == np.median(gaps)) >= EQUAL_STEPS_SHARE:
        return starts
    if passes_seen is None or len(gaps) < MIN_SIGHTINGS:
        return None
    sizes = range(int(np.median(gaps)), 0, -1)
    passes_per_step = next(size for size in sizes if np.mean(gaps % size == 0) >= WHOLE_STEPS_SHARE)
    if passes_per_step == 1 and not (gaps == 1).any():  # Missed passes hide the true size.
        return None
    return passes_seen[::passes_per_step]


def _each_pass_updates(thread: ThreadTime, backward: Mask, attachment: Attachment) -> bool:
    """Return whether the source says so. A quick update is too seldom sampled to tell."""
    stacks = [stack for stack, _ in thread.weights(at_usual_sites(thread, backward))]
    if len(set(map(activities.site_of, stacks))) > 1:
        return False
    # A library in between, such as Accelerate, may skip updates.
    caller = activities.above_the_call(stacks[0])[-1:]
    return any(frame.where in attachment.updating_lines for frame in caller)


def _batches(thread: ThreadTime, forward: Mask, period_us: float) -> Ints | None:
    """Without backward, a step is a batch, or else a call of the only model."""
    loading = thread.is_in(Activity.INPUT)
    if loading.any():
        return _counted(thread, forward, loading, period_us)
    sites = np.unique(thread.number(activities.site_of)[at_usual_sites(thread, forward)])
    if len(sites) > 1 or thread.where(classify.generates).any():
        return None
    return _counted(thread, forward, ~forward, period_us)
