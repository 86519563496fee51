"""Statistics of a Series of readings over time. That of a column which was never read is None."""

from __future__ import annotations

import math

import numpy as np

from whyidle.journal.readings import COUNT
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.readings import Series

Window = tuple[float, float] | None  # The steady state, in Unix time.

FEWEST_SAMPLES = 3  # A window with fewer readings is not judged.


def during(series: Series, window: Window) -> Mask | None:
    """Return which readings lie in the window, or None if too few do."""
    if window is None:
        return None
    inside = between(series, *window)
    if count_of(series, inside) < FEWEST_SAMPLES:
        return None
    return inside


def between(series: Series, start_unix_s: float, stop_unix_s: float) -> Mask:
    """Return the readings of a stretch. A merged one must have been taken mostly within it."""
    middle_unix_s = series.unix_s
    if COUNT in series.columns:
        first_to_last_s = _periods_s(series) * (1 - 1 / reading_counts(series))
        middle_unix_s = series.unix_s - first_to_last_s / 2
    return (middle_unix_s > start_unix_s) & (series.unix_s <= stop_unix_s)


def mean_of(series: Series, name: str, where: Mask | None = None) -> float | None:
    """Return a column's mean, weighted by time."""
    if name not in series.columns:
        return None
    values = series.column(name)
    known = ~np.isnan(values)
    if where is not None:
        known &= where
    if not known.any():
        return None
    periods_s = _periods_s(series)[known]
    return float((values[known] * periods_s).sum() / periods_s.sum())


def _periods_s(series: Series) -> Floats:
    """Return the time that each reading covers. Sampling slows down as a run goes on."""
    periods_s = series.column("period_s")
    return np.where(np.isnan(periods_s), 1.0, periods_s)


def reading_counts(series: Series) -> Ints:
    """Return how many readings each row stands for. A long run's older ones are merged."""
    if COUNT not in series.columns:
        return np.broadcast_to(np.int64(1), len(series.unix_s))
    return np.nan_to_num(series.column(COUNT), nan=1).astype(np.int64)


def count_of(series: Series, where: Mask | None = None) -> int:
    """Return how many readings these rows stand for."""
    if where is None:
        return int(reading_counts(series).sum())
    if COUNT not in series.columns:
        return int(np.count_nonzero(where))
    return int(reading_counts(series)[where].sum())


def max_of(series: Series, name: str, where: Mask | None = None) -> float | None:
    if name not in series.columns:
        return None
    values = series.columns[name]
    if where is not None:
        values = values[where]
    highest = float(np.fmax.reduce(values, dtype=float, initial=np.nan))
    if math.isnan(highest):
        return None
    return highest


def known_at_s(series: Series, name: str) -> Floats:
    """Return the Unix times at which a column has a reading."""
    return series.unix_s[~np.isnan(series.column(name))]


def last_of(series: Series, name: str) -> float | None:
    values = series.column(name)
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    return float(known[-1])


def growth_of(series: Series, counter: str, window: Window) -> tuple[float, float] | None:
    """Return how much a counter grew in the window, and over how many seconds."""
    inside = during(series, window)
    if inside is None:
        return None
    known = np.flatnonzero(inside & ~np.isnan(series.column(counter)))
    if len(known) < 2:
        return None
    ends = [known[0], known[-1]]
    return float(np.ptp(series.column(counter)[ends])), float(np.ptp(series.unix_s[ends]))
