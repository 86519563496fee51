"""build_report(): the one function that makes a Report. Nothing changes one afterwards."""

from __future__ import annotations

import json
from typing import cast

from whyidle.analysis.facts import Facts
from whyidle.model.summary import SCHEMA_VERSION, Input, NotMeasured, Report
from whyidle.report import conditions, hardware, job, machine, model, ranks, steps, trace
from whyidle.report.attached import attached
from whyidle.report.findings import finding_fields
from whyidle.report.table import table_summary
from whyidle.rules.engine import Judgement
from whyidle.version import __version__


def build_report(facts: Facts, judgement: Judgement) -> Report:
    findings = [finding_fields(each, facts.sources.is_partial) for each in judgement.findings]
    host = machine.host_readings(facts)
    report = Report(
        schema_version=SCHEMA_VERSION,
        whyidle_version=__version__,
        status=job.status(facts),
        job=job.job(facts, judgement.findings[0]),
        conditions=conditions.conditions(facts, host),
        progress=conditions.progress(facts),
        work=conditions.work(facts),
        inputs=_inputs(facts),
        verdict=findings[0],
        findings=findings,
        steps=steps.steps(facts),
        attached=attached(facts.attached),
        stages_s=job.stages_s(facts),
        ranks=ranks.ranks(facts),
        distributed=ranks.distributed(facts),
        costs=steps.host_work(facts, judgement.findings),
        loader=steps.loader(facts),
        model=model.model(facts),
        hardware=hardware.hardware(facts, judgement.findings),
        gpus=machine.gpu_readings(facts),
        host=host,
        topology=facts.log.topology if facts.log else None,
        trace=trace.trace_summary(facts.trace) if facts.trace else None,
        table=table_summary(facts.table) if facts.table else None,
        cost=None,  # See cost.py: a stored summary can be priced too.
        serving=facts.serving.figures if facts.serving else None,
        not_measured=[
            NotMeasured(id=gap.id.value, what=gap.what, why=gap.why) for gap in judgement.gaps
        ],
    )
    return cast(Report, _to_builtin_types(report))


def _inputs(facts: Facts) -> list[Input]:
    watched = facts.sources.watched_machine
    if watched is None:
        return facts.sources.inputs
    the_machine = Input(name=watched.name or "this", format="a machine, watched with no job")
    return [the_machine, *facts.sources.inputs]


def _to_builtin_types(value: object) -> object:
    """Return a copy that holds no NumPy number, and shares nothing with the facts."""
    if value is None or type(value) in (float, int, str, bool):
        return value
    if isinstance(value, dict):
        return {name: _to_builtin_types(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_to_builtin_types, value))
    return json.loads(json.dumps(value))
