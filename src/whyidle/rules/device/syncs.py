"""SYNC_BOUND: the host waits for the device, which then idles while the host catches up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps.transfers import SyncCost
from whyidle.analysis.traces.totals import DeviceTotals, TracedSyncs
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import DEBUG_MODE, INPUT_BOUND, RESIDUAL_HEAVY, SYNC_BOUND
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, loss_claim
from whyidle.rules.wording import at, of_the_traced_step, per_traced_step
from whyidle.units import milliseconds

# Of all syncs together. Below it, the cure rarely repays the change.
MIN_SYNC_SHARE = 0.15
# Each sync after the costliest gets a finding if it takes this much.
MIN_FURTHER_SYNC_SHARE = 0.05

_READ_RARELY = Fix("Keep the value on the GPU, and read it back only every few dozen steps.")


def sync_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise SYNC_BOUND when the device idles after syncs for 15% of a step or more."""
    if earlier.has(DEBUG_MODE):  # Those switches sync by themselves.
        return
    for loss in earlier.unexplained(Bucket.SYNC, MIN_SYNC_SHARE):
        if isinstance(loss.measured_on, RankFacts):
            yield from _by_line(loss, loss.measured_on, earlier)
        elif isinstance(loss.measured_on, DeviceTotals):
            explanation = _explain_traced(loss, loss.measured_on)
            yield loss_claim(SYNC_BOUND, loss, "goes to syncs", explanation)


def _by_line(all_syncs: Loss, rank: RankFacts, earlier: Earlier) -> Iterator[Claim]:
    syncs = [sync for sync in rank.sync_costs if not sync.is_a_copy]
    for sync in syncs:
        if sync is not syncs[0] and not rank.step.matters(sync.idle_ms, MIN_FURTHER_SYNC_SHARE):
            return
        loss = replace(all_syncs, ms=capped_idle_ms(rank, sync, earlier))
        subject, fixes = _words_for(sync.method)
        explanation = Explanation(
            sync_evidence(sync, subject, loss.ms),
            fixes,
            where=sync.where,
            gain=Gain(loss.ms, sync.least_ms, sync.most_ms),
        )
        explains = {Bucket.LAUNCHES: sync.in_model_ms}
        yield loss_claim(SYNC_BOUND, loss, "is GPU idle time after a sync", explanation, explains)


def _words_for(method: str | None) -> tuple[str, tuple[Fix, ...]]:
    """Return what to call a sync by this method of Tensor, and its fixes."""
    if method is None:
        return "A wait", (_READ_RARELY, Fix("For a mask or nonzero, use torch.where."))
    if method in ("__bool__", "equal", "allclose"):
        fix = Fix("Choose with torch.where, or check only every few dozen steps.")
        return "Branching on a tensor", (fix,)
    if method == "__repr__":
        return "Printing a tensor", (_READ_RARELY,)
    if method.startswith("__"):
        return "Reading a value", (_READ_RARELY,)
    if method in ("item", "cpu", "tolist"):
        return f".{method}()", (_READ_RARELY,)
    fix = Fix("Use torch.where or a product with the mask, whose shape the host knows.")
    return f".{method}()", (fix,)


def capped_idle_ms(rank: RankFacts, sync: SyncCost, earlier: Earlier) -> float:
    """Cap a sync's idle time at the gain of the work that it exposes, where that is to be cured.

    Both fixes recover the same idle time, and noise must not put the sync first.
    """
    for finding in earlier.findings:
        if finding.kind is INPUT_BOUND:
            is_the_cure = sync.is_a_copy and sync.before_input_ms > sync.idle_ms / 2
        else:  # Saving and emptying the cache sync anyway, and logging is best done rarely.
            is_the_cure = finding.kind is RESIDUAL_HEAVY and finding.claim.cause != "user_code"
        gain_ms = finding.gained_share * rank.step.ms
        if is_the_cure and gain_ms > sync.idle_ms / 2:
            return min(sync.idle_ms, gain_ms)
    return sync.idle_ms


def sync_evidence(sync: SyncCost, subject: str, idle_ms: float) -> str:
    evidence = f"{subject}{at(sync.where)} empties the GPU's queue"
    if sync.calls and sync.calls >= 1.5:
        evidence += f" {sync.calls:.0f} times a step"
    evidence += (
        f". The GPU then idles for {milliseconds(idle_ms)} a step while the host catches up."
    )
    if sync.followers:
        evidence += f" Others follow at {', '.join(sync.followers)}."
    return evidence


def _explain_traced(loss: Loss, device: DeviceTotals) -> Explanation:
    syncs = device.syncs
    evidence = traced_sync_evidence(device, syncs, "sync")
    if device.awaited_download_us > 0.2 * syncs.idle_us:
        evidence += f" Copying back takes {of_the_traced_step(device, device.awaited_download_us)}."
    # Without the syncs, the host still has all its other work to do.
    least_ms = min(syncs.in_calls_us * loss.ms_per_traced_us, loss.ms)
    return Explanation(
        evidence,
        (Fix("Keep values on the GPU, and read them back rarely and all at once."),),
        where=syncs.blame.where,
        gain=Gain(least_ms, most_ms=loss.ms, is_conservative=True),
    )


def traced_sync_evidence(device: DeviceTotals, syncs: TracedSyncs, noun: str) -> str:
    evidence = f"The host empties the GPU's queue with {per_traced_step(device, syncs.count, noun)}"
    if syncs.blame.range or syncs.blame.where:
        evidence += ", above all"
    if syncs.blame.range:
        evidence += f" in {syncs.blame.range}"
    idle = of_the_traced_step(device, syncs.idle_us)
    return f"{evidence}{at(syncs.blame.where)}. The GPU then idles for {idle}."
