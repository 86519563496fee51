"""Array helpers: scans over a timeline's marks, and statistics of readings over time.

A statistic of something that was never read is None.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.journal.readings import COUNT
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.readings import Series

Window = tuple[float, float] | None  # The steady state, in Unix time.

PIECE = 1 << 16  # The rows in one slice of `in_pieces`.
FEWEST_SAMPLES = 3  # A window with fewer readings is not judged.


def latest(where: Mask, value: Mask) -> Mask:
    """Return, for each mark, `value` at the last mark of `where` up to it, or else False."""
    values = np.concatenate(([False], value[where]))
    return _forward_fill(where, values)


def upcoming(where: Mask, value: Mask) -> Mask:
    """Return, for each mark, `value` at the next mark of `where` after it, or else False."""
    values = np.concatenate((value[where], [False]))
    return _forward_fill(where, values)


def _forward_fill(where: Mask, values: Mask) -> Mask:
    """Return a mask that starts as `values[0]` and takes the next value at each `where`."""
    if values.all() or not values.any():
        return np.full(len(where), values[0])
    flips = np.zeros(len(where), dtype=bool)
    flips[where] = values[1:] ^ values[:-1]
    flips[:1] ^= values[0]
    return np.logical_xor.accumulate(flips, out=flips)


def durations(times_us: Floats | Ints) -> Floats:
    """Return the time from each mark to the next, and 0 for the last."""
    lengths_us = np.zeros(len(times_us))
    np.subtract(times_us[1:], times_us[:-1], out=lengths_us[:-1])
    return lengths_us


def in_pieces(count: int) -> Iterator[slice]:
    """Return slices that cover `count` rows, so that temporary arrays stay small."""
    return (slice(at, min(at + PIECE, count)) for at in range(0, count, PIECE))


def thinned(values: NDArray[Any], enough: int = PIECE) -> NDArray[Any]:
    """Return the rows or, if there are very many, enough of them for their quantiles."""
    return values[:: len(values) // enough | 1]


def is_any_of(values: NDArray[Any], *wanted: int) -> Mask:
    """Return what np.isin does. For a few wanted values, it is far quicker."""
    found = np.zeros(len(values), dtype=bool)
    for value in wanted:
        found |= values == value
    return found


def distinct(values: Ints) -> Ints:
    """Return what np.unique does. For one of many ranks, it is far quicker."""
    ordered = np.sort(values)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


def quantiles(values: Floats, *shares: float) -> list[float]:
    """Return what np.quantile does. For the steps of one of many ranks, it is far quicker."""
    ordered = np.sort(values)
    found = []
    for share in shares:
        at, fraction = divmod(share * (len(ordered) - 1), 1)
        lower, *higher = ordered[int(at) : int(at) + 2].tolist()
        found.append(lower + (max(higher, default=lower) - lower) * fraction)
    return found


def higher_quantile(values: Floats, share: float) -> Floats:
    """Return the first value at or above that quantile, of each column."""
    higher: Floats = np.sort(values, axis=0)[math.ceil(share * (len(values) - 1))]
    return higher


def any_between(where: Mask, after: Ints, before: Ints) -> Mask:
    """Return, for each pair of indices, whether a mark of `where` lies strictly between them."""
    at = np.flatnonzero(where)
    return np.searchsorted(at, before, "left") > np.searchsorted(at, after, "right")


def sum_between(edges: Ints, positions: Ints, values: Ints) -> Floats:
    """Return the sum of the values from each edge up to, but not at, the next."""
    interval = np.searchsorted(edges, positions, "right")
    return np.bincount(interval, values, len(edges) + 1)[1:-1].astype(float, copy=False)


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
