"""Measures communication: the least time that any rank of a collective's own group spent in it."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective

# A group's ranks, or None for all that are compared.
_Members = tuple[range, ...] | None


@dataclass(frozen=True)
class Traffic:
    """One line's collectives of one kind, in one group. All figures are per step."""

    collective: Collective
    calls: float
    size_bytes: float
    communication_ms: float
    in_forward: bool = False
    usual_ms: float | None = None  # What the other groups that make the same calls take for them.
    transfer_ms: float | None = None  # With the part that overlap hides. Only a trace has it.


@dataclass(frozen=True)
class TrafficTotals:
    """Some of one rank's traffic, and its sums per step."""

    traffic: list[Traffic]

    @property
    def communication_ms(self) -> float:
        return sum(each.communication_ms for each in self.traffic)

    @property
    def size_bytes(self) -> float:
        return sum(each.size_bytes for each in self.traffic)

    @property
    def calls(self) -> float:
        """Return the calls that start an exchange, and do not only wait for one."""
        waits = {marks.WAIT_FOR_WORK}
        if any(each.collective.operation == marks.DDP_HOOK for each in self.traffic):
            waits.add(marks.DDP_GRADIENTS)
        return sum(each.calls for each in self.traffic if each.collective.operation not in waits)


@dataclass(frozen=True)
class Communication:
    """The ranks' time in collectives that is no wait for a late rank. Times are per step."""

    traffic: list[Traffic]  # Of the rank that waits least.
    by_row_ms: Floats
    between_stages_ms: Floats  # By row: in collectives with a pipeline's other stages.


@dataclass(frozen=True)
class _Calls:
    """One rank's calls in one group."""

    aligned: AlignedSteps
    of_the_group: Mask  # By kind.

    def rows(self) -> tuple[Ints, Ints]:
        """Return each call's row among all of the rank's, and its aligned step."""
        step = np.arange(len(self.aligned.calls)).repeat(self.aligned.calls)
        at = self.of_the_group[self.aligned.call_kind].nonzero()[0]
        return at, step[at]

    @property
    def kinds(self) -> list[Collective]:
        return [self.aligned.kinds[kind] for kind in np.flatnonzero(self.of_the_group)]


@dataclass(frozen=True)
class _Least:
    """The least time that any member of a group spent in its calls."""

    alike: Mask  # By aligned step: all members made as many calls in it.
    call_us: Floats  # For each call in those steps.
    step_us: Floats  # By aligned step. In the others, only such totals can be compared.
    ms: float  # Per step.


@dataclass(frozen=True)
class Weights:
    """How many aligned steps each stands for, which in a sample is more than one."""

    of_counts: Floats
    of_times: Floats
    step_count: int  # The ordinary steps in all of those.


def measure_communication(
    ranks: list[AlignedSteps], weights: Weights, joins_stages: Callable[[Collective], bool]
) -> Communication:
    """Measure the aligned steps, which are the same on each rank."""
    ms_per_us = 1 / 1000 / weights.step_count
    members: dict[_Members, dict[int, _Calls]] = defaultdict(dict)  # Then by row.
    inside_ms = np.zeros(len(ranks))
    between_stages_ms = np.zeros(len(ranks))
    for row, aligned in enumerate(ranks):
        weighted_us = aligned.call_us * weights.of_times.repeat(aligned.calls)
        by_kind_ms = np.bincount(aligned.call_kind, weighted_us, len(aligned.kinds)) * ms_per_us
        own = np.array([not joins_stages(kind) for kind in aligned.kinds])
        inside_ms[row] = by_kind_ms.sum()
        between_stages_ms[row] = by_kind_ms @ ~own
        groups = [_members_of(kind, len(ranks)) for kind in aligned.kinds]
        for group in dict.fromkeys(groups):
            of_the_group = own & np.array([each == group for each in groups])
            if of_the_group.any():
                members[group][row] = _Calls(aligned, of_the_group)

    least = {group: _least_of(list(calls.values()), weights) for group, calls in members.items()}
    by_row_ms = np.zeros(len(ranks))
    for group, calls in members.items():
        by_row_ms[list(calls)] += least[group].ms
    # Where one group is slow, the others wait for it in their next collective.
    pace_setter = int((inside_ms - by_row_ms).argmin())
    traffic = []
    for group, calls in members.items():
        if pace_setter in calls:
            usual_ratio = _usual_ratio(group, members, least)
            traffic += _traffic(calls[pace_setter], least[group], weights, usual_ratio)
    return Communication(traffic, by_row_ms, between_stages_ms)


def _members_of(call: Collective, compared_count: int) -> _Members:
    if call.group is None or call.group.size >= compared_count:
        return None
    return call.group.ranges


def _least_of(members: list[_Calls], weights: Weights) -> _Least:
    step_count = len(weights.of_times)
    alike = np.ones(step_count, dtype=bool)
    step_us = np.full(step_count, np.inf)
    first_steps = members[0].rows()[1]
    first_counts = np.bincount(first_steps, minlength=step_count)
    for calls in members:
        at, step = calls.rows()
        alike &= np.bincount(step, minlength=step_count) == first_counts
        step_us = np.minimum(step_us, np.bincount(step, calls.aligned.call_us[at], step_count))

    def alike_us(calls: _Calls) -> Floats:
        at, step = calls.rows()
        return calls.aligned.call_us[at[alike[step]]].astype(float)

    call_us = functools.reduce(np.minimum, map(alike_us, members))
    by_step_us = np.bincount(first_steps[alike[first_steps]], call_us, step_count)
    total_us = np.where(alike, by_step_us, step_us) @ weights.of_times
    return _Least(alike, call_us, step_us, float(total_us) / 1000 / weights.step_count)


def _usual_ratio(
    group: _Members, members: dict[_Members, dict[int, _Calls]], least: dict[_Members, _Least]
) -> float | None:
    """Return the median time of the other groups that make the same calls, over this one's."""

    def calls_of(each: _Members) -> set[tuple[str, str | None, int, str | None]]:
        kinds = next(iter(members[each].values())).kinds
        return {
            (kind.operation, kind.where, kind.group.size, kind.group.name)
            for kind in kinds
            if kind.group
        }

    if group is None or not least[group].ms:
        return None
    same = calls_of(group)
    others_ms = [
        least[other].ms
        for other in members
        if other and members[other].keys().isdisjoint(members[group]) and calls_of(other) == same
    ]
    if not others_ms:
        return None
    return statistics.median(others_ms) / least[group].ms


def _traffic(
    calls: _Calls, least: _Least, weights: Weights, usual_ratio: float | None
) -> list[Traffic]:
    aligned = calls.aligned
    at, step = calls.rows()
    own_us = np.bincount(step, aligned.call_us[at], len(least.alike))
    time_us = aligned.call_us[at] * (least.step_us / np.maximum(own_us, 1))[step]
    time_us[least.alike[step]] = least.call_us
    counted = weights.of_counts[step]
    counts, kib, us = (
        np.bincount(aligned.call_kind[at], values, len(aligned.kinds)) / weights.step_count
        for values in (counted, aligned.call_kib[at] * counted, time_us * weights.of_times[step])
    )
    traffic = []
    for kind in np.flatnonzero(counts):
        time_ms = float(us[kind]) / 1000
        traffic.append(
            Traffic(
                aligned.kinds[kind],
                calls=float(counts[kind]),
                size_bytes=float(kib[kind]) * 1024,
                communication_ms=time_ms,
                in_forward=bool(aligned.kind_in_forward[kind]),
                usual_ms=usual_ratio and usual_ratio * time_ms,
            )
        )
    return traffic
