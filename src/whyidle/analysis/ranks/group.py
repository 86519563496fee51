"""Picks which ranks of one job can be compared, and compares them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.analysis.ranks.comparison import RankComparison, compare
from whyidle.analysis.ranks.dimensions import Dimension, by_dimension
from whyidle.analysis.ranks.hidden_input import with_hidden_input
from whyidle.analysis.ranks.peers import find_peers
from whyidle.analysis.ranks.restarts import Attempt
from whyidle.analysis.ranks.waiting import Late, find_late
from whyidle.analysis.stages.order import Pipeline
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_stats import StepStats

# Ranks whose models differ in size by this ratio hold different parts of one.
DIFFERENT_MODELS_RATIO = 1.1
CLOCK_OFFSET_STEPS = 9  # A host's clock offset is the median over this many last aligned steps.


@dataclass(frozen=True)
class RankGroup:
    """The ranks of one attempt, and how they compare."""

    attempt: Attempt
    rank_stats: list[StepStats]  # Of the compared ranks, in the comparison's rows.
    comparison: RankComparison | None
    late: Late | None
    differs_by_design: bool  # They are a pipeline's stages, or hold different parts of a model.
    # Ranks that are no peers of the compared ones, such as a pipeline's other stages.
    other_stats: tuple[StepStats, ...] = ()

    def rank_of(self, row: int) -> int:
        return self.rank_stats[row].process.rank or 0

    @property
    def unseen_ranks(self) -> list[int]:
        """Return the ranks that were not recorded, or have no steps to compare."""
        compared = {stats.process.rank for stats in (*self.rank_stats, *self.other_stats)}
        return sorted(set(range(self.attempt.world_size)) - compared)

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """Return the traffic of the rank that waits least by process group, costliest first."""
        if self.comparison is None:
            return []
        return by_dimension(self.comparison.traffic, self.attempt.world_size)

    @property
    def latest(self) -> StepStats | None:
        """Return the rank that keeps the others waiting longest, if any does."""
        if self.late is None or not len(self.late.rows):
            return None
        return self.rank_stats[int(self.late.rows[0])]


def compare_ranks(
    attempt: Attempt, rank_stats: list[StepStats], pipeline: Pipeline | None
) -> RankGroup:
    """Compare the busiest rank with its peers, which are all the ranks unless groups part them.

    A pipeline's late replica comes before its busiest rank.
    """
    comparable = {
        stats.process.rank or 0: (stats, steps) for stats, steps in _comparable(rank_stats)
    }
    peers = find_peers({rank: aligned for rank, (_, aligned) in comparable.items()})

    def busiest_ms(ranks: list[int]) -> float:
        return max((_own_ms(comparable[rank][1]) for rank in ranks), default=0.0)

    chosen = next(iter(peers.sets), [])
    if len(peers.sets) > 1:
        chosen = max(peers.sets, key=busiest_ms)
    replica = pipeline and pipeline.late_replica
    if replica:
        chosen = next((ranks for ranks in peers.sets if replica.rank in ranks), chosen)
    compared = [comparable[rank][0] for rank in chosen]
    others = sorted(comparable.keys() - chosen)
    holds_one_model = not _hold_different_models(compared)
    differs = peers.is_a_pipeline or not holds_one_model
    other_stages_ms = 0.0
    if peers.is_a_pipeline:
        other_stages_ms = busiest_ms(others)
    comparison = None
    if len(chosen) > 1 and holds_one_model:
        comparison = compare([comparable[rank][1] for rank in chosen], peers, other_stages_ms)
    if comparison is None:
        everyone = [stats for stats, _ in comparable.values()]
        return RankGroup(attempt, everyone, None, None, differs)
    if replica and replica.rank in chosen:
        comparison = replace(comparison, other_stages_ms=0.0, exposed_share=replica.exposed_share)
    other_stats = tuple(comparable[rank][0] for rank in others)
    overlapped_ms = [stats.steady.overlapped_input_ms for stats in compared if stats.steady]
    comparison = with_hidden_input(comparison, np.array(overlapped_ms))
    late = find_late(comparison)
    return RankGroup(attempt, compared, comparison, late, differs, other_stats)


def _own_ms(aligned: AlignedSteps) -> float:
    """Return the rank's mean time outside collectives in a step."""
    phases_us = aligned.means(aligned.timed).phases_us
    own_us = phases_us.sum() - phases_us[phases.COLLECTIVE]
    return float(own_us / aligned.steps[aligned.timed].mean() / 1000)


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
    by_host = {
        stats.process.host: aligned
        for stats, aligned in _with_common_start(rank_stats)
        if len(aligned.timed)
    }
    count = min((len(aligned.timed) for aligned in by_host.values()), default=0)
    ends_by_host = {
        host: aligned.ends_unix_s()[:count][-CLOCK_OFFSET_STEPS:].copy()
        for host, aligned in by_host.items()
    }
    first_unix_s = next(iter(ends_by_host.values()), np.zeros(0))
    return {
        host: float(np.median(ends_unix_s - first_unix_s))
        for host, ends_unix_s in ends_by_host.items()
    }
