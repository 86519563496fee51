"""Reads TraceML's `final_summary.json`, for the figures that can be compared."""

from __future__ import annotations

import math
from typing import Any

from whyidle.model.kinds import INCOMPLETE_DATA
from whyidle.model.log import TraceMLSummary

_PHASES = {
    "input": "input_wait_ms",
    **{name: f"{name}_ms" for name in ("h2d", "forward", "backward", "optimizer", "residual")},
}


def is_tracemls(fields: Any) -> bool:
    return isinstance(fields, dict) and "primary_diagnosis" in fields and "step_time" in fields


def _at(fields: Any, path: str) -> Any:
    for name in path.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def _number(fields: Any, path: str) -> float | None:
    value = _at(fields, path)
    is_usable = isinstance(value, int | float) and 0 <= value < 1e18 and math.isfinite(value)
    return float(value) if is_usable else None


def read_traceml(fields: dict[str, Any]) -> TraceMLSummary:
    means = _at(fields, "step_time.global.average")
    return TraceMLSummary(
        format="a TraceML summary",
        has_failed=_at(fields, "run_context.run.status") not in (None, "completed"),
        kind=str(_at(fields, "primary_diagnosis.kind") or INCOMPLETE_DATA.name),
        evidence=str(_at(fields, "primary_diagnosis.summary") or ""),
        fix=str(_at(fields, "primary_diagnosis.action") or ""),
        step_count=int(_number(fields, "step_time.global.window.steps_analyzed") or 0),
        step_ms=_number(means, "step_time_ms") or None,
        phases_ms={name: _number(means, key) for name, key in _PHASES.items()},
        total_s=_number(fields, "duration_s"),
        world_size=int(_number(fields, "meta.world_size") or 1),
    )
