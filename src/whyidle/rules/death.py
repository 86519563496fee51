"""RANK_DIED: one rank's end brings down the others, whose errors then bury its own."""

from __future__ import annotations

import signal

from whyidle.analysis.ranks.last_position import LastPosition
from whyidle.model.summary import Finding
from whyidle.rules.finding import at, finding
from whyidle.units import ranks, signal_name

# Journals are written every 0.4 s, so ends that are closer than this cannot be put in order.
TOGETHER_S = 1.5
RESTARTED = "The job was restarted."
_ASKED_TO_STOP = ("KeyboardInterrupt", "SignalException")


def first_to_die(states: list[LastPosition]) -> list[LastPosition]:
    """Empty if all ended together, as when the job is cancelled or every rank hits one bug."""
    others = [state for state in states if not state.failed_while_waiting]
    failed = [state for state in others if _is_known_to_have_failed(state, states)]
    if failed:
        alike = {(state.process.error, state.process.error_where) for state in failed}
        ends = list(map(_end_unix_s, failed))
        together = failed[0].process.error or max(ends) - min(ends) < TOGETHER_S
        if len(failed) == len(states) and len(alike) == 1 and together:
            return []
        return [min(failed, key=_end_unix_s)]
    if not others:
        return []
    first_unix_s = min(map(_end_unix_s, others))
    early = [state for state in others if _end_unix_s(state) < first_unix_s + TOGETHER_S]
    # A rank that dies is not often in a collective, where those that are then killed mostly are.
    early = [state for state in early if not state.waits_in] or early
    victims = [state.until_unix_s for state in states if state.failed_while_waiting]
    if any(state.process.error in _ASKED_TO_STOP for state in states):
        return []
    if victims and first_unix_s <= min(victims):
        return early
    outlived = max(map(_end_unix_s, states)) > first_unix_s + 2 * TOGETHER_S
    return [state for state in early if not state.ended_unix_s] if outlived else []


def _end_unix_s(state: LastPosition) -> float:
    return state.ended_unix_s or state.last_sign_unix_s


def _is_known_to_have_failed(state: LastPosition, states: list[LastPosition]) -> bool:
    process = state.process
    if process.error or process.failure is None:
        return bool(process.error) and process.error not in _ASKED_TO_STOP
    if process.failure.returncode != -signal.SIGTERM:
        return True
    # After the first failure, the supervisor itself sends SIGTERM to the rest.
    neighbours = (other.process for other in states if other.process.host == process.host)
    return process.failure.order == min(its.failure.order for its in neighbours if its.failure)


def death(dead: list[LastPosition], states: list[LastPosition], restarted: bool) -> Finding:
    first, process = dead[0], dead[0].process
    # A killed rank's last marks are lost, but no rank finishes a step without it.
    witnessed = [s.steps for s in states if s.failed_while_waiting and first.ended_unix_s is None]
    steps = max(first.steps, min(witnessed, default=0))
    code = process.failure.returncode if process.failure else None
    if process.error:
        how, fix = f"raised {process.error}{at(process.error_where)}", "Start from its traceback."
    elif code is not None and code < 0:
        how, fix = f"was killed by {signal_name(-code)}", "Look at the end of its output."
        if code == -signal.SIGKILL:
            fix = "Look for the out-of-memory killer in that host's dmesg, or for a pre-emption."
    elif code:
        how, fix = f"exited with status {code}", "Look at the end of its output."
    elif first.ended_unix_s:
        how = "exited while others still had collectives to make"
        fix = "Give every rank the same number of batches, or use DDP's join()."
    else:
        how = "vanished without a word"
        fix = "Look in that host's dmesg for the out-of-memory killer or a GPU's Xid error."
    evidence = f"Rank {first.rank} on {process.host} {how}."
    if dead[1:]:
        evidence += f" So did {ranks(state.rank for state in dead[1:])}."
    evidence += f" {RESTARTED}" if restarted else " Other ranks' errors follow from that."
    found = finding(
        "RANK_DIED",
        "warning" if restarted else "critical",
        headline=f"its last step was {steps:,}." if steps else "it ended before its first step.",
        evidence=evidence,
        fix=fix,
        cause="restarted" if restarted else None,
        where=process.error_where,
    )
    found["rank"], found["ranks"] = first.rank, [state.rank for state in dead]
    return found
