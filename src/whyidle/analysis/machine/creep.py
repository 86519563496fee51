"""Finds memory that keeps growing as a run goes on, apart from one-off rises and profilers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.series import Window
from whyidle.model.arrays import Floats
from whyidle.model.readings import Series

# Policies. A run is cut into PIECES, and its lowest level must rise MIN_RISES times among them.
PIECES = 5
MIN_RISES = 3
MIN_READINGS = 5
LEVEL_SHARE = 0.05  # A rise of less than this share of the whole rise counts as level.
DIP_SHARE = 0.3  # A fall of more than this share of it is memory given back.
ONE_OFF_FACTOR = 3  # A rise of this many times the usual one is a single allocation.
SWING_QUANTILE = 0.9


@dataclass(frozen=True)
class Creep:
    """Memory that keeps growing through the steady state."""

    grown_bytes: float  # Without one-off rises.
    bytes_per_s: float
    last_bytes: float
    span_s: float
    swing_bytes: float  # How far it often falls below its highest reading so far.
    rising_share: float  # Of the readings: those that rose by half of the mean rise or more.


def find_creep(series: Series | None, column: str, window: Window) -> Creep | None:
    """Return the growth of a column of memory readings, if it kept growing in the window."""
    if series is None or window is None:
        return None
    readings = series.column(column)
    kept = ~np.isnan(readings) & (series.unix_s >= window[0]) & (series.unix_s <= window[1])
    if np.count_nonzero(kept) < MIN_READINGS:
        return None
    times_s, values = _without_profilers(
        series.unix_s[kept], readings[kept], series.column("is_profiled")[kept]
    )
    if len(values) < MIN_READINGS:
        return None
    # Minima, since memory that is given back every epoch is no leak.
    piece = np.minimum(times_s / times_s[-1] * PIECES, PIECES - 1).astype(int)
    lowest = [np.flatnonzero(piece == i)[values[piece == i].argmin()] for i in np.unique(piece)]
    if len(lowest) <= MIN_RISES:
        return None
    rises = _without_one_offs(np.diff(values[lowest]))
    lately = values[min(lowest[-1], len(values) - 2) :]
    has_filled = np.ptp(lately) < LEVEL_SHARE * rises.sum()  # As a buffer or a cache does.
    if has_filled or not _keep_coming(rises):
        return None
    return Creep(
        grown_bytes=float(rises.sum()),
        bytes_per_s=float(rises[-2:].sum() / (times_s[lowest[-1]] - times_s[lowest[-3]])),
        last_bytes=float(readings[kept][-1]),
        span_s=float(times_s[-1]),
        swing_bytes=float(np.quantile(np.maximum.accumulate(values) - values, SWING_QUANTILE)),
        rising_share=float(np.mean(np.diff(values) >= np.diff(values).mean() / 2)),
    )


def _without_profilers(
    times_s: Floats, values: Floats, is_profiled: Floats
) -> tuple[Floats, Floats]:
    """Return time and growth since the first reading, less those while a profiler kept events."""
    counts = (is_profiled[:-1] != 1) & (is_profiled[1:] != 1)
    elapsed_s = np.append(0, np.diff(times_s)[counts].cumsum())
    return elapsed_s, np.append(0, np.diff(values)[counts].cumsum())


def _without_one_offs(rises: Floats) -> Floats:
    usual = max(np.sort(rises)[-MIN_RISES], 0)
    is_one_off = rises > ONE_OFF_FACTOR * usual
    if usual and is_one_off[-2:].all():  # A leak that began late.
        return rises
    return np.where(is_one_off, usual, rises)


def _keep_coming(rises: Floats) -> bool:
    whole = rises.sum()
    rising = rises > LEVEL_SHARE * whole
    still_rises = rising[-2:].any() and rising.sum() >= MIN_RISES
    return bool(whole > 0 and still_rises and rises.min() > -DIP_SHARE * whole)
