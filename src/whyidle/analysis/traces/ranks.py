"""Compares the ranks whose traces were read, in the same terms as those of a run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from whyidle.analysis.ranks.comparison import RankComparison
from whyidle.analysis.ranks.experts import ExpertLoad, measure_expert_load
from whyidle.analysis.ranks.peers import connected
from whyidle.analysis.ranks.waiting import LATE_STEP_SHARE, Late, find_late
from whyidle.analysis.stages.bubble import PipelineTimes
from whyidle.analysis.traces.collectives import TracedCollectives
from whyidle.analysis.traces.stages import hand_overs_of, pipeline_times, ranks_by_stage
from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.analysis.traces.traffic import TracedTraffic, compare_traffic
from whyidle.model.arrays import Floats, Ints

# One step cannot tell a late rank from a rank that was late once.
MIN_COMPARED_STEPS = 2
# A process may touch GPU 0 once while it works on another.
STRAY_SHARE = 0.1


@dataclass(frozen=True)
class TracedPeers:
    """The own work of the busiest rank and its peers, side by side."""

    devices: list[DeviceTotals]  # In the comparison's rows.
    comparison: RankComparison

    def rank_of(self, row: int) -> int:
        return self.devices[row].rank or 0

    @cached_property
    def unrecorded_ms(self) -> Floats:
        """Return each rank's time in a step that its trace lost, or that the profiler took."""
        totals_ms = [(each.window_us - each.judged_us) / 1000 for each in self.devices]
        return np.divide(totals_ms, [len(each.steps.step_us) for each in self.devices])

    @cached_property
    def late(self) -> Late:
        """Return the late ranks, less those that one step or the profiler itself makes late."""
        late = find_late(self.comparison)
        own_ms = self.comparison.own_ms
        behind_ms = without_the_worst_step(own_ms[late.rows] - own_ms[late.typical_row])
        behind_ms -= self.unrecorded_ms[late.rows]
        kept = behind_ms >= LATE_STEP_SHARE * self.comparison.step_ms
        return replace(late, rows=late.rows[kept], excess_ms=late.excess_ms[kept])


@dataclass(frozen=True)
class TracedRanks:
    """What the traces of several ranks show together."""

    by_rank: dict[int, DeviceTotals]
    step_count: int  # That all of them hold.
    traffic: dict[int, TracedTraffic]  # By rank.
    peers: TracedPeers | None
    stages: list[list[int]]  # The ranks of each, if they are whole pipelines.
    pipeline: PipelineTimes | None
    experts: ExpertLoad | None

    @property
    def pace_setter(self) -> DeviceTotals | None:
        """Return the device that the others wait for, if the traces tell."""
        if self.peers and len(self.peers.late.rows):
            return self.peers.devices[int(self.peers.late.rows[0])]
        is_sure = self.traffic and not any(each.unsure_groups for each in self.traffic.values())
        if is_sure and not self.stages:
            return self.by_rank[min(self.traffic, key=lambda each: self.traffic[each].waited_ms)]
        if self.stages or self.step_count >= MIN_COMPARED_STEPS:
            return _busiest(list(self.by_rank.values()))
        return None


def without_the_worst_step(times_ms: Floats) -> Floats:
    """Return the mean over the last axis, less its largest value.

    A trace has few steps, and ranks start their profilers at different times.
    """
    mean_ms: Floats = np.sort(times_ms, axis=-1)[..., :-1].mean(axis=-1)
    return mean_ms


def working_devices(trace: TraceTotals) -> list[DeviceTotals]:
    most_us = max((device.busy.total_us for device in trace.devices), default=0)
    return [device for device in trace.devices if device.busy.total_us >= STRAY_SHARE * most_us]


def compare_traced_ranks(devices: list[DeviceTotals], world_size: int) -> TracedRanks | None:
    """Return None unless several ranks communicate, and have steps in common."""
    ranked = [
        device
        for device in devices
        if device.rank is not None
        and (device.collectives or "collective" in device.steps.phases_us)
    ]
    by_rank = {device.rank or 0: device for device in ranked}
    if len(by_rank) != len(ranked) or len(ranked) < 2:
        return None
    shared = reduce(np.intersect1d, (device.steps.numbers for device in ranked))
    counts = {np.count_nonzero(np.isin(device.steps.numbers, shared)) for device in ranked}
    if not len(shared) or counts != {len(shared)}:
        return None

    calls = {rank: device.collectives for rank, device in by_rank.items() if device.collectives}
    stages = ranks_by_stage(by_rank)
    peer_sets = stages or _peer_sets(by_rank, calls)
    busiest = _busiest(ranked)
    peers = None
    for ranks in peer_sets:
        if busiest.rank in ranks and len(ranks) > 1 and len(shared) >= MIN_COMPARED_STEPS:
            others = [device for device in ranked if stages and device.rank not in ranks]
            peers = _side_by_side([by_rank[rank] for rank in ranks], others, shared)
    pipeline = None
    if stages:
        pipeline = pipeline_times(by_rank, stages)
    step_counts = {rank: len(by_rank[rank].steps.step_us) for rank in calls}
    return TracedRanks(
        by_rank=by_rank,
        step_count=len(shared),
        traffic=compare_traffic(calls, step_counts, peer_sets, world_size),
        peers=peers,
        stages=stages,
        pipeline=pipeline,
        experts=measure_expert_load(
            {rank: each.routed for rank, each in calls.items() if each.routed}
        ),
    )


def _busiest(devices: list[DeviceTotals]) -> DeviceTotals:
    return max(devices, key=lambda device: device.steps.own_us.mean())


def _peer_sets(
    by_rank: dict[int, DeviceTotals], calls: dict[int, TracedCollectives]
) -> list[list[int]]:
    """Return the ranks that collectives join. Stages that are not known each stand alone."""
    if any(map(hand_overs_of, by_rank.values())):
        return [[rank] for rank in by_rank]
    groups = {kind.group for each in calls.values() for kind in each.kinds}
    if None in groups or len(calls) < len(by_rank):
        return [list(by_rank)]
    return connected(by_rank, (group.ranks for group in groups if group))


def _side_by_side(
    devices: list[DeviceTotals], other_stages: list[DeviceTotals], shared: Ints
) -> TracedPeers:
    parts_us = [each.steps.parts_us[np.isin(each.steps.numbers, shared)] for each in devices]
    tokens = np.zeros((len(devices), len(shared)))
    for row, device in enumerate(devices):
        if device.collectives:
            tokens[row] = [device.collectives.tokens.get(step, 0) for step in shared.tolist()]
    comparison = RankComparison(
        step_count=len(shared),
        phases_ms=(np.stack(parts_us) / 1000).astype(np.float32),
        input_elements=tokens,
        traffic=[],
        updates=1,
        # Communication is measured kernel by kernel. Here, it only must not count as waiting.
        own_communication_ms=np.full(len(devices), np.inf),
        other_stages_ms=max((each.steps.own_us.mean() / 1000 for each in other_stages), default=0),
    )
    return TracedPeers(devices, comparison)


def pace_setter(devices: list[DeviceTotals], compared: TracedRanks | None) -> DeviceTotals:
    """Return the device that the others wait for. If none waits, return the least busy."""
    waited_for = compared and compared.pace_setter
    if waited_for:
        return waited_for
    if any(device.communication_us for device in devices):
        return min(devices, key=lambda each: each.exposed_communication_us / max(each.window_us, 1))
    return min(devices, key=lambda each: each.busy_us / max(each.judged_us, 1))
