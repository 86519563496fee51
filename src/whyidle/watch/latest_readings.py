"""Picks the latest readings of a GPU, a host or a server, with their recent history."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.machine.gpu_health import busy_pct
from whyidle.model.live import SPAN_S, LatestReadings
from whyidle.model.readings import Gpu, Series
from whyidle.model.serving import Scrape, series_of

STALE_AFTER_S = 5
TOKEN_RATE_OVER_S = 5


def latest_gpu_readings(gpu: Gpu, host: str | None, now_unix_s: float) -> LatestReadings:
    series = Series(gpu.series.unix_s, {**gpu.series.columns, "util_pct": busy_pct(gpu.series)})
    latest = _fresh_values(series, now_unix_s)
    history = _history(series, "util_pct", now_unix_s)
    return LatestReadings(latest, history, gpu.index, host, gpu.name, gpu.programs)


def latest_host_readings(series: Series, now_unix_s: float) -> LatestReadings:
    latest = _fresh_values(series, now_unix_s)
    return LatestReadings(latest, _history(series, "cpu_pct", now_unix_s))


def latest_server_readings(scrapes: list[Scrape], now_unix_s: float) -> LatestReadings:
    series = series_of(scrapes, "running", "waiting", "kv_cache", "generated_tokens")
    unix_s = series.unix_s
    columns = series.columns
    earlier = np.maximum(np.searchsorted(unix_s, unix_s - TOKEN_RATE_OVER_S, "right") - 1, 0)
    tokens = columns["generated_tokens"] - columns["generated_tokens"][earlier]
    elapsed_s = unix_s - unix_s[earlier]
    is_known = (tokens >= 0) & (elapsed_s > 0)  # A restart makes the counter fall.
    columns["tokens_per_s"] = tokens / np.where(is_known, elapsed_s, np.nan)
    latest = _fresh_values(series, now_unix_s)
    return LatestReadings(latest, _history(series, "tokens_per_s", now_unix_s))


def _fresh_values(series: Series, now_unix_s: float) -> dict[str, float]:
    """Return the known values of the last reading, or none if that reading is stale."""
    interval_s = np.diff(series.unix_s)[-1:].max(initial=0)  # Scrapes may be far apart.
    is_fresh = now_unix_s - series.unix_s[-1] <= max(STALE_AFTER_S, 2 * interval_s)
    if not is_fresh:
        return {}
    last_values = {name: float(values[-1]) for name, values in series.columns.items()}
    return {name: value for name, value in last_values.items() if not np.isnan(value)}


def _history(series: Series, column: str, now_unix_s: float) -> list[float | None]:
    """Return the column's mean in each of the last seconds, oldest first."""
    values = series.column(column)
    # Whole seconds of the clock, so that a past second's mean does not change as time goes by.
    ages_s = (max(now_unix_s, series.unix_s[-1]) // 1 - series.unix_s // 1).clip(0).astype(int)
    is_shown = ~np.isnan(values) & (ages_s < SPAN_S)
    counts = np.bincount(ages_s[is_shown])
    sums = np.bincount(ages_s[is_shown], values[is_shown])
    means: list[float | None] = []
    for age_s in reversed(range(len(counts))):
        if counts[age_s]:
            means.append(float(sums[age_s] / counts[age_s]))
        elif means and counts[age_s + 1]:
            means.append(means[-1])  # Readings come a little less often than once a second.
        else:
            means.append(None)
    return means
