"""The report for programs: JSON, and flat metrics for experiment trackers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from whyidle.model.summary import Report


def render_json(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def flat_metrics(report: Report) -> dict[str, float]:
    """Numbers only, keyed by their path in the summary. What was not measured is left out."""
    gpus = {
        "/".join(filter(None, (gpu.get("host"), str(gpu["index"])))): gpu for gpu in report["gpus"]
    }
    parts = {"steps": report["steps"], "gpus": gpus, "host": report["host"]}
    return dict(_numbers("whyidle", {**parts, "serving": report["serving"]}))


def _numbers(path: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _numbers(f"{path}/{name}", inner)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, value
