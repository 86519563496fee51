"""Runs the rules and puts their findings in order."""

from __future__ import annotations

from whyidle.model.report import Finding, GpuReadings
from whyidle.rules import healthy, incomplete, losses
from whyidle.rules.finding import Evidence
from whyidle.rules.utilization import utilization

LOSS_RULES = (losses.input_bound, losses.h2d_bound, losses.residual_heavy, losses.launch_bound)


def ranked_findings(seen: Evidence, gpus: list[GpuReadings]) -> list[Finding]:
    if split := incomplete.split_over_threads(seen.account):
        return [split]
    causes = [found for rule in LOSS_RULES if (found := rule(seen))]
    causes.sort(key=lambda found: _weight_ms(found, seen), reverse=True)
    symptom = utilization(gpus, cause_is_known=bool(causes))
    symptoms = [symptom] if symptom else []
    if causes:
        return causes + symptoms
    if not seen.steady.model_ms:
        return [incomplete.model_unseen(), *symptoms]
    busy = healthy.compute_bound(seen)
    if busy and not (symptom and symptom["severity"] == "warning"):
        return [busy, *symptoms]
    return [*symptoms, busy or healthy.balanced(seen)]


def _weight_ms(found: Finding, seen: Evidence) -> float:
    if found["lost_ms_per_step"] is not None:
        return found["lost_ms_per_step"]
    # Launch gaps are known only to lie between nothing and the whole of the starved time.
    return seen.steady.supply_ms.starved / 2 if seen.steady.supply_ms else 0.0
