"""What to say of a sampled job that takes no steps: where it is, and whether its ranks hang.

Ten seconds cannot tell a hang from a long pause, unless ranks wait for one that is blocked.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.facts import Facts
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import Hotspot, hottest, totals
from whyidle.analysis.steps import phases
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.claims import Claim, Fix
from whyidle.model.kinds import HANG, INCOMPLETE_DATA
from whyidle.model.summary import Severity
from whyidle.rules.earlier import Earlier
from whyidle.rules.stops import wording
from whyidle.rules.stops.hang import NOBODY_WAITS_FACTOR, UNCLEAR_FACTOR
from whyidle.rules.wording import at, line_of, place
from whyidle.units import duration

# Policies. A rank stands still if it has this share of the time at one line, or in waiting,
STILL_SHARE = 0.95
# and that is worth a warning after this long.
MIN_STILL_S = 2.5
LOOK_LONGER = Fix("Attach again once it takes steps, or for longer: --duration 1m")


@dataclass(frozen=True)
class _Position:
    """Where a rank spent the time."""

    rank: AttachedRank
    spot: Hotspot | None
    is_still: bool
    is_blocked: bool
    waits: bool  # For other ranks.
    slow_task: str | None


def no_steps(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise HANG, or else INCOMPLETE_DATA, for a sampled job that cannot be judged by its steps."""
    job = facts.attached
    if job is None or job.rank:
        return
    positions = list(map(_position_of, job.ranks))
    seen_s = max(rank.sampled_us for rank in job.ranks) / 1e6
    for position in positions:
        if position.rank.attachment.is_stopped:
            yield _stopped(position, positions)
            return
    hang = None
    if not any(rank.attachment.has_ended or rank.trainer.passes.are_enough for rank in job.ranks):
        hang = _hang(positions, seen_s)
    yield hang or _where_it_was(positions, seen_s)


def _position_of(rank: AttachedRank) -> _Position:
    time = rank.time
    trainer = rank.trainer
    everything = np.ones_like(time.blocked)
    weights = time.weights(everything)
    own_spot = hottest(weights)

    def fills_the_time(rows: Mask) -> bool:
        return time.time_us(rows) >= STILL_SHARE * rank.sampled_us

    is_still = bool(own_spot and own_spot.line_share >= STILL_SHARE)
    waiting = trainer.phase == phases.COLLECTIVE
    if rank.process.device:  # Under NCCL, a rank waits wherever its host waits for its GPU.
        waiting |= trainer.may_sync | np.isin(trainer.phase, (*phases.IN_THE_MODEL, phases.H2D))
    return _Position(
        rank,
        rank.hottest_in(everything),
        is_still,
        is_blocked=time.time_us(time.blocked) > rank.sampled_us / 2,
        waits=rank.is_a_rank and is_still and fills_the_time(waiting),
        slow_task=totals(weights, classify.slow_task).most_common(1)[0][0],
    )


def _stopped(position: _Position, positions: list[_Position]) -> Claim:
    where = line_of(position.spot)
    evidence = f"{_who(position, positions)} was stopped by a signal, as by Ctrl+Z or a scheduler."
    fix = Fix(f"Resume it, as with `kill -CONT {position.rank.process.pid}`, and attach again.")
    stopped = tuple(each.rank.number for each in positions if each.rank.attachment.is_stopped)
    if len(stopped) == len(positions):
        return Claim(INCOMPLETE_DATA, "the job is stopped.", evidence, (fix,), where=where)
    return Claim(HANG, "a rank is stopped.", evidence, (fix,), where=where, ranks=stopped)


def _hang(positions: list[_Position], seen_s: float) -> Claim | None:
    stuck = [each for each in positions if not each.waits]
    waiting = [each for each in positions if each.waits]
    if any(not each.is_still or each.slow_task or _is_starting(each.rank) for each in stuck):
        return None
    if seen_s < _least_hang_s(stuck, waiting):
        return None
    urgency: Severity | None = None
    doubt = ""
    if seen_s < marks.HANG_AFTER_S:
        urgency = "warning"
        doubt = " A long pause looks the same: --duration 1m would make sure."
    headline = f"no progress in the {duration(seen_s)} that were sampled."
    if not stuck:
        evidence, fix = _all_wait(waiting)
        where = line_of(waiting[0].spot)
        return Claim(HANG, headline, evidence + doubt, (fix,), where=where, urgency=urgency)
    first = stuck[0]
    evidence = f"{_who(first, positions)} is at {place(first.spot, 'no line of the job')}."
    blamed: tuple[int, ...] = ()
    if waiting:
        blamed = tuple(each.rank.number for each in stuck)
        evidence += f" {_who_waits(waiting)}{at(line_of(waiting[0].spot))}."
    return Claim(
        HANG,
        headline,
        evidence + doubt,
        (wording.FIND_WHAT_BLOCKS,),
        where=line_of(first.spot),
        ranks=blamed,
        urgency=urgency,
    )


def _least_hang_s(stuck: list[_Position], waiting: list[_Position]) -> float:
    """Return how long it must last. The less clear cases have the time-outs of `whyidle run`."""
    if not all(each.is_blocked for each in stuck):
        return UNCLEAR_FACTOR * marks.HANG_AFTER_S
    lines = {line_of(each.spot) for each in waiting}
    if waiting and (stuck or len(lines) > 1):
        return MIN_STILL_S
    if waiting:  # On GPUs, one long step looks like this.
        return marks.HANG_AFTER_S
    if all(each.rank.time.is_in(Activity.INPUT, Activity.BACKWARD).any() for each in stuck):
        return NOBODY_WAITS_FACTOR * marks.HANG_AFTER_S
    return float("inf")  # A server, a notebook or a sleep.


def _is_starting(rank: AttachedRank) -> bool:
    return rank.time.time_us(rank.time.is_in(Activity.STARTING)) > rank.sampled_us / 2


def _who(position: _Position, positions: list[_Position]) -> str:
    if len(positions) == 1:
        return "The job"
    return f"Rank {position.rank.number} (process {position.rank.process.pid})"


def _who_waits(waiting: list[_Position]) -> str:
    return wording.subject([each.rank.number for each in waiting], "waits", "wait")


def _all_wait(waiting: list[_Position]) -> tuple[str, Fix]:
    by_line: dict[str | None, list[_Position]] = {}
    for position in waiting:
        by_line.setdefault(line_of(position.spot), []).append(position)
    evidence = " ".join(f"{_who_waits(those)}{at(line)}." for line, those in by_line.items())
    fix = wording.CHECK_THE_NETWORK
    if len(by_line) > 1:
        fix = wording.SAME_COLLECTIVES
    return evidence, Fix(f"If the job has other nodes, attach there too. {fix.text}")


def _where_it_was(positions: list[_Position], seen_s: float) -> Claim:
    position = min(positions, key=lambda each: each.waits)
    evidence = f"{_who(position, positions)} was in no line of its own."
    if position.spot:
        evidence = (
            f"{_who(position, positions)} spent {position.spot.share:.0%} of it in "
            f"{place(position.spot, 'a library')}{_doing(position)}."
        )
    waiting = [each for each in positions if each.waits and each is not position]
    if waiting:
        evidence += f" {_who_waits(waiting)}{at(line_of(waiting[0].spot))}."
    headline = f"too few steps to judge in {duration(seen_s)}."
    fix = LOOK_LONGER
    if position.rank.attachment.has_ended:
        headline = f"the job ended after {duration(seen_s)}, with too few steps to judge."
        fix = Fix("Start it again under `whyidle run`.")
    elif position.rank.only_evaluates and position.rank.is_stepping:
        headline = f"the job ran its model, but did not train, in {duration(seen_s)}."
        evidence += " It may be validating."
        fix = Fix(f"{fix.text}. If it only does inference, use `whyidle run`.")
    return Claim(INCOMPLETE_DATA, headline, evidence, (fix,), where=line_of(position.spot))


def _doing(position: _Position) -> str:
    time = position.rank.time
    half_us = position.rank.sampled_us / 2
    if position.slow_task:
        return f", in {position.slow_task}"
    if _is_starting(position.rank):
        return ", importing"
    if time.time_us(time.where(activities.waits_on_a_queue) & time.is_in(Activity.INPUT)) > half_us:
        return ", in a loader's workers"
    if position.is_blocked:
        return ", mostly blocked"
    return ""
