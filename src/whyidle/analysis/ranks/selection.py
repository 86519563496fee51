"""Accounts for every process of a run, and picks those that the report is about."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from whyidle.analysis.ranks.group import RankGroup, compare_ranks
from whyidle.analysis.ranks.restarts import Attempt, find_attempts
from whyidle.analysis.steps.step_stats import StepStats, measure_steps
from whyidle.model.run import Run

# Of the median rank's time in the model. The others' excess is waiting that no hook saw.
LEAST_MODEL_SHARE = 0.7


@dataclass(frozen=True)
class RankSelection:
    everyone: list[StepStats]
    attempts: list[Attempt]
    rank_stats: list[StepStats]  # Those that are reported, by rank.
    group: RankGroup | None  # If they are the ranks of one job.

    @property
    def pace_setter(self) -> StepStats | None:
        return (self.group and self.group.latest) or _least_in_the_model(self.rank_stats)

    def stands_for_all(self, stats: StepStats) -> bool:
        """Whether its findings hold for the other ranks too."""
        if self.group is None or self.group.comparison is None or stats.steady is None:
            return len(self.rank_stats) == 1
        others_ms = [other.steady.model_ms for other in self.rank_stats if other.steady]
        return stats.steady.model_ms >= LEAST_MODEL_SHARE * statistics.median(others_ms)


def select_ranks(run: Run) -> RankSelection:
    # A lone process is the one to be judged, so its steps need not be measured twice.
    is_alone = sum(process.has_marks for process in run.processes) == 1
    measured = (measure_steps(process, keep_samples=is_alone) for process in run.processes)
    everyone = [stats for stats in measured if stats]
    attempts, rank_stats = find_attempts(run.processes), _worth_reporting(everyone)
    by_process = {id(stats.process): stats for stats in rank_stats}
    stepped = [
        [by_process[id(p)] for p in attempt.processes if id(p) in by_process]
        for attempt in attempts
    ]
    counts = [max((stats.count for stats in its), default=0) for its in stepped]
    if not attempts or max(counts) < max((stats.count for stats in rank_stats), default=0) / 2:
        return RankSelection(everyone, attempts, rank_stats, None)
    # The last attempt, unless an earlier one got much further.
    chosen = max(range(len(attempts)), key=lambda i: (counts[i] >= max(counts) / 2, i))
    return RankSelection(
        everyone, attempts, stepped[chosen], compare_ranks(attempts[chosen], stepped[chosen])
    )


def _worth_reporting(rank_stats: list[StepStats]) -> list[StepStats]:
    """Where something trains, a process that only prepares data or evaluates is not a rank."""
    rank_stats = (
        [a for a in rank_stats if a.trains]
        or [a for a in rank_stats if a.saw_modules]
        or rank_stats
    )
    return sorted(rank_stats, key=lambda stats: stats.process.rank or 0)


def _least_in_the_model(rank_stats: list[StepStats]) -> StepStats | None:
    """Whoever waits least sets the pace. Waits that no hook sees lie inside the model."""

    def share_in_the_model(stats: StepStats) -> tuple[float, float]:
        steady = stats.steady
        if steady is None:
            return 2, 2
        waiting_ms = steady.phases_ms.get("collective", 0.0)
        return round(waiting_ms / steady.mean_ms, 1), steady.model_ms / steady.mean_ms

    longest_s = max((a.edges_unix_s[2] - a.edges_unix_s[1] for a in rank_stats), default=0.0)
    peers = [a for a in rank_stats if a.edges_unix_s[2] - a.edges_unix_s[1] >= longest_s / 2]
    return min(peers, key=share_in_the_model, default=None)
