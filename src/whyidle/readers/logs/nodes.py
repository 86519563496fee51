"""Notices the rows of several nodes in a log that does not name them.

Each node has a GPU 0. Taken for one card, a busy and an idle one would swing between the two.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.arrays import Floats, Ints
from whyidle.model.log import FIRST_DATED_S, with_clocks_not_put_back
from whyidle.model.readings import Gpu, Series
from whyidle.readers.logs.batches import check_gpu_count

FEWEST_ROUNDS = 4
# A card's readings differ by less than this from one poll to the next, as a rule.
_USUAL_CHANGES = {"temperature_c": 3, "memory_used_bytes": 256 << 20, "util_pct": 20, "power_w": 30}
# Rows take turns if they are this many times nearer to those a round earlier than to the last.
NEARER_FACTOR = 4
# Clocks are put back by less than this in the usual way.
CLOCK_STEP_S = 0.05
# The loggers of one job start within this time. An elapsed time starts below it.
SAME_START_S = 60
# So many steps back in time, into a stretch that was logged already, are no accident,
FEWEST_STEPS_BACK = 3
# if they are this share of all. Some virtual machines put their clock back twice a minute.
STEPS_BACK_SHARE = 0.1
# Rows come this many times faster once a second logger writes them too.
FASTER_FACTOR = 1.5
# One logger's polls are evenly spaced, to within this share of the time between them.
UNEVEN_SHARE = 0.2


def series_rows(series: Series, rows: Ints) -> Series:
    return Series(
        series.unix_s[rows], {name: cells[rows] for name, cells in series.columns.items()}
    )


def with_nodes_apart(gpus: list[Gpu], header_rows: list[int], gpu_count: int | None) -> list[Gpu]:
    """Return the GPUs, split where logs of the same time were joined end to end.

    Raise UnreadableError where nodes' rows are mixed, unless the user has given `gpu_count`.
    """
    # Each node's nvidia-smi prints its header once, as it starts. A shell's loop prints many.
    header_polls = [row // len(gpus) for row in header_rows]
    if len(header_polls) * FEWEST_ROUNDS > len(gpus[0].series.unix_s):
        header_polls = []
    if gpu_count and gpu_count > len(gpus) and gpu_count % len(gpus) == 0:
        parts = [_shared_out(gpu, gpu_count // len(gpus), header_polls) for gpu in gpus]
        return _as_nodes(gpus, parts)
    if gpu_count or all(gpu.uuid for gpu in gpus):
        return gpus
    runs = [_runs_forward(gpu.series.unix_s) for gpu in gpus]
    if any(_cover_the_same_time(gpu, rows) for gpu, rows in zip(gpus, runs, strict=True)):
        return _as_nodes(gpus, runs)
    for gpu, rows in zip(gpus, runs, strict=True):
        node_count = _rotation(*_since_the_last_start(gpu.series, header_polls))
        if node_count or _steps_back_often(gpu.series.unix_s, rows, len(header_polls) > 1):
            message = (
                f"in which several nodes' rows of GPU {gpu.index} are mixed, and nothing tells "
                "them apart; label the lines, as `srun -l` does, or log uuid too"
            )
            if node_count:
                message += f". If they take strict turns, give --gpus {node_count * len(gpus)}"
            raise UnreadableError(message)
    return gpus


def parts_of(gpu: Gpu, header_polls: list[int]) -> list[Ints]:
    """Return the GPU's rows, cut at each header."""
    return [rows for rows in np.split(np.arange(len(gpu.series.unix_s)), header_polls) if len(rows)]


def _shared_out(gpu: Gpu, node_count: int, header_polls: list[int]) -> list[Ints]:
    """Return each node's rows: its log, if they stand end to end, or else its turns."""
    for parts in (_runs_forward(gpu.series.unix_s), parts_of(gpu, header_polls)):
        if len(parts) == node_count and min(map(len, parts)) >= FEWEST_ROUNDS:
            return parts
    rows = np.arange(len(gpu.series.unix_s))
    return [rows[turn::node_count] for turn in range(min(node_count, len(rows)))]


def _as_nodes(gpus: list[Gpu], parts: list[list[Ints]]) -> list[Gpu]:
    check_gpu_count(sum(map(len, parts)))
    apart = [
        (node, replace(gpu, series=series_rows(gpu.series, rows), host=f"node {node}"))
        for gpu, runs in zip(gpus, parts, strict=True)
        for node, rows in enumerate(runs, 1)
    ]
    return [gpu for _, gpu in sorted(apart, key=lambda pair: pair[0])]


def _runs_forward(times_s: Floats) -> list[Ints]:
    """Return the rows, cut wherever the time steps back."""
    steps_s = np.diff(with_clocks_not_put_back(times_s))
    # With no date, only a return to the first time of day is sure to be on the same day.
    starts_over = (np.abs(times_s[1:] - times_s[0]) < SAME_START_S) & (times_s[0] > SAME_START_S)
    is_back = (steps_s < -CLOCK_STEP_S) & ((times_s[1:] > FIRST_DATED_S) | starts_over)
    if not (steps_s > 0).any():  # The newest row is at the top.
        is_back[:] = False
    return np.split(np.arange(len(times_s)), np.flatnonzero(is_back) + 1)


def _cover_the_same_time(gpu: Gpu, runs: list[Ints]) -> bool:
    """Return whether each run shares most of its time with all of the others."""
    if len(runs) < 2 or min(map(len, runs)) < FEWEST_ROUNDS:
        return False
    starts_s = gpu.series.unix_s[[rows[0] for rows in runs]]
    ends_s = gpu.series.unix_s[[rows[-1] for rows in runs]]
    return bool(ends_s.min() - starts_s.max() > (ends_s - starts_s).min() / 2)


def _steps_back_often(times_s: Floats, runs: list[Ints], has_several_starts: bool) -> bool:
    """Return whether the time returns to a stretch that was logged, more than a clock's may."""
    starts_s = times_s[[rows[0] for rows in runs]]
    back_count = np.count_nonzero(starts_s[1:] >= starts_s[0])
    if has_several_starts:
        return bool(back_count >= FEWEST_STEPS_BACK - 1)
    return bool(back_count >= max(FEWEST_STEPS_BACK, STEPS_BACK_SHARE * len(times_s)))


def _since_the_last_start(series: Series, header_polls: list[int]) -> tuple[Series, int]:
    """Return the rows since the last logger joined in, and how many loggers seem to write them."""
    early_count = sum(poll <= 2 * number for number, poll in enumerate(header_polls, 1))
    if early_count > 1 or len(header_polls) < 2:
        return series, early_count
    steps_s = np.diff(series.unix_s)
    before_s = steps_s[: max(header_polls[1] - 1, 0)]
    after_s = steps_s[header_polls[-1] :]
    if len(before_s) and len(after_s) and after_s.mean() * FASTER_FACTOR < np.median(before_s):
        rows = np.arange(header_polls[-1], len(series.unix_s))
        return series_rows(series, rows), len(header_polls)
    return series, 1


def _rotation(series: Series, start_count: int) -> int | None:
    """Return how many cards take turns in what should be one card's rows, if several do.

    One card's work may be periodic too, so its times or the headers must hint at more loggers.
    """
    steps_s = np.diff(series.unix_s)
    if len(steps_s) < FEWEST_ROUNDS:
        return None
    columns = list(_USUAL_CHANGES)
    if start_count > 1:
        sizes = [start_count]
    elif np.median(np.abs(np.diff(steps_s))) > UNEVEN_SHARE * abs(steps_s.mean()):
        sizes = [2, 3]
    elif np.isnan(steps_s).all():
        sizes = [2]
        columns = ["temperature_c"]
    else:
        return None
    for size, column in itertools.product(sizes, columns):
        values = series.column(column)
        values = values[~np.isnan(values)]
        if len(values) < FEWEST_ROUNDS * size:
            continue
        # One card of `size` may be the odd one, and it makes two changes in each round.
        change = np.quantile(np.abs(np.diff(values)), 1 - 1 / size)
        change_in_a_round = np.median(np.abs(values[size:] - values[:-size]))
        if change > max(_USUAL_CHANGES[column], NEARER_FACTOR * change_in_a_round):
            return size
    return None
