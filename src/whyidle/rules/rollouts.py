"""ROLLOUT_BOUND: collecting experience holds the updates up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.rollouts.cost import Acting, Part, RolloutCost
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import ROLLOUT_BOUND
from whyidle.rules.earlier import Earlier
from whyidle.rules.rollout_fixes import environment_fixes, policy_fixes, reward_fixes
from whyidle.rules.wording import at, line_of, of_the_step, place
from whyidle.units import count, milliseconds

# Policies. Every agent has to act, so this is more than a loader may take.
MIN_ROLLOUT_SHARE = 0.25
# The largest part always gets the finding, and another gets its own from this share.
MIN_PART_SHARE = 0.20

_WHAT = {
    "environment": "goes to stepping the environment",
    "policy": "goes to choosing actions",
    "reward": "goes to working out rewards",
}
_FIXES = {"environment": environment_fixes, "policy": policy_fixes, "reward": reward_fixes}


def rollout_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise ROLLOUT_BOUND when collecting experience takes 25% of the steps' time or more."""
    rank = facts.rank
    if rank is None:
        return
    cost = rank.sampled.rollouts
    if cost is None or not rank.step.matters(cost.ms, MIN_ROLLOUT_SHARE):
        return
    parts = {"environment": cost.environment, "policy": cost.policy, "reward": cost.reward}
    largest, *others = sorted(parts, key=lambda cause: -parts[cause].ms)
    # The policy's calls are short of kernels by their nature, and the fixes here cover that.
    explains = {Bucket.LAUNCHES: cost.starved_ms}
    yield replace(_claim(rank, cost, parts, largest), explains=explains)
    for cause in others:
        if rank.step.matters(parts[cause].ms, MIN_PART_SHARE):
            yield _claim(rank, cost, parts, cause)


def _claim(rank: RankFacts, cost: RolloutCost, parts: dict[str, Part], cause: str) -> Claim:
    part = parts[cause]
    what = _WHAT[cause]
    where = part.called_at or line_of(part.spot)
    if cause == "policy":
        where = line_of(part.spot)
        if cost.decodes:
            what = "goes to generating completions"
    subject = _subject(part, where, cause)
    if cause == "policy" and cost.acting and cost.acting.uses_generate:
        subject = f"generate(){at(where)}"
    evidence = f"{subject} takes {of_the_step(rank, part.ms)}"
    if part.blocked_share > 0.5:
        evidence += ", mostly blocked"
    shares = ", ".join(
        f"{name} {rank.step.share(each.ms):.0%}"
        for name, each in parts.items()
        if rank.step.share(each.ms) >= 0.01
    )
    evidence += f".{_calls(cost.acting, cost.policy)} Rollouts in all: {shares}."
    return Claim(
        ROLLOUT_BOUND,
        f"{min(rank.step.share(part.ms), 1):.0%} of the time {what}.",
        evidence,
        _capped(_FIXES[cause](rank, cost), part.ms),
        cause=cause,
        where=where,
        lost_ms=part.ms,
        gain=Gain(part.ms),
    )


def _capped(fixes: tuple[Fix, ...], lost_ms: float) -> tuple[Fix, ...]:
    """Keep the first fix's likely gain within its finding's, though it may help other parts too."""
    first, *others = fixes
    if first.gain is None or first.gain.ms <= lost_ms:
        return fixes
    return (replace(first, gain=replace(first.gain, ms=lost_ms)), *others)


def _subject(part: Part, where: str | None, cause: str) -> str:
    spot = part.spot
    if spot is None:
        return where or f"The {cause}"
    subject = place(spot, f"The {cause}")
    caller = spot.called_from
    if where != spot.where:
        caller = where
    if caller:
        return f"{subject}, called from {caller},"
    return subject


def _calls(acting: Acting | None, policy: Part) -> str:
    if acting is None:
        return ""
    calls = count(round(acting.calls_per_step * acting.steps_per_rollout), "call")
    each = milliseconds(policy.ms / acting.calls_per_step)
    period = "each update"
    if acting.steps_per_rollout >= 1.5:
        period = f"every {acting.steps_per_rollout:,.0f} updates"
    return f" The policy makes {calls} for {period}, of {each} each, on a batch of {acting.rows:,}."
