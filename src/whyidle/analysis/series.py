"""Means and extremes of readings over time. What was never read is None."""

from __future__ import annotations

import numpy as np

from whyidle.model.run import Floats, Mask, Series

Window = tuple[float, float] | None  # The steady state, in Unix time.

FEWEST_SAMPLES = 3


def during(series: Series, window: Window) -> Mask | None:
    if window is None:
        return None
    inside = (series.unix_s > window[0]) & (series.unix_s <= window[1])
    return inside if np.count_nonzero(inside) >= FEWEST_SAMPLES else None


def mean_of(series: Series, name: str, where: Mask | None = None) -> float | None:
    values = series.column(name)
    known = ~np.isnan(values) if where is None else ~np.isnan(values) & where
    if not known.any():
        return None
    periods_s = _periods_s(series)[known]
    return float((values[known] * periods_s).sum() / periods_s.sum())


def _periods_s(series: Series) -> Floats:
    """Sampling slows down as a run goes on, so each sample counts for the time that it covers."""
    periods_s = series.column("period_s")
    return np.where(np.isnan(periods_s), 1.0, periods_s)


def max_of(series: Series, name: str, where: Mask | None = None) -> float | None:
    values = series.column(name) if where is None else series.column(name)[where]
    return None if np.isnan(values).all() else float(np.nanmax(values))


def known_at_s(series: Series, name: str) -> Floats:
    return series.unix_s[~np.isnan(series.column(name))]


def last_of(series: Series, name: str) -> float | None:
    values = series.column(name)
    known = values[~np.isnan(values)]
    return float(known[-1]) if len(known) else None


def growth_of(series: Series, counter: str, window: Window) -> tuple[float, float] | None:
    """How much a counter grew, and in how many seconds."""
    inside = during(series, window)
    if inside is None:
        return None
    known = np.flatnonzero(inside & ~np.isnan(series.column(counter)))
    if len(known) < 2:
        return None
    ends = [known[0], known[-1]]
    return float(np.ptp(series.column(counter)[ends])), float(np.ptp(series.unix_s[ends]))
