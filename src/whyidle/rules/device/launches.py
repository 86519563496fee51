"""LAUNCH_BOUND: the host cannot launch kernels as fast as the device finishes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.breakdown import Loss
from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE
from whyidle.analysis.steps.host_device_overlap import LOW_IDLE_SHARE, idle_between_kernels
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import LAUNCH_BOUND
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of, loss_claim
from whyidle.rules.wording import mostly_in, of_the_step, of_the_traced_step, per_traced_step
from whyidle.units import microseconds

# Higher than other thresholds, since every model has some small kernels.
MIN_STARVED_SHARE = 0.25
# One phase can look starved because it ends in a sync, so most of the model's time must.
MIN_STARVED_SHARE_OF_MODEL = 0.5


def launch_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise LAUNCH_BOUND when the device has no kernel queued for 25% of a step or more."""
    for starved in earlier.unexplained(Bucket.LAUNCHES, MIN_STARVED_SHARE):
        if isinstance(starved.measured_on, RankFacts):
            yield from _estimated(starved, starved.measured_on, earlier)
        elif isinstance(starved.measured_on, DeviceTotals):
            yield from _traced(starved, starved.measured_on)


def _estimated(starved: Loss, rank: RankFacts, earlier: Earlier) -> Iterator[Claim]:
    """Estimate the gaps between kernels, which a run's device events do not show."""
    assert rank.overlap
    unclear_ms = rank.overlap.unclear_ms
    in_forward_ms = earlier.explained_ms(Bucket.FORWARD)
    starved_ms = starved.ms - in_forward_ms
    model_ms = rank.steady.model_ms - in_forward_ms - earlier.explained_ms(Bucket.LAUNCHES)
    short_of_work_ms = starved_ms + UNCLEAR_IDLE_SHARE * unclear_ms
    if short_of_work_ms < MIN_STARVED_SHARE_OF_MODEL * model_ms:
        return
    if not rank.step.matters(starved_ms, MIN_STARVED_SHARE):
        return

    least_ms = LOW_IDLE_SHARE * starved_ms
    idle_ms = idle_between_kernels(starved_ms, unclear_ms)
    if rank.gpu_util_pct is not None:  # The driver has counted the kernels' time.
        gaps_ms = model_ms - rank.gpu_util_pct / 100 * rank.step.ms
        idle_ms = min(max(gaps_ms, least_ms), short_of_work_ms)

    evidence = f"For {of_the_step(rank, starved_ms)}, the GPU has no kernel queued behind the last."
    where = None
    spot = rank.hottest_in(phases.FORWARD)
    if spot and spot.where and spot.share >= 0.5:
        where = spot.where
        evidence += f" Most of forward's launches come from {where}."
    gain = Gain(idle_ms, least_ms, 0.95 * (starved_ms + unclear_ms))
    explanation = Explanation(evidence, (_fix(rank),), where=where, gain=gain)
    headline = "the GPU finishes kernels faster than Python launches them."
    yield claim_of(LAUNCH_BOUND, replace(starved, ms=idle_ms), headline, explanation)


def _fix(rank: RankFacts) -> Fix:
    syncs_in_model = any(sync.in_model_ms and not sync.is_a_copy for sync in rank.sync_costs)
    if rank.shapes.are_varied or syncs_in_model:
        compiling = "torch.compile(model, dynamic=True), which fuses kernels"
    else:
        compiling = (
            'CUDA graphs, as the shapes are fixed: torch.compile(model, mode="reduce-overhead")'
        )
    return Fix(f"Give each launch more work: a larger batch, a fused optimizer, or {compiling}.")


def _traced(loss: Loss, device: DeviceTotals) -> Iterator[Claim]:
    work = device.work
    if work.median_kernel_us is None:
        return
    blame = device.blames["launching"]
    evidence = (
        f"It runs {per_traced_step(device, work.kernel_count, 'kernel')}, of a median "
        f"{microseconds(work.median_kernel_us)}, and idles between them for "
        f"{of_the_traced_step(device, device.idle_us['launching'])}{mostly_in(blame)}. "
        "The profiler slows each launch, so the job itself loses less."
    )
    fix = Fix(
        "Give each launch more work: a larger batch, a fused optimizer, whole-tensor operations, "
        'or CUDA graphs: torch.compile(model, mode="reduce-overhead").'
    )
    explanation = Explanation(evidence, (fix,), where=blame.where)
    yield loss_claim(LAUNCH_BOUND, loss, "is GPU idle time between launches", explanation)
