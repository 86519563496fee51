"""COMPUTE_BOUND, BALANCED and WAITING_FOR_REQUESTS: what to say when no loss stands out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import DOUBTFUL_SHARE, MODEL_SHARE, RankFacts
from whyidle.analysis.series import count_of
from whyidle.analysis.traces.trace_facts import NOTABLE_SHARE
from whyidle.model import kinds
from whyidle.model.claims import Basis, Claim, Fix, Gain, Limit, Source
from whyidle.model.kinds import Kind, Role
from whyidle.rules.earlier import Earlier
from whyidle.rules.machine.idle_ends import briefly_active, idle_ends_evidence, mostly_idle_headline
from whyidle.rules.model.next_step import general_advice, next_step
from whyidle.rules.model.overview import with_overview
from whyidle.rules.wording import of_the_step, of_the_traced_step
from whyidle.units import microseconds, milliseconds, phase_label

# A CPU job that runs on this share of its cores is limited by them.
FULL_CORES_SHARE = 0.8
# Idle readings are worth a mention from this share of a log.
NOTABLE_IDLE_SHARE = 0.05
# Policy: a loss with this share of the step dominates, so the job is not balanced.
DOMINANT_SHARE = 0.30


class _PhaseLoss(NamedTuple):
    """A phase outside the model: its name for a reader, and the kind that speaks of it."""

    name: str
    kind: Kind


_LOSSES = {
    "input": _PhaseLoss("input", kinds.INPUT_BOUND),
    "h2d": _PhaseLoss("copies to the GPU", kinds.H2D_BOUND),
    "collective": _PhaseLoss("collectives", kinds.COMMUNICATION_BOUND),
    "residual": _PhaseLoss(phase_label("residual"), kinds.RESIDUAL_HEAVY),
}
_NO_ONE_COST = "no one cost stands out."
_LARGER_BATCH = Fix(
    "Nothing here is worth much alone. A larger batch spreads the fixed costs of a step."
)


def waiting_for_requests(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise WAITING_FOR_REQUESTS when an inference job has nothing to do for 20% of its time."""
    rank = facts.judged_rank
    if rank is None or not rank.step.matters(rank.request_wait_ms, 1 - MODEL_SHARE):
        return
    fix = Fix(
        "Low utilization is no fault here. Send it more, or use a smaller GPU. If it is waiting "
        "for its own data, load that with a DataLoader's workers."
    )
    evidence = (
        "It does not train, and between calls of the model it sleeps or waits on a socket or a "
        "queue."
    )
    if facts.rank:
        evidence += f" The model takes {milliseconds(facts.rank.steady.model_ms)} a request."
    yield Claim(
        kinds.WAITING_FOR_REQUESTS,
        f"for {rank.step.share(rank.request_wait_ms):.0%} of the time the job has nothing to do.",
        evidence,
        (fix,),
    )


def healthy_run(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise COMPUTE_BOUND or BALANCED for a run of which nothing else has been said."""
    rank = facts.rank
    if rank is None or facts.serving or earlier.has_a_cause:
        return
    if earlier.has_role(Source.RUN, Role.HEALTHY, Role.UNKNOWN):
        return
    if rank.model_fills_the_step:
        yield _compute_bound(facts, rank, earlier)
        return
    pipeline = facts.selection.pipeline
    if pipeline:  # Its stages wait by design, and what that hides is no loss.
        evidence = (
            f"The model takes {rank.step.share(rank.steady.model_ms):.0%} of each step on the "
            f"busiest stage, and the bubble {rank.step.share(pipeline.times.bubble_ms):.0%}."
        )
        yield _balanced(facts, earlier, evidence, is_most_in_the_model=True)
        return
    phase = max(_LOSSES, key=rank.phase_ms)
    if rank.step.matters(rank.phase_ms(phase), DOMINANT_SHARE):
        yield from _dominant_loss(rank, phase, earlier)
        return
    others = ", ".join(
        f"{loss.name} {rank.step.share(rank.phase_ms(phase)):.0%}"
        for phase, loss in _LOSSES.items()
        if phase in rank.steady.phases_ms
    )
    evidence = (
        f"The model takes {rank.step.share(rank.steady.model_ms):.0%} of each step; {others}."
    )
    yield _balanced(facts, earlier, evidence, rank.steady.model_ms >= rank.phase_ms(phase))


def _balanced(facts: Facts, earlier: Earlier, evidence: str, is_most_in_the_model: bool) -> Claim:
    fix = _LARGER_BATCH
    if is_most_in_the_model:
        evidence = with_overview(evidence, facts.model)
        fix = next_step(facts, earlier) or _LARGER_BATCH
    return Claim(kinds.BALANCED, _NO_ONE_COST, evidence, (fix,))


def _dominant_loss(rank: RankFacts, phase: str, earlier: Earlier) -> Iterator[Claim]:
    """Name a large loss, unless a finding has. However little its fix gains, it is no balance."""
    loss = _LOSSES[phase]
    if earlier.has(loss.kind):
        return
    lost_ms = rank.phase_ms(phase)
    yield Claim(
        loss.kind,
        f"{rank.step.share(lost_ms):.0%} of each step goes to {loss.name}.",
        f"That is {of_the_step(rank, lost_ms)}. No one cause of it was found.",
        (Fix("To see what is in it: `whyidle run --profile train.py`"),),
        lost_ms=lost_ms,
        gain=Gain(lost_ms, frees_the_loader=phase == "input"),
        basis=Basis.BOUNDED,
    )


def _compute_bound(facts: Facts, rank: RankFacts, earlier: Earlier) -> Claim:
    model_ms = rank.steady.model_ms
    evidence = f"The model takes {milliseconds(model_ms)} of {milliseconds(rank.step.ms)}."
    fix = next_step(facts, earlier) or general_advice(facts)
    if rank.process.device is None:
        evidence += " It runs on the CPU."
    elif rank.gpu_queue_is_unclear:
        evidence += (
            " Whether kernels or their launches set the pace is ambiguous: the GPU stays only a "
            "little behind the host, which may be waiting for another GPU or inside an operator."
        )
        fix = Fix("Double the batch. If the step time barely grows, the job was launch-bound.")
    elif rank.overlap:
        if rank.driver_says_busy or rank.overlap.model_idle_bound_ms <= DOUBTFUL_SHARE * model_ms:
            evidence += " The GPU had work queued throughout."
        else:  # A phase that ends with a queue may have begun with none.
            evidence += " The GPU ended each phase with a queue."
    return Claim(
        kinds.COMPUTE_BOUND,
        f"the model's own work fills {rank.step.share(model_ms):.0%} of each step.",
        with_overview(evidence, facts.model),
        (fix,),
        limit=_limit(rank, earlier),
    )


def _limit(rank: RankFacts, earlier: Earlier) -> Limit | None:
    """Return the hardware that limits a compute-bound job, unless a setting is worth a try."""
    if earlier.has(kinds.MEMORY_PRESSURE):
        return "gpu_memory"
    if earlier.has(kinds.FULL_PRECISION) or earlier.has(kinds.GPU_UNUSED):
        return None
    if rank.process.device:
        if rank.gpu_queue_is_unclear:
            return None
        return "gpu"
    if rank.cores and (rank.cores.job_running or 0) >= FULL_CORES_SHARE * rank.cores.usable:
        return "cores"
    return None


def healthy_trace(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise COMPUTE_BOUND or BALANCED for a traced device that has no loss."""
    trace = facts.trace
    if trace is None or trace.device is None or trace.defect or earlier.has_a_cause:
        return
    device = trace.device
    between_us = device.idle_us["between_kernels"]
    unrecorded_us = device.idle_us["unrecorded"]
    lead_us = device.idle_us["lead_in"]
    whole = "the time"
    evidence = f"Compute kernels run for {of_the_traced_step(device, device.compute_us)}."
    if between_us >= 0.02 * device.judged_us:
        evidence += f" Going from one to the next takes {between_us / device.judged_us:.0%} more."
    if unrecorded_us >= NOTABLE_SHARE * device.window_us:
        whole = "the recorded time"
        evidence += f" Another {microseconds(unrecorded_us)} seems to be missing."
    if lead_us >= NOTABLE_SHARE * device.window_us:
        whole = "the time once the GPU has started"
        evidence += f" Before that, the host works alone for {microseconds(lead_us)}."

    share = (device.compute_us + between_us) / device.judged_us
    if share >= MODEL_SHARE:
        headline = f"the model's own work fills {share:.0%} of {whole}."
        evidence = with_overview(evidence, facts.model)
        fix = next_step(facts, earlier) or general_advice(facts)
        yield Claim(kinds.COMPUTE_BOUND, headline, evidence, (fix,), source=Source.TRACE)
    else:
        evidence += " The rest is spread over several causes."
        yield replace(_balanced(facts, earlier, evidence, share >= 0.5), source=Source.TRACE)


def healthy_log(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise COMPUTE_BOUND or BALANCED for logs in which every GPU in use was kept busy."""
    log = facts.log
    if log is None or not log.measured or earlier.has_role(Source.LOG, Role.UNKNOWN):
        return
    symptoms = (kinds.LOW_GPU_UTILIZATION, kinds.MODERATE_GPU_UTILIZATION, kinds.BURSTY_GPU)
    if any(map(earlier.has, symptoms)):
        return
    util_pct = fmean(health.util_pct or 0 for health in log.measured)
    lowest = min(log.measured, key=lambda health: health.util_pct or 0)
    evidence = f"That is over {lowest.samples:,} of {count_of(lowest.gpu.series):,} readings"
    if lowest.idle_share >= NOTABLE_IDLE_SHARE:
        evidence += f", and {lowest.idle_share:.0%} of those are idle"
    evidence += "."
    headline = f"the GPU was busy {util_pct:.0f}% of its active time."
    fix = "To see what the kernels are: `whyidle run --profile train.py`"
    brief = briefly_active(log.measured)
    if brief:
        headline = f"only briefly; {mostly_idle_headline(brief, len(log.measured))}"
        evidence = idle_ends_evidence(brief[0])
        fix = f"If the job should have run throughout, see why it started late or stopped. {fix}"
    kind = kinds.BALANCED
    if util_pct >= 100 * MODEL_SHARE:
        kind = kinds.COMPUTE_BOUND
    yield Claim(
        kind,
        headline,
        f"{evidence} Being busy is necessary for good use, but not sufficient: a small kernel, or "
        "a wait for another rank, counts as busy too.",
        (Fix(fix),),
        gpus=tuple(health.name for health in brief),
        source=Source.LOG,
    )


def traceml_verdict(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Pass on the verdict of a TraceML summary, which holds too little to check it."""
    summary = facts.sources.traceml
    if summary:
        kind = kinds.kind_named(summary.kind)
        headline = "this is TraceML's verdict."
        yield Claim(kind, headline, summary.evidence, (Fix(summary.fix),), role=Role.TIP)
