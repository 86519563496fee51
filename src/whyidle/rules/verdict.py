"""Runs the rules and puts their findings in order."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.machine.gpu_health import GpuHealth
from whyidle.model.summary import Finding
from whyidle.rules import device, healthy, host, incomplete, memory, over_time, settings
from whyidle.rules.communication import communication_bound, unjudged
from whyidle.rules.finding import Evidence
from whyidle.rules.forecast import expected_speedup
from whyidle.rules.health import health_findings
from whyidle.rules.input import input_bound
from whyidle.rules.residual import residual_heavy
from whyidle.rules.stragglers import stragglers
from whyidle.rules.utilization import utilization


def _host_pressure(seen: Evidence) -> Iterator[Finding]:
    return host.host_pressure(seen.run, seen.window, bool(seen.earlier("INPUT_BOUND")))


# Root causes come before the symptoms that they explain.
RULES = (
    healthy.waiting_for_requests,
    settings.debug_mode,
    over_time.recompiling,
    over_time.autotuning,
    over_time.slowing_down,
    stragglers,
    communication_bound,
    host.cpu_contention,
    input_bound,
    residual_heavy,
    device.sync_bound,
    device.h2d_bound,
    device.launch_bound,
    _host_pressure,
    memory.memory_creep,
    memory.memory_pressure,
    settings.gpu_unused,
    settings.small_batch,
    settings.full_precision,
    settings.cudnn_benchmark_off,
)


def ranked_findings(seen: Evidence, healths: list[GpuHealth]) -> list[Finding]:
    if split := incomplete.split_over_threads(seen.stats):
        return [split]
    for rule in RULES:
        seen.found.extend(list(rule(seen)))
    seen.found.extend(_beside_the_steps(seen, health_findings(healths)))
    ranked = _ranked(seen)
    causes = [found for found in ranked if found["severity"] != "info"]
    notes = [found for found in ranked if found["severity"] == "info"]
    symptom = utilization(seen.gpus, cause_is_known=bool(causes))
    symptoms = [symptom] if symptom else []
    if causes:
        return causes + symptoms + notes
    if waiting := seen.earlier("WAITING_FOR_REQUESTS"):
        return [waiting, *(note for note in notes if note is not waiting)]
    if not seen.steady.model_ms:
        return [incomplete.model_unseen(), *symptoms, *notes]
    if abstention := unjudged(seen):
        return [abstention, *symptoms, *notes]
    if exchange := seen.earlier(
        "COMMUNICATION_BOUND"
    ):  # Usual for so small a step, but most of it.
        return [exchange, *symptoms, *(note for note in notes if note is not exchange)]
    busy = healthy.compute_bound(seen)
    if busy and not (symptom and symptom["severity"] == "warning"):
        return [busy, *symptoms, *notes]
    return [*symptoms, busy or healthy.balanced(seen), *notes]


def _beside_the_steps(seen: Evidence, of_the_cards: list[Finding]) -> Iterator[Finding]:
    """The steps show what the cards' readings only hint at, so most of those become notes."""
    causes = {(found["kind"], found["cause"]) for found in seen.found}
    for found in of_the_cards:
        is_known = ("COMPUTE_STRAGGLER", found["cause"]) in causes and found["kind"] == "THROTTLED"
        if is_known or (found["kind"], found["cause"]) in causes:
            continue
        slows_copies = found["kind"] == "PCIE_DEGRADED" and seen.earlier("H2D_BOUND")
        if found["kind"] != "THROTTLED":
            found["severity"] = "warning" if slows_copies else "info"
        yield found


def _ranked(seen: Evidence) -> list[Finding]:
    ranked = sorted(seen.found, key=lambda found: -round(expected_speedup(found), 6))
    for stall in list(ranked):
        for work in [found for found in ranked if device.exposes(seen, stall, found)]:
            if work["where"] == stall["where"]:  # One line, and one fix.
                ranked.remove(work)
            elif ranked.index(work) < ranked.index(stall):
                ranked.remove(stall)
                ranked.insert(ranked.index(work), stall)
    return ranked
