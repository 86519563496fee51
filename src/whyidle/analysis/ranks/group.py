"""The ranks of one attempt, taken together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.analysis.ranks.restarts import Attempt
from whyidle.analysis.ranks.waiting import Late, RankComparison, compare, find_late
from whyidle.analysis.steps.step_stats import StepStats

# Ranks whose models differ in size by this ratio hold different parts of one.
DIFFERENT_MODELS = 1.1
POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class RankGroup:
    attempt: Attempt
    rank_stats: list[StepStats]  # Of the compared ranks, in the comparison's rows.
    comparison: RankComparison | None
    late: Late | None
    differs_by_design: bool

    def rank_of(self, row: int) -> int:
        return self.rank_stats[row].process.rank or 0

    @property
    def unseen_ranks(self) -> list[int]:
        """Not recorded, or with no steps to compare."""
        compared = {stats.process.rank for stats in self.rank_stats}
        return sorted(set(range(self.attempt.world_size)) - compared)

    @property
    def latest(self) -> StepStats | None:
        return (
            self.rank_stats[int(self.late.rows[0])] if self.late and len(self.late.rows) else None
        )


def compare_ranks(attempt: Attempt, rank_stats: list[StepStats]) -> RankGroup:
    timed = [(a, rounds) for a, rounds in _aligned(rank_stats) if a.steady and rounds.timed.any()]
    # One rank whose journal ends early must not cut the comparison short for all.
    usual = np.median([len(rounds.timed) for _, rounds in timed]) if timed else 0
    timed = [(stats, rounds) for stats, rounds in timed if len(rounds.timed) >= usual / 2]
    rank_stats, rounds = [pair[0] for pair in timed], [pair[1] for pair in timed]
    differs = _pass_work_along(rounds) or _hold_different_models(rank_stats)
    comparison = compare(rounds) if len(rounds) > 1 and not differs else None
    late = find_late(comparison) if comparison else None
    return RankGroup(attempt, rank_stats, comparison, late, differs)


def _aligned(rank_stats: list[StepStats]) -> list[tuple[StepStats, AlignedSteps]]:
    first = max((stats.rounds.first for stats in rank_stats if stats.rounds), default=0)
    return [(stats, stats.rounds.since(first)) for stats in rank_stats if stats.rounds]


def _pass_work_along(ranks: list[AlignedSteps]) -> bool:
    """A pipeline's stages send or receive in every step."""
    for rounds in ranks:
        sends = np.array([kind.operation in POINT_TO_POINT for kind in rounds.kinds])
        if sends.any() and np.count_nonzero(sends[rounds.call_kind]) >= rounds.steps.sum():
            return True
    return False


def _hold_different_models(rank_stats: list[StepStats]) -> bool:
    """Ranks that average gradients share a model, whatever else one of them runs."""
    if all(stats.rounds and stats.rounds.reduces_gradients for stats in rank_stats):
        return False
    sizes = [stats.process.settings.largest_model_weights for stats in rank_stats]
    return max(sizes) > DIFFERENT_MODELS * min(sizes) > 0


def clock_offsets_s(rank_stats: list[StepStats]) -> dict[str, float]:
    """How far each host's clock is ahead of the first's, going by when their ranks met."""
    met = {a.process.host: its.ended_unix_s for a, its in _aligned(rank_stats) if len(its.timed)}
    count = min(map(len, met.values()), default=0)
    first = next(iter(met.values()), np.zeros(0))[:count]
    return {host: float(np.median((its[:count] - first)[-9:])) for host, its in met.items()}
