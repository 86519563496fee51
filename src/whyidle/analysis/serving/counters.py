"""What a server did between scrapes, from counters that run from its start."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import cast

from whyidle.model.serving import GAUGES, Scrape
from whyidle.model.summary import Latency

Amounts = dict[str, float]
_QUANTILES = {"median": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass(frozen=True)
class Interval:
    time_s: float | None
    grown: Amounts
    before: Amounts  # The gauges at each end.
    after: Amounts
    has_restarted: bool


def counters_of(scrape: Scrape) -> Amounts:
    counters = {name: value for name, value in scrape.values.items() if name not in GAUGES}
    if "busy_slots" in scrape.values:  # llama.cpp gives only its mean since the start.
        counters["sequences"] = scrape.values["busy_slots"] * counters.get("iterations", 0)
    return counters


def intervals_of(scrapes: list[Scrape]) -> list[Interval]:
    intervals, last, known = [], scrapes[0], counters_of(scrapes[0])
    for scrape in scrapes[1:]:
        now = counters_of(scrape)
        starts = {its.values.get("started_unix_s") for its in (last, scrape)} - {None}
        # A rounded mean can fall a little, and so can what is worked out from it.
        has_fallen = any(now[n] < known[n] for n in now.keys() & known.keys() - {"sequences"})
        has_restarted = has_fallen or len(starts) > 1
        if has_restarted:
            known = {}
        # SGLang makes a series when it first counts. Any other that turns up late was unread.
        is_fresh = not any(known.values())
        grown = {
            name: value - known.get(name, 0 if is_fresh or name == "preemptions" else value)
            for name, value in now.items()
        }
        times = last.unix_s, scrape.unix_s
        time_s = times[1] - times[0] if times[0] and times[1] and times[1] > times[0] else None
        intervals.append(Interval(time_s, grown, last.values, scrape.values, has_restarted))
        last, known = scrape, {**known, **now}
    return intervals


def added_up(intervals: list[Interval]) -> Amounts:
    total: Counter[str] = Counter()
    for interval in intervals:
        total.update(cast(dict[str, int], interval.grown))
    return dict(total)


def mean_of(amounts: Amounts, histogram: str) -> float | None:
    count, total = amounts.get(f"{histogram}.count"), amounts.get(f"{histogram}.sum")
    return total / count if count and total is not None else None


def latency_of(amounts: Amounts, histogram: str) -> Latency:
    """Each percentile is known only to lie within its bucket, and `bounds` says which."""
    mean_s, prefix = mean_of(amounts, histogram), f"{histogram}.le."
    buckets = sorted(
        (float(name.removeprefix(prefix)), count)
        for name, count in amounts.items()
        if name.startswith(prefix)
    )
    found: dict[str, float | None] = dict.fromkeys(_QUANTILES)
    bounds: dict[str, list[float | None]] = {}
    for name, share in _QUANTILES.items() if mean_s is not None and buckets else ():
        rank, low_s, below = share * amounts[f"{histogram}.count"], 0.0, 0.0
        high_s = None
        for bound_s, count in buckets:
            if count >= rank:
                # No more than a tenth of all requests can take ten times the mean.
                high_s = max(min(bound_s, (mean_s or 0) / (1 - share)), low_s)
                found[name] = 1000 * (low_s + (high_s - low_s) * (rank - below) / (count - below))
                break
            low_s, below = bound_s, count
        else:
            found[name] = 1000 * low_s
        bounds[name] = [1000 * low_s, None if high_s is None else 1000 * high_s]
    return Latency(
        mean=None if mean_s is None else 1000 * mean_s,
        median=found["median"],
        p95=found["p95"],
        p99=found["p99"],
        bounds=bounds or None,
    )
