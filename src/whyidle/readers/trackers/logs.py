"""Joins exports into logs: a series for each GPU of each run, though each metric has a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from whyidle.model.arrays import Floats
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Log
from whyidle.model.readings import Gpu, Series
from whyidle.readers.logs.rows import garbled_line_gaps
from whyidle.readers.trackers.export import Export, Points, Run
from whyidle.readers.trackers.metric_names import CORE_PCT, MLFLOW, Metric
from whyidle.units import count

# MLflow rounds a percentage to a tenth, so from this one it gives the whole to within 1%.
MIN_PCT_FOR_THE_WHOLE = 5
# One monitor makes a very short step between two readings only as it stops. Several make many.
MIN_BUNCHED_SHARE = 0.05
FEWEST_BUNCHED_STEPS = 3
BUNCHED_STEP_SHARE = 0.2  # Of the mean step. One long pause raises that too, so also:
BUNCHED_WITHIN_S = 2
REPEAT_OFFSET_S = 1e-6

Metrics = dict[Metric, Points]


def logs_of(exports: list[Export]) -> list[Log]:
    """Return a log for each tracker. No two runs, and no two nodes, ever share a series."""
    logs = []
    for format in dict.fromkeys(export.format for export in exports):
        own = [export for export in exports if export.format == format]
        runs = _runs_in(own)
        log = Log(format, name=own[0].name)
        hosts = []
        for label, metrics in _nodes(runs):
            log.gpus += _gpus(metrics, label)
            hosts.append(_host(metrics))
        if len(hosts) == 1:
            log.host = hosts[0]
        for export in own:
            log.gaps += garbled_line_gaps(export.garbled_lines) + export.gaps
        log.gaps += _whose_gpus(runs)
        if any(_has_several_writers(metrics) for metrics in runs.values()):
            why = (
                "Several processes logged to one run. If they were on several nodes, each GPU "
                "here stands for that one of every node."
            )
            log.gaps.append(Gap(GapId.GPU_OF_ROW, "which node each reading is of", why))
        logs.append(log)
    return logs


def _runs_in(exports: list[Export]) -> dict[str, Metrics]:
    """Return each run's metrics by a label. A file that repeats a metric is another run's."""
    found: list[tuple[Run, str, Metrics]] = []
    latest: dict[Run, Metrics] = {}
    for export in exports:
        in_this_file: dict[Run, Metrics] = {}
        for (run, metric), points in export.series.items():
            in_this_file.setdefault(run, {})[metric] = points
        for run, metrics in in_this_file.items():
            earlier = latest.get(run)
            if earlier is None or earlier.keys() & metrics.keys():
                found.append((run, export.name, metrics))
                latest[run] = metrics
            else:
                earlier.update(metrics)
    runs = {}
    seen: Counter[str] = Counter()
    for run, file_name, metrics in found:
        label = run.name or run.id[:8] or file_name
        seen[label] += 1
        if seen[label] > 1:
            label += f" ({seen[label]})"
        runs[label] = metrics
    return runs


def _nodes(runs: dict[str, Metrics]) -> Iterator[tuple[str | None, Metrics]]:
    """Yield the metrics of each node of each run, with what tells it from the others."""
    for label, metrics in runs.items():
        nodes: dict[str, Metrics] = {}
        for metric, points in metrics.items():
            nodes.setdefault(metric.node, {})[metric] = points
        for node, of_the_node in nodes.items():
            parts = [label] * (len(runs) > 1) + [node] * (len(nodes) > 1)
            yield "/".join(filter(None, parts)) or None, of_the_node


def _gpus(metrics: Metrics, host: str | None) -> Iterator[Gpu]:
    by_gpu: dict[int, dict[str, Metric]] = {}
    for metric in sorted(metrics, key=lambda metric: metric.is_of_the_process):
        if metric.gpu is not None:
            by_gpu.setdefault(metric.gpu, {}).setdefault(metric.column, metric)
    for index, by_column in sorted(by_gpu.items()):
        series = _series({column: metrics[metric] for column, metric in by_column.items()})
        _add_the_whole(series, "memory_used_bytes", "memory_used_pct", "memory_total_bytes")
        if _power_pct_is_of_the_limit(by_column):
            _add_the_whole(series, "power_w", "power_pct", "power_limit_w")
        yield Gpu(index, None, None, series, host=host, monitor="tracker")


def _power_pct_is_of_the_limit(by_column: dict[str, Metric]) -> bool:
    """On ROCm, MLflow takes every card's limit to be 500 W. There it logs no megabytes."""
    if next(iter(by_column.values())).tracker != MLFLOW:
        return True
    memory = by_column.get("memory_used_bytes")
    return memory is not None and memory.scale == 1e6


def _host(metrics: Metrics) -> Series | None:
    columns = {}
    for metric, points in metrics.items():
        if metric.gpu is None:
            columns[metric.column + str(metric.core or "")] = points
    if not columns:
        return None
    series = _series(columns)
    _add_the_whole(series, "ram_used_bytes", "ram_used_pct", "ram_total_bytes")
    return series


def _series(columns: dict[str, Points]) -> Series:
    """Return the points as rows in order, matched by their times or else by their steps."""
    has_times = not any(np.isnan(points.times_s).all() for points in columns.values())
    keys = {name: _row_keys(points, has_times) for name, points in columns.items()}
    rows = np.unique(np.concatenate(list(keys.values())))
    values = {}
    cores = [name for name in columns if name.startswith(CORE_PCT)]
    for name, points in columns.items():
        if not name.startswith(CORE_PCT):
            values[name] = np.full(len(rows), np.nan)
            values[name][np.searchsorted(rows, keys[name])] = points.values
    if cores:  # Only their mean is kept, in the rows that have them all.
        at = np.searchsorted(rows, np.concatenate([keys[name] for name in cores]))
        sums_pct = np.bincount(at, np.concatenate([columns[name].values for name in cores]))
        means_pct = np.where(np.bincount(at) == len(cores), sums_pct / len(cores), np.nan)
        values["cpu_pct"] = np.append(means_pct, np.full(len(rows) - len(means_pct), np.nan))
    if has_times:
        return Series(rows, values)
    return Series(np.full(len(rows), np.nan), values)


def _row_keys(points: Points, has_times: bool) -> Floats:
    """Return the times or steps. Old versions log whole seconds, so repeats are set apart."""
    keys: Floats = np.array(points.times_s if has_times else points.order)
    positions = np.arange(len(keys), dtype=float)
    is_known = ~np.isnan(keys)
    if not is_known.any():
        return positions
    # A garbled one lies between its neighbours.
    keys[:] = np.interp(positions, positions[is_known], keys[is_known])
    order = np.argsort(keys, kind="stable")
    repeats = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    keys[order] += repeats * REPEAT_OFFSET_S
    return keys


def _add_the_whole(series: Series, part: str, pct: str, whole: str) -> None:
    """Add a total or a limit that was not logged, from a reading and its percentage of that."""
    shares_pct = np.where(np.isnan(series.column(part)), 0, np.nan_to_num(series.column(pct)))
    if whole in series.columns or shares_pct.max(initial=0) < MIN_PCT_FOR_THE_WHOLE:
        return
    peak = shares_pct.argmax()
    series.columns[whole] = np.full(
        len(shares_pct), 100 * series.columns[part][peak] / shares_pct[peak]
    )


def _has_several_writers(metrics: Metrics) -> bool:
    """Return whether readings of a GPU come in bunches, where one monitor would space them."""
    for metric, points in metrics.items():
        steps_s = np.diff(np.sort(points.times_s))
        if metric.gpu is not None and len(steps_s):
            is_short = steps_s < min(BUNCHED_STEP_SHARE * steps_s.mean(), BUNCHED_WITHIN_S)
            if is_short.sum() >= max(MIN_BUNCHED_SHARE * len(steps_s), FEWEST_BUNCHED_STEPS):
                return True
    return False


def _whose_gpus(runs: dict[str, Metrics]) -> list[Gap]:
    if len(runs) > 1:
        why = (
            f"The export holds {count(len(runs), 'run')}, each with GPUs of its own here. "
            "Export one run for its verdict and cost."
        )
        return [Gap(GapId.SEVERAL_RUNS, "each run by itself", why)]
    metrics = [metric for of_a_run in runs.values() for metric in of_a_run]
    own = {metric.gpu for metric in metrics if metric.is_of_the_process}
    if not own or not {metric.gpu for metric in metrics} - own - {None}:
        return []
    why = (
        f"The process that logged was on GPU {', '.join(sorted(map(str, own)))}. The others may be "
        "its other ranks', or another job's."
    )
    return [Gap(GapId.WHICH_GPU, "which GPUs are the job's", why)]
