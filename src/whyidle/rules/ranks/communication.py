"""COMMUNICATION_BOUND: collectives that overlap does not hide, once all ranks have arrived."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.links_and_clocks import NETWORK, Link
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.comparison import RankComparison
from whyidle.analysis.ranks.dimensions import Dimension
from whyidle.analysis.ranks.traffic import Traffic
from whyidle.journal import marks
from whyidle.model.claims import Baseline, Bucket, Claim, Fix, Gain
from whyidle.model.kinds import COMMUNICATION_BOUND, Role
from whyidle.model.process import Collective
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of, headline_of, loss_claim
from whyidle.rules.frameworks import reductions
from whyidle.rules.frameworks.traffic import Advice, advice_on
from whyidle.rules.ranks.lateness import MIN_WAIT_MS
from whyidle.rules.ranks.parallelism import KEEP_IN_A_NODE, dimension_name, fixes_for
from whyidle.rules.wording import collective_name
from whyidle.units import milliseconds, number, size

# Higher than other thresholds, since every job on several GPUs must communicate.
MIN_COMMUNICATION_SHARE = 0.25
# Lower for all-reduces that no_sync() would simply remove.
MIN_NO_SYNC_SHARE = 0.10
MIN_SYNCS_PER_UPDATE = 1.5
# NCCL reaches well over this share of a link's rate, once messages are as large as LARGE_BYTES.
SLOW_SHARE_OF_LINK = 0.2
LARGE_BYTES = 1 << 20
# A policy. Over NVLink, latency alone can keep a shorter call below that share.
LARGE_CALL_BYTES = 8 << 20
# A policy: groups that make the same calls over like links differ by less.
SLOW_GROUP_RATIO = 2
# Where the link's rate is unknown: 10 Gbit/s between GPUs' nodes, and 1 Gbit/s for any job.
SLOW_NETWORK_BYTES_PER_S = 1.25e9
SLOW_BYTES_PER_S = 1.25e8
# No message, however small, takes this long over a sound link.
SLOW_CALL_MS = 20
# Measured with gloo: what even a tiny exchange between CPUs costs.
GLOO_MS_PER_RANK = 2.5
MAX_GLOO_MS = 10

EXPOSED = "is communication that overlap does not hide"
# An allowance: copying gradients into DDP's buckets and back takes up to this share of backward.
MAX_BUCKET_COPY_SHARE = 0.3

_USE_NO_SYNC = Fix(
    "Run forward and backward under model.no_sync() for all but the last micro-batch."
)
_CHECK_THE_LINK = Fix(
    "Check the link: run nccl-tests, and see which transport NCCL_DEBUG=INFO reports."
)


def communication_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise COMMUNICATION_BOUND when exposed collectives take 25% of a step, or are needless."""
    for loss in facts.breakdown.of(Bucket.COLLECTIVE):
        measured = loss.measured_on
        is_large = loss.baseline.matters(loss.ms, MIN_COMMUNICATION_SHARE)
        if isinstance(measured, RankFacts) and loss.ms >= MIN_WAIT_MS:
            assert facts.group and facts.group.comparison
            needless = _missing_no_sync(measured, facts.group.comparison)
            if needless:
                yield loss_claim(COMMUNICATION_BOUND, loss, EXPOSED, needless)
            elif is_large:
                yield _exposed(facts, measured, facts.group.comparison, loss)


def _missing_no_sync(rank: RankFacts, comparison: RankComparison) -> Explanation | None:
    gradients = _traffic_of(comparison.traffic, marks.DDP_GRADIENTS)
    syncs = sum(traffic.calls for traffic in gradients) / max(comparison.updates, 1)
    reducing = gradients + _traffic_of(comparison.traffic, marks.DDP_HOOK)
    title = "DDP"
    fix = _USE_NO_SYNC
    if not gradients and rank.sharding and rank.sharding.title in reductions.SKIP_REDUCTIONS:
        title = "FSDP"
        fix = reductions.SKIP_REDUCTIONS[rank.sharding.title]
        gradients = reducing = _traffic_of(comparison.traffic, marks.FSDP_REDUCE)
        if reductions.has_room_for_whole_gradients(rank):
            syncs = reductions.reductions_per_update(rank)
    reducing_ms = sum(traffic.communication_ms for traffic in reducing)
    needless = explain_needless_syncs(rank.step, syncs, reducing_ms, gradients, title, fix)
    if needless is None:
        return None
    needless_ms = reducing_ms * (1 - 1 / syncs)
    return replace(needless, gain=_with_its_waiting(rank, comparison, needless_ms, syncs))


def explain_needless_syncs(
    step: Baseline,
    syncs: float,
    reducing_ms: float,
    gradients: list[Traffic],
    title: str = "DDP",
    fix: Fix = _USE_NO_SYNC,
) -> Explanation | None:
    """Explain the gradients' reductions, if there are several, `syncs`, for each update."""
    needless_ms = reducing_ms * (1 - 1 / max(syncs, 1))
    if syncs < MIN_SYNCS_PER_UPDATE or not step.matters(needless_ms, MIN_NO_SYNC_SHARE):
        return None
    return Explanation(
        f"{title} reduces the gradients {syncs:.0f} times for each update, where once would do. "
        f"That takes {milliseconds(reducing_ms)} of a {milliseconds(step.ms)} step.",
        (fix,),
        "missing_no_sync",
        max(gradients, key=lambda traffic: traffic.size_bytes).collective.where,
        Gain(needless_ms),
    )


def _with_its_waiting(
    rank: RankFacts, comparison: RankComparison, needless_ms: float, syncs: float
) -> Gain:
    """Add what else each needless reduction costs: the ranks meet, and fill and empty buckets."""
    needless_share = 1 - 1 / syncs
    likely_ms = needless_ms + _shed_waiting_ms(comparison, needless_share)
    most_ms = likely_ms + needless_share * MAX_BUCKET_COPY_SHARE * rank.phase_ms("backward")
    return Gain(likely_ms, needless_ms, most_ms)


def _shed_waiting_ms(comparison: RankComparison, removed_share: float) -> float:
    """Return the waiting that goes with the meetings. What a late rank causes would stay."""
    return removed_share * float(comparison.waiting_ms.min())


def _traffic_of(all_traffic: list[Traffic], operation: str) -> list[Traffic]:
    return [traffic for traffic in all_traffic if traffic.collective.operation == operation]


def _exposed(facts: Facts, rank: RankFacts, comparison: RankComparison, loss: Loss) -> Claim:
    assert facts.group
    dimension = facts.group.dimensions[0]
    explanation = explain_dimension(
        dimension,
        facts.link_within(dimension.group),
        facts.group.attempt.world_size,
        is_alone=len(facts.group.dimensions) == 1,
        on_gpus=bool(rank.process.device),
        rank=rank,
    )
    if explanation.gain is None:
        calls = costliest_call(dimension.traffic)[2]
        gain_ms = dimension.communication_ms
        if calls >= 1.5:  # The ranks also wait for each other in every call.
            gain_ms += _shed_waiting_ms(comparison, 1 - 1 / calls)
        explanation = replace(explanation, gain=Gain(gain_ms, dimension.communication_ms / 2))
    role = Role.CAUSE
    unusual_ms = loss.ms - _usual_on_cpus_ms(rank)
    if explanation.cause == "volume" and not rank.step.matters(unusual_ms, MIN_COMMUNICATION_SHARE):
        role = Role.HEALTHY  # It fills so small a step, but is no fault.
    return claim_of(COMMUNICATION_BOUND, loss, headline_of(loss, EXPOSED), explanation, role=role)


def _usual_on_cpus_ms(rank: RankFacts) -> float:
    """Return what even a tiny exchange costs between CPUs, the more so if ranks share cores."""
    if rank.process.device:
        return 0.0
    usual_ms = min(GLOO_MS_PER_RANK * (rank.process.world_size or 1), MAX_GLOO_MS)
    if rank.cores and rank.cores.per_rank < 1:
        usual_ms += rank.core_wait_ms
    return usual_ms


def costliest_call(all_traffic: list[Traffic]) -> tuple[Collective, float, float]:
    """Return the costliest collective, with its milliseconds and calls in a step."""
    started_at = {
        traffic.collective.where: traffic.collective
        for traffic in all_traffic
        if traffic.collective.operation != marks.WAIT_FOR_WORK
    }
    times_ms: dict[Collective, float] = defaultdict(float)
    for traffic in all_traffic:
        call = traffic.collective
        if call.operation == marks.WAIT_FOR_WORK:  # It goes with the call that started the work.
            call = started_at.get(call.where, call)
        times_ms[call] += traffic.communication_ms
    costliest = max(times_ms, key=times_ms.__getitem__)
    calls = next(traffic.calls for traffic in all_traffic if traffic.collective == costliest)
    return costliest, times_ms[costliest], calls


def explain_dimension(
    dimension: Dimension,
    link: Link | None,
    world_size: int,
    *,
    is_alone: bool,
    on_gpus: bool,
    rank: RankFacts | None = None,
) -> Explanation:
    """Explain one process group's traffic. It `is_alone` if the rank has no other."""
    costliest, time_ms, calls = costliest_call(dimension.traffic)
    is_all_ranks = dimension.group.size == world_size
    fixes = fixes_for(dimension, costliest.operation, is_all_ranks)
    evidence = "Of that,"
    if fixes or not (is_alone and is_all_ranks):
        evidence += f" {milliseconds(dimension.communication_ms)} is in {dimension_name(dimension)}"
        evidence += ", where"
    evidence += f" {collective_name(costliest)} takes {milliseconds(time_ms)}"
    if calls >= 1.5:
        evidence += f", in {calls:.0f} calls"
    advice = advice_on(dimension.traffic, rank, spans_hosts=link == NETWORK)
    why = _explain_slow_group(dimension, link) or _explain_bandwidth(
        dimension, link, fixes, advice, on_gpus
    )
    return replace(why, evidence=f"{evidence}. {why.evidence}", where=costliest.where)


def _bandwidth_words(dimension: Dimension, link: Link | None) -> str:
    words = f"A step moves {size(dimension.size_bytes)}"
    words += f", at {number((dimension.bus_bytes_per_s or 0) / 1e9)} GB/s"
    if not any(traffic.transfer_ms for traffic in dimension.traffic):
        words += " at most"  # Some of it was sent during other work.
    if link:
        words += f", over {link.name}"
    if link and link.bytes_per_s:
        words += f" of {number(link.bytes_per_s / 1e9)} GB/s"
    return f"{words}."


def _explain_slow_group(dimension: Dimension, link: Link | None) -> Explanation | None:
    """Explain a group that is badly placed, or far slower than the dimension's other groups."""
    evidence = _bandwidth_words(dimension, link)
    usual_ms = dimension.usual_ms
    gain = None
    if usual_ms and dimension.communication_ms >= SLOW_GROUP_RATIO * usual_ms:
        evidence += f" The other groups take {milliseconds(usual_ms)} for the same calls."
        gain = Gain(dimension.communication_ms - usual_ms)
    if dimension.parallelism == "tensor" and link == NETWORK:
        evidence += " Its ranks are on different nodes."
        return Explanation(evidence, (KEEP_IN_A_NODE,), "spans_nodes", gain=gain)
    if gain:
        return Explanation(evidence, (_CHECK_THE_LINK,), "slow_link", gain=gain)
    return None


def _explain_bandwidth(
    dimension: Dimension,
    link: Link | None,
    own_fixes: tuple[Fix, ...],
    advice: Advice,
    on_gpus: bool,
) -> Explanation:
    """Say whether the link is slow, or there is simply much to send.

    `own_fixes` are those of a dimension that averages no gradients.
    """
    size_bytes = dimension.size_bytes
    is_laggy = dimension.communication_ms >= SLOW_CALL_MS * dimension.calls
    if size_bytes < LARGE_BYTES / 16 * dimension.calls and not is_laggy:
        evidence = "The messages are too small for bandwidth to matter."
        return Explanation(evidence, own_fixes[:1] or (advice.fewer_calls,), "volume")

    evidence = _bandwidth_words(dimension, link)
    is_large = size_bytes >= LARGE_BYTES
    if own_fixes:  # No framework gathers these into buckets.
        is_large = size_bytes >= LARGE_CALL_BYTES * dimension.calls
    is_slow = (dimension.bus_bytes_per_s or 0) < _slow_bytes_per_s(link, on_gpus)
    if (is_large or is_laggy) and is_slow:
        fixes = (_CHECK_THE_LINK, *(own_fixes[:1] or [Fix(f"Or send less: {advice.send_less}")]))
        if _traffic_of(dimension.traffic, marks.DDP_HOOK):
            fixes = (Fix("See what the comm hook itself costs."), _CHECK_THE_LINK)
        return Explanation(evidence, fixes, "slow_link")
    send_less = own_fixes or (Fix(f"Send less: {advice.send_less}"),)
    if link and link.is_pcie:
        return Explanation(evidence, (send_less[0], Fix("Or rent GPUs with NVLink.")), "volume")
    return Explanation(evidence, send_less, "volume")


def _slow_bytes_per_s(link: Link | None, on_gpus: bool) -> float:
    if link and link.bytes_per_s:
        return SLOW_SHARE_OF_LINK * link.bytes_per_s
    if link and on_gpus:
        return SLOW_NETWORK_BYTES_PER_S
    return SLOW_BYTES_PER_S
