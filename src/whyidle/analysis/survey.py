"""Accounts for every process of a run, and picks those that the report is about."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from whyidle.analysis.account import Account, account_for
from whyidle.analysis.attempts import Attempt, find_attempts
from whyidle.analysis.team import Team, form_team
from whyidle.model.run import Run

# Of the median rank's time in the model. The others' excess is waiting that no hook saw.
LEAST_MODEL_SHARE = 0.7


@dataclass(frozen=True)
class Survey:
    everyone: list[Account]
    attempts: list[Attempt]
    accounts: list[Account]  # Those that are reported, by rank.
    team: Team | None  # If they are the ranks of one job.

    @property
    def pace_setter(self) -> Account | None:
        return (self.team and self.team.latest) or _least_in_the_model(self.accounts)

    def stands_for_all(self, account: Account) -> bool:
        """Whether its findings hold for the other ranks too."""
        if self.team is None or self.team.comparison is None or account.steady is None:
            return len(self.accounts) == 1
        others_ms = [other.steady.model_ms for other in self.accounts if other.steady]
        return account.steady.model_ms >= LEAST_MODEL_SHARE * statistics.median(others_ms)


def survey(run: Run) -> Survey:
    everyone = [account for process in run.processes if (account := account_for(process))]
    attempts, accounts = find_attempts(run.processes), _worth_reporting(everyone)
    by_process = {id(account.process): account for account in accounts}
    stepped = [
        [by_process[id(p)] for p in attempt.processes if id(p) in by_process]
        for attempt in attempts
    ]
    counts = [max((account.count for account in its), default=0) for its in stepped]
    if not attempts or max(counts) < max((account.count for account in accounts), default=0) / 2:
        return Survey(everyone, attempts, accounts, None)
    # The last attempt, unless an earlier one got much further.
    chosen = max(range(len(attempts)), key=lambda i: (counts[i] >= max(counts) / 2, i))
    return Survey(everyone, attempts, stepped[chosen], form_team(attempts[chosen], stepped[chosen]))


def _worth_reporting(accounts: list[Account]) -> list[Account]:
    """Where something trains, a process that only prepares data or evaluates is not a rank."""
    accounts = (
        [a for a in accounts if a.trains] or [a for a in accounts if a.saw_modules] or accounts
    )
    return sorted(accounts, key=lambda account: account.process.rank or 0)


def _least_in_the_model(accounts: list[Account]) -> Account | None:
    """Whoever waits least sets the pace. Waits that no hook sees lie inside the model."""

    def share_in_the_model(account: Account) -> tuple[float, float]:
        steady = account.steady
        if steady is None:
            return 2, 2
        waiting_ms = steady.phases_ms.get("collective", 0.0)
        return round(waiting_ms / steady.mean_ms, 1), steady.model_ms / steady.mean_ms

    longest_s = max((a.edges_unix_s[2] - a.edges_unix_s[1] for a in accounts), default=0.0)
    peers = [a for a in accounts if a.edges_unix_s[2] - a.edges_unix_s[1] >= longest_s / 2]
    return min(peers, key=share_in_the_model, default=None)
