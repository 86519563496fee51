"""What is known of an inference server, as readers hand it to the analysis."""

from __future__ import annotations

from dataclasses import dataclass, field

from whyidle.model.gaps import Gap
from whyidle.model.summary import Latency, Serving

GAUGES = ("running", "waiting", "kv_cache", "started_unix_s", "busy_slots", "retracted")


@dataclass(frozen=True)
class Scrape:
    """All but the gauges count from the server's start. A NaN is left out.

    A histogram such as `ttft` has `ttft.sum`, `ttft.count`, and `ttft.le.0.5` for each bucket.
    """

    server: str
    values: dict[str, float]
    unix_s: float | None = None
    model: str | None = None


@dataclass
class ServerFile:
    """A file of scrapes, or of a load generator's results."""

    format: str
    scrapes: list[Scrape] = field(default_factory=list)
    benchmarks: list[Serving] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


def blank_serving(source: str) -> Serving:
    """Return figures of which none has been measured yet."""
    serving: Serving = dict.fromkeys(Serving.__annotations__)  # type: ignore[assignment]
    serving["source"] = source
    serving["phases_s"] = {}
    serving["by_concurrency"] = []
    for name in ("queue_ms", "ttft_ms", "e2e_ms"):
        serving[name] = Latency(mean=None, median=None, p95=None, p99=None, bounds=None)
    return serving
