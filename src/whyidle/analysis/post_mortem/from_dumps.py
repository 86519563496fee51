"""Gives each dump its rank, and leaves out those of an earlier job."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from whyidle.analysis.post_mortem.position import Members, Position
from whyidle.model.post_mortem import DEFAULT_GROUP, MAX_RANKS, Dump

# A policy: the hosts' clocks are taken to agree this well.
CLOCK_SKEW_S = 300
# The numbers in a path, from its end, that are tried as the rank.
TRIED_NUMBERS = 6

_RANK = re.compile(r"(?<!local[_-])(?<!local)(?<!node[_-])rank[_=.-]?(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class DumpedRanks:
    """The ranks that left a dump."""

    positions: dict[int, Position]
    world_size: int | None
    is_numbered: bool  # Otherwise the files' names give no ranks, and the numbers are made up.
    stale_names: list[str]


def dumped_ranks(dumps: list[Dump]) -> DumpedRanks:
    recorded = [dump for dump in dumps if dump.calls or dump.members]  # Else it was switched off.
    current = _of_the_last_job(recorded)
    kept = set(map(id, current))
    stale_names = [dump.path.name for dump in recorded if id(dump) not in kept]
    world_size = max((len(dump.members.get(DEFAULT_GROUP, ())) for dump in current), default=0)
    numbers = next((each for each in _numberings(current) if _fits(each, current)), None)
    is_numbered = numbers is not None
    if numbers is None:
        numbers = _made_up_numbers(current)
        current = list(map(_without_peers, current))
    positions = {}
    # Where a rank has several, the newest stands, and then the one with stacks.
    for rank, dump in sorted(zip(numbers, current, strict=True), key=lambda pair: _worth(pair[1])):
        groups: dict[str | None, Members] = {
            name: Members(ranks, is_whole=True) for name, ranks in dump.members.items()
        }
        positions[rank] = Position(rank, dump.calls, groups, dump.path.name)
    _add_unlisted_groups(positions)
    return DumpedRanks(positions, world_size or None, is_numbered, stale_names)


def _add_unlisted_groups(positions: dict[int, Position]) -> None:
    """Where no members are listed, a group has at least the ranks that made a call in it."""
    callers: dict[str | None, list[int]] = {}
    for rank, position in sorted(positions.items()):
        for group in {call.group for call in position.calls if call.sequence}:
            if group not in position.groups:
                callers.setdefault(group, []).append(rank)
                position.groups[group] = Members(callers[group], is_whole=False)


def _worth(dump: Dump) -> tuple[float, bool]:
    return max(dump.span_unix_s or [0]), any(call.frames for call in dump.calls)


def _of_the_last_job(dumps: list[Dump]) -> list[Dump]:
    """Leave out a dump that ends before the newest one begins. A rank overwrites only its own."""
    spans = [dump.span_unix_s for dump in dumps if dump.span_unix_s]
    if not spans:
        return dumps
    newest = max(dumps, key=_worth)
    assert newest.span_unix_s
    # A late rank may have issued its call a whole time-out after the others.
    timeout_s = max((call.timeout_s or 0 for call in newest.calls), default=0)
    since_unix_s = newest.span_unix_s[0] - timeout_s - CLOCK_SKEW_S
    return [dump for dump in dumps if not dump.span_unix_s or dump.span_unix_s[1] >= since_unix_s]


def _numberings(dumps: list[Dump]) -> Iterator[list[int]]:
    """Yield the ways in which the paths may give the ranks, the likeliest first."""
    paths = [f"{dump.path.parent.name}/{dump.path.name}" for dump in dumps]
    named = [_RANK.findall(path) for path in paths]
    if all(named):
        yield [int(found[-1]) for found in named]
    if len(dumps) == 1:  # Its folder's number would pass for any rank.
        paths = [dumps[0].path.name]
    numbers = [re.findall(r"\d{1,18}", path) for path in paths]
    copies = [dump.path.parent / re.split(r"\.[a-z]", dump.path.name)[0] for dump in dumps]
    for place in range(1, min([TRIED_NUMBERS, *map(len, numbers)]) + 1):
        ranks = [int(found[-place]) for found in numbers]
        # Only one file in two formats may repeat a number.
        if len(set(ranks)) == len(set(zip(ranks, copies, strict=True))):
            yield ranks


def _fits(ranks: list[int], dumps: list[Dump]) -> bool:
    return all(
        rank < MAX_RANKS and all(rank in group for group in _own_groups(dump))
        for rank, dump in zip(ranks, dumps, strict=True)
    )


def _own_groups(dump: Dump) -> list[tuple[int, ...]]:
    names = {DEFAULT_GROUP, *(call.group for call in dump.calls)}
    return [ranks for name, ranks in dump.members.items() if name in names]


def _made_up_numbers(dumps: list[Dump]) -> list[int]:
    """Give each dump a rank that is in all of its groups."""
    numbers: list[int] = []
    taken: set[int] = set()
    highest = 0
    candidates: dict[tuple[tuple[int, ...], ...], Iterator[int]] = {}  # By the groups.
    for dump in dumps:
        groups = tuple(_own_groups(dump))
        if groups not in candidates:
            shared = set(groups[0] if groups else range(len(dumps))).intersection(*groups[1:])
            candidates[groups] = iter(sorted(shared))
        number = next((rank for rank in candidates[groups] if rank not in taken), highest + 1)
        numbers.append(number)
        taken.add(number)
        highest = max(highest, number)
    return numbers


def _without_peers(dump: Dump) -> Dump:
    return replace(dump, calls=[replace(call, peer=None) for call in dump.calls])
