"""Reads TraceML's `final_summary.json`, for the figures that can be compared."""

from __future__ import annotations

from typing import Any

from whyidle.model.kinds import INCOMPLETE_DATA
from whyidle.model.log import TraceMLSummary
from whyidle.readers.json_values import value_at

_PHASE_KEYS = {
    "input": "input_wait_ms",
    "h2d": "h2d_ms",
    "forward": "forward_ms",
    "backward": "backward_ms",
    "optimizer": "optimizer_ms",
    "residual": "residual_ms",
}


def is_traceml_summary(fields: Any) -> bool:
    return isinstance(fields, dict) and "primary_diagnosis" in fields and "step_time" in fields


def _number_at(fields: Any, path: str) -> float | None:
    value = value_at(fields, path)
    if isinstance(value, int | float) and 0 <= value < 1e18:
        return float(value)
    return None


def read_traceml(fields: dict[str, Any]) -> TraceMLSummary:
    means = value_at(fields, "step_time.global.average")
    return TraceMLSummary(
        format="a TraceML summary",
        has_failed=value_at(fields, "run_context.run.status") not in (None, "completed"),
        kind=str(value_at(fields, "primary_diagnosis.kind") or INCOMPLETE_DATA.name),
        evidence=str(value_at(fields, "primary_diagnosis.summary") or ""),
        fix=str(value_at(fields, "primary_diagnosis.action") or ""),
        step_count=int(_number_at(fields, "step_time.global.window.steps_analyzed") or 0),
        step_ms=_number_at(means, "step_time_ms") or None,
        phases_ms={name: _number_at(means, key) for name, key in _PHASE_KEYS.items()},
        total_s=_number_at(fields, "duration_s"),
        world_size=int(_number_at(fields, "meta.world_size") or 1),
    )
