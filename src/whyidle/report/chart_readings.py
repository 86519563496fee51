"""Charts of GPUs', a host's and a server's readings, thinned to fit without losing extremes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from whyidle.analysis.machine.gpu_health import gpu_name
from whyidle.analysis.series import mean_of
from whyidle.analysis.steps.step_chart import stretch_starts
from whyidle.model.arrays import Floats, Ints
from whyidle.model.charts import MOST_POINTS, Axis, Readings
from whyidle.model.readings import Gpu, Series
from whyidle.model.serving import Scrape, series_of

MOST_GPUS = 8  # There are no more colours. With more GPUs, the last line stands for the rest.
MOST_VALUES = 8 * MOST_POINTS  # In one chart.
# Readings this many periods apart, and this share of the chart, have a gap between them.
GAP_PERIODS = 10
GAP_SHARE = 0.02

_OF_A_GPU = {
    "util_pct": ("GPU utilization, %", 1),
    "engine_active_pct": ("GPU engine activity, %", 1),
    "sm_active_pct": ("SM activity, %", 1),
    "power_w": ("GPU power, W", 1),
    "sm_clock_mhz": ("GPU clock, MHz", 1),
    "memory_used_bytes": ("GPU memory, GiB", 2**-30),
}


class _Line(NamedTuple):
    """One series' known readings, and their places on the x axis."""

    xs: Floats
    values: Floats


def chart_readings(
    gpus: list[Gpu], host: Series | None, scrapes: list[Scrape], blamed: Sequence[str] = ()
) -> list[Readings]:
    """Return a chart for each quantity. The GPUs named in `blamed` get lines of their own."""
    found: list[Readings] = []
    if len(scrapes) > 1:
        server = series_of(scrapes, "running", "waiting", "kv_cache")
        found += _chart("Requests", {name: (server, name) for name in ("running", "waiting")})
        found += _chart("KV cache, %", {"in use": (server, "kv_cache")}, 100)
    series = {gpu_name(gpu): gpu.series for gpu in gpus}
    rest = _without_a_line(series, blamed)
    for column, (title, scale) in _OF_A_GPU.items():
        lines = {name: (readings, column) for name, readings in series.items()}
        found += _chart(title, lines, scale, blamed, rest)
    if host:
        found += _chart("CPU, %", {"busy": (host, "cpu_pct"), "I/O wait": (host, "io_wait_pct")})
    return found


def _without_a_line(gpus: dict[str, Series], blamed: Sequence[str]) -> set[str]:
    """Return the GPUs that share a band: all but the blamed, and then the least busy."""
    if len(gpus) <= MOST_GPUS:
        return set()
    least_busy = sorted(gpus, key=lambda name: round(mean_of(gpus[name], "util_pct") or 0))
    ordered = dict.fromkeys(name for name in (*blamed, *least_busy) if name in gpus)
    return set(list(ordered)[MOST_GPUS - 1 :])


def _chart(
    title: str,
    columns: dict[str, tuple[Series, str]],
    scale: float = 1,
    blamed: Sequence[str] = (),
    rest: Iterable[str] = (),
) -> Iterator[Readings]:
    """Yield one chart, unless no series has two readings."""
    axis, lines = _known_readings(columns, scale)
    if not lines:
        return
    grid = _grid([line.xs for line in lines.values()])
    has_repeats = max(len(line.xs) for line in lines.values()) > 1.5 * len(grid)
    rest_label = None
    banded = [lines.pop(label) for label in rest if label in lines]
    if banded:
        rest_label = f"{len(banded):,} more"
        lines[rest_label] = _Line(*map(np.concatenate, zip(*banded, strict=True)))

    starts = np.arange(len(grid))
    cell_ends = None
    is_too_long = len(grid) * len(lines) > MOST_VALUES
    if is_too_long or has_repeats:
        starts, cell_ends = _cells(grid)
    highs = {}
    lows = {}
    for label, line in lines.items():
        # Cards are read one after another, so a reading belongs to the nearest time.
        cell = np.searchsorted((grid[starts[1:]] + grid[starts[1:] - 1]) / 2, line.xs)
        highs[label] = _extremes(np.fmax, cell, line.values, len(starts))
        if cell_ends or label == rest_label:
            lows[label] = _extremes(np.fmin, cell, line.values, len(starts))
    yield Readings(
        title,
        grid[starts].tolist(),
        highs,
        axis,
        lows=lows,
        cell_ends=cell_ends,
        is_pct=title.endswith("%"),
        blamed=[label for label in blamed if label in lines and len(lines) > 1],
        rest=rest_label,
    )


def _known_readings(
    columns: dict[str, tuple[Series, str]], scale: float
) -> tuple[Axis, dict[str, _Line]]:
    """Return the lines by time or, if one of them has no times, by the readings' numbers."""
    known = {}
    for label, (series, column) in columns.items():
        values = series.column(column)
        is_known = np.isfinite(values)
        if np.count_nonzero(is_known) > 1:
            known[label] = is_known, series.unix_s, values
    lines = {}
    if all(_has_times(times_s[is_known]) for is_known, times_s, _ in known.values()):
        for label, (is_known, times_s, values) in known.items():
            rows = is_known & np.isfinite(times_s)
            lines[label] = _Line(times_s[rows], scale * values[rows])
        return "time", lines
    for label, (is_known, _, values) in known.items():
        lines[label] = _Line(np.flatnonzero(is_known).astype(float) + 1, scale * values[is_known])
    return "reading", lines


def _has_times(times_s: Floats) -> bool:
    known_s = times_s[np.isfinite(times_s)]
    return bool(len(known_s) > len(times_s) / 2 and np.ptp(known_s))


def _grid(places: list[Floats]) -> Floats:
    """Return the longest series' places, and the others' where that has none nearby."""
    longest, *others = sorted(places, key=len, reverse=True)
    grid: Floats = np.unique(longest)
    period = np.median(np.diff(grid))
    for xs in others:
        if len(xs) == len(grid) and np.abs(xs - grid).max() < period / 2:  # Read in the same polls.
            continue
        has_none = np.searchsorted(grid, xs - period, "right") == np.searchsorted(grid, xs + period)
        if has_none.any():
            grid = np.union1d(grid, xs[has_none])
    return grid


def _cells(grid: Floats) -> tuple[Ints, list[float]]:
    """Return the first row of each cell, and the place where it ends. No cell spans a gap."""
    period = np.median(np.diff(grid))
    is_before_a_gap = np.diff(grid, append=np.inf) > max(
        GAP_PERIODS * period, GAP_SHARE * np.ptp(grid)
    )
    after_gaps = np.flatnonzero(is_before_a_gap[:-1]) + 1
    starts = np.union1d(stretch_starts(len(grid), MOST_POINTS // 2), after_gaps)
    ends = np.where(is_before_a_gap, grid + period, np.roll(grid, -1))
    return starts, ends[np.append(starts[1:], len(grid)) - 1].tolist()


def _extremes(pick: np.ufunc, cell: Ints, values: Floats, count: int) -> list[float | None]:
    extremes = np.full(count, np.nan)
    pick.at(extremes, cell, values)
    return [None if np.isnan(value) else value for value in extremes.round(2).tolist()]
