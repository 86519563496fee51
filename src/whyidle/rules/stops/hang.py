"""HANG: no rank makes progress. The clearer the evidence, the sooner a pause counts as one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from whyidle.analysis.ranks.last_position import LastPosition
from whyidle.analysis.stacks import classify
from whyidle.model.claims import Claim, Fix
from whyidle.model.kinds import HANG
from whyidle.model.run import Run
from whyidle.model.summary import Severity
from whyidle.rules.explanation import Explanation
from whyidle.rules.stops.death import EQUAL_BATCHES, RESTARTED
from whyidle.rules.wording import collective_name, line_of, place
from whyidle.units import duration, ranks

# --hang-after is the time-out for ranks that wait for one that is stuck at a line. It is this many
# times as long if no rank waits for the stuck one,
NOBODY_WAITS_FACTOR = 3
# if that is at work, starting up, outside its loop, or not among those recorded,
UNCLEAR_FACTOR = 15
# or if it is doing something that is known to take long, such as saving a checkpoint.
SLOW_TASK_FACTOR = 90
# A hang also outlasts any earlier pause by this factor.
EARLIER_PAUSE_FACTOR = 3

SILENT_AFTER_S = 5
# A process that is seen this long after a collective failed did not break it by dying.
OUTLIVED_S = 0.2
MIN_TIME_OUT_S = 2


@dataclass(frozen=True)
class Hang:
    """Who is stuck, who waits for them, and for how long."""

    stuck: list[LastPosition]
    waiting: list[LastPosition]
    is_silent: bool  # The stuck ranks have stopped writing their journals.
    missing_ranks: list[int]
    duration_s: float


def find_hang(
    run: Run, positions: list[LastPosition], missing_ranks: list[int], now_unix_s: float | None
) -> Hang | None:
    """Return the hang, if the pause has lasted long enough. `now_unix_s` is set for a live job."""
    if not _could_hang(run, positions, missing_ranks):
        return None
    began_unix_s = max(rank.since_unix_s for rank in positions)
    silent = _silent_ranks(run, positions, began_unix_s)
    stuck = silent or _stuck_ranks(positions)
    blamed = {id(rank) for rank in stuck}
    waiting = [rank for rank in positions if id(rank) not in blamed]
    end_unix_s = now_unix_s or max(rank.until_unix_s for rank in waiting or stuck)
    hang = Hang(stuck, waiting, bool(silent), missing_ranks, end_unix_s - began_unix_s)
    if hang.duration_s < _time_out_s(run, hang):
        return None
    return hang


def _could_hang(run: Run, positions: list[LastPosition], missing_ranks: list[int]) -> bool:
    if len(positions) == 1 and not missing_ranks and not positions[0].trains:
        return False  # A server waits for requests.
    living = [rank for rank in positions if not rank.ended_unix_s or rank.failed_while_waiting]
    if not living and run.status == "running":
        return False
    finished_counts = [rank.collectives for rank in positions if rank.finished]
    if not finished_counts:
        return True
    # Some ranks are done. The rest hang only if they need something from those.
    return any(rank.waits_in or rank.collectives > min(finished_counts) for rank in living)


def _silent_ranks(
    run: Run, positions: list[LastPosition], began_unix_s: float
) -> list[LastPosition]:
    """Return those that went silent as the pause began. One that did so later is its victim."""
    silent_s = min(SILENT_AFTER_S, run.hang_after_s / 2)
    latest_unix_s = max(rank.last_sign_unix_s for rank in positions)
    before_unix_s = min(latest_unix_s - silent_s, began_unix_s + silent_s)
    return [
        rank
        for rank in positions
        if rank.last_sign_unix_s < before_unix_s and not rank.failed_while_waiting
    ]


def _stuck_ranks(positions: list[LastPosition]) -> list[LastPosition]:
    suspects = [rank for rank in positions if not rank.waits_in]
    if not suspects:
        # All wait, so if they are in different calls, the one that is rarely made is the stray.
        ranks_in = Counter(rank.waits_in for rank in positions)
        stray = min(positions, key=lambda rank: (rank.times_waited_there, ranks_in[rank.waits_in]))
        suspects = [rank for rank in positions if rank.waits_in == stray.waits_in]
    # On a GPU the host runs past a collective and blocks later, so count who issued fewest.
    fewest = min(rank.collectives for rank in suspects)
    return [rank for rank in suspects if rank.collectives == fewest]


def _time_out_s(run: Run, hang: Hang) -> float:
    stuck = hang.stuck
    failed_unix_s = [rank.until_unix_s for rank in hang.waiting if rank.failed_while_waiting]
    if failed_unix_s and run.status != "killed":
        alive_until_unix_s = min(rank.ended_unix_s or rank.last_sign_unix_s for rank in stuck)
        if alive_until_unix_s > min(failed_unix_s) + OUTLIVED_S:
            return MIN_TIME_OUT_S  # The job's own time-out has fired.
    at_a_line = [rank for rank in stuck if not rank.waits_in and not hang.is_silent]
    if any(rank.slow_task == classify.PAUSED for rank in at_a_line):
        return float("inf")

    is_unclear = not stuck[0].steps or any(rank.is_at_work for rank in at_a_line)
    if not hang.waiting:
        is_outside_the_loop = not all(rank.in_the_loop or rank.waits_in for rank in stuck)
        is_unclear = is_unclear or bool(hang.missing_ranks) or is_outside_the_loop
    if at_a_line and all(rank.slow_task for rank in at_a_line):
        factor = SLOW_TASK_FACTOR
    elif is_unclear:
        factor = UNCLEAR_FACTOR
    elif not hang.waiting:
        factor = NOBODY_WAITS_FACTOR
    else:
        factor = 1
    longest_pause_s = max(rank.longest_pause_s for rank in stuck + hang.waiting)
    return max(factor * run.hang_after_s, EARLIER_PAUSE_FACTOR * longest_pause_s)


def hang_claim(hang: Hang, was_restarted: bool) -> Claim:
    first = hang.stuck[0]
    since = "before the first step"
    if first.steps:
        since = f"since step {first.steps:,}"
    explanation = _explain(hang)
    evidence = explanation.evidence
    urgency: Severity | None = None
    if was_restarted:
        evidence += f" {RESTARTED}"
        urgency = "warning"
    blamed: tuple[int, ...] = ()
    if hang.waiting:
        blamed = tuple(rank.rank for rank in hang.stuck)
    return Claim(
        HANG,
        f"no progress for {duration(hang.duration_s)}, {since}.",
        evidence,
        explanation.fixes,
        cause=explanation.cause,
        where=explanation.where,
        ranks=blamed,
        urgency=urgency,
    )


def _explain(hang: Hang) -> Explanation:
    first = hang.stuck[0]
    where = line_of(first.spot)
    if first.waits_in:
        where = first.waits_in.where
    if first.waits_in and not hang.waiting:  # All are in the same collective.
        evidence = f"{_subject(hang.stuck, 'waits', 'wait')} in {collective_name(first.waits_in)}."
        fix = "Check the network and the GPUs (dmesg), and rerun with NCCL_DEBUG=INFO."
        if hang.missing_ranks:
            evidence += f" Nothing is known here of {ranks(hang.missing_ranks)}."
            fix = "Give `whyidle report` the other nodes' folders too, and check that they are up."
        return Explanation(evidence, (Fix(fix),), where=where)
    cause = None
    if first.waits_in and not hang.is_silent:
        cause = "mismatch"
    evidence = _where_the_stuck_are(hang) + _where_the_others_wait(hang.waiting)
    return Explanation(evidence, (_fix(first, hang.is_silent),), cause, where)


def _subject(positions: list[LastPosition], singular: str, plural: str) -> str:
    names = ranks(rank.rank for rank in positions).capitalize()
    if len(positions) == 1:
        return f"{names} {singular}"
    return f"{names} {plural}"


def _where_the_stuck_are(hang: Hang) -> str:
    first, *others = hang.stuck
    who = f"Rank {first.rank} on {first.process.host}"
    if not others and not hang.waiting and not hang.missing_ranks:
        who = "The job"
    spot = place(first.spot, "a line that was not sampled")
    if hang.is_silent and first.ended_unix_s:
        text = f"{who} has ended."
    elif hang.is_silent:
        text = f"{who} has gone silent. It was last at {spot}."
    elif first.waits_in:
        call = collective_name(first.waits_in)
        text = f"{who} waits in {call}, a call that the others have not made."
    elif first.slow_task:
        text = f"{who} is at {spot}, in {first.slow_task}."
    else:
        text = f"{who} is at {spot}."
    if others:
        text += f" {_subject(others, 'has', 'have')} stopped too."
    return text


def _where_the_others_wait(waiting: list[LastPosition]) -> str:
    if not waiting:
        return ""
    subject = _subject(waiting, "waits", "wait")
    if any(rank.failed_while_waiting for rank in waiting):
        subject = _subject(waiting, "waited", "waited")
    collective = Counter(rank.waits_in for rank in waiting).most_common(1)[0][0]
    if collective:
        return f" {subject} for it in {collective_name(collective)}."
    return f" {subject} for it."


def _fix(first: LastPosition, is_silent: bool) -> Fix:
    if is_silent and first.ended_unix_s:
        return EQUAL_BATCHES
    if is_silent:
        return Fix(
            f"See whether process {first.process.pid} and its node are alive. It may be killed, "
            "stopped, or in native code that holds the GIL."
        )
    if first.waits_in:
        return Fix("Make every rank call the same collectives, in the same order.")
    if first.slow_task:
        return Fix("If it does take this long, raise the timeout of init_process_group.")
    return Fix("Find what that line waits for: a lock, a mount, a socket or a loader's worker.")
