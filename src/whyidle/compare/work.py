"""What a unit of work costs in each run, so that a larger batch is not taken for a slower step."""

from __future__ import annotations

from whyidle.analysis.confidence import Timing
from whyidle.model.comparison import Unit
from whyidle.model.summary import Report
from whyidle.report.throughput import rate_per_s


def timings(reports: list[Report], unit: Unit, by_request: bool) -> list[Timing]:
    """Return the time for a unit of work in each run that has one."""
    timed = []
    for report in reports:
        rate = rate_per_s(report, unit)
        if by_request:
            rate = _request_rate(report)
        stretches_ms = []
        if report["progress"]:
            stretches_ms = report["progress"]["stretches_ms"]
        if rate:
            timed.append(Timing(1 / rate, stretches_ms))
    return timed


def lacks_throughput(reports: list[Report]) -> bool:
    """Return whether a server's throughput is unknown, or only the rate of sending requests."""
    servings = filter(None, (report["serving"] for report in reports))
    return any(not each["output_tokens_per_s"] or each["requests_per_s"] for each in servings)


def _request_rate(report: Report) -> float | None:
    """Return the tokens a second that one client sees."""
    serving = report["serving"]
    if serving is None:
        return None
    if serving["output_length"] and serving["e2e_ms"]["mean"]:
        return 1000 * serving["output_length"] / serving["e2e_ms"]["mean"]
    time_s = sum(serving["phases_s"].values())
    if serving["generated_tokens"] and time_s:
        return serving["generated_tokens"] / time_s
    return None
