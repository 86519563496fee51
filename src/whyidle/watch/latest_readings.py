"""The latest readings of a run that goes on, and their recent course."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.machine.gpu_health import busy_pct
from whyidle.model.live import SPAN_S, LatestReadings
from whyidle.model.run import Floats, Gpu, Series
from whyidle.model.serving import Scrape

STALE_S = 5
RATE_OVER_S = 5


def gpu_dial(gpu: Gpu, host: str | None, now_unix_s: float) -> LatestReadings:
    series = Series(gpu.series.unix_s, {**gpu.series.columns, "util_pct": busy_pct(gpu.series)})
    latest, history = _read(series, "util_pct", now_unix_s)
    return LatestReadings(latest, history, gpu.index, host, gpu.name, gpu.programs)


def host_dial(series: Series, now_unix_s: float) -> LatestReadings:
    return LatestReadings(*_read(series, "cpu_pct", now_unix_s))


def server_dial(scrapes: list[Scrape], now_unix_s: float) -> LatestReadings:
    unix_s = np.array([scrape.unix_s or np.nan for scrape in scrapes])
    columns = {
        name: np.array([scrape.values.get(name, np.nan) for scrape in scrapes])
        for name in ("running", "waiting", "kv_cache", "generated_tokens")
    }
    earlier = np.maximum(np.searchsorted(unix_s, unix_s - RATE_OVER_S, "right") - 1, 0)
    tokens, times_s = (its - its[earlier] for its in (columns["generated_tokens"], unix_s))
    is_known = (tokens >= 0) & (times_s > 0)  # A restart makes the counter fall.
    columns["tokens_per_s"] = tokens / np.where(is_known, times_s, np.nan)
    return LatestReadings(*_read(Series(unix_s, columns), "tokens_per_s", now_unix_s))


def _read(
    series: Series, main: str, now_unix_s: float
) -> tuple[dict[str, float], list[float | None]]:
    gap_s = np.diff(series.unix_s)[-1:].max(initial=0)  # Scrapes may be far apart.
    is_fresh = now_unix_s - series.unix_s[-1] <= max(STALE_S, 2 * gap_s)
    latest = {name: float(its[-1]) for name, its in series.columns.items() if not np.isnan(its[-1])}
    return latest if is_fresh else {}, _by_second(series, series.column(main), now_unix_s)


def _by_second(series: Series, values: Floats, now_unix_s: float) -> list[float | None]:
    # Whole seconds of the clock, so that a cell does not change as time goes by.
    age_s = (max(now_unix_s, series.unix_s[-1]) // 1 - series.unix_s // 1).clip(0).astype(int)
    known = ~np.isnan(values) & (age_s < SPAN_S)
    counts, sums = (np.bincount(age_s[known], weights) for weights in (None, values[known]))
    means: list[float | None] = []
    for age, (total, count) in reversed(list(enumerate(zip(sums, counts, strict=True)))):
        # Readings come a little less often than once a second.
        bridges = bool(means) and counts[age + 1] > 0
        means.append(float(total / count) if count else means[-1] if bridges else None)
    return means
