"""What a unit of work costs in each run, so that a larger batch is not taken for a slower step."""

from __future__ import annotations

from whyidle.analysis.confidence import Timing
from whyidle.model.comparison import Unit
from whyidle.model.summary import Report
from whyidle.report.throughput import rate_per_s, tokens_per_sample

# Sequences whose mean lengths differ by less are the same work.
LENGTH_SHARE = 0.01


def unit_of(reports: list[Report]) -> Unit:
    if any(report["serving"] for report in reports):
        return "token"
    lengths = [tokens_per_sample(report) or 0 for report in reports]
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
