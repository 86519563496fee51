"""How sure a ratio of two sets of timings is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np

from whyidle.model.run import Floats

STRETCHES = 12
MOST_CORRELATION = 0.8
_Z = NormalDist().inv_cdf(0.975)


class Timing(NamedTuple):
    """One run."""

    cost: float  # Time for a unit of work.
    stretches: Sequence[float]  # Mean step times, in any unit.


def stretch_means(step_ms: Floats) -> list[float]:
    """Long stretches are nearly independent where single steps are not, and hold the stalls."""
    return [float(its.mean()) for its in np.array_split(step_ms, min(STRETCHES, len(step_ms)))]


def t_975(freedom: float) -> float:
    """Student's t: exact for 1 and 2 degrees of freedom, and by Fisher's series past 3."""
    if freedom < 3:
        return float(np.interp(freedom, [1, 2, 3], [12.706, 4.303, 3.182]))
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _within_a_run(stretches: Sequence[float]) -> tuple[float, float] | None:
    """The variance of the log of its mean, and the degrees of freedom."""
    if len(stretches) < 3 or not fmean(stretches) > 0:
        return None
    off = np.array(stretches) / fmean(stretches) - 1
    squares = float(off @ off)
    # A slow drift makes neighbouring stretches alike. So few of them understate by about 1/n.
    correlation = float(off[1:] @ off[:-1]) / squares + 1 / len(off) if squares else 0.0
    correlation = min(max(correlation, 0), MOST_CORRELATION)
    inflation = (1 + correlation) / (1 - correlation)
    return inflation * squares / (len(off) - 1) / len(off), len(off) - 1


def speedup_of(before: list[Timing], after: list[Timing]) -> tuple[float, list[float] | None]:
    """With its 95% interval: across runs where a side has several, and else within the runs."""
    logs = [[math.log(run.cost) for run in side] for side in (before, after)]
    gain = fmean(logs[0]) - fmean(logs[1])
    freedom: float = len(before) + len(after) - 2
    if freedom:
        # Pooled, since a handful of runs cannot tell the two sides' noise apart.
        pooled = sum(variance(its) * (len(its) - 1) for its in logs if len(its) > 1) / freedom
        spread = pooled * (1 / len(before) + 1 / len(after))
    else:
        first, second = (_within_a_run(side[0].stretches) for side in (before, after))
        if first is None or second is None:
            return math.exp(gain), None
        spread, freedom = first[0] + second[0], min(first[1], second[1])
    reach = min(t_975(freedom) * math.sqrt(spread), 20)
    return math.exp(gain), [math.exp(gain - reach), math.exp(gain + reach)]
