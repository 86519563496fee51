"""The stragglers that the ranks' traces show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.ranks.comparison import MIN_ALIGNED_STEPS
from whyidle.analysis.ranks.waiting import (
    Rotation,
    gain_if_shared_ms,
    gain_without_ms,
)
from whyidle.analysis.steps.work_per_step import more_work_explains
from whyidle.analysis.traces.blame import Blame
from whyidle.analysis.traces.ranks import TracedPeers, without_the_worst_step
from whyidle.analysis.traces.totals import HOST_WORK_CAUSES, DeviceTotals
from whyidle.model.arrays import Ints
from whyidle.model.claims import Baseline, Bucket, Claim, Fix, Gain, Source
from whyidle.model.kinds import COMPUTE_STRAGGLER, H2D_STRAGGLER, INPUT_STRAGGLER, Kind
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of
from whyidle.rules.input.input_bound import traced_loader_fix
from whyidle.rules.ranks import uneven_tokens
from whyidle.rules.ranks.lateness import (
    MIN_UNEVEN_BATCHES_SHARE,
    Lateness,
    judge_lateness,
    kind_of,
    late_headline,
    matters,
    no_one_to_blame,
    rotating_headline,
)
from whyidle.rules.ranks.why_late import LARGER_BATCH_RATIO, PHASES_OF
from whyidle.rules.wording import mostly_in
from whyidle.units import milliseconds, ranks


def traced_stragglers(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise a straggler from the ranks' traces, by the same thresholds as from a run."""
    trace = facts.trace
    if trace is None or trace.device is None or trace.defect or trace.compared is None:
        return
    step = trace.baseline
    experts = trace.compared.experts
    if experts and matters(step, experts.lost_ms, MIN_UNEVEN_BATCHES_SHARE):
        yield replace(uneven_tokens.uneven_experts(experts, step), source=Source.TRACE)
    peers = trace.compared.peers
    if peers is None:
        return
    own_ms = peers.comparison.own_ms
    spread_ms = own_ms.max(axis=0) - own_ms.mean(axis=0)
    chance_ms = spread_ms.mean() - without_the_worst_step(spread_ms) + peers.unrecorded_ms.max()
    lateness = judge_lateness(
        peers.comparison, peers.late, step, experts, peers.rank_of, rotating_by_chance_ms=chance_ms
    )
    for kind, which in lateness.by_kind().items():
        yield _late_ranks(peers, lateness, kind, which, step)
    if lateness.rotation and peers.comparison.step_count >= MIN_ALIGNED_STEPS:
        yield _rotating(peers, lateness.rotation, step)


def _late_ranks(
    peers: TracedPeers, lateness: Lateness, kind: Kind, which: Ints, step: Baseline
) -> Claim:
    comparison = peers.comparison
    rows = lateness.late.rows[which]
    both_rows = [rows[0], lateness.late.typical_row]
    latest = peers.devices[rows[0]]
    own_ms, usual_ms = comparison.phases_ms[both_rows].mean(axis=1)[:, PHASES_OF[kind]].sum(axis=1)
    doing, explanation = _explain(kind, latest)
    gain_ms = gain_without_ms(comparison, rows)
    own, usual = comparison.input_elements[both_rows].mean(axis=1)
    has_more_tokens = kind is COMPUTE_STRAGGLER and own >= LARGER_BATCH_RATIO * usual > 0
    if has_more_tokens and more_work_explains(own / usual, own_ms / max(usual_ms, 1e-6), True):
        explanation = uneven_tokens.explain_longer_sequences(own, usual, None)
        explanation = replace(explanation, evidence=f". {explanation.evidence}")
        gain_ms = min(gain_ms, gain_if_shared_ms(comparison.own_ms))

    blamed = tuple(map(peers.rank_of, rows))
    evidence = (
        f"It {doing} for {milliseconds(own_ms)} a step, against {milliseconds(usual_ms)} on rank "
        f"{peers.rank_of(both_rows[1])}{explanation.evidence}"
    )
    if len(blamed) > 1:
        evidence += f" In all, {ranks(blamed)} are late."
    lost_ms = float(lateness.late.excess_ms[which[0]].sum())
    gain = Gain(gain_ms, most_ms=lateness.joint_ms)
    return claim_of(
        kind,
        Loss(Bucket.COLLECTIVE, lost_ms, step, latest),
        late_headline(step, lost_ms, len(rows)),
        replace(explanation, evidence=evidence, gain=gain),
        ranks=blamed,
        urgency="warning",  # It gains little only while another rank is as late.
    )


def _rotating(peers: TracedPeers, rotation: Rotation, step: Baseline) -> Claim:
    kind = kind_of(rotation.over_median_ms)
    often_last = peers.devices[rotation.most_often_row]
    doing, explanation = _explain(kind, often_last)
    over_ms = float(rotation.over_median_ms[PHASES_OF[kind]].sum())
    evidence = f"The last one {doing} for {milliseconds(over_ms)} more{explanation.evidence}"
    explanation = replace(explanation, evidence=evidence, cause="rotating")
    if kind is COMPUTE_STRAGGLER and rotation.sizes:
        explanation = uneven_tokens.explain_varying_lengths(*rotation.sizes, None)
    elif kind is not INPUT_STRAGGLER:
        explanation = replace(explanation, fixes=(Fix("Even out the ranks' work in each step."),))
    evidence = f"{no_one_to_blame(rotation, peers.rank_of)} {explanation.evidence}"
    return claim_of(
        kind,
        Loss(Bucket.COLLECTIVE, rotation.lost_ms, step, often_last),
        rotating_headline(step, rotation),
        replace(explanation, evidence=evidence),
        urgency="warning",
    )


def _explain(kind: Kind, late: DeviceTotals) -> tuple[str, Explanation]:
    """Return what the rank does for too long, and why. The evidence is the end of a sentence."""
    cause = None
    blame = Blame()
    if kind is INPUT_STRAGGLER:
        doing = "waits for data"
        fix = traced_loader_fix(late.loader)
        blame = late.blames.get("input", blame)._replace(range=None)
        cause = late.loader.cause
    elif kind is H2D_STRAGGLER:
        doing = "copies data to the GPU"
        fix = Fix("Check this rank's PCIe link, and its pinning to the GPU's NUMA node.")
        blame = late.blames["upload"]
    elif kind is COMPUTE_STRAGGLER:
        doing = "runs the model"
        fix = Fix(
            "Even out the ranks' batches. If they are even, check this GPU's clock and its host."
        )
    else:
        doing = "does other work on the host"
        fix = Fix("Spread that work over the ranks, or move it off the training thread.")
        idle_cause = max(HOST_WORK_CAUSES, key=late.idle_us.__getitem__)
        blame = late.blames.get(idle_cause, blame)
        cause = {"python": "user_code", "allocator": None}.get(idle_cause, idle_cause)
    return doing, Explanation(f"{mostly_in(blame)}.", (fix,), cause, blame.where)
