"""The summary's `steps`, `costs` and `loader`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from whyidle.analysis.arrays import quantiles
from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import loader_waits_of
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.tables.table_facts import TableFacts
from whyidle.analysis.traces.totals import TracedSteps
from whyidle.model.arrays import Floats
from whyidle.model.claims import Finding, Source
from whyidle.model.kinds import Role
from whyidle.model.log import TraceMLSummary
from whyidle.model.summary import PHASES, HostWorkItem, LoaderCosts, Steps, Times
from whyidle.report.attached import attached_steps
from whyidle.rules.wording import line_of

MIN_LISTED_SHARE = 0.01

_NO_TIMES = Times(mean=None, median=None, p95=None, p99=None)
NO_STEPS = Steps(
    count=0,
    warmup_count=0,
    timed_count=0,
    found_by=None,
    clock=None,
    time_ms=_NO_TIMES,
    phases_ms=dict.fromkeys(PHASES),
    validation_ms=None,
    spans_ms={},
    samples_per_s=None,
    tokens_per_s=None,
)


def steps(facts: Facts) -> Steps:
    trace = facts.trace
    if facts.stats:
        return _with_the_first_stages_tokens(recorded_steps(facts.stats, facts), facts)
    if facts.attached:
        return attached_steps(facts.attached.pace_setter, NO_STEPS)
    if trace and trace.device:
        return traced_steps(trace.device.steps, "device")
    if trace and trace.host:
        return traced_steps(trace.host.steps, "host")
    if facts.sources.traceml:
        return _traceml_steps(facts.sources.traceml)
    if facts.table and facts.table.judged.step_count:
        return _steps_of_a_table(facts.table)
    return NO_STEPS


def _with_the_first_stages_tokens(judged: Steps, facts: Facts) -> Steps:
    """A pipeline's later stages see activations, in which tokens cannot be counted."""
    pipeline = facts.selection.pipeline
    if pipeline is None or judged["tokens_per_s"] or pipeline.stages[0].steady is None:
        return judged
    return {**judged, "tokens_per_s": pipeline.stages[0].steady.tokens_per_s}


def times_of(step_ms: Floats) -> Times:
    median, p95, p99 = quantiles(step_ms, 0.5, 0.95, 0.99)
    return Times(mean=float(step_ms.mean(dtype=float)), median=median, p95=p95, p99=p99)


def recorded_steps(stats: StepStats, facts: Facts) -> Steps:
    clock: Literal["device", "host"] = "host"
    if stats.on_device_clock:
        clock = "device"
    counted: Steps = {
        **NO_STEPS,
        "count": stats.count,
        "warmup_count": stats.warmup_count,
        "found_by": stats.found_by,
        "clock": clock,
    }
    steady = stats.steady
    if steady is None:
        return counted
    phases_ms = {name: steady.phases_ms.get(name) for name in PHASES}
    if facts.selection.waits_are_unseen:
        phases_ms["collective"] = None
    return {
        **counted,
        "timed_count": len(steady.step_ms),
        "time_ms": times_of(steady.step_ms),
        "phases_ms": phases_ms,
        "validation_ms": steady.validation_ms or None,
        "spans_ms": steady.spans_ms,
        "samples_per_s": steady.samples_per_s,
        "tokens_per_s": steady.tokens_per_s,
    }


def traced_steps(traced: TracedSteps, clock: Literal["device", "host"]) -> Steps:
    timed_count = len(traced.step_us)
    if not timed_count:
        return NO_STEPS
    phases_ms = {name: time_us / 1000 / timed_count for name, time_us in traced.phases_us.items()}
    return {
        **NO_STEPS,
        "count": traced.count,
        "warmup_count": traced.count - timed_count,
        "timed_count": timed_count,
        "found_by": traced.found_by,
        "clock": clock,
        "time_ms": times_of(traced.step_us / 1000),
        "phases_ms": {name: phases_ms.get(name) for name in PHASES},
    }


def _steps_of_a_table(table: TableFacts) -> Steps:
    return {
        **NO_STEPS,
        "count": table.judged.step_count,
        "timed_count": table.judged.step_count,
        "found_by": "table",
        "clock": "host",
        "time_ms": {**_NO_TIMES, "mean": table.baseline.ms},
    }


def _traceml_steps(summary: TraceMLSummary) -> Steps:
    return {
        **NO_STEPS,
        "count": summary.step_count,
        "timed_count": summary.step_count,
        "time_ms": {**_NO_TIMES, "mean": summary.step_ms},
        "phases_ms": {name: summary.phases_ms.get(name) for name in PHASES},
    }


def run_is_judged(findings: Sequence[Finding]) -> bool:
    return not any(
        each.role is Role.UNKNOWN and each.claim.source is Source.RUN for each in findings
    )


def host_work(facts: Facts, findings: Sequence[Finding]) -> list[HostWorkItem]:
    rank = facts.judged_rank
    if rank is None or not rank.step.is_a_step or not run_is_judged(findings):
        return []
    return [
        HostWorkItem(
            cause=work.public_cause,
            where=line_of(work.spot),
            name=work.spot.name if work.spot else None,
            ms_per_step=work.ms,
            every_steps=work.every_steps,
        )
        for work in rank.host_work
        if rank.step.share(work.ms) >= MIN_LISTED_SHARE
    ]


def loader(facts: Facts) -> LoaderCosts | None:
    waits = None
    if facts.rank:
        waits = facts.rank.loader_waits
    elif facts.stats:
        waits = loader_waits_of(facts.stats)
    if waits is None or facts.stats is None or facts.stats.steady is None:
        return None
    return LoaderCosts(
        where=waits.loader.line,
        workers=waits.loader.workers,
        batches_per_step=waits.batches_per_step,
        made_batches_per_s=waits.made_batches_per_s,
        needed_batches_per_s=waits.needed_batches_per_s(facts.stats.steady),
        batch_ms={**waits.cost.stages_ms, "waiting_for_core": waits.cost.queue_ms},
        parts_ms=waits.cost.parts_ms,
        wait_ms=waits.waits_ms,
    )
