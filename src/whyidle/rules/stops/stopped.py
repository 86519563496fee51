"""Decides whether a job that stopped has hung, or lost a rank."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.facts import Facts
from whyidle.analysis.ranks.group import clock_offsets_s
from whyidle.analysis.ranks.last_position import LastPosition, find_last_positions
from whyidle.analysis.ranks.time_outs import job_end
from whyidle.model.claims import Claim
from whyidle.model.process import Process
from whyidle.rules.earlier import Earlier
from whyidle.rules.stops.death import (
    TOGETHER_S,
    crashed_in_a_collective,
    death_claim,
    first_to_die,
    with_those_stopped,
)
from whyidle.rules.stops.hang import Hang, find_hang
from whyidle.rules.stops.hang_claim import hang_claim


def hang_or_death(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise HANG or RANK_DIED for the last attempt, and then for the last failed one before it."""
    if facts.run is None:
        return
    attempts = facts.selection.attempts
    if facts.run.status != "complete" or facts.run.was_stopped_at_a_limit:
        trainers = [stats.process for stats in facts.selection.everyone if stats.trains]
        if attempts:
            yield from _judge(facts, attempts[-1].processes, attempts[-1].missing_ranks)
        elif len(trainers) == 1:
            yield from _judge(facts, trainers, [])
    failed = [attempt for attempt in attempts[:-1] if attempt.failed]
    if failed:
        yield from _judge(facts, failed[-1].processes, failed[-1].missing_ranks, was_restarted=True)


def _judge(
    facts: Facts, processes: list[Process], missing_ranks: list[int], was_restarted: bool = False
) -> Iterator[Claim]:
    run = facts.run
    assert run
    if not was_restarted and _has_just_taken_a_step(facts, processes):
        return
    offsets_s = _clock_offsets_s(facts, processes)
    end = job_end(run, processes)
    positions = with_those_stopped(find_last_positions(run, processes, offsets_s, end))
    if not positions:
        return
    if run.status == "complete" and not was_restarted:  # Whoever died, the limit ended it.
        hang = find_hang(replace(run, status="killed"), positions, missing_ranks, None)
        if hang:
            yield hang_claim(hang, was_restarted)
        return
    dead = []
    if len(positions) > 1 or missing_ranks:
        dead = first_to_die(positions)
    is_live = run.status == "running" and not was_restarted
    now_unix_s = None
    if is_live:
        hosts = {process.host for process in processes}
        now_unix_s = max((run.on(host).ended_unix_s or 0) - offsets_s[host] for host in hosts)
        # While the job runs, a rank that is silent may only be stuck.
        dead = [rank for rank in dead if rank.process.failure or rank.process.error]
    hang = find_hang(run, positions, missing_ranks, now_unix_s)
    if not dead and not missing_ranks and len(positions) > 1:
        dead = crashed_in_a_collective(positions)
    if hang and not (dead and _died_before_the_hang(dead[0], hang, positions)):
        yield hang_claim(hang, was_restarted)
    elif dead:
        yield death_claim(dead, positions, was_restarted)


def _has_just_taken_a_step(facts: Facts, processes: list[Process]) -> bool:
    """Return whether a live job plainly goes on, which saves reading each rank again."""
    run = facts.run
    assert run
    if run.status != "running" or any(each.failure or each.error for each in processes):
        return False
    members = {id(process) for process in processes}
    pauses_s = [
        (run.nodes.get(stats.process.host, run).ended_unix_s or math.inf) - stats.edges_unix_s[2]
        for stats in facts.selection.everyone
        if id(stats.process) in members
    ]
    return len(pauses_s) == len(processes) and max(pauses_s) < run.hang_after_s / 2


def _clock_offsets_s(facts: Facts, processes: list[Process]) -> dict[str, float]:
    """Return how far each host's clock is ahead, going by when its ranks met the others."""
    members = {id(process) for process in processes}
    everyone = facts.selection.everyone
    offsets_s = clock_offsets_s([stats for stats in everyone if id(stats.process) in members])
    if len(offsets_s) >= len({process.host for process in processes}):
        return offsets_s
    # Before ranks have met, their clocks cannot be aligned. So no host is taken to end first.
    last_unix_s: dict[str, float] = {}
    for process in processes:
        seen_unix_s = process.last_seen_unix_s or 0
        last_unix_s[process.host] = max(last_unix_s.get(process.host, 0), seen_unix_s)
    earliest_unix_s = min(last_unix_s.values())
    return {host: unix_s - earliest_unix_s for host, unix_s in last_unix_s.items()}


def _died_before_the_hang(dead: LastPosition, hang: Hang, positions: list[LastPosition]) -> bool:
    """Tell a rank that died and left the rest hanging from one that hung and was then killed."""
    if not hang.waiting or dead.rank not in (rank.rank for rank in hang.root.ranks):
        return False
    victims_unix_s = [rank.until_unix_s for rank in positions if rank.failed_while_waiting]
    others_unix_s = max(rank.until_unix_s for rank in positions) - TOGETHER_S
    return dead.end_unix_s < min(victims_unix_s, default=others_unix_s)
