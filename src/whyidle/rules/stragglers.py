"""Ranks wait for one another: always for the same ones, or for whichever is last this time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.ranks.waiting import (
    Late,
    RankComparison,
    Rotation,
    find_rotation,
    gain_if_shared_ms,
    gain_without_ms,
)
from whyidle.analysis.steps import phases
from whyidle.model.run import Floats, Ints
from whyidle.model.summary import PHASES, Finding
from whyidle.rules.finding import Evidence
from whyidle.rules.forecast import Gain, loader_floor_ms, loss
from whyidle.rules.lateness_causes import KINDS, Reason, of_a_rotation, of_the_late_rank
from whyidle.units import milliseconds, ranks

STRAGGLER_SHARE = 0.10
# Some rank is last in every step of any job, so more is needed unless batch sizes explain it.
ROTATING_SHARE, UNEVEN_BATCHES_SHARE = 0.15, 0.07
# Waking a process on another core can take this long.
SMALLEST_WAIT_MS = 2


def stragglers(seen: Evidence) -> Iterator[Finding]:
    group = seen.group
    if group is None or group.comparison is None or group.late is None:
        return
    comparison, late = group.comparison, group.late
    joint_ms = gain_without_ms(comparison, late.rows)
    if _matters(seen, joint_ms, STRAGGLER_SHARE):
        kinds = np.array([_kind(excess_ms) for excess_ms in late.excess_ms])
        for kind in dict.fromkeys(kinds):
            yield _late(seen, group, comparison, late, np.flatnonzero(kinds == kind), joint_ms)
    else:
        late, joint_ms = Late(late.rows[:0], late.typical_row, late.excess_ms[:0]), 0
    rotation = find_rotation(comparison, late)
    share = UNEVEN_BATCHES_SHARE if rotation.sizes else ROTATING_SHARE
    if rotation.lost_ms > joint_ms and _matters(seen, rotation.lost_ms, share, by_chance=True):
        yield _rotating(seen, group, rotation)


def crowding_ms(seen: Evidence) -> float:
    """The time for which a rank is ready to run and has no core, which upsets all their timing."""
    return seen.cores.queue_share * seen.steady.mean_ms if seen.cores else 0.0


def _matters(seen: Evidence, lost_ms: float, share: float, by_chance: bool = False) -> bool:
    if by_chance or (seen.cores and seen.cores.per_rank < 1):
        lost_ms -= crowding_ms(seen)
    return lost_ms >= SMALLEST_WAIT_MS and seen.matters(lost_ms, share)


def _kind(excess_ms: Floats) -> str:
    return max(KINDS, key=lambda kind: excess_ms[KINDS[kind]].sum())


def _late(
    seen: Evidence,
    group: RankGroup,
    comparison: RankComparison,
    late: Late,
    which: Ints,
    joint_ms: float,
) -> Finding:
    rows, excess_ms = late.rows[which], late.excess_ms[which[0]]
    culprit, typical = seen.of_row(int(rows[0])), seen.of_row(late.typical_row)
    kind, lost_ms = _kind(excess_ms), float(excess_ms.sum())
    phase = max(KINDS[kind], key=excess_ms.__getitem__)
    elements = comparison.input_elements[[rows[0], late.typical_row]].mean(axis=1)
    reason = of_the_late_rank(culprit, typical, kind, excess_ms, elements)
    if culprit.stats is seen.stats:
        # Not `excess_ms`, which does not know batches that are made by hand for input.
        its, usual = (each.steady.phases_ms for each in (culprit, typical))
        _explain(seen, np.array([its.get(name, 0) - usual.get(name, 0) for name in PHASES]))

    own_ms, usual_ms = comparison.phases_ms[[rows[0], late.typical_row], :, phase].mean(axis=1)
    evidence = (
        f"On host {_machine(culprit)}, {PHASES[phase]} takes {milliseconds(own_ms)} against "
        f"{milliseconds(usual_ms)} on rank {group.rank_of(late.typical_row)}."
        f"{_company(group, rows)} {reason.evidence}"
    )
    # Ranks that wait give their loaders time to catch up, which they would then lose.
    most_ms = max(seen.steady.mean_ms - loader_floor_ms(typical), 0)
    gain_ms = min(gain_without_ms(comparison, rows), most_ms)
    if reason.cause == "larger_batches":  # That work does not go away: the others take it on.
        gain_ms = min(gain_ms, gain_if_shared_ms(comparison.own_ms))
    found = _finding(
        seen, kind, lost_ms, reason, evidence, Gain(gain_ms, None, min(joint_ms, most_ms))
    )
    found["rank"], found["ranks"] = group.rank_of(rows[0]), sorted(map(group.rank_of, rows))
    whom, share = "it" if len(rows) == 1 else "them", min(seen.share(lost_ms), 1)
    found["headline"] = f"the others wait for {whom} {share:.0%} of the time."
    return found


def _finding(
    seen: Evidence, kind: str, lost_ms: float, reason: Reason, evidence: str, gain: Gain
) -> Finding:
    found = loss(
        seen,
        reason.kind or kind,
        lost_ms,
        "waits for whichever rank is last",
        evidence=evidence.strip(),
        fix=reason.fix,
        cause=reason.cause,
        where=reason.where,
        gain=gain,
        frees_the_loader=True,
    )
    if found["severity"] == "info":
        found["severity"] = "warning"  # It gains little only while another rank is as late.
    return found


def _explain(seen: Evidence, excess_ms: Floats) -> None:
    for name, time_ms in zip(PHASES, np.maximum(excess_ms, 0), strict=True):
        seen.explained_ms[name] += time_ms
    seen.explained_ms["launches"] += max(excess_ms[[phases.BACKWARD, phases.OPTIMIZER]].sum(), 0)


def _machine(culprit: Evidence) -> str:
    gpus = [gpu["index"] for gpu in culprit.own_gpus]
    return culprit.stats.process.host + (f", GPU {gpus[0]}" if gpus else "")


def _company(group: RankGroup, rows: Ints) -> str:
    if len(rows) == 1:
        return ""
    hosts = {group.rank_stats[row].process.host for row in rows}
    neighbours = sum(stats.process.host in hosts for stats in group.rank_stats)
    names = ranks(map(group.rank_of, rows))
    if neighbours > len(rows):
        return f" In all, {names} are late."
    nodes = "that whole node" if len(hosts) == 1 else f"{len(hosts):,} whole nodes"
    return f" That goes for {nodes}: {names}."


def _rotating(seen: Evidence, group: RankGroup, rotation: Rotation) -> Finding:
    over_ms = rotation.over_median_ms
    kind = _kind(over_ms)
    reason = of_a_rotation(seen, kind, rotation)
    evidence = (
        f"No one rank is to blame: rank {group.rank_of(rotation.most_often_row)} is last most "
        f"often, in {rotation.most_often_share:.0%} of the steps. {reason.evidence}"
    )
    # Work can only be shared out evenly. A pause can go altogether.
    gain_ms = rotation.lost_ms
    if kind != "COMPUTE_STRAGGLER" or reason.kind:
        gain_ms = max(gain_ms, float(over_ms.sum()))
        _explain(seen, over_ms)
        if reason.kind == "INPUT_STRAGGLER":
            seen.explained_ms["input"] += gain_ms
    return _finding(seen, kind, rotation.lost_ms, reason, evidence, Gain(gain_ms, rotation.lost_ms))
