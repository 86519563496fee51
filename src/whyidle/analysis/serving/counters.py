"""What a server did between scrapes, from counters that run from its start."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from whyidle.model.serving import GAUGES, Scrape, blank_latency
from whyidle.model.summary import Latency

Amounts = dict[str, float]
# SGLang makes these series when it first counts.
_MADE_LATE = ("preemptions", "unstreamed")
_QUANTILES = {"median": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass(frozen=True)
class Interval:
    """The time between two scrapes, and how far each counter grew in it."""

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
    intervals = []
    known = counters_of(scrapes[0])
    is_fresh = not any(known.values())
    for last, scrape in pairwise(scrapes):
        now = counters_of(scrape)
        starts = {last.values.get("started_unix_s"), scrape.values.get("started_unix_s")} - {None}
        # A rounded mean can fall a little, and so can what is worked out from it.
        has_fallen = any(now[n] < known[n] for n in now if n in known and n != "sequences")
        has_restarted = has_fallen or len(starts) > 1
        if has_restarted:
            known = {}
            is_fresh = True
        time_s = None
        if last.unix_s and scrape.unix_s and scrape.unix_s > last.unix_s:
            time_s = scrape.unix_s - last.unix_s
        grown = _growth(known, now, is_fresh)
        intervals.append(Interval(time_s, grown, last.values, scrape.values, has_restarted))
        known |= now
        is_fresh = is_fresh and not any(now.values())
    return intervals


def _growth(known: Amounts, now: Amounts, is_fresh: bool) -> Amounts:
    """`is_fresh` says that the server had counted nothing yet."""
    grown = {}
    for name, value in now.items():
        if name in known:
            grown[name] = value - known[name]
        elif is_fresh or name in _MADE_LATE:
            grown[name] = value
        else:  # It was there before, and was not read.
            grown[name] = 0.0
    return grown


def added_up(intervals: list[Interval]) -> Amounts:
    total: Counter[str] = Counter()
    for interval in intervals:
        total.update(cast(dict[str, int], interval.grown))
    return dict(total)


def mean_of(amounts: Amounts, histogram: str) -> float | None:
    count = amounts.get(f"{histogram}.count")
    total = amounts.get(f"{histogram}.sum")
    if not count or total is None:
        return None
    return total / count


def buckets_of(amounts: Amounts, histogram: str) -> list[tuple[float, float]]:
    """Return each finite bound in order, with the count of all values up to it."""
    prefix = f"{histogram}.le."
    return sorted(
        (float(name.removeprefix(prefix)), count)
        for name, count in amounts.items()
        if name.startswith(prefix)
    )


def latency_of(amounts: Amounts, histogram: str) -> Latency:
    """Return a histogram's latency. `bounds` has the bucket that each percentile lies in."""
    mean_s = mean_of(amounts, histogram)
    if mean_s is None:
        return blank_latency()
    buckets = buckets_of(amounts, histogram)
    percentiles_ms: dict[str, float] = {}
    bounds_ms: dict[str, list[float | None]] = {}
    if buckets:
        total = amounts[f"{histogram}.count"]
        for name, share in _QUANTILES.items():
            percentiles_ms[name], bounds_ms[name] = _percentile_ms(buckets, total, share, mean_s)
    return Latency(
        mean=1000 * mean_s,
        median=percentiles_ms.get("median"),
        p95=percentiles_ms.get("p95"),
        p99=percentiles_ms.get("p99"),
        bounds=bounds_ms or None,
    )


def _percentile_ms(
    buckets: list[tuple[float, float]], total: float, share: float, mean_s: float
) -> tuple[float, list[float | None]]:
    """Interpolate a percentile within its bucket, and return it with that bucket's bounds."""
    position = share * total
    low_s = 0.0
    count_below = 0.0
    for bound_s, count in buckets:
        if count >= position:
            # Markov's inequality: no more than a tenth of requests can take ten times the mean.
            high_s = max(min(bound_s, mean_s / (1 - share)), low_s)
            time_s = low_s + (high_s - low_s) * (position - count_below) / (count - count_below)
            return 1000 * time_s, [1000 * low_s, 1000 * high_s]
        low_s = bound_s
        count_below = count
    return 1000 * low_s, [1000 * low_s, None]
