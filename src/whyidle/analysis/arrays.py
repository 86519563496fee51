"""Means and extremes of readings over time. What was never read is None."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.model.run import Floats, Ints, Mask, Series

PIECE = 1 << 16


def latest(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it was at the last mark of `where` up to here; False before any."""
    values = np.concatenate(([False], value[where]))
    return _held(where, values)


def upcoming(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it will be at the next mark of `where` after it; else False."""
    values = np.concatenate((value[where], [False]))
    return _held(where, values)


def _held(where: Mask, values: Mask) -> Mask:
    """Starts as the first value, and moves on to the next at each mark of `where`."""
    if values.all() or not values.any():
        return np.full(len(where), values[0])
    flips = np.zeros(len(where), dtype=bool)
    flips[where] = values[1:] ^ values[:-1]
    flips[:1] ^= values[0]
    return np.logical_xor.accumulate(flips, out=flips)


def durations(times_us: Floats | Ints) -> Floats:
    """From each mark to the next. The last lasts no time."""
    lengths_us = np.zeros(len(times_us))
    np.subtract(times_us[1:], times_us[:-1], out=lengths_us[:-1])
    return lengths_us


def in_pieces(count: int) -> Iterator[slice]:
    """So that what a sum over a long run needs on the way stays small."""
    return (slice(at, min(at + PIECE, count)) for at in range(0, count, PIECE))


def any_between(where: Mask, after: Ints, before: Ints) -> Mask:
    """For each pair of indices, whether a mark of `where` lies strictly between them."""
    at = np.flatnonzero(where)
    return np.searchsorted(at, before, "left") > np.searchsorted(at, after, "right")


def sum_between(edges: Ints, positions: Ints, values: Ints) -> Floats:
    """The sum of the values from each edge up to, but not at, the next."""
    stretch = np.searchsorted(edges, positions, "right")
    return np.bincount(stretch, values, len(edges) + 1)[1:-1].astype(float, copy=False)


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
