"""Finds which ranks are peers: those that collectives join, short of a pipeline's other stages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.process import Collective, ProcessGroup


@dataclass(frozen=True)
class Peers:
    """The sets of ranks that can be compared. Ranks of a pipeline form one for each stage."""

    sets: list[list[int]]  # Global ranks. Empty if a pipeline's stages are not known.
    is_a_pipeline: bool
    across_stages: frozenset[ProcessGroup | None] = frozenset()

    def joins_stages(self, call: Collective) -> bool:
        """Return whether a rank waits here for other stages, as it does by design."""
        return self.is_a_pipeline and (call.is_point_to_point or call.group in self.across_stages)


def find_peers(by_rank: dict[int, AlignedSteps]) -> Peers:
    groups = {
        kind.group
        for aligned in by_rank.values()
        for kind in aligned.kinds
        if not kind.is_point_to_point
    }
    transfers = {rank: _stage_transfers(aligned) for rank, aligned in by_rank.items()}
    if not any(transfers.values()):
        if None in groups or not groups:
            return Peers([list(by_rank)], False)
        return Peers(connected(by_rank, (group.ranks for group in groups if group)), False)

    pairs = [[rank, kind.peer] for rank, kinds in transfers.items() for kind in kinds]
    known_pairs = [[rank, peer] for rank, peer in pairs if rank is not None and peer is not None]
    if not known_pairs:
        return Peers([], True)
    pipelines = connected(by_rank, known_pairs)
    pipeline_of = {rank: number for number, ranks in enumerate(pipelines) for rank in ranks}
    within = {group for group in groups if group and _is_within_a_stage(group, pipeline_of)}
    stages = connected(by_rank, (group.ranks for group in within))
    return Peers(stages, True, frozenset(groups - within))


def _stage_transfers(aligned: AlignedSteps) -> list[Collective]:
    """Return a rank's sends and receives, if it makes them in every step as a stage does.

    Ranks that average their gradients hold the same layers, whatever else they send each other,
    as in ring attention.
    """
    replicas = {kind.group for kind in aligned.kinds if kind.operation in marks.GRADIENT_REDUCTIONS}

    def leaves_the_stage(kind: Collective) -> bool:
        if kind.operation not in marks.POINT_TO_POINT:
            return False
        return kind.peer is None or not any(group and kind.peer in group for group in replicas)

    chosen: Mask = np.array([leaves_the_stage(kind) for kind in aligned.kinds])
    if not chosen.any():
        return []
    _, detailed = aligned.in_detail()
    if np.count_nonzero(chosen[detailed.call_kind]) < detailed.steps.sum():
        return []
    return [kind for kind in aligned.kinds if leaves_the_stage(kind)]


def _is_within_a_stage(group: ProcessGroup, pipeline_of: dict[int, int]) -> bool:
    pipelines = [pipeline_of[rank] for rank in group.ranks if rank in pipeline_of]
    return len(set(pipelines)) == len(pipelines)


def connected(ranks: Iterable[int], links: Iterable[list[int]]) -> list[list[int]]:
    """Return the sets of ranks that the links join, directly or through others."""
    parent: dict[int, int] = {}

    def root_of(rank: int) -> int:
        while parent.setdefault(rank, rank) != rank:
            parent[rank] = parent[parent[rank]]
            rank = parent[rank]
        return rank

    for linked in links:
        for rank in linked[1:]:
            parent[root_of(rank)] = root_of(linked[0])
    sets: dict[int, list[int]] = {}
    for rank in ranks:
        sets.setdefault(root_of(rank), []).append(rank)
    return list(sets.values())
