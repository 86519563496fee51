"""The summary's `ranks` and `distributed`."""

from __future__ import annotations

from whyidle.analysis import machine
from whyidle.analysis.account import Account
from whyidle.analysis.survey import Survey
from whyidle.model.report import Distributed, Rank, Steps
from whyidle.model.run import Run
from whyidle.rules.evidence import link_of


def summarize_ranks(run: Run, found: Survey, steps: list[Steps]) -> list[Rank]:
    team, comparison = found.team, found.team and found.team.comparison
    rows = {id(account): row for row, account in enumerate(team.accounts)} if team else {}

    def summarize(account: Account, its_steps: Steps) -> Rank:
        process, row = account.process, rows.get(id(account))
        cards = machine.gpus_of(run.nodes.get(process.host, run), process)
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
        if team and comparison and row is not None:
            rank["own_ms"] = float(comparison.own_ms[row].mean())
            rank["input_elements"] = float(comparison.input_elements[row].mean()) or None
            if not is_partial:
                rank["waiting_ms"] = float(comparison.waiting_ms[row])
                rank["communication_ms"] = comparison.communication_ms
        return rank

    is_partial = bool(team and team.unseen_ranks)
    return list(map(summarize, found.accounts, steps))


def summarize_job(run: Run, found: Survey) -> Distributed | None:
    if found.team is None:
        return None
    attempt, comparison, link = found.team.attempt, found.team.comparison, link_of(run, found)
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
