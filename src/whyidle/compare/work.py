"""What a unit of work costs in each run, so that a larger batch is not taken for a slower step."""

from __future__ import annotations

from whyidle.analysis.confidence import Timing
from whyidle.model.comparison import Unit
from whyidle.model.summary import Report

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
    if serving := report["serving"]:
        return serving["output_tokens_per_s"] if unit == "token" else None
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
    if any(report["serving"] for report in reports):
        return "token"
    lengths = [_length(report) or 0 for report in reports]
    are_declared = all(report["steps"]["tokens_per_s"] for report in reports)
    lengths_differ = min(lengths) > 0 and max(lengths) > (1 + LENGTH_SHARE) * min(lengths)
    if (are_declared or lengths_differ) and all(rate_per_s(each, "token") for each in reports):
        return "token"
    return "sample" if all(rate_per_s(each, "sample") for each in reports) else "step"


def timings(reports: list[Report], unit: Unit, by_request: bool) -> list[Timing]:
    rates = (_request_rate(its) if by_request else rate_per_s(its, unit) for its in reports)
    return [
        Timing(1 / rate, progress["stretches_ms"] if (progress := report.get("progress")) else [])
        for report, rate in zip(reports, rates, strict=True)
        if rate
    ]


def lacks_throughput(reports: list[Report]) -> bool:
    """It is unknown, or is only the rate at which requests were sent."""
    servings = filter(None, (report["serving"] for report in reports))
    return any(not its["output_tokens_per_s"] or its["requests_per_s"] for its in servings)


def _request_rate(report: Report) -> float | None:
    """Tokens a second, as one client sees them."""
    serving = report["serving"]
    if serving and serving["output_length"] and serving["e2e_ms"]["mean"]:
        return 1000 * serving["output_length"] / serving["e2e_ms"]["mean"]
    if serving and serving["generated_tokens"] and (time_s := sum(serving["phases_s"].values())):
        return serving["generated_tokens"] / time_s
    return None
