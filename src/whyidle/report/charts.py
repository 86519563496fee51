"""What a page draws beside the report: steps, readings and ranks, thinned to fit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.steps.step_chart import chart_steps, stretch_starts
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model.charts import MOST_CAUSES, MOST_POINTS, Charts, RankHeatmap, Readings
from whyidle.model.run import Gpu, Series
from whyidle.model.serving import Scrape
from whyidle.model.summary import Report
from whyidle.units import ranks

MOST_GPUS = 8
# Of the ranks' heat map.
MOST_ROWS = 128
MOST_COLUMNS = 200

_OF_A_GPU = {
    "util_pct": ("GPU utilization, %", 1),
    "power_w": ("GPU power, W", 1),
    "sm_clock_mhz": ("GPU clock, MHz", 1),
    "memory_used_bytes": ("GPU memory, GiB", 2**-30),
}
_PERCENTAGES = ("util_pct", "cpu_pct", "io_wait_pct", "kv_cache")


def charts_of(facts: Facts) -> Charts:
    step_chart = None
    sampled = facts.stats and facts.stats.sampled
    if facts.stats and sampled:
        step_chart = chart_steps(sampled.table, sampled.idle, sampled.samples, facts.stats.process)
    readings = _readings_of_the_run(facts)
    if not readings and step_chart is None:  # Other files' clocks share no axis with a run's.
        readings = _readings_of_the_files(facts)
    return Charts(step_chart, readings, chart_ranks(facts.group))


def _readings_of_the_run(facts: Facts) -> list[Readings]:
    if facts.node is None:
        return []
    listed = {gpu["uuid"] for gpu in facts.gpus}
    gpus = [gpu for gpu in facts.node.gpus if gpu.uuid in listed]
    return chart_readings(gpus, facts.node.host, facts.node.scrapes)


def _readings_of_the_files(facts: Facts) -> list[Readings]:
    if facts.trace and facts.trace.device:
        return chart_device(facts.trace.device)
    scrapes = [scrape for file in facts.sources.servers for scrape in file.scrapes]
    if facts.log is None:
        return chart_readings([], None, scrapes)
    return chart_readings(facts.log.gpus, facts.log.host, scrapes)


def chart_readings(gpus: list[Gpu], host: Series | None, scrapes: list[Scrape]) -> list[Readings]:
    found: list[Readings] = []
    if len(scrapes) > 1:
        names = ("running", "waiting", "kv_cache")
        columns = {n: np.array([s.values.get(n, np.nan) for s in scrapes]) for n in names}
        server = Series(np.array([scrape.unix_s or np.nan for scrape in scrapes]), columns)
        found += _chart("Requests", {name: (server, name) for name in names[:2]})
        found += _chart("KV cache, %", {"in use": (server, "kv_cache")}, 100)
    for column, (title, scale) in _OF_A_GPU.items():
        lines = {f"{g.host or 'GPU'} {g.index}": (g.series, column) for g in gpus[:MOST_GPUS]}
        found += _chart(title, lines, scale)
    if host:
        found += _chart("CPU, %", {"busy": (host, "cpu_pct"), "I/O wait": (host, "io_wait_pct")})
    return found


def _chart(
    title: str, lines: dict[str, tuple[Series, str]], scale: float = 1
) -> Iterator[Readings]:
    """Yield one chart. Thinning keeps each cell's lowest and highest reading, so spikes stay."""
    known = {}
    for label, (series, column) in lines.items():
        values = series.column(column)
        is_known = np.isfinite(values) & np.isfinite(series.unix_s)
        if np.count_nonzero(is_known) > 1:
            known[label] = series.unix_s[is_known], scale * values[is_known]
    if not known:
        return
    longest = np.sort(max((times for times, _ in known.values()), key=len))
    is_thinned = len(longest) > MOST_POINTS
    cell_count = MOST_POINTS
    if is_thinned:
        cell_count //= 2
    grid = longest[stretch_starts(len(longest), cell_count)]
    drawn: dict[str, list[float | None]] = {}
    for label, (times, values) in known.items():
        # Cards are read one after another, so a reading belongs to the nearest time.
        cell = np.searchsorted((grid[1:] + grid[:-1]) / 2, times)
        ends = np.full((2, len(grid)), np.nan)
        np.fmin.at(ends[0], cell, values)
        np.fmax.at(ends[1], cell, values)
        points = ends[1]
        if is_thinned:
            points = ends.T.ravel()
        drawn[label] = [None if np.isnan(point) else point for point in points.round(2).tolist()]
    if is_thinned:
        grid = np.column_stack([grid, grid + np.diff(grid, append=longest[-1]) / 2]).ravel()
    is_pct = all(column in _PERCENTAGES for _, column in lines.values())
    yield Readings(title, grid.tolist(), drawn, is_pct=is_pct)


def chart_sides(before: list[Report], after: list[Report]) -> list[Readings]:
    """Return the step times of a comparison's runs, each laid over the same hundred points."""
    lines: dict[str, list[float | None]] = {}
    before_count = 0
    for side, reports in (("before", before), ("after", after)):
        before_count = len(lines)  # As the second side begins.
        for number, report in enumerate(reports[: MOST_GPUS // 2], 1):
            if not report["progress"] or not report["progress"]["stretches_ms"]:
                continue
            times_ms = report["progress"]["stretches_ms"]
            label = side
            if len(reports) > 1:
                label += f" {number}"
            rows = [min(pct * len(times_ms) // 100, len(times_ms) - 1) for pct in range(101)]
            lines[label] = [times_ms[row] for row in rows]
    if not lines:
        return []
    title = "Step time, ms"
    if before[0]["serving"]:
        title = "Time for a token, ms"
    return [Readings(title, list(map(float, range(101))), lines, before_count=before_count)]


def chart_ranks(group: RankGroup | None) -> RankHeatmap | None:
    if group is None or group.comparison is None or len(group.rank_stats) < 2:
        return None
    own_ms = group.comparison.own_ms
    rows = stretch_starts(own_ms.shape[0], MOST_ROWS)
    own_ms = np.maximum.reduceat(own_ms, stretch_starts(own_ms.shape[1], MOST_COLUMNS), axis=1)
    groups = np.split(np.arange(len(own_ms)), rows[1:])
    return RankHeatmap(
        [ranks(map(group.rank_of, row.tolist())) for row in groups],
        np.maximum.reduceat(own_ms, rows).round(2).tolist(),
    )


def chart_device(device: DeviceTotals) -> list[Readings]:
    """Return a traced device's busy and idle time. The smallest causes go together."""
    shares_pct = dict(device.shares_pct)
    if "busy" not in shares_pct:
        return []
    drawn = {"busy": shares_pct.pop("busy")}
    by_size = sorted(shares_pct, key=lambda name: -shares_pct[name].sum())
    drawn |= {name: shares_pct[name] for name in by_size[:MOST_CAUSES]}
    rest = [shares_pct[name] for name in by_size[MOST_CAUSES:]]
    if rest:
        drawn["other"] = np.sum(rest, axis=0)
    times_s = np.linspace(0, device.window_us / 1e6, len(drawn["busy"]) + 1).tolist()
    lines = {name: np.append(pct, pct[-1]).round(1).tolist() for name, pct in drawn.items()}
    return [Readings("The GPU's time, %", times_s, lines, is_stacked=True)]
