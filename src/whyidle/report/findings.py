"""The summary's `findings`: each of the engine's, as JSON."""

from __future__ import annotations

from whyidle.model import claims, summary


def finding_fields(finding: claims.Finding, is_partial: bool = False) -> summary.Finding:
    """Return the finding's JSON. What a fix would save is unknown for a part of a run."""
    claim = finding.claim
    forecast = finding.forecast
    evidence = claim.evidence
    speedup = None
    speedup_range = None
    basis = None
    saved_s = None
    if forecast:
        speedup = forecast.speedup
        basis = claim.basis.value
        if forecast.speedup_range:
            speedup_range = list(forecast.speedup_range)
        if forecast.is_capped_by_the_loader:
            evidence += " Without it, the loader would set the pace."
        if not is_partial:
            saved_s = forecast.saved_s
    return summary.Finding(
        kind=claim.kind.name,
        cause=claim.cause,
        severity=finding.severity,
        rank=finding.rank,
        ranks=sorted(claim.ranks) or None,
        where=claim.where,
        lost_ms_per_step=finding.lost_ms_per_step,
        speedup=speedup,
        speedup_range=speedup_range,
        basis=basis,
        saved_s=saved_s,
        saved_cost=None,
        headline=claim.headline,
        evidence=evidence,
        fix=" ".join(fix.text for fix in claim.fixes),
    )
