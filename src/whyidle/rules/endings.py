"""Findings about how a job stopped, as opposed to how fast it ran."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.ranks.group import clock_offsets_s
from whyidle.analysis.ranks.last_position import LastPosition, find_last_position
from whyidle.analysis.ranks.restarts import Attempt
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Process, Run
from whyidle.model.summary import Finding
from whyidle.rules.death import RESTARTED, TOGETHER_S, death, first_to_die
from whyidle.rules.hang import hang


def endings(run: Run, attempts: list[Attempt], rank_stats: list[StepStats]) -> Iterator[Finding]:
    """The latest comes first."""
    if run.status != "complete":
        if attempts:
            yield from _of(run, attempts[-1].processes, attempts[-1].missing_ranks, rank_stats)
        elif len(trainers := [a.process for a in rank_stats if a.trains]) == 1:
            yield from _of(run, trainers, [], rank_stats)
    failed = [attempt for attempt in attempts[:-1] if attempt.failed]
    if failed:
        yield from _of(run, failed[-1].processes, failed[-1].missing_ranks, rank_stats, True)


def _of(
    run: Run,
    processes: list[Process],
    missing: list[int],
    rank_stats: list[StepStats],
    restarted: bool = False,
) -> Iterator[Finding]:
    members = {id(process) for process in processes}
    offsets_s = clock_offsets_s([a for a in rank_stats if id(a.process) in members])
    if len(offsets_s) < len({process.host for process in processes}):
        offsets_s = _by_last_signs(processes)
    states = [s for p in processes if (s := find_last_position(p, offsets_s[p.host]))]
    is_live = run.status == "running" and not restarted
    now_unix_s = None
    if is_live and states:
        hosts = {process.host for process in processes}
        now_unix_s = max((run.on(h).ended_unix_s or 0) - offsets_s[h] for h in hosts)
    dead = first_to_die(states) if len(states) > 1 or (states and missing) else []
    # While the job runs, a rank that is silent may only be stuck.
    if is_live:
        dead = [state for state in dead if state.process.failure or state.process.error]
    stuck = hang(run, states, missing, now_unix_s)
    if stuck and (is_live or not dead or not _died_first(dead[0], stuck, states)):
        if restarted:
            stuck["severity"], stuck["evidence"] = "warning", f"{stuck['evidence']} {RESTARTED}"
        yield stuck
    elif dead:
        yield death(dead, states, restarted)


def _by_last_signs(processes: list[Process]) -> dict[str, float]:
    """Before ranks have met, their clocks cannot be aligned. So no host is taken to end first."""
    offsets_s: dict[str, float] = {}
    for process in processes:
        offsets_s[process.host] = max(offsets_s.get(process.host, 0), process.last_seen_unix_s or 0)
    earliest_s = min(offsets_s.values())
    return {host: at_s - earliest_s for host, at_s in offsets_s.items()}


def _died_first(dead: LastPosition, stuck: Finding, states: list[LastPosition]) -> bool:
    """A rank that hangs is killed in the end. One that dies can leave the rest to hang."""
    if dead.rank != stuck["rank"]:
        return False
    victims_unix_s = [state.until_unix_s for state in states if state.failed_while_waiting]
    others_unix_s = max(state.until_unix_s for state in states) - TOGETHER_S
    return dead.last_sign_unix_s < min(victims_unix_s, default=others_unix_s)
