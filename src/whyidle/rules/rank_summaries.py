"""The summary's `ranks` and `distributed`."""

from __future__ import annotations

from whyidle.analysis.machine import readings
from whyidle.analysis.ranks.selection import RankSelection
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Run
from whyidle.model.summary import Distributed, Rank, Steps
from whyidle.rules.evidence import link_of


def summarize_ranks(run: Run, found: RankSelection, steps: list[Steps]) -> list[Rank]:
    group, comparison = found.group, found.group and found.group.comparison
    rows = {id(stats): row for row, stats in enumerate(group.rank_stats)} if group else {}

    def summarize(stats: StepStats, its_steps: Steps) -> Rank:
        process, row = stats.process, rows.get(id(stats))
        cards = readings.gpus_of(run.nodes.get(process.host, run), process)
        rank = Rank(
            rank=process.rank or 0,
            host=process.host,
            gpu=cards[0].index if cards else None,
            own_ms=None,
            waiting_ms=None,
            communication_ms=None,
            input_elements=None,
            steps=its_steps,
        )
        if group and comparison and row is not None:
            rank["own_ms"] = float(comparison.own_ms[row].mean())
            rank["input_elements"] = float(comparison.input_elements[row].mean()) or None
            if not is_partial:
                rank["waiting_ms"] = float(comparison.waiting_ms[row])
                rank["communication_ms"] = comparison.communication_ms
        return rank

    is_partial = bool(group and group.unseen_ranks)
    return list(map(summarize, found.rank_stats, steps))


def summarize_job(run: Run, found: RankSelection) -> Distributed | None:
    if found.group is None:
        return None
    attempt, comparison, link = found.group.attempt, found.group.comparison, link_of(run, found)
    return Distributed(
        world_size=attempt.world_size,
        hosts=len({process.host for process in attempt.processes}),
        missing_ranks=attempt.missing_ranks,
        restarts=sum(earlier.failed for earlier in found.attempts[:-1]),
        compared_steps=comparison.step_count if comparison else 0,
        collectives_per_step=comparison.calls if comparison else None,
        bytes_per_step=(comparison.size_bytes or None) if comparison else None,
        link=link.name if link else None,
        link_bytes_per_s=link.bytes_per_s if link else None,
    )
