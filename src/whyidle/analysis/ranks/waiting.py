"""Finds the ranks that are always late, and measures the loss where the late one keeps changing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.ranks.comparison import AllSteps, RankComparison
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Floats, Ints, Mask

# A rank is late if it is behind by this share of the step,
LATE_STEP_SHARE = 0.05
# and that is this many standard errors from chance,
LATE_STANDARD_ERRORS = 4
# also, in a long run, this many from the chance of which stretches were drawn,
LATE_DRAW_ERRORS = 3
# or, for pauses too rare to tell so, if it is behind this many times as much as it is ahead
ONE_SIDED_RATIO = 5
# and such ranks cause this share of all the waiting.
RARE_PAUSE_LOSS_SHARE = 0.5
# Jitter puts a rank ahead too. So its pauses are also judged alone: what lies this many median
# deviations from its usual lag, if that is this share of the step.
PAUSE_DEVIATIONS = 4
PAUSE_STEP_SHARE = 0.10
# Of two like ranks, a given one gets this many pauses in a row once in 32 times.
MIN_PAUSES = 5
# Below this correlation, the size of a rank's batch does not explain its time.
MIN_SIZE_CORRELATION = 0.5
CELLS_AT_ONCE = 1 << 18  # Of ranks by steps, so that temporary arrays stay small.


@dataclass(frozen=True)
class Late:
    """The ranks that keep the others waiting, by row in the comparison. Times are per step."""

    rows: Ints  # The latest first.
    typical_row: int
    excess_ms: Floats  # For each late rank and phase: over the typical rank's.


@dataclass(frozen=True)
class Rotation:
    """The loss from waiting for whichever rank happens to be slowest in each step."""

    lost_ms: float  # The slowest rank's own work in a step, over the mean.
    over_median_ms: Floats  # By phase: the slowest rank's time, over the step's median.
    most_often_share: float  # Of the steps, for the rank that is last most often.
    most_often_row: int
    sizes: tuple[float, float] | None  # A step's least and most elements, if they explain it.


def find_late(comparison: RankComparison) -> Late:
    """Return the ranks whose own work takes clearly longer than a typical rank's."""
    own_ms = comparison.own_ms
    # Not the median: a slow node can be half the ranks, or more.
    typical = int(np.argsort(own_ms.mean(axis=1, dtype=float))[(len(own_ms) - 1) // 4])
    pieces = np.array_split(own_ms, min(own_ms.size // CELLS_AT_ONCE + 1, len(own_ms)))
    net_ms, ahead_ms, error_ms, draw_error_ms = np.hstack(
        [_behind(piece, own_ms[typical], comparison) for piece in pieces]
    )
    matters = net_ms >= LATE_STEP_SHARE * comparison.step_ms
    late = matters & (net_ms >= LATE_STANDARD_ERRORS * error_ms)
    late &= net_ms >= LATE_DRAW_ERRORS * draw_error_ms
    rare = matters & ~late & (net_ms + ahead_ms >= ONE_SIDED_RATIO * ahead_ms)
    for row in np.flatnonzero(matters & ~late & ~rare):
        rare[row] = _pauses_alone(own_ms[row].astype(float) - own_ms[typical], comparison.step_ms)
    # Where most ranks have such pauses, the others have only been lucky so far.
    if 0 < np.count_nonzero(rare) <= max(len(own_ms) / 4, 1):
        rest_ms = _slowest_ms(own_ms, ~late)
        all_lost_ms = (rest_ms - _median_ms(own_ms, ~late)).mean()
        rare_ms = (rest_ms - _slowest_ms(own_ms, ~late & ~rare)).mean()
        late |= rare & (rare_ms >= RARE_PAUSE_LOSS_SHARE * all_lost_ms)
    rows = np.flatnonzero(late)[np.argsort(-net_ms[late], kind="stable")]
    means_ms = comparison.means_ms.copy()
    means_ms[:, phases.COLLECTIVE] = 0
    return Late(rows, typical, means_ms[rows] - means_ms[typical])


def _behind(own_ms: NDArray[Any], typical_ms: NDArray[Any], comparison: RankComparison) -> Floats:
    """Return how far each rank is behind on the whole, how far ahead, and the first's errors."""
    behind_ms = own_ms.astype(float) - typical_ms
    error_ms = behind_ms.std(axis=1) / np.sqrt(own_ms.shape[1])
    ahead_ms = np.maximum(-behind_ms, 0).mean(axis=1)
    draw_error_ms = comparison.draw_error_ms(behind_ms)
    return np.stack([behind_ms.mean(axis=1), ahead_ms, error_ms, draw_error_ms])


def _pauses_alone(behind_ms: Floats, step_ms: float) -> bool:
    """Return whether a rank has long pauses beyond the jitter, and the typical rank few."""
    off_ms = behind_ms - np.median(behind_ms)
    pauses_ms = off_ms[np.abs(off_ms) > PAUSE_DEVIATIONS * np.median(np.abs(off_ms))]
    if np.count_nonzero(pauses_ms > 0) < MIN_PAUSES:
        return False
    own_ms = pauses_ms.clip(min=0).sum() / len(off_ms)
    peers_ms = -pauses_ms.clip(max=0).sum() / len(off_ms)
    return bool(own_ms >= max(PAUSE_STEP_SHARE * step_ms, ONE_SIDED_RATIO * peers_ms))


def _slowest_ms(own_ms: NDArray[Any], ranks: Mask) -> Floats:
    """Return the most that any of these ranks took, in each step."""
    most_ms: Floats = own_ms.max(axis=0, where=ranks[:, None], initial=0).astype(float)
    return most_ms


def _median_ms(own_ms: NDArray[Any], ranks: Mask) -> Floats:
    return np.concatenate([_lower_median(piece[ranks]) for piece in _by_steps(own_ms)], dtype=float)


def _by_steps(own_ms: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(own_ms, own_ms.size // CELLS_AT_ONCE + 1, axis=1)


def _all_but(rows: Ints, comparison: RankComparison) -> Mask:
    others = np.ones(len(comparison.own_ms), dtype=bool)
    others[rows] = False
    return others


def gain_without_ms(comparison: RankComparison, rows: Ints) -> float:
    """Return the time saved per step if these ranks kept up with the slowest of the rest."""
    own_ms = comparison.own_ms
    rest_ms = _slowest_ms(own_ms, _all_but(rows, comparison)).clip(min=comparison.other_stages_ms)
    return comparison.exposed_share * float((own_ms.max(axis=0) - rest_ms).clip(min=0).mean())


def gain_if_shared_ms(own_ms: NDArray[Any]) -> float:
    """Return the time saved per step if its work were spread evenly over these ranks."""
    return float((own_ms.max(axis=0) - own_ms.mean(axis=0, dtype=float)).mean())


def find_rotation(comparison: RankComparison, late: Late) -> Rotation:
    """Return the loss among the ranks that are not late throughout."""
    others = _all_but(late.rows, comparison)
    rows = np.flatnonzero(others)
    pieces = _by_steps(comparison.own_ms)
    slowest = np.concatenate([piece[rows].argmax(axis=0) for piece in pieces])
    phases_ms = comparison.phases_ms[rows]
    if comparison.all_steps:
        over_median_ms = _by_slow_phase(comparison.all_steps, others, rows[slowest])
    else:
        over_ms = phases_ms[slowest, np.arange(len(slowest))] - _lower_median(phases_ms)
        over_median_ms = over_ms.mean(axis=0, dtype=float)
    over_median_ms[phases.COLLECTIVE] = 0
    sizes = _sizes_that_explain_the_time(
        comparison.input_elements[rows], phases_ms[:, :, phases.IN_THE_MODEL].sum(axis=2)
    )
    mean_ms = comparison.own_ms.mean(axis=1, dtype=float)[rows].mean()
    lost_ms = max(float(_slowest_ms(comparison.own_ms, others).mean() - mean_ms), 0.0)
    if sizes and not len(late.rows):  # Ranks that meet in every micro-batch wait in each.
        lost_ms = max(lost_ms, float(comparison.waiting_ms.mean()))
    times_last = np.bincount(slowest, np.broadcast_to(comparison.scales, len(slowest)))
    return Rotation(
        lost_ms=lost_ms,
        over_median_ms=over_median_ms,
        most_often_share=float(times_last.max() / len(slowest)),
        most_often_row=int(rows[times_last.argmax()]),
        sizes=sizes,
    )


def _by_slow_phase(all_steps: AllSteps, ranks: Mask, slowest_rows: Ints) -> Floats:
    """Return the slowest rank's time over the median's, all put down to its slowest phase."""
    slow_phase = np.empty(len(slowest_rows), dtype=int)
    for row in np.unique(slowest_rows):
        its_steps = slowest_rows == row
        slow_phase[its_steps] = all_steps.ranks[row].slow_phases()[all_steps.rows[its_steps]]
    over_ms = _slowest_ms(all_steps.own_ms, ranks) - _median_ms(all_steps.own_ms, ranks)
    by_phase_ms: Floats = np.bincount(slow_phase, over_ms, phases.RESIDUAL + 1) / len(over_ms)
    return by_phase_ms


def _lower_median(by_rank: NDArray[Any]) -> NDArray[Any]:
    middle = (len(by_rank) - 1) // 2
    return np.asarray(np.partition(by_rank, middle, axis=0)[middle])


def _sizes_that_explain_the_time(elements: Floats, model_ms: Floats) -> tuple[float, float] | None:
    """Return a step's least and most input elements, if larger inputs go with slower ranks."""
    larger, slower = (values - values.mean(axis=0) for values in (elements, model_ms))
    spread = np.sqrt((larger**2).sum() * (slower**2).sum())
    if not spread or (larger * slower).sum() < MIN_SIZE_CORRELATION * spread:
        return None
    return float(elements.min(axis=0).mean()), float(elements.max(axis=0).mean())
