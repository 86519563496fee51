"""COMMUNICATION_BOUND: collectives that overlap does not hide, once all ranks have arrived."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from whyidle.analysis.machine.links import Link
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.ranks.waiting import RankComparison, Traffic
from whyidle.journal import marks
from whyidle.model.run import Collective
from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, finding
from whyidle.rules.forecast import Gain, loss
from whyidle.rules.hang import named
from whyidle.rules.stragglers import SMALLEST_WAIT_MS, crowding_ms
from whyidle.units import milliseconds, number, ranks, size

COMMUNICATION_SHARE = 0.25
NO_SYNC_SHARE = 0.10
SYNCS_PER_UPDATE = 1.5
# NCCL reaches well over this share of a link's rate, once messages are as large as this.
SLOW_SHARE_OF_LINK = 0.2
LARGE_BYTES = 1 << 20
# Where the link's rate is unknown: 10 Gbit/s between GPUs' nodes, and 1 Gbit/s for any job.
SLOW_NETWORK_BYTES_PER_S, SLOW_BYTES_PER_S = 1.25e9, 1.25e8
# No message, however small, takes this long over a sound link.
SLOW_CALL_MS = 20
USUAL_MS_PER_RANK, MOST_USUAL_MS = 2.5, 10
UNJUDGED_SHARE = 0.20


def communication_bound(seen: Evidence) -> Iterator[Finding]:
    group = seen.group
    if group is None or group.comparison is None or group.unseen_ranks:
        return  # Time spent waiting for an unseen rank would pass for communication.
    comparison = group.comparison
    lost_ms = comparison.communication_ms
    if lost_ms < SMALLEST_WAIT_MS:
        return
    gradients = [t for t in comparison.traffic if t.collective.operation == marks.DDP_GRADIENTS]
    syncs = sum(each.calls for each in gradients) / max(comparison.updates, 1)
    hooks = [t for t in comparison.traffic if t.collective.operation == marks.DDP_HOOK]
    reducing_ms = sum(each.communication_ms for each in gradients + hooks)
    needless_ms = reducing_ms * (1 - 1 / max(syncs, 1))
    if syncs >= SYNCS_PER_UPDATE and seen.matters(needless_ms, NO_SYNC_SHARE):
        cause, where, gain = "missing_no_sync", gradients[0].collective.where, Gain(needless_ms)
        evidence = (
            f"DDP reduces the gradients {syncs:.0f} times for each update, where once would do. "
            f"That takes {seen.of_the_step(reducing_ms)}."
        )
        fix = "Run forward and backward under model.no_sync() for all but the last micro-batch."
    elif seen.matters(lost_ms, COMMUNICATION_SHARE):
        costliest, time_ms, calls = _costliest(comparison.traffic)
        where, gain = costliest.where, Gain(lost_ms, least_ms=lost_ms / 2)
        often = f", in {calls:.0f} calls" if calls >= 1.5 else ""
        evidence = f"Of that, {named(costliest)} takes {milliseconds(time_ms)}{often}."
        cause, against_the_link, fix = _against_the_link(seen, group, comparison)
        evidence += against_the_link
    else:
        return
    found = loss(
        seen,
        "COMMUNICATION_BOUND",
        lost_ms,
        "is communication that overlap does not hide",
        evidence=evidence,
        fix=fix,
        cause=cause,
        where=where,
        gain=gain,
    )
    if cause == "volume" and not seen.matters(lost_ms - _usual_ms(seen), COMMUNICATION_SHARE):
        found["severity"] = "info"
    yield found


def _usual_ms(seen: Evidence) -> float:
    """What even a tiny exchange costs between CPUs, the more so if the ranks share cores."""
    process, cores = seen.stats.process, seen.cores
    if process.device:
        return 0.0
    sharing_ms = crowding_ms(seen) if cores and cores.per_rank < 1 else 0
    return min(USUAL_MS_PER_RANK * (process.world_size or 1), MOST_USUAL_MS) + sharing_ms


def _costliest(traffic: list[Traffic]) -> tuple[Collective, float, float]:
    """A wait goes with the call on the same line that started the work."""
    started = {
        t.collective.where: t.collective
        for t in traffic
        if t.collective.operation != marks.WAIT_FOR_WORK
    }
    times_ms: Counter[Collective] = Counter()
    for each in traffic:
        is_a_wait = each.collective.operation == marks.WAIT_FOR_WORK
        call = started.get(each.collective.where, each.collective) if is_a_wait else each.collective
        times_ms[call] += each.communication_ms  # type: ignore[assignment]
    call, time_ms = times_ms.most_common(1)[0]
    return call, time_ms, next(each.calls for each in traffic if each.collective == call)


def _against_the_link(
    seen: Evidence, group: RankGroup, comparison: RankComparison
) -> tuple[str, str, str]:
    world_size, traffic, link = group.attempt.world_size, comparison.traffic, seen.link
    size_bytes, calls = comparison.size_bytes, comparison.calls
    is_laggy = comparison.communication_ms >= SLOW_CALL_MS * calls
    if size_bytes < LARGE_BYTES / 16 * calls and not is_laggy:
        gather = "Make fewer of them: stack values into one tensor, reduce metrics only when they "
        gather += "are logged, and drop barriers."
        evidence = " The messages are too small for bandwidth to matter."
        if all(each.collective.operation == marks.DDP_GRADIENTS for each in traffic):
            gather = "Do more work between them: a larger batch, or accumulation under no_sync()."
        return "volume", evidence, gather

    # A ring sends each byte of an all-reduce twice, less a rank's own share.
    twice = (marks.DDP_GRADIENTS, marks.DDP_HOOK, "all_reduce")
    sent_bytes = sum(t.size_bytes * (1 + (t.collective.operation in twice)) for t in traffic)
    sent_bytes *= 1 - 1 / world_size
    # Some of it was sent during backward, so the true rate is lower still.
    rate = sent_bytes / comparison.communication_ms * 1000
    evidence = f" A step moves {size(size_bytes)}, at {number(rate / 1e9)} GB/s at most"
    evidence += f", over {link.name}" if link else ""
    evidence += f" of {number(link.bytes_per_s / 1e9)} GB/s." if link and link.bytes_per_s else "."
    less = "Send less: bf16 gradients (a compression hook), or accumulation under no_sync()."
    if (size_bytes >= LARGE_BYTES or is_laggy) and rate < _slow_bytes_per_s(seen, link):
        fix = "Check the link: run nccl-tests, and see which transport NCCL_DEBUG=INFO reports."
        if any(each.collective.operation == marks.DDP_HOOK for each in traffic):
            return "slow_link", evidence, f"See what the comm hook itself costs. {fix}"
        return "slow_link", evidence, f"{fix} Or s{less[1:]}"
    if link and link.name.startswith("PCIe"):
        less += " Or rent GPUs with NVLink."
    return "volume", evidence, less


def _slow_bytes_per_s(seen: Evidence, link: Link | None) -> float:
    if link and link.bytes_per_s:
        return SLOW_SHARE_OF_LINK * link.bytes_per_s
    return SLOW_NETWORK_BYTES_PER_S if link and seen.stats.process.device else SLOW_BYTES_PER_S


def unjudged(seen: Evidence) -> Finding | None:
    """Much of the step is in collectives, and whether that is waiting cannot be said."""
    group, inside_ms = seen.group, seen.steady.phases_ms.get("collective", 0.0)
    if group is None or not seen.matters(inside_ms, UNJUDGED_SHARE):
        return None
    rank = seen.stats.process.rank
    evidence = f"Rank {rank} spends {seen.of_the_step(inside_ms)} in collectives."
    if group.differs_by_design:
        headline = "the ranks do different work, as a pipeline's stages do."
        evidence += " Stages wait for each other by design, so none is called a straggler."
        fix = "Compare the stages' phases under `ranks` in the summary, and even them out."
    elif group.unseen_ranks:
        headline = f"the others may be waiting for {ranks(group.unseen_ranks)}."
        evidence += " Without all ranks, waiting cannot be told from communication."
        fix = "Run whyidle on every node, and give `whyidle report` all their folders."
    elif group.comparison is None:
        headline = "the ranks' steps do not line up."
        fix = "Let the job run for longer, or call whyidle.step() once a step on every rank."
    else:
        return None
    return finding("INCOMPLETE_DATA", "info", headline=headline, evidence=evidence, fix=fix)
