"""Follows a stopped job's waits, from group to group, to the ranks that hold up the rest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from whyidle.analysis.ranks.last_position import LastPosition
from whyidle.model.process import Collective

# Ranks often call these from different branches of an `if`, and they still meet.
_CALLED_FROM_BRANCHES = ("barrier", "broadcast", "reduce", "gather", "scatter")
_OF_EQUAL_SIZES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_OTHER_END = {"send": "recv", "recv": "send"}
# A policy: a call is a stray if another that ranks wait in has been made this many times as often.
STRAY_FACTOR = 2


class State(Enum):
    """Why the ranks at the end of the chain of waits do not move."""

    ELSEWHERE = auto()  # They are in no collective.
    SILENT = auto()  # They have stopped writing their journals.
    ON_THE_DEVICE = auto()  # Their devices are stuck, in no collective that is on record.
    IN_ANOTHER_CALL = auto()
    WITH_ANOTHER_SIZE = auto()
    ARRIVED = auto()  # So has every recorded rank of their group.


@dataclass(frozen=True)
class Root:
    """The ranks that all others wait for, directly or through other ranks."""

    ranks: list[LastPosition]
    state: State
    unknown_ranks: list[int] = field(default_factory=list)  # Of the group in which all arrived.


@dataclass(frozen=True)
class _PendingCall:
    """A collective, the ranks that wait in it, and the recorded ranks that it lacks."""

    call: Collective
    waiters: list[LastPosition]
    absent: set[int]

    @cached_property
    def times(self) -> int:
        """Return how often the call has been made."""
        return max(rank.calls[self.call] for rank in self.waiters)

    @property
    def is_certain(self) -> bool:
        return any(rank.wait and not rank.wait.is_presumed for rank in self.waiters)


def find_root(positions: list[LastPosition], missing_ranks: list[int]) -> Root:
    """Return the root of the waits. Nothing is known of `missing_ranks`."""
    by_rank = {rank.rank: rank for rank in positions}
    pending_calls = _pending_calls(by_rank)
    awaited_ranks = set().union(*(pending.absent for pending in pending_calls))
    awaited = [rank for rank in positions if rank.rank in awaited_ranks]
    full = [pending for pending in pending_calls if pending.is_certain and not pending.absent]

    elsewhere = [rank for rank in awaited if not rank.wait]
    # A batch of sends and receives is on record by only one of its peers.
    if not elsewhere and all(pending.call.peer is not None for pending in full):
        elsewhere = [rank for rank in positions if not rank.wait and not rank.finished]
    if elsewhere or not pending_calls:
        return Root(_furthest_behind(elsewhere or positions, pending_calls), State.ELSEWHERE)
    if full:
        return _root_in(full[0], by_rank, missing_ranks)
    on_the_device = [rank for rank in awaited if rank.wait and rank.wait.is_presumed]
    if on_the_device:
        return Root(_furthest_behind(on_the_device, pending_calls), State.ON_THE_DEVICE)
    if not awaited:
        return Root([rank for rank in positions if rank.wait], State.ON_THE_DEVICE, missing_ranks)
    return Root(_stray(_in_the_cycle(pending_calls)).waiters, State.IN_ANOTHER_CALL)


def takes_part(rank: int, call: Collective) -> bool:
    """Return whether another rank's call needs this rank."""
    if call.peer is not None:
        return rank == call.peer
    return call.group is None or rank in call.group


def _pending_calls(by_rank: dict[int, LastPosition]) -> list[_PendingCall]:
    waiters_in: defaultdict[tuple[Collective, int | None], list[LastPosition]] = defaultdict(list)
    for rank in by_rank.values():
        if rank.wait and rank.wait.collective.peer is None:
            waiters_in[rank.wait.collective, None].append(rank)
        elif rank.wait:  # Two ranks that receive from the same peer do not meet.
            waiters_in[rank.wait.collective, rank.rank].append(rank)
    pending_calls = []
    for (call, _), waiters in waiters_in.items():
        foremost = max(waiters, key=lambda rank: rank.calls[call])
        members = _members(call, by_rank)
        absent = {rank.rank for rank in members if not _has_arrived(rank, call, foremost)}
        pending_calls.append(_PendingCall(call, waiters, absent))
    return pending_calls


def _members(call: Collective, by_rank: dict[int, LastPosition]) -> list[LastPosition]:
    numbers: Iterable[int] = by_rank
    if call.peer is not None:
        numbers = [call.peer]
    elif call.group:
        numbers = call.group.ranks
    return [by_rank[number] for number in numbers if number in by_rank]


def _has_arrived(rank: LastPosition, call: Collective, waiter: LastPosition) -> bool:
    if rank.wait is None:
        return False  # If it started the call and then stuck, it is to blame all the same.
    if call.peer is not None:
        wanted = _transfers(waiter, call.operation, rank.rank)
        return _transfers(rank, _OTHER_END.get(call.operation), waiter.rank) >= wanted
    own = rank.wait.collective
    is_the_same = own == call
    if call.operation in _CALLED_FROM_BRANCHES:
        is_the_same = (own.operation, own.group) == (call.operation, call.group)
    if is_the_same and not rank.wait.is_presumed:
        return True
    return rank.calls[call] >= waiter.calls[call]


def _transfers(rank: LastPosition, operation: str | None, peer: int) -> int:
    wanted = (operation, peer)
    return sum(times for call, times in rank.calls.items() if (call.operation, call.peer) == wanted)


def _furthest_behind(
    suspects: list[LastPosition], pending_calls: list[_PendingCall]
) -> list[LastPosition]:
    """Return those that lack the most calls. The rest may be waiting where no hook sees it."""
    # Only a rank with a collective under way is aborted by NCCL's watchdog.
    suspects = [rank for rank in suspects if not rank.was_aborted] or suspects

    def calls_lacking(rank: LastPosition) -> int:
        if not pending_calls:
            return -rank.calls.total()
        needed = (pending for pending in pending_calls if rank.rank in pending.absent)
        return max((pending.times - rank.calls[pending.call] for pending in needed), default=0)

    most = max(map(calls_lacking, suspects))
    return [rank for rank in suspects if calls_lacking(rank) == most]


def _root_in(
    full: _PendingCall, by_rank: dict[int, LastPosition], missing_ranks: list[int]
) -> Root:
    sizes_kib = {rank.rank: rank.wait.size_kib for rank in full.waiters if rank.wait}
    ranks_with = Counter(size_kib for size_kib in sizes_kib.values() if size_kib is not None)
    if full.call.operation in _OF_EQUAL_SIZES and len(ranks_with) > 1:
        usual_kib = ranks_with.most_common(1)[0][0]
        odd = [rank for rank in full.waiters if sizes_kib[rank.rank] not in (usual_kib, None)]
        return Root(odd, State.WITH_ANOTHER_SIZE)
    first = full.waiters[0]
    others = [rank for rank in _members(full.call, by_rank) if rank is not first]
    unknown_ranks = [rank for rank in missing_ranks if takes_part(rank, full.call)]
    return Root([first, *others], State.ARRIVED, unknown_ranks)


def _in_the_cycle(pending_calls: list[_PendingCall]) -> list[_PendingCall]:
    """Return those that wait for each other, without those that only wait for these."""
    while True:
        awaited = set().union(*(pending.absent for pending in pending_calls))
        kept = [
            each for each in pending_calls if any(rank.rank in awaited for rank in each.waiters)
        ]
        if len(kept) in (0, len(pending_calls)):
            return pending_calls
        pending_calls = kept


def _stray(pending_calls: list[_PendingCall]) -> _PendingCall:
    """Return the one whose call is rarely made or, failing that, that fewest ranks are in."""
    most = max(pending.times for pending in pending_calls)

    def how_usual(pending: _PendingCall) -> tuple[bool, int, int]:
        return pending.times * STRAY_FACTOR > most, len(pending.waiters), pending.times

    return min(pending_calls, key=how_usual)
