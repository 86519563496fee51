"""When waiting for other ranks is worth a finding, and its headline. A run and a trace share it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.ranks.comparison import RankComparison
from whyidle.analysis.ranks.experts import ExpertLoad
from whyidle.analysis.ranks.waiting import (
    Late,
    Rotation,
    find_rotation,
    gain_without_ms,
)
from whyidle.analysis.steps.phases import IN_THE_MODEL
from whyidle.analysis.steps.work_per_step import WORK_MARGIN
from whyidle.model.arrays import Floats, Ints
from whyidle.model.claims import Baseline
from whyidle.model.kinds import Kind
from whyidle.rules.ranks.why_late import PHASES_OF

# Lower than one rank's own thresholds, since every other rank loses this time too.
MIN_STRAGGLER_SHARE = 0.10
# Some rank is last in every step of any job, so more is needed unless batch sizes explain it.
MIN_ROTATING_SHARE = 0.15
MIN_UNEVEN_BATCHES_SHARE = 0.07
# Waking a process on another core can take this long.
MIN_WAIT_MS = 2


@dataclass(frozen=True)
class Lateness:
    """The waiting that is worth a finding."""

    late: Late
    joint_ms: float  # The gain if none of those were late.
    rotation: Rotation | None

    def by_kind(self) -> dict[Kind, Ints]:
        """Return the positions in `late` of the ranks that are late in each way."""
        kinds = [kind_of(excess_ms) for excess_ms in self.late.excess_ms]
        return {kind: np.flatnonzero([each is kind for each in kinds]) for kind in kinds}


def judge_lateness(
    comparison: RankComparison,
    late: Late,
    step: Baseline,
    experts: ExpertLoad | None,
    rank_of: Callable[[int], int],
    *,
    late_by_chance_ms: float = 0.0,
    rotating_by_chance_ms: float = 0.0,
) -> Lateness:
    """Apply the thresholds to the waiting that neither uneven experts nor chance explain."""
    explained_rows = late.rows[:0]
    if experts:
        beyond = _beyond_experts(comparison, late, experts, rank_of, step)
        explained_rows = np.setdiff1d(late.rows, beyond.rows)
        late = beyond
        rotating_by_chance_ms += experts.lost_ms
    joint_ms = gain_without_ms(comparison, late.rows)
    if not matters(step, joint_ms - late_by_chance_ms, MIN_STRAGGLER_SHARE):
        late = replace(late, rows=late.rows[:0], excess_ms=late.excess_ms[:0])
        joint_ms = 0
    rotation = find_rotation(comparison, replace(late, rows=np.append(late.rows, explained_rows)))
    min_share = MIN_ROTATING_SHARE
    if rotation.sizes:
        min_share = MIN_UNEVEN_BATCHES_SHARE
    beyond_chance_ms = rotation.lost_ms - rotating_by_chance_ms
    if rotation.lost_ms > joint_ms and matters(step, beyond_chance_ms, min_share):
        return Lateness(late, joint_ms, rotation)
    return Lateness(late, joint_ms, None)


def matters(step: Baseline, lost_ms: float, min_share: float) -> bool:
    return lost_ms >= MIN_WAIT_MS and step.matters(lost_ms, min_share)


def kind_of(excess_ms: Floats) -> Kind:
    return max(PHASES_OF, key=lambda kind: excess_ms[PHASES_OF[kind]].sum())


def _beyond_experts(
    comparison: RankComparison,
    late: Late,
    experts: ExpertLoad,
    rank_of: Callable[[int], int],
    step: Baseline,
) -> Late:
    """Return the ranks that would still be late if their experts got as many tokens as the rest."""
    explained_ms = np.array([experts.excess_ms.get(rank_of(row), 0.0) for row in late.rows])
    explained_ms -= experts.excess_ms.get(rank_of(late.typical_row), 0.0)
    if experts.is_persistent and matters(step, experts.lost_ms, MIN_UNEVEN_BATCHES_SHARE):
        # Work on those tokens can also follow the last all-to-all, as a first layer's backward.
        model_ms = comparison.means_ms[:, IN_THE_MODEL].sum(axis=1)
        growth = WORK_MARGIN * experts.most_tokens / max(experts.fewest_tokens, 1)
        is_busiest = [rank_of(row) == experts.busiest_rank for row in late.rows]
        in_proportion = model_ms[late.rows] <= growth * model_ms[late.typical_row]
        in_the_model_ms = late.excess_ms[:, IN_THE_MODEL].sum(axis=1)
        explained_ms = np.where(
            np.logical_and(is_busiest, in_proportion), in_the_model_ms, explained_ms
        )
    left_ms = late.excess_ms.sum(axis=1) - explained_ms
    kept = [matters(step, each_ms, MIN_STRAGGLER_SHARE) for each_ms in left_ms]
    return replace(late, rows=late.rows[kept], excess_ms=late.excess_ms[kept])


def late_headline(step: Baseline, lost_ms: float, rank_count: int) -> str:
    whom = "them"
    if rank_count == 1:
        whom = "it"
    return f"the others wait for {whom} {min(step.share(lost_ms), 1):.0%} of the time."


def rotating_headline(step: Baseline, rotation: Rotation) -> str:
    share = min(step.share(rotation.lost_ms), 1)
    return f"{share:.0%} of each step waits for whichever rank is last."


def no_one_to_blame(rotation: Rotation, rank_of: Callable[[int], int]) -> str:
    return (
        f"No one rank is to blame: rank {rank_of(rotation.most_often_row)} is last most often, "
        f"in {rotation.most_often_share:.0%} of the steps."
    )
