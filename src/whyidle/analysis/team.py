"""The ranks of one attempt, taken together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.account import Account
from whyidle.analysis.attempts import Attempt
from whyidle.analysis.comparison import Comparison, compare
from whyidle.analysis.lateness import Late, find_late
from whyidle.analysis.rounds import Rounds

# Ranks whose models differ in size by this ratio hold different parts of one.
DIFFERENT_MODELS = 1.1
POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Team:
    attempt: Attempt
    accounts: list[Account]  # Of the compared ranks, in the comparison's rows.
    comparison: Comparison | None
    late: Late | None
    differs_by_design: bool

    def rank_of(self, row: int) -> int:
        return self.accounts[row].process.rank or 0

    @property
    def unseen_ranks(self) -> list[int]:
        """Not recorded, or with no steps to compare."""
        compared = {account.process.rank for account in self.accounts}
        return sorted(set(range(self.attempt.world_size)) - compared)

    @property
    def latest(self) -> Account | None:
        return self.accounts[int(self.late.rows[0])] if self.late and len(self.late.rows) else None


def form_team(attempt: Attempt, accounts: list[Account]) -> Team:
    timed = [(a, rounds) for a, rounds in _aligned(accounts) if a.steady and rounds.timed.any()]
    # One rank whose journal ends early must not cut the comparison short for all.
    usual = np.median([len(rounds.timed) for _, rounds in timed]) if timed else 0
    timed = [(account, rounds) for account, rounds in timed if len(rounds.timed) >= usual / 2]
    accounts, rounds = [pair[0] for pair in timed], [pair[1] for pair in timed]
    differs = _pass_work_along(rounds) or _hold_different_models(accounts)
    comparison = compare(rounds) if len(rounds) > 1 and not differs else None
    late = find_late(comparison) if comparison else None
    return Team(attempt, accounts, comparison, late, differs)


def _aligned(accounts: list[Account]) -> list[tuple[Account, Rounds]]:
    first = max((account.rounds.first for account in accounts if account.rounds), default=0)
    return [(account, account.rounds.since(first)) for account in accounts if account.rounds]


def _pass_work_along(ranks: list[Rounds]) -> bool:
    """A pipeline's stages send or receive in every step."""
    for rounds in ranks:
        sends = np.array([kind.operation in POINT_TO_POINT for kind in rounds.kinds])
        if sends.any() and np.count_nonzero(sends[rounds.call_kind]) >= rounds.steps.sum():
            return True
    return False


def _hold_different_models(accounts: list[Account]) -> bool:
    """Ranks that average gradients share a model, whatever else one of them runs."""
    if all(account.rounds and account.rounds.reduces_gradients for account in accounts):
        return False
    sizes = [account.process.settings.largest_model_weights for account in accounts]
    return max(sizes) > DIFFERENT_MODELS * min(sizes) > 0


def clock_offsets_s(accounts: list[Account]) -> dict[str, float]:
    """How far each host's clock is ahead of the first's, going by when their ranks met."""
    met = {a.process.host: its.ended_unix_s for a, its in _aligned(accounts) if len(its.timed)}
    count = min(map(len, met.values()), default=0)
    first = next(iter(met.values()), np.zeros(0))[:count]
    return {host: float(np.median((its[:count] - first)[-9:])) for host, its in met.items()}
