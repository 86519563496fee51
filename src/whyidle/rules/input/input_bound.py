"""INPUT_BOUND: the step waits for data. Only time that the device waits is counted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.analysis.steps import phases
from whyidle.analysis.traces.totals import DeviceTotals, HostTotals, TracedLoader
from whyidle.journal import marks
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import INPUT_BOUND, Role
from whyidle.model.summary import Severity
from whyidle.rules.attached import input_wait
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of, headline_of
from whyidle.rules.forecast import MIN_LEFT_SHARE, cold_start_ms, most_gain_ms
from whyidle.rules.input import worker_forecast, workers
from whyidle.rules.input.loader_causes import (
    LESS_WORK,
    NATURES,
    explain_wait,
    half_to_all,
    startup_fix,
)
from whyidle.rules.input.loader_terms import loader_name, option_name
from whyidle.rules.wording import (
    line_of,
    mostly_at_line,
    of_the_step,
    of_the_traced_step,
    place,
    sentence,
)
from whyidle.units import count, microseconds, milliseconds, number

# Below this share of the step, the cure rarely repays the change.
MIN_INPUT_SHARE = 0.15
# Any loader costs a small model something. Up to this share, the cure itself must gain the above.
LARGE_INPUT_SHARE = 0.30
# A policy: a trace does not say how many cores there are, and most machines have this many.
TRACED_WORKERS = 4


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
        urgency: Severity | None = None
        if is_large:  # It leads even if no one cure gains much.
            urgency = "warning"
        yield claim_of(INPUT_BOUND, wait, headline, explanation, role=role, urgency=urgency)


def _explain_loss(wait: Loss, earlier: Earlier) -> Explanation:
    measured = wait.measured_on
    if isinstance(measured, DeviceTotals):
        return _traced_on_a_device(measured, wait)
    if isinstance(measured, HostTotals):
        return _traced_on_the_host(measured, wait)
    if isinstance(measured, AttachedRank):
        return input_wait.explain(measured, wait.ms)
    explanation = explain(measured, wait.ms)
    hidden_ms = measured.host_input_ms - wait.ms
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
    longest = _limiting_wait(rank, waits)
    explanation = explain_wait(rank, waits, longest, min(waits.waits_ms[longest], lost_ms))
    return replace(explanation, evidence=explanation.evidence + _paces(rank, waits))


def _limiting_wait(rank: RankFacts, waits: LoaderWaits) -> str:
    """Return the longest wait, unless the trainer would then only wait for busy workers."""
    longest = max(waits.waits_ms, key=waits.waits_ms.__getitem__)
    room_ms = rank.step.ms - waits.step_ms - waits.waits_ms["worker_startup"]
    if longest == "handoff" and room_ms < waits.waits_ms[longest] / 2:
        return "making"
    return longest


def _paces(rank: RankFacts, waits: LoaderWaits) -> str:
    made = waits.made_batches_per_s
    needed = waits.needed_batches_per_s(rank.steady)
    if made is None or needed is None:
        return ""
    text = (
        f" The loader can make {number(made)} batches a second; the model can take {number(needed)}"
    )
    if made > needed and not waits.loader.workers:
        return f"{text}, but they take turns."
    return f"{text}."


def _blocked_ms(rank: RankFacts, sampled_ms: float) -> float:
    # On a crowded machine the sampler gets a core mostly when the trainer gives one up.
    if rank.cores and rank.cores.off_core_share is not None:
        asleep_share = max(rank.cores.off_core_share - rank.cores.queue_share, 0)
        return min(sampled_ms, asleep_share * rank.step.ms)
    return sampled_ms


def _cause_of(work_ms: float, blocked_ms: float) -> str:
    if blocked_ms > work_ms / 2:
        return "storage"
    return "preprocessing"


def _made_by_hand(rank: RankFacts, work: HostWork, lost_ms: float) -> Explanation:
    blocked_ms = _blocked_ms(rank, work.blocked_share * work.host_ms)
    cause = _cause_of(work.host_ms, blocked_ms)
    likely_ms = lost_ms + cold_start_ms(rank, lost_ms)
    gain = Gain(likely_ms, lost_ms, most_gain_ms(rank, work.host_ms), frees_the_loader=True)
    return Explanation(
        f"{place(work.spot, 'Code in the loop')} holds up each batch, with no DataLoader: "
        f"{milliseconds(work.host_ms)} a step in all. It is {NATURES[cause]}.",
        (_into_workers(rank, work.host_ms, blocked_ms, cause, gain),),
        cause,
        line_of(work.spot),
        gain,
    )


def _into_workers(
    rank: RankFacts, work_ms: float, blocked_ms: float, cause: str, gain: Gain
) -> Fix:
    """Return the advice for batches that the loop makes for itself."""
    demand = worker_forecast.Demand(
        work_ms=work_ms,
        cpu_ms=work_ms - blocked_ms,
        fed_ms=max(rank.step.ms - gain.ms, MIN_LEFT_SHARE * rank.step.ms),
        new_handoff_ms=worker_forecast.new_handoff_ms(rank, 1),
    )
    plan = workers.plan_for(rank, demand, 0)
    if not plan.workers:
        text = f"{sentence(LESS_WORK[cause])} A DataLoader's workers would gain little here."
        return Fix(text, gain=half_to_all(gain))
    text = f"Move that into a DataLoader with {count(plan.workers, 'worker')}"
    threads = worker_forecast.threads_that_leave_room(rank, demand, plan.workers)
    if threads:
        text += f" and set OMP_NUM_THREADS={threads}"
    return Fix(f"{text}, or {LESS_WORK[cause]}.", gain=workers.gain_of(rank, demand, plan.workers))


def _inside_unseen(rank: RankFacts, lost_ms: float) -> Explanation:
    """Explain a wait that a span marks, or a loader whose inside was not recorded."""
    loader = rank.steady.loader
    evidence = f"Waiting for batches takes {of_the_step(rank, lost_ms)}."
    gain = Gain(lost_ms, frees_the_loader=True)
    if loader is None:
        return _in_a_span(rank, evidence, gain)
    if loader.workers and rank.opening_ms > lost_ms / 2:
        evidence += " Most of it comes at the start of each pass."
        fix = startup_fix(rank, loader, replace(gain, ms=min(rank.opening_ms, lost_ms)))
        return Explanation(evidence, (fix,), "worker_startup", loader.where, gain)
    evidence += " " + sentence(f"{loader_name(rank)} has {count(loader.workers, 'worker')}")
    text = (
        f"If cores are free, raise {option_name(rank, 'num_workers')}. If not, "
        f"{LESS_WORK['preprocessing']}."
    )
    fix = Fix(text, gain=replace(gain, least_ms=0))
    return Explanation(evidence, (fix,), None, loader.where, gain)


def _in_a_span(rank: RankFacts, evidence: str, gain: Gain) -> Explanation:
    spot = rank.hottest_in(phases.INPUT)
    if spot and spot.where:
        evidence += f" The most goes to {place(spot, spot.where)}."
    samples = rank.sampled.samples
    in_input = samples.phase == phases.INPUT
    sampled_us = samples.own_us[in_input].sum()
    if not sampled_us:
        text = "Prepare batches ahead of time, in other processes: a DataLoader with workers does."
        return Explanation(evidence, (Fix(text, gain=half_to_all(gain)),), gain=gain)
    work_ms = max(rank.host_input_ms, gain.ms)
    blocked_share = samples.own_us[in_input & (samples.state == marks.BLOCKED)].sum() / sampled_us
    blocked_ms = _blocked_ms(rank, float(blocked_share) * work_ms)
    cause = _cause_of(work_ms, blocked_ms)
    fix = _into_workers(rank, work_ms, blocked_ms, cause, gain)
    return Explanation(f"{evidence} It is {NATURES[cause]}.", (fix,), cause, line_of(spot), gain)


def _traced_on_a_device(device: DeviceTotals, wait: Loss) -> Explanation:
    loader = device.loader
    blame = device.blames["input"]
    idle = of_the_traced_step(device, device.idle_us["input"])
    evidence = f"The GPU idles for {idle} while a batch is loaded{mostly_at_line(blame)}."
    if loader.has_workers:
        evidence += " The DataLoader's workers do not keep up."
    elif loader.has_workers is not None:
        evidence += " The DataLoader has no workers."
    gain = Gain(wait.ms, frees_the_loader=True)
    return Explanation(evidence, (_traced_fix(loader, wait),), loader.cause, blame.where, gain)


def _traced_on_the_host(host: HostTotals, wait: Loss) -> Explanation:
    input_us = host.steps.phases_us["input"] / host.steps.count
    return Explanation(
        f"Loading takes {microseconds(input_us)} a step{mostly_at_line(host.loader_blame)}. The "
        "trace holds no GPU activity; if there was any, it may have hidden some of that.",
        (_traced_fix(host.loader, wait),),
        host.loader.cause,
        host.loader_blame.where,
    )


def _traced_fix(loader: TracedLoader, wait: Loss) -> Fix:
    gain = Gain(wait.ms, least_ms=0, frees_the_loader=True)
    if loader.has_workers is False:
        step_ms = wait.baseline.ms
        likely_ms = min(wait.ms, step_ms - wait.ms / TRACED_WORKERS)
        gain = half_to_all(Gain(likely_ms, frees_the_loader=True))
    return replace(traced_loader_fix(loader), gain=gain)


def traced_loader_fix(loader: TracedLoader) -> Fix:
    """Return the advice for a loader of which a trace shows little."""
    less_work = LESS_WORK[loader.cause or "preprocessing"]
    if loader.has_workers:
        return Fix(f"If cores are free, raise num_workers. If not, {less_work}.")
    return Fix(
        f"Load in workers: DataLoader(num_workers={TRACED_WORKERS}, persistent_workers=True). "
        f"Or {less_work}."
    )
