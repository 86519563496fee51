"""Estimates the speed-up between two sets of runs, with a 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np

from whyidle.model.arrays import Floats, Ints, Mask

STRETCHES = 12  # A run's steps are averaged in this many stretches (the method of batch means).
MAX_CORRELATION = 0.8
MAX_LOG_MARGIN = 20
# Stalls are regular if there are this many, and their spacing varies by at most this share.
FEWEST_STALLS = 3
SPACING_SHARE = 0.05
_Z = NormalDist().inv_cdf(0.975)


class Timing(NamedTuple):
    """The speed of one run."""

    cost: float  # Time for a unit of work.
    stretches: Sequence[float]  # Mean step times, in any unit.


def stretch_means(step_ms: Floats) -> list[float]:
    """Return the mean step time in each stretch of a run.

    Long stretches are nearly independent, unlike single steps, and they include the rare pauses.
    A regular stall is no noise, so it is first spread over all the steps.
    """
    stretches = np.array_split(_spread_regular_stalls(step_ms), min(STRETCHES, len(step_ms)))
    return [float(stretch.mean()) for stretch in stretches]


def _spread_regular_stalls(step_ms: Floats) -> Floats:
    """Return the steps with the same mean, and with only what is uncertain of a regular stall.

    That is how its length varies, and the part of a period that the run holds too much or little.
    """
    usual_ms = float(np.median(step_ms))
    stalls = _regular_stalls(step_ms - usual_ms, usual_ms)
    if stalls is None:
        return step_ms
    stall_ms = float(step_ms[stalls].mean()) - usual_ms
    periods = len(step_ms) / float(np.diff(stalls).mean())
    uncertain_ms = abs(len(stalls) - periods) * stall_ms
    spread_ms = step_ms + (len(stalls) * stall_ms - uncertain_ms) / len(step_ms)
    spread_ms[stalls] -= stall_ms
    spread_ms[0] += uncertain_ms
    return spread_ms


def _regular_stalls(excess_ms: Floats, usual_ms: float) -> Ints | None:
    """Return the steps with the longest stalls, if those are evenly spaced throughout the run."""
    if len(excess_ms) < FEWEST_STALLS:
        return None
    least_ms = max(np.partition(excess_ms, -FEWEST_STALLS)[-FEWEST_STALLS], 2 * usual_ms) / 2
    stalls = np.flatnonzero(excess_ms > least_ms)
    if len(stalls) < FEWEST_STALLS:
        return None
    period = float(np.quantile(np.diff(stalls), 0.75, method="higher"))  # Others split some gaps.
    slack = SPACING_SHARE * period

    def has_stall_at(distance: float) -> Mask:
        steps = stalls + distance
        after = np.searchsorted(stalls, steps + slack, "right")
        return after > np.searchsorted(stalls, steps - slack, "left")

    stalls = stalls[has_stall_at(-period) | has_stall_at(period)]
    if len(stalls) < FEWEST_STALLS or np.abs(np.diff(stalls) - period).max() > slack:
        return None
    if max(stalls[0], len(excess_ms) - 1 - stalls[-1]) > period + slack:
        return None
    return stalls


def t_975(freedom: float) -> float:
    """Return the 97.5th percentile of Student's t for these degrees of freedom.

    It is exact for 1 and 2 degrees, and comes from Fisher's series from 3 on.
    """
    if freedom < 3:
        return float(np.interp(freedom, [1, 2, 3], [12.706, 4.303, 3.182]))
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _variance_within_a_run(stretches: Sequence[float]) -> tuple[float, float] | None:
    """Return the variance of the log of one run's mean, and its degrees of freedom."""
    if len(stretches) < 3 or not fmean(stretches) > 0:
        return None
    deviations = np.array(stretches) / fmean(stretches) - 1
    squares = float(deviations @ deviations)
    correlation = 0.0
    if squares:
        # Slow drift makes neighbouring stretches alike. With so few, the estimate is low by 1/n.
        correlation = float(deviations[1:] @ deviations[:-1]) / squares + 1 / len(deviations)
    correlation = min(max(correlation, 0), MAX_CORRELATION)
    inflation = (1 + correlation) / (1 - correlation)
    return inflation * squares / (len(deviations) - 1) / len(deviations), len(deviations) - 1


def speedup_of(before: list[Timing], after: list[Timing]) -> tuple[float, list[float] | None]:
    """Return the speed-up and its 95% interval, which is None if the runs are too short.

    The noise is measured between runs if a side has several, and otherwise within each run.
    """
    logs = [[math.log(run.cost) for run in side] for side in (before, after)]
    gain = fmean(logs[0]) - fmean(logs[1])
    freedom: float = len(before) + len(after) - 2
    if freedom:
        # Pooled, since a handful of runs cannot tell the two sides' noise apart.
        pooled = sum(variance(side) * (len(side) - 1) for side in logs if len(side) > 1) / freedom
        gain_variance = pooled * (1 / len(before) + 1 / len(after))
    else:
        first, second = (_variance_within_a_run(side[0].stretches) for side in (before, after))
        if first is None or second is None:
            return math.exp(gain), None
        gain_variance = first[0] + second[0]
        freedom = min(first[1], second[1])
    margin = min(t_975(freedom) * math.sqrt(gain_variance), MAX_LOG_MARGIN)
    return math.exp(gain), [math.exp(gain - margin), math.exp(gain + margin)]
