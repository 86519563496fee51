"""The four stragglers: ranks wait for the same ones each step, or for whichever is last."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.experts import measure_expert_load
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.ranks.waiting import (
    Late,
    Rotation,
    gain_if_shared_ms,
    gain_without_ms,
)
from whyidle.model.arrays import Ints
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import COMPUTE_STRAGGLER, INPUT_STRAGGLER, Kind
from whyidle.model.summary import PHASES
from whyidle.rules.earlier import Earlier
from whyidle.rules.ranks.lateness import (
    MIN_UNEVEN_BATCHES_SHARE,
    judge_lateness,
    kind_of,
    late_headline,
    matters,
    no_one_to_blame,
    rotating_headline,
)
from whyidle.rules.ranks.uneven_tokens import UNEVEN_TOKENS, uneven_experts
from whyidle.rules.ranks.why_late import PHASES_OF, Reason, explain_late_rank, explain_rotation
from whyidle.units import milliseconds, ranks


def stragglers(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise a straggler when the others wait for some ranks for 10% of a step or more."""
    rank = facts.rank
    group = facts.group
    if rank is None or group is None or group.comparison is None or group.late is None:
        return
    experts = measure_expert_load(
        {stats.process.rank or 0: stats.routed for stats in group.rank_stats if stats.routed}
    )
    if experts and matters(rank.step, experts.lost_ms, MIN_UNEVEN_BATCHES_SHARE):
        yield uneven_experts(experts, rank.step)
    queue_ms = 0.0
    if rank.cores and rank.cores.per_rank < 1:
        queue_ms = rank.core_wait_ms
    lateness = judge_lateness(
        group.comparison,
        group.late,
        rank.step,
        experts,
        group.rank_of,
        late_by_chance_ms=queue_ms,
        # Waiting for a core makes a different rank last in each step.
        rotating_by_chance_ms=rank.core_wait_ms,
    )
    for kind, which in lateness.by_kind().items():
        yield _late_ranks(facts, lateness.late, kind, which, lateness.joint_ms)
    if lateness.rotation:
        yield _rotating(rank, group, lateness.rotation)


def _late_ranks(facts: Facts, late: Late, kind: Kind, which: Ints, joint_ms: float) -> Claim:
    """Return the claim on some of the group's late ranks, all late in the same way."""
    judged = facts.rank
    group = facts.group
    assert judged and group and group.comparison
    comparison = group.comparison
    rows = late.rows[which]
    excess_ms = late.excess_ms[which[0]]
    both_rows = [rows[0], late.typical_row]
    latest = facts.rank_in_row(int(rows[0]))
    typical = facts.rank_in_row(late.typical_row)
    elements = comparison.mean_elements[both_rows]
    reason = explain_late_rank(latest, typical, kind, excess_ms, elements)

    phase = max(PHASES_OF[kind], key=excess_ms.__getitem__)
    own_ms, usual_ms = comparison.means_ms[both_rows, phase]
    evidence = (
        f"On host {_host_and_gpu(latest)}, {PHASES[phase]} takes {milliseconds(own_ms)} against "
        f"{milliseconds(usual_ms)} on rank {group.rank_of(late.typical_row)}."
        f"{_other_late_ranks(group, rows)}{_waiting_partners(group, late, rows[0])}"
    )

    # Ranks that wait give their loaders time to catch up, which they would then lose.
    most_ms = max(judged.step.ms - typical.step.loader_floor_ms, 0)
    gain_ms = min(gain_without_ms(comparison, rows), most_ms)
    if reason.explanation.cause in ("larger_batches", UNEVEN_TOKENS):  # The others take that on.
        gain_ms = min(gain_ms, gain_if_shared_ms(comparison.own_ms))
    gain = Gain(gain_ms, most_ms=min(joint_ms, most_ms), frees_the_loader=True)

    explains = {}
    if latest is judged:
        # Not `excess_ms`, which does not count batches that are made by hand as input.
        explains = _by_bucket(
            {name: latest.phase_ms(name) - typical.phase_ms(name) for name in PHASES}
        )

    lost_ms = float(excess_ms.sum())
    headline = late_headline(judged.step, lost_ms, len(rows))
    blamed = tuple(map(group.rank_of, rows))
    return _claim(reason, headline, evidence, lost_ms, gain, explains, blamed)


def _claim(
    reason: Reason,
    headline: str,
    evidence: str,
    lost_ms: float,
    gain: Gain,
    explains: Mapping[Bucket, float],
    blamed: tuple[int, ...] = (),
) -> Claim:
    explanation = reason.explanation
    return Claim(
        reason.kind,
        headline,
        f"{evidence} {explanation.evidence}".strip(),
        _with_gain_of_the_job(reason, gain),
        cause=explanation.cause,
        where=explanation.where,
        ranks=blamed,
        lost_ms=lost_ms,
        gain=gain,
        explains=explains,
        urgency="warning",  # It gains little only while another rank is as late.
    )


def _with_gain_of_the_job(reason: Reason, gain: Gain) -> tuple[Fix, ...]:
    """Return the fixes, with the first one's gain on one rank replaced by what the job gains."""
    first, *others = reason.explanation.fixes
    fix_gain = None
    if reason.recovered_share < 1:
        fix_gain = gain.scaled(reason.recovered_share)
    elif first.gain and first.gain.ms < gain.ms:
        fix_gain = replace(first.gain, frees_the_loader=True)
    return (replace(first, gain=fix_gain), *others)


def _by_bucket(excess_ms: Mapping[str, float]) -> dict[Bucket, float]:
    """Return the time that a straggler explains, given its excess in each phase."""
    explains = {Bucket(name): max(time_ms, 0) for name, time_ms in excess_ms.items()}
    explains[Bucket.LAUNCHES] = max(excess_ms["backward"] + excess_ms["optimizer"], 0)
    del explains[Bucket.COLLECTIVE]  # That bucket holds communication, and no waiting.
    return explains


def _host_and_gpu(rank: RankFacts) -> str:
    own_indices = {card.index for card in rank.cards}
    for gpu in rank.gpus:
        if gpu["index"] in own_indices:
            return f"{rank.process.host}, GPU {gpu['index']}"
    return rank.process.host


def _other_late_ranks(group: RankGroup, rows: Ints) -> str:
    if len(rows) == 1:
        return ""
    hosts = {group.rank_stats[row].process.host for row in rows}
    ranks_on_those_hosts = sum(process.host in hosts for process in group.attempt.processes)
    names = ranks(map(group.rank_of, rows))
    if ranks_on_those_hosts > len(rows):
        return f" In all, {names} are late."
    if len(hosts) == 1:
        return f" That goes for that whole node: {names}."
    return f" That goes for {len(hosts):,} whole nodes: {names}."


def _waiting_partners(group: RankGroup, late: Late, row: int) -> str:
    """Clear a late rank's tensor-parallel partners, which the other ranks see come late too."""
    late_ranks = set(map(group.rank_of, late.rows))
    for dimension in group.dimensions:
        members = dimension.group
        if dimension.parallelism != "tensor" or members.size == group.attempt.world_size:
            continue
        partners = set(members.ranks) - late_ranks
        if partners and group.rank_of(row) in members:
            return f" It holds up {ranks(partners)} in its tensor-parallel group, and so the rest."
    return ""


def _rotating(rank: RankFacts, group: RankGroup, rotation: Rotation) -> Claim:
    over_ms = rotation.over_median_ms
    kind = kind_of(over_ms)
    reason = explain_rotation(rank, kind, rotation)
    # Work can only be shared out evenly. A pause can go altogether.
    gain_ms = rotation.lost_ms
    explains = {}
    if reason.kind is not COMPUTE_STRAGGLER:
        gain_ms = max(gain_ms, float(over_ms.sum()))
        explains = _by_bucket(dict(zip(PHASES, over_ms.tolist(), strict=True)))
        if reason.kind is INPUT_STRAGGLER and kind is not INPUT_STRAGGLER:
            explains[Bucket.INPUT] += gain_ms  # Batches that are made by hand.
    if reason.evens_out and gain_ms:
        reason = replace(reason, recovered_share=rotation.lost_ms / gain_ms)
    return _claim(
        reason,
        rotating_headline(rank.step, rotation),
        no_one_to_blame(rotation, group.rank_of),
        rotation.lost_ms,
        Gain(gain_ms, frees_the_loader=True),
        explains,
    )
