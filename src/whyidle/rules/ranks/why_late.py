"""Says why a rank is late, from what its own steps show that a typical rank's do not."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.machine.links_and_clocks import Clocks, measure_clocks
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.waiting import Rotation
from whyidle.analysis.stacks.classify import BATCHES
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.analysis.stacks.hotspots import Hotspot, Weights, hottest, where_of
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.work_per_step import more_work_explains
from whyidle.model.arrays import Floats
from whyidle.model.claims import Fix
from whyidle.model.kinds import COMPUTE_STRAGGLER, H2D_STRAGGLER, INPUT_STRAGGLER, STRAGGLER, Kind
from whyidle.model.summary import PHASES
from whyidle.rules import host_work
from whyidle.rules.device import copies
from whyidle.rules.explanation import Explanation
from whyidle.rules.input import input_bound
from whyidle.rules.input.loader_terms import option_name
from whyidle.rules.ranks import uneven_tokens
from whyidle.rules.wording import line_of, place
from whyidle.units import milliseconds

PHASES_OF = {
    INPUT_STRAGGLER: [phases.INPUT],
    H2D_STRAGGLER: [phases.H2D],
    COMPUTE_STRAGGLER: phases.IN_THE_MODEL,
    STRAGGLER: [phases.RESIDUAL],
}

# A cause must account for this share of the rank's lateness.
EXPLAINS_SHARE = 0.4
# A line is the cause if it lags this many times more than the rest of the model.
LINE_LAG_RATIO = 1.5
LARGER_BATCH_RATIO = 1.1
# The driver gives throttle reasons at full clock too, so the clock must also be this much lower.
SLOWER_CLOCK_RATIO = 0.9
THROTTLED_SHARE = 0.25
_THROTTLE_FIXES = {
    "thermal": Fix("Have that card's cooling checked, or ask for another node."),
    "power": Fix("Compare its power limit with the others' (nvidia-smi -q -d POWER)."),
}


@dataclass(frozen=True)
class Reason:
    """An explanation, and the kind of straggler that it makes the rank."""

    kind: Kind
    explanation: Explanation
    recovered_share: float = 1.0  # Of the lost time, by the first fix.
    evens_out: bool = False  # The fix keeps the work, and has the ranks do it at the same time.


def explain_late_rank(
    late: RankFacts, typical: RankFacts, kind: Kind, excess_ms: Floats, elements: Floats
) -> Reason:
    """Explain the late rank's `excess_ms` by phase. `elements` has the two ranks' batch sizes."""
    lost_ms = float(excess_ms[PHASES_OF[kind]].sum())
    enough_ms = EXPLAINS_SHARE * lost_ms
    work, extra_ms = _host_work_that_differs(late, typical, kind)
    if extra_ms < enough_ms:
        work = None
    if work and work.cause == "gc":
        return _by_host_work(late, work, kind)
    if late.cores and typical.cores:
        queue_ms = (late.cores.queue_share - typical.cores.queue_share) * late.step.ms
        if queue_ms >= enough_ms:
            evidence = f"It waits for a core for {milliseconds(queue_ms)} a step more."
            fix = Fix("See what else runs on that host, and which cores the rank is pinned to.")
            return Reason(kind, Explanation(evidence, (fix,), "cpu_contention"))
    if kind is INPUT_STRAGGLER:
        return _by_input(late, lost_ms)
    if kind is H2D_STRAGGLER:
        copying = copies.explain(late, lost_ms)
        check_link = Fix("Check that GPU's PCIe link and NUMA node (nvidia-smi topo -m).")
        return Reason(kind, replace(copying, fixes=(check_link, *copying.fixes)))
    if kind is COMPUTE_STRAGGLER:
        explanation = _larger_batches(late, typical, elements) or _slower_clock(late, typical)
        if explanation:
            return Reason(kind, explanation)
    if work:
        return _by_host_work(late, work, kind)
    if kind is COMPUTE_STRAGGLER:
        return Reason(kind, _slower_line(late, typical, lost_ms))
    return Reason(
        kind, Explanation("", (Fix('Wrap suspects in whyidle.span("name") to time them.'),))
    )


def _host_work_that_differs(
    late: RankFacts, typical: RankFacts, kind: Kind
) -> tuple[HostWork | None, float]:
    """Return the late rank's work that most exceeds the typical rank's, and by how many ms."""

    def time_ms(work: HostWork) -> float:
        if work.cause in ("gc", BATCHES):  # These can lie in any phase.
            return work.ms
        return _time_in_phases_ms(work, kind)

    def identity(work: HostWork) -> tuple[str, str | None]:
        if work.cause == "user_code":
            return work.cause, line_of(work.spot)
        return work.cause, None

    usual_ms = {identity(work): time_ms(work) for work in typical.sampled.host_work}
    extras = [
        (work, time_ms(work) - usual_ms.get(identity(work), 0)) for work in late.sampled.host_work
    ]
    return max(extras, key=lambda pair: pair[1], default=(None, 0.0))


def _time_in_phases_ms(work: HostWork, kind: Kind) -> float:
    return sum(work.phases_ms.get(PHASES[phase], 0.0) for phase in PHASES_OF[kind])


def _by_input(rank: RankFacts, lost_ms: float) -> Reason:
    explanation = input_bound.explain(rank, lost_ms)
    if explanation.cause == "storage":
        check = "Check the disk or mount that this rank reads from"
        fixes: tuple[Fix, ...] = (Fix(f"{check}."),)
        if "num_workers" in (explanation.fixes[0].changes or {}):
            fixes = (Fix(f"{check}, or hide the wait:"), *explanation.fixes)
        explanation = replace(explanation, fixes=fixes)
    return Reason(INPUT_STRAGGLER, explanation)


def _by_host_work(rank: RankFacts, work: HostWork, kind: Kind) -> Reason:
    if work.cause == BATCHES and rank.steady.loader is None:
        return _by_input(rank, work.ms)
    explanation = host_work.explain(rank, work)
    if work.cause == "gc":  # Whichever phase it fell in.
        return Reason(STRAGGLER, explanation)
    if work.cause == "validation":
        fix = Fix("Split the validation set among the ranks, or validate less often.")
        return Reason(kind, replace(explanation, fixes=(fix,)), _share_that_others_take(rank))
    return Reason(kind, explanation, _share_removed(explanation, work))


def _share_that_others_take(rank: RankFacts) -> float:
    return 1 - 1 / (rank.process.world_size or 2)


def _share_removed(explanation: Explanation, work: HostWork) -> float:
    """Return how much of the work its first fix removes."""
    gain = explanation.fixes[0].gain
    if gain is None:
        return 1.0
    return min(gain.ms / work.ms, 1.0)


def _larger_batches(late: RankFacts, typical: RankFacts, elements: Floats) -> Explanation | None:
    own, usual = elements
    if not own >= LARGER_BATCH_RATIO * usual > 0:
        return None
    time_growth = late.steady.model_ms / max(typical.steady.model_ms, 1e-6)
    if not more_work_explains(own / usual, time_growth, is_in_the_model=True):
        return None
    own_samples = late.steady.work.batch_size or 0
    has_more_samples = own_samples >= LARGER_BATCH_RATIO * (typical.steady.work.batch_size or 0) > 0
    if uneven_tokens.takes_tokens(late) and not has_more_samples:
        return uneven_tokens.explain_longer_sequences(own, usual, late)
    return Explanation(
        f"Its batches hold {own:,.0f} elements against {usual:,.0f}.",
        (Fix("Give the ranks equal batches, and shuffle the data before it is split among them."),),
        "larger_batches",
    )


def _clocks(rank: RankFacts) -> Clocks | None:
    if not rank.cards:
        return None
    return measure_clocks(rank.cards[0], rank.window)


def _slower_clock(late: RankFacts, typical: RankFacts) -> Explanation | None:
    own = _clocks(late)
    usual = _clocks(typical)
    if own is None or usual is None or own.mean_mhz > SLOWER_CLOCK_RATIO * usual.mean_mhz:
        return None
    evidence = f"Its clock runs at {own.mean_mhz:,.0f} MHz against {usual.mean_mhz:,.0f}"
    for cause, share in own.held_down_share.items():
        if share >= THROTTLED_SHARE:
            evidence += f", held down by a {cause} limit."
            return Explanation(evidence, (_THROTTLE_FIXES[cause],), cause)
    fix = Fix("Check that card's clock settings (nvidia-smi -q -d CLOCK), or ask for another node.")
    return Explanation(f"{evidence}.", (fix,), "slow_clock")


def _model_lines(rank: RankFacts) -> list[tuple[Hotspot, float]]:
    """Return the user's lines in the model with their milliseconds a step, costliest first."""
    table = rank.sampled.table
    samples = rank.sampled.samples
    if table.device is not None:
        return []  # The host is blocked wherever the device's queue happens to fill.
    by_line: dict[str | None, Weights] = {}
    for stack, time_us in samples.weights(np.isin(samples.phase, phases.IN_THE_MODEL)):
        by_line.setdefault(where_of(stack), []).append((stack, time_us))
    lines = []
    for weights in by_line.values():
        spot = hottest(weights)
        if spot and spot.where:
            lines.append((spot, table.per_step_ms(sum(time_us for _, time_us in weights))))
    return sorted(lines, key=lambda pair: -pair[1])


def _slower_line(late: RankFacts, typical: RankFacts, lost_ms: float) -> Explanation:
    """Look for a line that lags far more than the rest. A slower machine is slower at all."""
    usual_by_line_ms = {spot.where: time_ms for spot, time_ms in _model_lines(typical)}
    for spot, time_ms in _model_lines(late):
        usual_ms = usual_by_line_ms.get(spot.where, 0)
        usual_rest_ms = max(
            typical.steady.model_ms - usual_ms, 0.05 * typical.steady.model_ms, 1e-6
        )
        rest_lag_ratio = max((late.steady.model_ms - time_ms) / usual_rest_ms, 1)
        stands_out = time_ms >= LINE_LAG_RATIO * rest_lag_ratio * usual_ms
        if stands_out and time_ms - usual_ms >= EXPLAINS_SHARE * lost_ms:
            evidence = f"{place(spot, 'One line')} takes {milliseconds(time_ms - usual_ms)} more."
            fix = Fix("Spread that work over the ranks, or move it out of the step.")
            return Explanation(evidence, (fix,), "user_code", spot.where)
    fix = Fix(
        "Run that rank on other hardware. If the delay stays behind, the GPU or node is at fault, "
        "or shared with another job."
    )
    return Explanation("No line or batch size explains it.", (fix,))


def explain_rotation(rank: RankFacts, kind: Kind, rotation: Rotation) -> Reason:
    """Explain lateness that moves from rank to rank. Any one rank has its share of the pauses."""
    if kind is COMPUTE_STRAGGLER and rotation.sizes:
        least, most = rotation.sizes
        if uneven_tokens.takes_tokens(rank):
            return Reason(kind, uneven_tokens.explain_varying_lengths(least, most, rank))
        evidence = f"Within a step, the ranks' batches range from {least:,.0f} to {most:,.0f}"
        fix = Fix("Even out each step's batches: pack sequences, or bucket by length across ranks.")
        return Reason(kind, Explanation(f"{evidence} elements.", (fix,), "rotating"))
    over_ms = float(rotation.over_median_ms[PHASES_OF[kind]].sum())
    phase = PHASES[max(PHASES_OF[kind], key=rotation.over_median_ms.__getitem__)]
    reason = _explain_pauses(rank, kind, over_ms)
    evidence = f"The last one spends {milliseconds(over_ms)} more, mostly in {phase}."
    evidence += f" {reason.explanation.evidence}"
    return replace(
        reason, explanation=replace(reason.explanation, evidence=evidence, cause="rotating")
    )


def _explain_pauses(rank: RankFacts, kind: Kind, over_ms: float) -> Reason:
    if kind is INPUT_STRAGGLER:
        prefetch = option_name(rank, "prefetch_factor")
        fix = Fix(f"Load ahead with workers and a higher {prefetch}, or even out the slow samples.")
        return Reason(
            kind, replace(input_bound.explain(rank, rank.phase_ms("input")), fixes=(fix,))
        )
    enough_ms = EXPLAINS_SHARE * over_ms / (rank.process.world_size or 1)
    for work in rank.sampled.host_work:
        if _time_in_phases_ms(work, kind) < enough_ms:
            continue
        reason = _by_host_work(rank, work, kind)
        if work.cause == "gc":
            fix = Fix(
                "Call gc.disable(), and gc.collect() on all ranks in the same step now and then."
            )
            return Reason(reason.kind, replace(reason.explanation, fixes=(fix,)), evens_out=True)
        return reason
    fix = Fix("Even out the ranks' work within each step.")
    return Reason(kind, Explanation("", (fix,)), evens_out=True)
