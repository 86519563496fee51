"""Runs the rules, and turns their claims into findings. It alone sets their severity."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from whyidle.analysis.facts import Facts
from whyidle.errors import DEBUG_VARIABLE
from whyidle.model import kinds
from whyidle.model.claims import Baseline, Basis, Claim, Finding, Fix, Forecast, Source
from whyidle.model.gaps import Gap, GapId
from whyidle.model.kinds import Role, Scope, Workload
from whyidle.model.summary import Severity
from whyidle.rules.earlier import Earlier
from whyidle.rules.forecast import CRITICAL_SHARE, WARNING_SHARE, forecast_of, reaching_down_to
from whyidle.rules.order import in_order

Rule = Callable[[Facts, Earlier], Iterable[Claim | Gap]]

_SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


@dataclass(frozen=True)
class Judgement:
    """The findings, with the verdict first, and what could not be measured."""

    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]


def judge(facts: Facts, rules: Iterable[Rule]) -> Judgement:
    workload = facts.workload  # Outside the rules' guard, since this can refuse the input.
    findings: list[Finding] = []
    gaps: list[Gap] = []
    for rule in rules:
        for result in _run(rule, facts, Earlier(facts, tuple(findings))):
            if isinstance(result, Gap):
                gaps.append(result)
            elif not any(_supersedes(finding, result) for finding in findings):
                findings.append(result)
    findings = [finding for finding in findings if workload in finding.kind.workloads]
    findings = _with_one_verdict(findings, facts)
    if not findings or any(gap.id is GapId.RULE_FAILED for gap in gaps):
        findings = _without_a_healthy_verdict(findings)
    return Judgement(tuple(in_order(findings)), tuple(gaps))


def _run(rule: Rule, facts: Facts, earlier: Earlier) -> list[Finding | Gap]:
    """Return a rule's results. If it raises, that is a gap, and the other rules go on."""
    results: list[Finding | Gap] = []
    try:
        for result in rule(facts, earlier):
            if isinstance(result, Claim):
                results.append(assess(result, result.baseline or _judged_step(facts, result)))
            else:
                results.append(result)
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE) == "1":
            raise
        why = f"It failed, so a finding may be missing: {type(error).__name__}: {error}"
        results = [Gap(GapId.RULE_FAILED, f"the check {rule.__name__}", why)]
    return results


def _judged_step(facts: Facts, claim: Claim) -> Baseline | None:
    if facts.judged_rank and (claim.gain or claim.lost_ms is not None):
        return facts.judged_rank.step
    return None


def _without_a_healthy_verdict(findings: list[Finding]) -> list[Finding]:
    """Do not call a job healthy when the rule that failed might have found its fault."""
    findings = [finding for finding in findings if finding.role is not Role.HEALTHY]
    if any(finding.severity != "info" or finding.role is Role.UNKNOWN for finding in findings):
        return findings
    evidence = "A check failed, and the others found no fault; see what was not measured."
    fix = Fix(f"Run `whyidle report` again with {DEBUG_VARIABLE}=1, and report the error as a bug.")
    claim = Claim(kinds.INCOMPLETE_DATA, "there is no verdict.", evidence, (fix,))
    return [assess(claim, None), *findings]


def assess(claim: Claim, baseline: Baseline | None) -> Finding:
    """Return the claim with its forecast, its severity and the rank that it is about."""
    role = claim.role or claim.kind.role
    forecast, fix_forecast = _forecasts(claim, baseline)
    blamed_rank = next(iter(claim.ranks), None)
    lost_ms_per_step = None
    if baseline and claim.lost_ms is not None:
        if claim.kind.scope is Scope.RANK:
            blamed_rank = baseline.rank
        if baseline.is_a_step:
            lost_ms_per_step = claim.lost_ms
    severity = _severity(claim, role, forecast)
    return Finding(claim, role, severity, forecast, blamed_rank, lost_ms_per_step, fix_forecast)


def _forecasts(claim: Claim, baseline: Baseline | None) -> tuple[Forecast | None, Forecast | None]:
    """Return the forecasts of the whole cost going away, and of the first fix alone."""
    if claim.gain is None or baseline is None:
        return None, None
    whole = forecast_of(claim.gain, claim.basis, baseline)
    if not claim.fixes or claim.fixes[0].gain is None:
        return whole, whole
    of_the_fix = forecast_of(claim.fixes[0].gain, claim.basis, baseline)
    if of_the_fix.expected_speedup > whole.expected_speedup:  # It removes other costs too.
        return of_the_fix, of_the_fix
    return reaching_down_to(of_the_fix, whole), of_the_fix


def _severity(claim: Claim, role: Role, forecast: Forecast | None) -> Severity:
    if role is Role.STOP:
        return claim.urgency or "critical"
    if role not in (Role.CAUSE, Role.SYMPTOM):
        return "info"
    if forecast is None or claim.basis is Basis.BOUNDED:
        return claim.urgency or "warning"
    gained_share = 1 - 1 / forecast.expected_speedup
    by_gain: Severity = "info"
    if gained_share >= CRITICAL_SHARE and claim.basis is Basis.MEASURED:
        by_gain = "critical"
    elif gained_share >= WARNING_SHARE:
        by_gain = "warning"
    return max(by_gain, claim.urgency or "info", key=_SEVERITIES.index)


def _supersedes(earlier: Finding, later: Finding) -> bool:
    """Return whether a better source has already spoken of the same thing."""
    if earlier.kind is not later.kind or earlier.claim.source >= later.claim.source:
        return False
    if _is_a_verdict(later):
        return False
    is_a_loss = later.claim.lost_ms is not None  # Two sources may blame it on different causes.
    return is_a_loss or later.claim.cause in (None, earlier.claim.cause)


def _is_a_verdict(finding: Finding) -> bool:
    """Return whether it speaks of the whole job: all is well, or there is too little to judge."""
    return finding.role in (Role.HEALTHY, Role.UNKNOWN)


def _with_one_verdict(findings: list[Finding], facts: Facts) -> list[Finding]:
    """Let only the best source that has enough to judge by speak of the whole job."""
    sources = {finding.claim.source for finding in findings}
    abstaining = {finding.claim.source for finding in findings if finding.role is Role.UNKNOWN}
    judging = sources - abstaining - {Source.RUN}
    if facts.stats and facts.workload is not Workload.SERVER:  # No trace or log overrules it.
        judging.add(Source.RUN)
    if facts.trace and facts.trace.device and facts.trace.defect is None:
        judging.add(Source.TRACE)
    speaker = min(judging or sources, default=Source.RUN)
    kept = []
    for finding in findings:
        is_overruled = finding.claim.source != speaker
        if is_overruled and finding.role is Role.SYMPTOM and speaker not in abstaining:
            # A log's symptom may be of another GPU, or of another time, than the measured steps.
            kept.append(replace(finding, role=Role.TIP, severity="info"))
        elif not (is_overruled and _is_a_verdict(finding)):
            kept.append(finding)
    return kept or findings
