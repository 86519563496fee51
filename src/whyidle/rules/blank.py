"""A report before its parts are filled in, and the parts that all reports fill alike."""

from __future__ import annotations

import json
from typing import cast

import numpy as np

from whyidle.analysis.confidence import stretch_means
from whyidle.model.run import Floats
from whyidle.model.summary import (
    PHASES,
    SCHEMA_VERSION,
    Finding,
    Job,
    Progress,
    Report,
    Stages,
    Steps,
    Times,
)


def times_of(step_ms: Floats) -> Times:
    median, p95, p99 = map(float, np.percentile(step_ms, (50, 95, 99)))
    return Times(mean=float(step_ms.mean()), median=median, p95=p95, p99=p99)


def progress_of(times_ms: Floats) -> Progress:
    """With nothing on the loss."""
    return Progress(
        stretches_ms=stretch_means(times_ms) if len(times_ms) else [],
        tokens_per_sample=None,
        loss_passes=[],
        losses=[],
        is_scaled=False,
    )


def no_steps() -> Steps:
    return Steps(
        count=0,
        warmup_count=0,
        timed_count=0,
        found_by=None,
        clock=None,
        time_ms=Times(mean=None, median=None, p95=None, p99=None),
        phases_ms=dict.fromkeys(PHASES),
        validation_ms=None,
        spans_ms={},
        samples_per_s=None,
        tokens_per_s=None,
    )


def blank_report(findings: list[Finding]) -> Report:
    return Report(
        schema_version=SCHEMA_VERSION,
        status="complete",
        job=Job(name=None, exit_code=None, signal=None, error=None, where=None),
        conditions={},
        progress=None,
        inputs=[],
        verdict=findings[0],
        findings=findings,
        steps=no_steps(),
        stages_s=cast(Stages, dict.fromkeys(Stages.__annotations__)),
        ranks=[],
        distributed=None,
        costs=[],
        loader=None,
        hardware=None,
        gpus=[],
        host=None,
        topology=None,
        trace=None,
        cost=None,
        serving=None,
        not_measured=[],
    )


def plain(report: Report) -> Report:
    """No NumPy number reaches a caller."""
    return cast(Report, json.loads(json.dumps(report)))
