"""INPUT_BOUND: the step waits for data. Only time that the device waits is counted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.analysis.steps import phases
from whyidle.analysis.traces.totals import DeviceTotals, HostTotals, TracedLoader
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import INPUT_BOUND, Role
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of, headline_of
from whyidle.rules.forecast import cold_start_ms, most_gain_ms
from whyidle.rules.input.loader_causes import LESS_WORK, NATURES, explain_wait
from whyidle.rules.wording import line_of, mostly_at_line, of_the_step, of_the_traced_step, place
from whyidle.units import count, microseconds, milliseconds

# Below this share of the step, the cure rarely repays the change.
MIN_INPUT_SHARE = 0.15
# Any loader costs a small model something. Up to this share, the cure itself must gain the above.
LARGE_INPUT_SHARE = 0.30


def input_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise INPUT_BOUND when the device waits for data for 15% of a step or more."""
    for wait in earlier.unexplained(Bucket.INPUT, MIN_INPUT_SHARE):
        explanation = _explain_loss(wait, earlier)
        if facts.serving and facts.serving.is_part_of_a_request(explanation.where):
            continue
        gain = explanation.gain or Gain(wait.ms)
        is_large = wait.baseline.matters(wait.ms, LARGE_INPUT_SHARE)
        role = Role.TIP
        if is_large or wait.baseline.matters(gain.ms, MIN_INPUT_SHARE):
            role = Role.CAUSE
        headline = headline_of(wait, "waits for data")
        yield claim_of(INPUT_BOUND, wait, headline, explanation, role=role)


def _explain_loss(wait: Loss, earlier: Earlier) -> Explanation:
    measured = wait.measured_on
    if isinstance(measured, DeviceTotals):
        return _traced_on_a_device(measured, wait.ms)
    if isinstance(measured, HostTotals):
        return _traced_on_the_host(measured)
    explanation = explain(measured, wait.ms)
    hidden_ms = measured.steady.host_input_ms - wait.ms
    if measured.overlap and hidden_ms > 0.1 * wait.ms and not earlier.explained_ms(Bucket.INPUT):
        hidden = f"Queued GPU work hides {milliseconds(hidden_ms)} a step."
        return replace(explanation, evidence=f"{explanation.evidence} {hidden}")
    return explanation


def explain(rank: RankFacts, lost_ms: float) -> Explanation:
    """Say why a rank waits this long for data, from the best evidence that its run holds."""
    if rank.hand_made_batches:
        return _made_by_hand(rank, rank.hand_made_batches, lost_ms)
    waits = rank.loader_waits
    if waits is None:
        return _inside_unseen(rank, lost_ms)
    longest = max(waits.waits_ms, key=waits.waits_ms.__getitem__)
    return explain_wait(rank, waits, longest, min(waits.waits_ms[longest], lost_ms))


def _made_by_hand(rank: RankFacts, work: HostWork, lost_ms: float) -> Explanation:
    blocked_ms = work.blocked_share * work.host_ms
    # On a crowded machine the sampler gets a core mostly when the trainer gives one up.
    if rank.cores and rank.cores.off_core_share is not None:
        asleep_share = rank.cores.off_core_share - rank.cores.queue_share
        blocked_ms = min(blocked_ms, asleep_share * rank.step.ms)
    cause = "preprocessing"
    if blocked_ms > work.host_ms / 2:
        cause = "storage"
    likely_ms = lost_ms + cold_start_ms(rank, lost_ms)
    return Explanation(
        f"{place(work.spot, 'Code in the loop')} holds up each batch, with no DataLoader: "
        f"{milliseconds(work.host_ms)} a step in all. It is {NATURES[cause]}.",
        (Fix(f"Move that into a DataLoader with workers, or {LESS_WORK[cause]}."),),
        cause,
        line_of(work.spot),
        Gain(likely_ms, lost_ms, most_gain_ms(rank, work.host_ms), frees_the_loader=True),
    )


def _inside_unseen(rank: RankFacts, lost_ms: float) -> Explanation:
    """Explain a wait that a span marks, or a loader whose inside was not recorded."""
    loader = rank.steady.loader
    evidence = f"Waiting for batches takes {of_the_step(rank, lost_ms)}."
    gain = Gain(lost_ms, frees_the_loader=True)
    if loader is None:
        spot = rank.hottest_in(phases.INPUT)
        if spot and spot.where:
            evidence += f" The most goes to {place(spot, spot.where)}."
        fix = Fix(
            "Prepare batches ahead of time, in other processes: a DataLoader with workers does."
        )
        return Explanation(evidence, (fix,), None, line_of(spot), gain)
    if loader.workers and rank.steady.opening_ms > lost_ms / 2:
        evidence += " Most of it comes at the start of each pass."
        fix = Fix("DataLoader(persistent_workers=True)", {"persistent_workers": True})
        if loader.persistent:
            fix = Fix("Make passes longer.")
        return Explanation(evidence, (fix,), "worker_startup", loader.where, gain)
    evidence += f" The DataLoader has {count(loader.workers, 'worker')}."
    fix = Fix(f"If cores are free, raise num_workers. If not, {LESS_WORK['preprocessing']}.")
    return Explanation(evidence, (fix,), None, loader.where, gain)


def _traced_on_a_device(device: DeviceTotals, lost_ms: float) -> Explanation:
    loader = device.loader
    blame = device.blames["input"]
    idle = of_the_traced_step(device, device.idle_us["input"])
    evidence = f"The GPU idles for {idle} while a batch is loaded{mostly_at_line(blame)}."
    if loader.has_workers:
        evidence += " The DataLoader's workers do not keep up."
    elif loader.has_workers is not None:
        evidence += " The DataLoader has no workers."
    gain = Gain(lost_ms, frees_the_loader=True)
    return Explanation(evidence, (traced_loader_fix(loader),), loader.cause, blame.where, gain)


def _traced_on_the_host(host: HostTotals) -> Explanation:
    input_us = host.steps.phases_us["input"] / host.steps.count
    return Explanation(
        f"Loading takes {microseconds(input_us)} a step{mostly_at_line(host.loader_blame)}. The "
        "trace holds no GPU activity; if there was any, it may have hidden some of that.",
        (traced_loader_fix(host.loader),),
        host.loader.cause,
        host.loader_blame.where,
    )


def traced_loader_fix(loader: TracedLoader) -> Fix:
    """Return the advice for a loader of which a trace shows little."""
    less_work = LESS_WORK[loader.cause or "preprocessing"]
    if loader.has_workers:
        return Fix(f"If cores are free, raise num_workers. If not, {less_work}.")
    return Fix(
        f"Load in workers: DataLoader(num_workers=4, persistent_workers=True). Or {less_work}."
    )
