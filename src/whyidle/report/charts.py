"""What a page draws beside the report: steps, readings and ranks, thinned to fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.gpu_health import gpu_name
from whyidle.analysis.machine.log_facts import LogFacts
from whyidle.analysis.machine.readings import gpus_of
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.steps.step_chart import chart_steps, step_edges_unix_s, stretch_starts
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model.arrays import Floats, Ints
from whyidle.model.charts import MOST_CAUSES, Charts, RankHeatmap, Readings, StepChart
from whyidle.model.claims import Finding
from whyidle.model.kinds import SLOW_START, Role
from whyidle.model.readings import Gpu, Series
from whyidle.model.run import Run
from whyidle.model.summary import Report
from whyidle.report.chart_readings import chart_readings
from whyidle.units import ranks

MOST_RUNS_A_SIDE = 4
# Of the ranks' heat map. So many blamed ranks get a row of their own besides.
MOST_ROWS = 32
MOST_COLUMNS = 200
MOST_BLAMED_ROWS = 4
# When the page opens, warm-up is cut to this share of the other steps' width.
WARMUP_SHARE = 0.15
# A log whose sessions fill less of its time is charted by reading, or the chart would be blank.
MIN_LOGGED_SHARE = 0.25


def charts_of(facts: Facts, findings: Sequence[Finding] = ()) -> Charts:
    charts = Charts()
    blamed_ranks = _blamed_ranks(findings)
    blamed_gpus = [name for finding in findings for name in finding.claim.gpus]
    if facts.stats and facts.stats.sampled:
        charts.step_chart = chart_steps(facts.stats)
        charts.heat = _chart_ranks(facts, blamed_ranks)
    if facts.run and facts.node:
        charts.readings = _readings_of_the_run(facts, facts.node, blamed_gpus, blamed_ranks)
    if charts.step_chart is None and not charts.readings:
        # Other files' clocks share no axis with a run's.
        charts.readings = _readings_of_the_files(facts, blamed_gpus)
    if charts.step_chart and not (findings and _is_outside_the_steps(findings[0])):
        charts.from_unix_s = _opening_unix_s(charts.step_chart)
        if facts.run and facts.run.status != "running":
            charts.until_unix_s = charts.step_chart.unix_s[-1]
    return charts


def _blamed_ranks(findings: Sequence[Finding]) -> list[int]:
    return list(dict.fromkeys(rank for finding in findings for rank in finding.claim.ranks))


def _is_outside_the_steps(verdict: Finding) -> bool:
    return verdict.kind is SLOW_START or verdict.role is Role.STOP


def _opening_unix_s(chart: StepChart) -> float:
    """Return when the first step starts or, after a long warm-up, a time near the end of that."""
    warm_unix_s = chart.unix_s[len(chart.events.get("warm-up", ()))]
    steady_s = chart.unix_s[-1] - warm_unix_s
    if not steady_s:
        return chart.unix_s[0]
    return max(chart.unix_s[0], warm_unix_s - WARMUP_SHARE * steady_s)


def _readings_of_the_run(
    facts: Facts, node: Run, blamed_gpus: list[str], blamed_ranks: list[int]
) -> list[Readings]:
    """Return the readings of the pace setter's node, and of blamed GPUs on other nodes."""
    assert facts.run
    own_host = None
    if facts.run.nodes and facts.stats:
        own_host = facts.stats.process.host
    listed = {gpu["uuid"] for gpu in facts.gpus}
    gpus = [replace(gpu, host=own_host) for gpu in node.gpus if gpu.uuid in listed]
    gpus += [health.gpu for health in facts.gpu_healths if health.name in blamed_gpus]
    late_gpus: list[Gpu] = []
    for process in node.processes:
        if process.rank in blamed_ranks:
            late_gpus += [replace(gpu, host=own_host) for gpu in gpus_of(node, process)]
    blamed = list(dict.fromkeys([*blamed_gpus, *map(gpu_name, late_gpus)]))
    return chart_readings(gpus, node.host, node.scrapes, blamed)


def _readings_of_the_files(facts: Facts, blamed_gpus: list[str]) -> list[Readings]:
    if facts.trace and facts.trace.device:
        return chart_device(facts.trace.device, len(facts.trace.traces) > 1)
    scrapes = [scrape for file in facts.sources.servers for scrape in file.scrapes]
    if facts.log is None:
        return chart_readings([], None, scrapes)
    gpus = facts.log.gpus
    host = facts.log.host
    if not _fits_a_time_axis(facts.log):
        gpus = [replace(gpu, series=_without_times(gpu.series)) for gpu in gpus]
        host = host and _without_times(host)
    return chart_readings(gpus, host, scrapes, blamed_gpus)


def _fits_a_time_axis(log: LogFacts) -> bool:
    """Return False for sessions that lie far apart, or whose times of day overlap."""
    if log.session_count < 2:
        return True
    times_s = np.concatenate([gpu.series.unix_s for gpu in log.gpus])
    span_s = float(np.nanmax(times_s) - np.nanmin(times_s))
    return MIN_LOGGED_SHARE * span_s <= (log.duration_s or 0) <= span_s


def _without_times(series: Series) -> Series:
    return replace(series, unix_s=np.full(len(series.unix_s), np.nan))


def chart_sides(before: list[Report], after: list[Report]) -> list[Readings]:
    """Return the step times of a comparison's runs, each laid over the same hundred points."""
    lines: dict[str, list[float | None]] = {}
    before_count = 0
    for side, reports in (("before", before), ("after", after)):
        before_count = len(lines)  # As the second side begins.
        for number, report in enumerate(reports[:MOST_RUNS_A_SIDE], 1):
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
    xs = list(map(float, range(101)))
    return [Readings(title, xs, lines, "percent", before_count=before_count)]


def _chart_ranks(facts: Facts, blamed_ranks: list[int]) -> RankHeatmap | None:
    """Return the heat map, on the clock of the rank whose steps are charted."""
    group = facts.group
    stats = facts.stats
    if group is None or group.comparison is None or len(group.rank_stats) < 2:
        return None
    assert stats and stats.sampled
    numbers = [group.rank_of(row) for row in range(len(group.rank_stats))]
    blamed_rows = [numbers.index(rank) for rank in blamed_ranks if rank in numbers]
    cuts = [cut for row in blamed_rows[:MOST_BLAMED_ROWS] for cut in (row, row + 1)]
    rows = np.union1d(stretch_starts(len(numbers), MOST_ROWS), np.array(cuts, dtype=int))
    rows = rows[rows < len(numbers)]
    members = np.split(np.array(numbers), rows[1:])
    labels = [ranks(row.tolist()) for row in members]

    columns = stretch_starts(group.comparison.own_ms.shape[1], MOST_COLUMNS)
    edges_unix_s = step_edges_unix_s(stats)
    steps = _steps_in_columns(group, stats, columns, edges_unix_s)
    each_ms = group.comparison.own_ms
    if group.comparison.all_steps is None:
        each_ms = each_ms / group.comparison.scales
    own_ms = np.maximum.reduceat(each_ms, columns, axis=1).astype(float)
    return RankHeatmap(
        rows=labels,
        blamed=[
            label
            for label, row_ranks in zip(labels, members, strict=True)
            if np.isin(row_ranks, blamed_ranks).all()
        ],
        cells_unix_s=edges_unix_s[steps + np.array([0, 1])].tolist(),
        steps=stats.sampled.table.numbers_of(steps).tolist(),
        own_ms=np.maximum.reduceat(own_ms, rows).round(2).tolist(),
    )


def _steps_in_columns(
    group: RankGroup, stats: StepStats, columns: Ints, edges_unix_s: Floats
) -> Ints:
    """Return the first and last of the charted rank's steps in each stretch of aligned steps."""
    aligned = group.rank_stats[0].aligned
    if any(each.process.rank == stats.process.rank for each in group.rank_stats):
        aligned = stats.aligned
    assert aligned and group.comparison and group.comparison.numbers is not None
    compared = group.comparison.numbers - aligned.first
    # An aligned step ends within a step or at its end, so this looks a little earlier.
    lasts = np.searchsorted(edges_unix_s[1:-1], aligned.ends_unix_s()[compared] - 1e-6)
    firsts = np.maximum(lasts - aligned.steps[compared] + 1, 0)
    return np.column_stack([firsts[columns], np.maximum.reduceat(lasts, columns)])


def chart_device(device: DeviceTotals, has_peers: bool) -> list[Readings]:
    """Return a traced device's busy and idle time. The smallest causes go together."""
    shares_pct = dict(device.shares_pct)
    if "busy" not in shares_pct:
        return []
    drawn = {"busy": shares_pct.pop("busy")}
    if "exposed" in shares_pct:
        exposed_pct = shares_pct.pop("exposed")
        drawn = {"computing": np.maximum(drawn["busy"] - exposed_pct, 0), "exposed": exposed_pct}
    seen = (name for name, pct in shares_pct.items() if pct.round(1).any())
    by_size = sorted(seen, key=lambda name: -shares_pct[name].sum())
    drawn |= {name: shares_pct[name] for name in by_size[:MOST_CAUSES]}
    rest = [shares_pct[name] for name in by_size[MOST_CAUSES:]]
    if rest:
        drawn["other"] = np.sum(rest, axis=0)
    edges_s = np.linspace(0, device.window_us / 1e6, len(device.shares_pct["busy"]) + 1).tolist()
    lines = {name: pct.round(1).tolist() for name, pct in drawn.items()}
    name = f"GPU {device.index}"
    if has_peers and device.rank is not None:
        name += f" on rank {device.rank}"
    return [Readings(f"The time of {name}, %", edges_s, lines, is_stacked=True)]
