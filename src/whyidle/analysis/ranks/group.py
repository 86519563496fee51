"""Picks which ranks of one job can be compared, and compares them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.analysis.ranks.restarts import Attempt
from whyidle.analysis.ranks.waiting import Late, RankComparison, compare, find_late
from whyidle.analysis.steps.step_stats import StepStats

# Ranks whose models differ in size by this ratio hold different parts of one.
DIFFERENT_MODELS_RATIO = 1.1
POINT_TO_POINT = ("send", "recv")
CLOCK_OFFSET_STEPS = 9  # A host's clock offset is the median over this many last aligned steps.


@dataclass(frozen=True)
class RankGroup:
    """The ranks of one attempt, and how they compare."""

    attempt: Attempt
    rank_stats: list[StepStats]  # Of the compared ranks, in the comparison's rows.
    comparison: RankComparison | None
    late: Late | None
    differs_by_design: bool  # They are a pipeline's stages, or hold different parts of a model.

    def rank_of(self, row: int) -> int:
        return self.rank_stats[row].process.rank or 0

    @property
    def unseen_ranks(self) -> list[int]:
        """Return the ranks that were not recorded, or have no steps to compare."""
        compared = {stats.process.rank for stats in self.rank_stats}
        return sorted(set(range(self.attempt.world_size)) - compared)

    @property
    def latest(self) -> StepStats | None:
        """Return the rank that keeps the others waiting longest, if any does."""
        if self.late is None or not len(self.late.rows):
            return None
        return self.rank_stats[int(self.late.rows[0])]


def compare_ranks(attempt: Attempt, rank_stats: list[StepStats]) -> RankGroup:
    comparable = _comparable(rank_stats)
    compared = [stats for stats, _ in comparable]
    steps_by_rank = [aligned for _, aligned in comparable]
    differs = _are_pipeline_stages(steps_by_rank) or _hold_different_models(compared)
    comparison = None
    late = None
    if len(compared) > 1 and not differs:
        comparison = compare(steps_by_rank)
    if comparison:
        late = find_late(comparison)
    return RankGroup(attempt, compared, comparison, late, differs)


def _comparable(rank_stats: list[StepStats]) -> list[tuple[StepStats, AlignedSteps]]:
    """Return the ranks that have a steady state, and about as many aligned steps as the rest."""
    timed = [
        (stats, aligned)
        for stats, aligned in _with_common_start(rank_stats)
        if stats.steady and aligned.timed.any()
    ]
    if not timed:
        return []
    # One rank whose journal ends early must not cut the comparison short for all.
    usual_count = np.median([len(aligned.timed) for _, aligned in timed])
    return [(stats, aligned) for stats, aligned in timed if len(aligned.timed) >= usual_count / 2]


def _with_common_start(rank_stats: list[StepStats]) -> list[tuple[StepStats, AlignedSteps]]:
    """Return each rank's aligned steps, from the first that no rank has dropped."""
    first = max((stats.aligned.first for stats in rank_stats if stats.aligned), default=0)
    return [(stats, stats.aligned.since(first)) for stats in rank_stats if stats.aligned]


def _are_pipeline_stages(ranks: list[AlignedSteps]) -> bool:
    """Return whether any rank sends or receives in every step, as a pipeline's stages do."""
    for aligned in ranks:
        sends = np.array([kind.operation in POINT_TO_POINT for kind in aligned.kinds])
        if sends.any() and np.count_nonzero(sends[aligned.call_kind]) >= aligned.steps.sum():
            return True
    return False


def _hold_different_models(rank_stats: list[StepStats]) -> bool:
    """Return whether the ranks' models differ in size.

    Ranks that average gradients share a model, whatever else one of them runs.
    """
    if all(stats.aligned and stats.aligned.reduces_gradients for stats in rank_stats):
        return False
    sizes = [stats.process.settings.largest_model_weights for stats in rank_stats]
    return max(sizes) > DIFFERENT_MODELS_RATIO * min(sizes) > 0


def clock_offsets_s(rank_stats: list[StepStats]) -> dict[str, float]:
    """Return how far each host's clock is ahead of the first's, going by when their ranks met."""
    ends_by_host = {
        stats.process.host: aligned.ended_unix_s
        for stats, aligned in _with_common_start(rank_stats)
        if len(aligned.timed)
    }
    count = min(map(len, ends_by_host.values()), default=0)
    first_unix_s = next(iter(ends_by_host.values()), np.zeros(0))[:count]
    return {
        host: float(np.median((ends_unix_s[:count] - first_unix_s)[-CLOCK_OFFSET_STEPS:]))
        for host, ends_unix_s in ends_by_host.items()
    }
