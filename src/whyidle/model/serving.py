"""What is known of an inference server, as readers hand it to the analysis."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from whyidle.model.gaps import Gap
from whyidle.model.readings import Series
from whyidle.model.summary import Latency, Serving

# These do not count the engine's work. The API server's CPU time grows even while it is idle.
GAUGES = ("running", "waiting", "kv_cache", "started_unix_s", "busy_slots", "retracted", "cpu_s")


@dataclass(frozen=True)
class Scrape:
    """All but the gauges count from the server's start. A NaN is left out.

    A histogram such as `ttft` has `ttft.sum`, `ttft.count`, and `ttft.le.0.5` for each bucket.
    """

    server: str
    values: dict[str, float]
    unix_s: float | None = None
    model: str | None = None
    reading_count: int = 1  # A long recording's alike scrapes are merged into their last.


def series_of(scrapes: list[Scrape], *names: str) -> Series:
    """Return these values of the scrapes over time."""
    unix_s = np.array([scrape.unix_s or np.nan for scrape in scrapes])
    columns = {
        name: np.array([scrape.values.get(name, np.nan) for scrape in scrapes]) for name in names
    }
    return Series(unix_s, columns)


@dataclass(frozen=True)
class Status:
    """One periodic line of a server's log. Rates are over the time since the line before."""

    engine: str
    time_s: float | None
    running: float
    waiting: float
    kv_cache: float | None
    output_tokens_per_s: float | None  # SGLang's prefill lines have none.
    prompt_tokens_per_s: float  # Only vLLM's.
    prompt_tokens: float  # Only SGLang's.


@dataclass(frozen=True)
class ServerLog:
    """What a server wrote in its log."""

    server: str
    statuses: list[Status]
    preemptions: int | None
    silent_s: float  # From the last status line to the server's last other message.
    has_timed_out: bool
    request_count: int  # At least. The access log may be switched off.
    has_clients: bool  # It has lines of an HTTP server.
    is_offline: bool  # A batch job, which hands over all its prompts at once.
    model: str | None


@dataclass
class ServerFile:
    """A file of scrapes, a server's log, or a load generator's results."""

    format: str
    scrapes: list[Scrape] = field(default_factory=list)
    benchmarks: list[Serving] = field(default_factory=list)
    log: ServerLog | None = None
    gaps: list[Gap] = field(default_factory=list)


def blank_serving(source: str) -> Serving:
    """Return figures of which none has been measured yet."""
    serving: Serving = dict.fromkeys(Serving.__annotations__)  # type: ignore[assignment]
    serving["source"] = source
    serving["phases_s"] = {}
    serving["by_concurrency"] = []
    for name in ("queue_ms", "ttft_ms", "e2e_ms"):
        serving[name] = blank_latency()
    return serving


def blank_latency() -> Latency:
    return Latency(mean=None, median=None, p95=None, p99=None, bounds=None)


def is_a_measurement(value: float) -> bool:
    """Return whether a server could have measured this. Ratios of other numbers may overflow."""
    return value == 0 or 1e-18 < value < 1e18
