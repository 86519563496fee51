"""What a unit of work costs in each run, so that a larger batch is not taken for a slower step."""

from __future__ import annotations

from whyidle.analysis.uncertainty import Timing
from whyidle.model.comparison import Unit
from whyidle.model.report import Report

# Sequences whose mean lengths differ by less are the same work.
LENGTH_SHARE = 0.01


def rank_count(report: Report) -> int:
    if job := report.get("distributed"):
        return max(job["world_size"], 1)
    ranks = (report.get("conditions") or {}).get("ranks", "")
    return max(int(ranks[:9]), 1) if ranks.isdecimal() else 1


def _length(report: Report) -> float | None:
    progress = report.get("progress")
    return progress["tokens_per_sample"] if progress else None


def rate_per_s(report: Report, unit: Unit) -> float | None:
    """Of the whole job. Every rank is taken to do the same amount."""
    steps, length = report["steps"], _length(report)
    rate = steps["samples_per_s"]
    if unit == "step":
        rate = 1000 / mean_ms if (mean_ms := steps["time_ms"]["mean"]) else None
    elif unit == "token":
        rate = steps["tokens_per_s"] or (rate * length if rate and length else None)
    if rate is None or not 1e-30 < rate < 1e30:
        return None
    return rate if unit == "step" else rate * rank_count(report)


def unit_of(reports: list[Report]) -> Unit:
    lengths = [_length(report) or 0 for report in reports]
    are_declared = all(report["steps"]["tokens_per_s"] for report in reports)
    lengths_differ = min(lengths) > 0 and max(lengths) > (1 + LENGTH_SHARE) * min(lengths)
    if (are_declared or lengths_differ) and all(rate_per_s(each, "token") for each in reports):
        return "token"
    return "sample" if all(rate_per_s(each, "sample") for each in reports) else "step"


def timings(reports: list[Report], unit: Unit) -> list[Timing]:
    return [
        Timing(1 / rate, progress["stretches_ms"] if (progress := report.get("progress")) else [])
        for report in reports
        if (rate := rate_per_s(report, unit))
    ]
