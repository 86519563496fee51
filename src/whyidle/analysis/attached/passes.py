"""Cuts a thread's samples at each pass through the model, and finds validation and rare pauses.

Samples miss short passes, so one pass here may be several of the job's. Only shares of time
are taken from them. step_rate.py says when they can be counted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.thread_time import ThreadTime, entries
from whyidle.analysis.stacks.hotspots import owner_of
from whyidle.model.arrays import Ints, Mask

MIN_PASSES = 3
# Policy: a line makes a call if it is seen to this often, for this share of the top line's time.
MIN_SITE_ROWS = 3
MIN_SITE_SHARE = 0.05
# Policies. A pause takes this share of all the time, and this many usual passes.
MIN_PAUSE_SHARE = 0.05
MIN_PAUSE_PASSES = 3
# It is a one-off unless its work takes this share as long in some other pass.
RECURRING_SHARE = 0.25
# Forward is validation if its line is seen in at most this share of the passes,
RARE_SHARE = 0.75
# and then lasts this many backward passes, or samples if those are longer;
OTHER_LINE_PASSES = 3
# or, on the very line that trains, if it lasts this many usual ones and this long.
SAME_LINE_PASSES = 20
SAME_LINE_US = 500_000


@dataclass(frozen=True)
class Passes:
    """A thread's passes. The masks have a row for each of its rows."""

    trains: bool
    starts: Ints  # Rows. What precedes the first is pass 0.
    number: Ints  # Each row's pass.
    validation: Mask
    one_off: Mask  # In a pause that was seen once, so that its share of a long run is unknown.

    @property
    def are_enough(self) -> bool:
        return int(np.count_nonzero(~self.one_off[self.starts])) >= MIN_PASSES


def at_usual_sites(thread: ThreadTime, rows: Mask) -> Mask:
    """Return the rows less those whose call is hardly ever made from that line.

    A stack is read while it changes, so now and then a call is seen below the line after it.
    """
    site = thread.number(activities.site_of)
    counts = np.bincount(site, rows)
    time_us = np.bincount(site, thread.length_us * rows)
    is_usual = counts >= min(MIN_SITE_ROWS, counts.max())
    is_usual &= time_us >= MIN_SITE_SHARE * time_us.max()
    usual: Mask = rows & is_usual[site]
    return usual


def find_passes(thread: ThreadTime, forward: Mask, period_us: float, has_ended: bool) -> Passes:
    backward = thread.is_in(Activity.BACKWARD)
    trains = bool(backward.any())
    if trains:
        starts = entries(backward, forward | thread.is_in(Activity.INPUT, Activity.UPDATE))
    else:
        starts = entries(forward, ~forward)
    number = np.searchsorted(starts, np.arange(len(forward)), "right")
    validation = np.zeros_like(forward)
    if trains:
        validation = _validation(thread, forward, number, period_us)
    one_off = _one_offs(thread, number, validation)
    if has_ended and len(starts):  # What follows the last pass is the job's end.
        one_off |= number == len(starts)
    return Passes(trains, starts, number, validation, one_off)


def _validation(thread: ThreadTime, forward: Mask, number: Ints, period_us: float) -> Mask:
    """Return the rows from the first to the last call of the model that no backward follows."""
    calls = forward & thread.where(activities.is_named_validation)
    if not (forward & ~calls).any():  # The function that trains has such a name too.
        calls[:] = False
    calls |= forward & _at_a_validating_site(thread, forward, number, period_us)
    forward_us = np.bincount(number, thread.length_us * (forward & ~calls))
    usual_us = max(float(np.median(forward_us)), period_us)
    calls |= forward & (forward_us >= max(SAME_LINE_PASSES * usual_us, SAME_LINE_US))[number]
    collecting = np.bincount(number, thread.where(activities.collects_experience)) > 0
    calls &= ~collecting[number] | thread.where(activities.is_named_validation)

    validation = np.zeros_like(forward)
    rows = np.flatnonzero(calls)
    for of_a_pass in np.split(rows, np.flatnonzero(np.diff(number[rows])) + 1):
        if len(of_a_pass):
            validation[of_a_pass[0] : of_a_pass[-1] + 1] = True
    return validation


def _at_a_validating_site(
    thread: ThreadTime, forward: Mask, number: Ints, period_us: float
) -> Mask:
    """Return the rows of lines that run the model for long, and before only some backward passes.

    A line that ran as long in every step, as a teacher's does, would be seen before all of them.
    """
    site = thread.number(activities.site_of)
    seen_in = np.unique(np.column_stack([site, number])[forward], axis=0)
    pass_counts = np.bincount(seen_in[:, 0], minlength=site.max() + 1)
    each_us = np.bincount(site, thread.length_us * forward) / pass_counts.clip(1)
    backward_us = np.bincount(number, thread.length_us * thread.is_in(Activity.BACKWARD))
    usual_us = max(float(np.median(backward_us)), period_us)
    validates = pass_counts <= RARE_SHARE * number.max()
    validates &= each_us >= OTHER_LINE_PASSES * usual_us
    rows: Mask = validates[site]
    return rows


def _one_offs(thread: ThreadTime, number: Ints, validation: Mask) -> Mask:
    pass_us = np.bincount(number, thread.length_us)
    starting_us = np.bincount(number, thread.length_us * thread.is_in(Activity.STARTING))
    is_one_off = starting_us > pass_us / 2
    is_long = pass_us >= MIN_PAUSE_SHARE * pass_us.sum()
    is_long &= pass_us >= MIN_PAUSE_PASSES * np.median(pass_us)
    work = thread.number(lambda stack: (activities.activity_of(stack), owner_of(stack))) + 1
    work[validation] = 0
    for pause in np.flatnonzero(is_long):
        inside = number == pause
        main_work = np.bincount(work[inside], thread.length_us[inside]).argmax()
        work_us = np.bincount(number, thread.length_us * (work == main_work))
        elsewhere_us = np.delete(work_us, pause).max(initial=0)
        is_one_off[pause] |= elsewhere_us < RECURRING_SHARE * work_us[pause]
    one_off: Mask = is_one_off[number]
    return one_off
