"""HANG: no rank makes progress. Time alone cannot prove that, so patience follows the evidence."""

from __future__ import annotations

from collections import Counter

from whyidle.analysis.ranks.last_position import LastPosition
from whyidle.analysis.stacks import classify
from whyidle.journal import marks
from whyidle.model.run import Collective, Run
from whyidle.model.summary import Finding
from whyidle.rules.finding import at, finding, place
from whyidle.units import duration, ranks

# In multiples of the patience for ranks that wait for one that is stuck at a line:
NOBODY_WAITS = 3
UNCLEAR = 15  # It is at work, starting up, outside its loop, or not among those recorded.
CHORE = 90
USUAL_PAUSES = 3  # A hang also outlasts any earlier pause by this factor.

SILENT_AFTER_S = 5
# A process that is seen this long after a collective failed did not break it by dying.
OUTLIVED_S = 0.2
SHORTEST_TIME_OUT_S = 2

_NAMES = {
    marks.DDP_GRADIENTS: "DDP's gradient all-reduce",
    marks.DDP_BUFFERS: "DDP's buffer broadcast",
    marks.DDP_HOOK: "DDP's comm hook",
    marks.DDP_SET_UP: "DDP's set-up",
    marks.FSDP_GATHER: "FSDP's all-gather",
    marks.FSDP_REDUCE: "FSDP's reduce-scatter",
    marks.WAIT_FOR_WORK: "a collective",
}


def named(collective: Collective) -> str:
    return _NAMES.get(collective.operation, collective.operation) + at(collective.where)


def hang(
    run: Run, states: list[LastPosition], missing: list[int], now_unix_s: float | None
) -> Finding | None:
    """`now_unix_s` is known while the job runs."""
    is_alone = len(states) == 1 and not missing
    if not states or (is_alone and not states[0].trains):
        return None  # A server waits for requests.
    living = [state for state in states if not state.ended_unix_s or state.failed_while_waiting]
    if not living and run.status == "running":
        return None
    fewest = min((state.collectives for state in states if state.finished), default=None)
    if fewest is not None and not any(s.waits_in or s.collectives > fewest for s in living):
        return None  # Some ranks are done, and the rest need nothing from them.
    latest_unix_s = max(state.last_sign_unix_s for state in states)
    began_unix_s = max(state.since_unix_s for state in states)
    silent_s = min(SILENT_AFTER_S, run.hang_after_s / 2)
    # One that went silent long after the standstill began is its victim.
    gone = [
        state
        for state in states
        if state.last_sign_unix_s < min(latest_unix_s - silent_s, began_unix_s + silent_s)
        and not state.failed_while_waiting
    ]
    stuck, waiting = _sides(states, gone)
    end_unix_s = now_unix_s or max(state.until_unix_s for state in waiting or stuck)
    quiet_s = end_unix_s - began_unix_s
    if quiet_s < _patience_s(run, stuck, waiting, gone, missing):
        return None

    first = stuck[0]
    for_how_long = f"for {duration(quiet_s)}, " + (
        f"since step {first.steps:,}" if first.steps else "before the first step"
    )
    if waiting or not first.waits_in:
        where = first.waits_in.where if first.waits_in else first.spot and first.spot.where
        evidence = _of_the_stuck(stuck, first in gone, is_alone) + _of_the_waiting(waiting)
        fix = _fix(first, first in gone)
    else:
        where = first.waits_in.where
        evidence = f"{_subject(stuck, 'waits', 'wait')} in {named(first.waits_in)}."
        fix = "Check the network and the GPUs (dmesg), and rerun with NCCL_DEBUG=INFO."
        if missing:
            evidence += f" Nothing is known here of {ranks(missing)}."
            fix = "Give `whyidle report` the other nodes' folders too, and check that they are up."
    found = finding(
        "HANG",
        "critical",
        headline=f"no progress {for_how_long}.",
        evidence=evidence,
        fix=fix,
        cause="mismatch" if first.waits_in and waiting and first not in gone else None,
        where=where or None,
    )
    if waiting:
        found["rank"], found["ranks"] = first.rank, [state.rank for state in stuck]
    return found


def _sides(
    states: list[LastPosition], gone: list[LastPosition]
) -> tuple[list[LastPosition], list[LastPosition]]:
    """The ranks to blame, and those that wait for them."""
    stuck = gone or [state for state in states if not state.waits_in]
    if stuck and not gone:
        # On a GPU the host runs past a collective and blocks later, so count who issued fewest.
        fewest = min(state.collectives for state in stuck)
        stuck = [state for state in stuck if state.collectives == fewest]
    elif not stuck:
        # All wait, so if they are in different calls, the one that is rarely made is the stray.
        company = Counter(state.waits_in for state in states)
        stray = min(states, key=lambda state: (state.times_waited_there, company[state.waits_in]))
        stuck = [state for state in states if state.waits_in == stray.waits_in]
        fewest = min(state.collectives for state in stuck)
        stuck = [state for state in stuck if state.collectives == fewest]
    blamed = {id(state) for state in stuck}
    return stuck, [state for state in states if id(state) not in blamed]


def _patience_s(
    run: Run,
    stuck: list[LastPosition],
    waiting: list[LastPosition],
    gone: list[LastPosition],
    missing: list[int],
) -> float:
    failed_at = [state.until_unix_s for state in waiting if state.failed_while_waiting]
    if failed_at and run.status != "killed":
        alive_until = min(state.ended_unix_s or state.last_sign_unix_s for state in stuck)
        if alive_until > min(failed_at) + OUTLIVED_S:
            return SHORTEST_TIME_OUT_S  # The job's own patience ran out.
    alive = [] if gone else [state for state in stuck if not state.waits_in]
    if any(state.chore == classify.PAUSED for state in alive):
        return float("inf")
    factor = 1 if waiting else NOBODY_WAITS
    unclear = not stuck[0].steps or any(state.is_at_work for state in alive)
    if not waiting:
        unclear |= bool(missing) or not all(state.in_the_loop or state.waits_in for state in stuck)
    if unclear:
        factor = UNCLEAR
    if alive and all(state.chore for state in alive):
        factor = CHORE
    usual_s = max(state.longest_pause_s for state in stuck + waiting)
    return max(factor * run.hang_after_s, USUAL_PAUSES * usual_s)


def _subject(states: list[LastPosition], singular: str, plural: str) -> str:
    names = ranks(state.rank for state in states).capitalize()
    return f"{names} {singular if len(states) == 1 else plural}"


def _of_the_stuck(stuck: list[LastPosition], is_gone: bool, is_alone: bool) -> str:
    first = stuck[0]
    who = "The job" if is_alone else f"Rank {first.rank} on {first.process.host}"
    spot = place(first.spot, "a line that was not sampled")
    if is_gone and first.ended_unix_s:
        text = f"{who} has ended."
    elif is_gone:
        text = f"{who} has gone silent. It was last at {spot}."
    elif first.waits_in:
        text = f"{who} waits in {named(first.waits_in)}, a call that the others have not made."
    else:
        text = f"{who} is at {spot}" + (f", in {first.chore}." if first.chore else ".")
    return text + (f" {_subject(stuck[1:], 'has', 'have')} stopped too." if stuck[1:] else "")


def _of_the_waiting(waiting: list[LastPosition]) -> str:
    if not waiting:
        return ""
    collective = Counter(state.waits_in for state in waiting).most_common(1)[0][0]
    timed_out = any(state.failed_while_waiting for state in waiting)
    subject = _subject(waiting, *(("waited", "waited") if timed_out else ("waits", "wait")))
    return f" {subject} for it" + (f" in {named(collective)}." if collective else ".")


def _fix(first: LastPosition, is_gone: bool) -> str:
    if is_gone and first.ended_unix_s:
        return "Give every rank the same number of batches, or use DDP's join()."
    if is_gone:
        return (
            f"See whether process {first.process.pid} and its node are alive. It may be killed, "
            "stopped, or in native code that holds the GIL."
        )
    if first.waits_in:
        return "Make every rank call the same collectives, in the same order."
    if first.chore:
        return "If it does take this long, raise the timeout of init_process_group."
    return "Find what that line waits for: a lock, a mount, a socket or a loader's worker."
