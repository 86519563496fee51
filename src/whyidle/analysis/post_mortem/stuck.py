"""Follows who waits for whom, through every group, to the call at which the job first stuck."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from whyidle.analysis.post_mortem.position import (
    Members,
    Position,
    is_one_collective,
    issued_late,
    signature,
)
from whyidle.model.post_mortem import Call

# A limit on time and memory, for all waits together. A job needs a few for each rank.
MAX_LOOK_UPS = 2_000_000

_NOT_KNOWN = Members((), is_whole=False)


class Outcome(Enum):
    """What the positions show. Where they show several things, the first here is the cause."""

    MISMATCH = auto()  # The ranks made different calls under one number.
    ABSENT = auto()  # A rank is known not to have made the call in time, and waits for nothing.
    LEFT_BEHIND = auto()  # A rank never saw a call end, though its peers went on to finish more.
    NETWORK = auto()  # Every member made the same call.
    DEADLOCK = auto()  # Ranks wait for each other in different calls.
    OUT_OF_STEP = auto()  # Some finished a collective that others did not.
    SILENT = auto()  # Nothing is known of some who are waited for.
    STALLED_TRANSFER = auto()  # A send and its receive were both made.


@dataclass(frozen=True)
class Stuck:
    """A call that did not finish, and the ranks that differ from those who wait in it."""

    outcome: Outcome
    call: Call
    waiting: list[int]
    others: list[int] = field(default_factory=list)
    others_call: Call | None = None  # The one that they made instead, or last.
    alike: list[int] = field(default_factory=list)  # They hold up other calls in the same way.


@dataclass
class _Wait:
    """One unfinished call, and where each rank that it needs stands."""

    call: Call
    members: Members
    waiting: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    blocked: list[int] = field(default_factory=list)  # They wait in another call.
    absent: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)


def find_stuck(positions: dict[int, Position], world: Members) -> Stuck | None:
    """Return None if no rank waits."""
    waits = _waits(positions)
    if not waits:
        return None
    found = [stuck for wait in waits for stuck in _judge(wait, positions)]
    found += _deadlock(waits, positions)
    found += _silence(waits, positions, world, must_answer=not found)
    first = min(found, key=lambda stuck: (stuck.outcome.value, -len(stuck.waiting)))
    if first.outcome not in (Outcome.ABSENT, Outcome.LEFT_BEHIND):
        return first
    alike = {rank for each in found if each.outcome is first.outcome for rank in each.others}
    return replace(first, alike=sorted(alike - set(first.others)))


def _waits(positions: dict[int, Position]) -> list[_Wait]:
    waits: dict[tuple[object, ...], _Wait] = {}
    for rank, position in sorted(positions.items()):
        for number, call in enumerate(position.waits_in):
            members = position.groups.get(call.group, _NOT_KNOWN)
            key: tuple[object, ...] = (call.group, call.sequence, *members.ranks[:2])
            if call.sequence is None:
                key = (rank, number)
                members = _peer_of(call, members)
            wait = waits.setdefault(key, _Wait(call, members))
            wait.waiting.append(rank)
            if call.frames and not wait.call.frames:
                wait.call = call
    room = MAX_LOOK_UPS
    for wait in waits.values():
        if len(wait.members.ranks) > room:
            wait.members = _NOT_KNOWN
        room -= len(wait.members.ranks)
        for rank in sorted(set(wait.members.ranks) - set(wait.waiting)):
            _list_for(positions.get(rank), wait).append(rank)
    return list(waits.values())


def _peer_of(call: Call, group: Members) -> Members:
    if call.peer is None or call.peer >= len(group.ranks):
        return _NOT_KNOWN
    return Members([group.ranks[call.peer]], is_whole=True)


def _list_for(position: Position | None, wait: _Wait) -> list[int]:
    call = wait.call
    if position is None:
        return wait.unknown
    if call.is_point_to_point:
        if _counterpart(position, call, wait.waiting[0]):
            return wait.waiting
    elif position.has_finished(call):
        return wait.finished
    if position.waits_in:
        return wait.blocked
    if position.tells_of(call.group):
        return wait.absent
    return wait.unknown


def _counterpart(peer: Position, call: Call, rank: int) -> Call | None:
    """Return the receive in which the peer waits for this send of `rank`, or the other way."""
    group = peer.groups.get(call.group, _NOT_KNOWN)
    for other in peer.waits_in:
        is_opposite = other.group == call.group and other.operation != call.operation
        if is_opposite and rank in _peer_of(other, group).ranks:
            return other
    return None


def _judge(wait: _Wait, positions: dict[int, Position]) -> Iterator[Stuck]:
    call = wait.call
    if wait.absent:
        last = positions[wait.absent[0]].calls[-1:]
        yield Stuck(Outcome.ABSENT, call, wait.waiting, wait.absent, next(iter(last), None))
    if call.sequence is None:
        if len(wait.waiting) == 2:
            yield _transfer(wait, positions)
        return
    calls = _calls_by_rank(wait, positions)
    yield from _mismatch(calls, positions)
    late = [rank for same in _by_source(calls, positions) for rank in issued_late(same)]
    if late:
        waiting = sorted(set(wait.waiting) - set(late))
        yield Stuck(Outcome.ABSENT, call, waiting or wait.waiting, late, calls[late[0]])
    if wait.blocked or wait.absent:
        return
    if _is_left_behind(wait, positions):
        yield Stuck(Outcome.LEFT_BEHIND, call, wait.finished, wait.waiting)
    is_compared = all(rank in calls and calls[rank].operation for rank in wait.finished)
    if not is_compared:
        ahead = positions[wait.finished[0]].waits_in
        if ahead or not wait.unknown:
            their_call = next(iter(ahead), None)
            yield Stuck(Outcome.OUT_OF_STEP, call, wait.waiting, wait.finished, their_call)
    elif wait.members.is_whole and not wait.unknown:
        yield Stuck(Outcome.NETWORK, call, wait.waiting, wait.finished)


def _is_left_behind(wait: _Wait, positions: dict[int, Position]) -> bool:
    """Only dumps can tell this from calls that differed, some of which end on one side."""
    following = replace(wait.call, sequence=(wait.call.sequence or 0) + 1)
    peers = [positions[rank] for rank in wait.finished]
    went_on = all(peer.dump_name and peer.has_finished(following) for peer in peers)
    return went_on and len(peers) >= len(wait.waiting)


def _calls_by_rank(wait: _Wait, positions: dict[int, Position]) -> dict[int, Call]:
    members = sorted(wait.waiting + wait.finished + wait.blocked)
    calls = {rank: positions[rank].own_call(wait.call) for rank in members}
    return {rank: call for rank, call in calls.items() if call}


def _by_source(calls: dict[int, Call], positions: dict[int, Position]) -> list[dict[int, Call]]:
    """Part the dumps' calls from the log's, which differ in their names and their clocks."""
    dumped = {rank: call for rank, call in calls.items() if positions[rank].dump_name}
    return [dumped, {rank: call for rank, call in calls.items() if rank not in dumped}]


def _mismatch(calls: dict[int, Call], positions: dict[int, Position]) -> Iterator[Stuck]:
    for comparable in _by_source(calls, positions):
        alike = defaultdict(list)
        for rank, call in comparable.items():
            if call.operation:
                alike[signature(call)].append(rank)
        if len(alike) > 1:
            most, *rest = sorted(alike.values(), key=len, reverse=True)
            strays = [rank for ranks in rest for rank in ranks]
            yield Stuck(Outcome.MISMATCH, calls[most[0]], most, strays, calls[strays[0]])


def _transfer(wait: _Wait, positions: dict[int, Position]) -> Stuck:
    rank, peer = wait.waiting
    other = _counterpart(positions[peer], wait.call, rank)
    assert other
    # Of several between the same two, the first of each side belong together.
    own = _counterpart(positions[rank], other, peer) or wait.call
    if (other.elements, other.dtype) != (own.elements, own.dtype):
        return Stuck(Outcome.MISMATCH, own, [rank], [peer], other)
    return Stuck(Outcome.STALLED_TRANSFER, own, sorted(wait.waiting))


def _deadlock(waits: list[_Wait], positions: dict[int, Position]) -> Iterator[Stuck]:
    waits_of = defaultdict(list)
    for number, wait in enumerate(waits):
        for rank in wait.waiting:
            waits_of[rank].append(number)
    needs = {
        number: {other for rank in wait.blocked for other in waits_of[rank]}
        for number, wait in enumerate(waits)
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = [waits[number] for number in error.args[1][1:]]
        # Only the ranks that another of these calls needs have a part in it.
        needed = {rank for wait in cycle for rank in wait.blocked}
        sides = [([rank for rank in wait.waiting if rank in needed], wait.call) for wait in cycle]
        (most, call), *rest = sorted(sides, key=lambda side: -len(side[0]))
        strays = sorted({rank for side, _ in rest for rank in side} - set(most))
        if strays:
            yield Stuck(Outcome.DEADLOCK, call, most, strays, positions[strays[0]].waits_in[0])


def _silence(
    waits: list[_Wait], positions: dict[int, Position], world: Members, must_answer: bool
) -> Iterator[Stuck]:
    """Yield those who may be the ones waited for. Where a group is not known, any rank may be."""
    first = [wait for wait in waits if not wait.blocked] or waits
    silent = {rank for wait in first for rank in wait.unknown}
    if not all(wait.members.is_whole for wait in first):
        silent |= set(_not_waiting(world.ranks, positions))
    if silent or must_answer:
        most = max(first, key=lambda wait: (len(wait.waiting), bool(wait.call.frames)))
        waiting = [
            rank for wait in first if _is_like(wait.call, most.call) for rank in wait.waiting
        ]
        yield Stuck(Outcome.SILENT, most.call, sorted(set(waiting)), sorted(silent))


def _is_like(call: Call, other: Call) -> bool:
    if call.sequence is None and other.sequence is None:
        return call.operation == other.operation
    return is_one_collective(call, other)


def _not_waiting(ranks: Collection[int], positions: dict[int, Position]) -> Iterable[int]:
    return (rank for rank in ranks if rank not in positions or not positions[rank].waits_in)
