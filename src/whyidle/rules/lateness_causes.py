"""Why a rank is late: what its own evidence shows that a typical rank's does not."""

from __future__ import annotations

from typing import NamedTuple

from whyidle.analysis.ranks.waiting import Rotation
from whyidle.analysis.stacks.classify import BATCHES
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.analysis.steps import phases
from whyidle.model.run import Floats
from whyidle.model.summary import PHASES
from whyidle.rules.device import of_the_copies
from whyidle.rules.finding import Evidence, place
from whyidle.rules.input import diagnose_input
from whyidle.rules.residual import words_for
from whyidle.units import milliseconds

KINDS = {
    "INPUT_STRAGGLER": [phases.INPUT],
    "H2D_STRAGGLER": [phases.H2D],
    "COMPUTE_STRAGGLER": phases.IN_THE_MODEL,
    "STRAGGLER": [phases.RESIDUAL],
}

EXPLAINS_SHARE = 0.4
STANDS_OUT = 1.5
LARGER_BATCHES = 1.1
# Reasons are also given at full clock, so the card must run this much slower than another too.
SLOWER_CLOCK = 0.9
THROTTLED_SHARE = 0.25
_THROTTLE_FIXES = {
    "thermal": "Have that card's cooling checked, or ask for another node.",
    "power": "Compare its power limit with the others' (nvidia-smi -q -d POWER).",
}


class Reason(NamedTuple):
    cause: str | None
    where: str | None
    evidence: str
    fix: str
    kind: str | None = None  # Where the cause says more than the phase that it was counted in.


def of_the_late_rank(
    late: Evidence, typical: Evidence, kind: str, excess_ms: Floats, elements: Floats
) -> Reason:
    """`elements` has the two ranks' mean batch sizes."""
    lost_ms = float(excess_ms[KINDS[kind]].sum())
    enough_ms = EXPLAINS_SHARE * lost_ms
    part, part_ms = _part_that_differs(late, typical, kind)
    if part and part.cause == "gc" and part_ms >= enough_ms:
        return _of_a_part(late, part)
    if late.cores and typical.cores:
        queue_ms = (late.cores.queue_share - typical.cores.queue_share) * late.steady.mean_ms
        if queue_ms >= enough_ms:
            evidence = f"It waits for a core for {milliseconds(queue_ms)} a step more."
            fix = "See what else runs on that host, and which cores the rank is pinned to."
            return Reason("cpu_contention", None, evidence, fix)
    if kind == "INPUT_STRAGGLER":
        return _of_the_input(late, lost_ms)
    if kind == "H2D_STRAGGLER":
        copies = late.causes.copies
        cause, evidence, fix = of_the_copies(late, copies, lost_ms)
        fix = f"Check that GPU's PCIe link and NUMA node (nvidia-smi topo -m). {fix}"
        return Reason(cause, copies.where if copies else None, evidence, fix)
    if kind == "COMPUTE_STRAGGLER" and elements[0] >= LARGER_BATCHES * elements[1] > 0:
        evidence = f"Its batches hold {elements[0]:,.0f} elements against {elements[1]:,.0f}."
        fix = "Give the ranks equal batches, and shuffle the data before it is split among them."
        return Reason("larger_batches", None, evidence, fix)
    if kind == "COMPUTE_STRAGGLER" and (throttled := _throttled(late, typical)):
        return throttled
    if part and part_ms >= enough_ms:
        return _of_a_part(late, part)
    if kind == "COMPUTE_STRAGGLER":
        return _in_the_model(late, typical, lost_ms)
    return Reason(None, None, "", 'Wrap suspects in whyidle.span("name") to time them.')


def _part_that_differs(
    late: Evidence, typical: Evidence, kind: str
) -> tuple[HostWork | None, float]:
    def time_ms(part: HostWork) -> float:
        # Batches that are made by hand, and collections, can lie in any phase.
        names = PHASES if part.cause in ("gc", BATCHES) else [PHASES[i] for i in KINDS[kind]]
        return sum(part.phases_ms.get(name, 0.0) for name in names)

    def identity(part: HostWork) -> tuple[str, str | None]:
        return part.cause, part.spot.where if part.spot and part.cause == "user_code" else None

    usual_ms = {identity(part): time_ms(part) for part in typical.causes.parts}
    pairs = ((part, time_ms(part) - usual_ms.get(identity(part), 0)) for part in late.causes.parts)
    return max(pairs, key=lambda pair: pair[1], default=(None, 0.0))


def _of_the_input(seen: Evidence, lost_ms: float) -> Reason:
    found = diagnose_input(seen, lost_ms)
    fix = found.fix
    if found.cause == "storage":
        hide = f", or hide the wait: {fix}" if fix.startswith("DataLoader(") else "."
        fix = f"Check the disk or mount that this rank reads from{hide}"
    return Reason(found.cause, found.where, found.evidence, fix, "INPUT_STRAGGLER")


def _of_a_part(seen: Evidence, part: HostWork) -> Reason:
    if part.cause == BATCHES and seen.steady.loader is None:
        return _of_the_input(seen, part.ms)
    cause, _, evidence, fix = words_for(seen, part)
    if cause == "validation":
        fix = "Split the validation set among the ranks, or validate less often."
    where = part.spot.where if part.spot else None
    return Reason(cause, where, evidence, fix, "STRAGGLER" if cause == "gc" else None)


def _throttled(late: Evidence, typical: Evidence) -> Reason | None:
    own, usual = late.clocks, typical.clocks
    if own is None or usual is None or own.mean_mhz > SLOWER_CLOCK * usual.mean_mhz:
        return None
    evidence = f"Its clock runs at {own.mean_mhz:,.0f} MHz against {usual.mean_mhz:,.0f}"
    for cause, share in own.held_down_share.items():
        if share >= THROTTLED_SHARE:
            evidence += f", held down by a {cause} limit."
            return Reason(cause, None, evidence, _THROTTLE_FIXES[cause])
    fix = "Check that card's clock settings (nvidia-smi -q -d CLOCK), or ask for another node."
    return Reason("slow_clock", None, f"{evidence}.", fix)


def _in_the_model(late: Evidence, typical: Evidence, lost_ms: float) -> Reason:
    """A slower machine is slower at every line. A cause is a line that lags far more."""
    usual_ms = {spot.where: time_ms for spot, time_ms in typical.causes.model_lines}
    for spot, time_ms in late.causes.model_lines:
        others_ms = usual_ms.get(spot.where, 0)
        rest_ms, usual_rest_ms = late.steady.model_ms - time_ms, typical.steady.model_ms - others_ms
        rest_lags = max(rest_ms / max(usual_rest_ms, 0.05 * typical.steady.model_ms, 1e-6), 1)
        stands_out = time_ms >= STANDS_OUT * rest_lags * others_ms
        if time_ms - others_ms >= EXPLAINS_SHARE * lost_ms and stands_out:
            evidence = f"{place(spot, 'One line')} takes {milliseconds(time_ms - others_ms)} more."
            fix = "Spread that work over the ranks, or move it out of the step."
            return Reason("user_code", spot.where, evidence, fix)
    return Reason(
        None,
        None,
        "No line or batch size explains it.",
        "Run that rank on other hardware. If the delay stays behind, the GPU or node is at fault, "
        "or shared with another job.",
    )


def of_a_rotation(seen: Evidence, kind: str, rotation: Rotation) -> Reason:
    """Every rank has its share of the pauses, so any one's evidence shows what they are."""
    over_ms = float(rotation.over_median_ms[KINDS[kind]].sum())
    phase = PHASES[max(KINDS[kind], key=rotation.over_median_ms.__getitem__)]
    evidence = f"The last one spends {milliseconds(over_ms)} more, mostly in {phase}."
    if kind == "COMPUTE_STRAGGLER" and rotation.sizes:
        least, most = rotation.sizes
        evidence = (
            f"Within a step, the ranks' batches range from {least:,.0f} to {most:,.0f} elements."
        )
        fix = "Even out each step's batches: pack sequences, or bucket by length across ranks."
        return Reason("rotating", None, evidence, fix)
    reason = Reason(None, None, "", "Even out the ranks' work within each step.")
    share_ms = EXPLAINS_SHARE * over_ms / (seen.stats.process.world_size or 1)
    parts = [
        part
        for part in seen.causes.parts
        if sum(part.phases_ms.get(PHASES[i], 0.0) for i in KINDS[kind]) >= share_ms
    ]
    if kind == "INPUT_STRAGGLER":
        found = diagnose_input(seen, seen.steady.phases_ms.get("input", 0.0))
        fix = "Load ahead with workers and a higher prefetch_factor, or even out the slow samples."
        reason = Reason(None, found.where, found.evidence, fix)
    elif parts:
        reason = _of_a_part(seen, parts[0])
        if reason.cause == "gc":
            fix = "Call gc.disable(), and gc.collect() on all ranks in the same step now and then."
            reason = reason._replace(fix=fix)
    return reason._replace(cause="rotating", evidence=f"{evidence} {reason.evidence}")
