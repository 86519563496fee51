"""Tells communication from waiting in traces, by matching each kernel with its peers'.

A collective's kernel starts when its rank arrives, and ends for all ranks together. So the
shortest is the transfer, and what any other runs before that is a wait.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from whyidle.analysis.ranks.traffic import Traffic
from whyidle.analysis.traces.collectives import NO_STEP, TracedCollectives
from whyidle.analysis.traces.intervals import Intervals
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective, ProcessGroup

# An allowance for hosts' clocks, which drift apart during a trace, and for a ring's last hops.
MAX_END_SPREAD_US = 1000
# Policy: a group's figures are sure if this share of its kernels' time was matched on all ranks.
MIN_MATCHED_SHARE = 0.75

# A step, an operation and its group.
_Series = tuple[int, str, ProcessGroup | None]


@dataclass(frozen=True)
class TracedTraffic:
    """One rank's collectives. Times are per step or, with no steps, of the whole trace."""

    traffic: list[Traffic]
    waiting_ms: dict[ProcessGroup | None, float]  # The exposed wait that its peers' traces prove.
    # Their communication may hold more waiting: ranks are missing, or their kernels do not match.
    unsure_groups: frozenset[ProcessGroup | None]

    @property
    def waited_ms(self) -> float:
        return sum(self.waiting_ms.values())

    @cached_property
    def sure_communication_ms(self) -> dict[ProcessGroup, float]:
        totals_ms: dict[ProcessGroup, float] = defaultdict(float)
        for each in self.traffic:
            group = each.collective.group
            if group and group not in self.unsure_groups:
                totals_ms[group] += each.communication_ms
        return dict(totals_ms)


def compare_traffic(
    by_rank: dict[int, TracedCollectives],
    step_counts: dict[int, int],
    peer_sets: list[list[int]],
    world_size: int,
) -> dict[int, TracedTraffic]:
    """Return each rank's traffic. A call whose group is unknown is taken to be among peers."""
    peers: dict[int, tuple[int, ...]] = {}
    for ranks in peer_sets:
        peers |= dict.fromkeys(ranks, tuple(each for each in ranks if each in by_rank))
    matcher = _KernelMatcher(by_rank, peers, world_size)
    return {
        rank: measure_traffic(
            calls, step_counts[rank], matcher.transfer_us[rank], matcher.is_sure[rank]
        )
        for rank, calls in by_rank.items()
    }


def with_usual_times(own: TracedTraffic, everyone: Iterable[TracedTraffic]) -> list[Traffic]:
    """Return a rank's traffic, with what the other groups of each dimension take for the same."""
    usual_ms: dict[ProcessGroup, dict[ProcessGroup, float]] = defaultdict(dict)
    own_ms = own.sure_communication_ms
    for other in everyone:
        for (theirs, time_ms), ours in product(other.sure_communication_ms.items(), own_ms):
            is_alike = (theirs.name, theirs.size) == (ours.name, ours.size)
            if is_alike and not any(map(ours.__contains__, theirs.ranks)):
                usual_ms[ours][theirs] = time_ms
    traffic = []
    for each in own.traffic:
        group = each.collective.group
        if group in usual_ms and own_ms[group]:
            ratio = statistics.median(usual_ms[group].values()) / own_ms[group]
            traffic.append(replace(each, usual_ms=ratio * each.communication_ms))
        else:
            traffic.append(each)
    return traffic


class _KernelMatcher:
    """Finds each kernel's transfer time, and whether all ranks of its group bear that out."""

    def __init__(
        self,
        by_rank: dict[int, TracedCollectives],
        peers: dict[int, tuple[int, ...]],
        world_size: int,
    ) -> None:
        self._by_rank = by_rank
        self._world_size = world_size
        self._series = {rank: _series_of(calls) for rank, calls in by_rank.items()}
        self.transfer_us = {rank: calls.end_us - calls.start_us for rank, calls in by_rank.items()}
        self.is_sure = {rank: np.zeros(len(calls.step), bool) for rank, calls in by_rank.items()}
        alike: dict[tuple[int, ...], set[_Series]] = defaultdict(set)
        members_of: dict[ProcessGroup, tuple[int, ...]] = {}
        for rank, all_series in self._series.items():
            for series in all_series:
                group = series[2]
                if group is None:
                    alike[peers[rank]].add(series)
                    continue
                if group not in members_of:
                    members_of[group] = tuple(each for each in by_rank if each in group)
                alike[members_of[group]].add(series)
        for members, of_the_members in alike.items():
            self._match(members, of_the_members)

    def _match(self, members: tuple[int, ...], all_series: set[_Series]) -> None:
        """Match the calls of each series of which all members made equally many."""
        common = []
        for series in all_series:
            counts = {len(self._series[rank].get(series, ())) for rank in members}
            if len(counts) == 1 and 0 not in counts:
                common.append(series)
        if len(members) < 2 or not common:
            return
        rows = [np.concatenate([self._series[rank][each] for each in common]) for rank in members]
        everyone = [self._by_rank[rank] for rank in members]
        end_us = np.stack([calls.end_us[at] for calls, at in zip(everyone, rows, strict=True)])
        start_us = np.stack([calls.start_us[at] for calls, at in zip(everyone, rows, strict=True)])
        least_us = (end_us - start_us).min(axis=0)
        # Where a trace has lost kernels, the same count can be of other calls.
        after_us = end_us - end_us[0]
        after_us -= np.quantile(after_us, 0.5, axis=1, keepdims=True, method="lower")
        is_one_call = np.ptp(after_us, axis=0) <= MAX_END_SPREAD_US + least_us / 2
        sizes = [self._size_of(group) for _, _, group in common]
        counts_by_series = [len(self._series[members[0]][series]) for series in common]
        is_whole = np.repeat(sizes, counts_by_series) == len(members)
        for rank, at in zip(members, rows, strict=True):
            self.transfer_us[rank][at[is_one_call]] = least_us[is_one_call]
            self.is_sure[rank][at] = is_one_call & is_whole

    def _size_of(self, group: ProcessGroup | None) -> int:
        if group is None:
            return self._world_size
        return group.size


def _series_of(calls: TracedCollectives) -> dict[_Series, list[int]]:
    series: dict[_Series, list[int]] = defaultdict(list)
    for row, (step, kind) in enumerate(zip(calls.step.tolist(), calls.kind.tolist(), strict=True)):
        call = calls.kinds[kind]
        if step != NO_STEP and call.operation not in marks.POINT_TO_POINT:
            series[step, call.operation, call.group].append(row)
    return dict(series)


def measure_traffic(
    calls: TracedCollectives,
    step_count: int,
    transfer_us: Floats | None = None,
    is_sure: Mask | None = None,
) -> TracedTraffic:
    """Return a rank's traffic. Without peers to compare, all of a kernel passes for transfer."""
    duration_us = calls.end_us - calls.start_us
    if transfer_us is None or is_sure is None:
        transfer_us = duration_us
        is_sure = np.zeros(len(duration_us), dtype=bool)
    exposed = calls.exposed
    arrived_us = calls.end_us - transfer_us
    transfers = Intervals.between(arrived_us, calls.end_us)
    communication_us = _shared_out(exposed & transfers, arrived_us, calls.end_us)
    waiting_us = _shared_out(exposed - transfers, calls.start_us, arrived_us)
    # The kernels at a trace's edges belong to steps that it does not hold.
    is_counted = (calls.step != NO_STEP) | (step_count == 0)
    if is_sure.any():  # No peer's kernel tells how much of those is waiting.
        communication_us *= is_counted

    def per_step(values: Floats | Mask) -> Floats:
        return _by_kind(calls.kind, values, calls.kinds) / max(step_count, 1)

    has_a_size = is_counted & (calls.size_bytes > 0)
    counts = per_step(is_counted)
    sizes_bytes = per_step(calls.size_bytes * is_counted)
    communication_ms = per_step(communication_us) / 1000
    transfer_ms = per_step(transfer_us * has_a_size) / 1000
    traffic = [
        Traffic(
            call,
            calls=float(counts[kind]),
            size_bytes=float(sizes_bytes[kind]),
            communication_ms=float(communication_ms[kind]),
            in_forward=calls.kind_in_forward[kind],
            transfer_ms=float(transfer_ms[kind]) or None,
        )
        for kind, call in enumerate(calls.kinds)
    ]
    counted_us = _by_group(calls, duration_us * is_counted)
    sure_us = _by_group(calls, duration_us * is_sure)
    unsure = (each for each in counted_us if sure_us[each] < MIN_MATCHED_SHARE * counted_us[each])
    waiting_ms = _by_group(calls, waiting_us / 1000 / max(step_count, 1))
    return TracedTraffic(traffic, waiting_ms, frozenset(unsure))


def _shared_out(intervals: Intervals, start_us: Floats, end_us: Floats) -> Floats:
    """Return each kernel's part of the intervals. Kernels on several streams share an instant."""
    parts_us = intervals.within(start_us, end_us)
    return parts_us * min(intervals.total_us / max(float(parts_us.sum()), 1e-9), 1)


def _by_kind(kind: Ints, values: Floats | Mask, kinds: list[Collective]) -> Floats:
    return np.bincount(kind, values, len(kinds)).astype(float)


def _by_group(calls: TracedCollectives, values: Floats) -> dict[ProcessGroup | None, float]:
    totals: dict[ProcessGroup | None, float] = defaultdict(float)
    for call, total in zip(calls.kinds, _by_kind(calls.kind, values, calls.kinds), strict=True):
        totals[call.group] += float(total)
    return dict(totals)
