"""Finds the lines that fit a CSV's columns and yet are no readings: prints and totals.

A time or a unit sets a row apart as it is read. Rows with neither are told by their values.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.readings import Series

# A print's counter is seen in so many lines, and goes up by one amount in this share of them.
FEWEST_PRINTS = 4
COUNTING_SHARE = 0.85
# A GPU may well pause for one poll, so a counter must show in so many to make prints of them.
FEWEST_PAUSES = 8
PAUSE_PCT = 20
# A GPU with one row, beside another with so many, is a torn line that happens to fit.
ROWS_BESIDE_A_STRAY = 5
# Utilization may be a mean over up to 16 GPUs or polls, or be rounded to hundredths.
_DENOMINATORS = (*range(9, 17), 100)
# A mean over more is whole in less than this share of its rows.
WHOLE_SHARE = 0.2
# Totals are told from readings only under so many rows.
ROWS_ABOVE_TOTALS = 4
# What a card keeps from one poll to the next, and a change that it seldom makes.
_JUMPS = {"memory_total_bytes": 1, "memory_used_bytes": 256 << 20, "temperature_c": 10}
# No CUDA context fits in less memory than the first, and a job holds more than the second.
NO_CONTEXT_BYTES = 128 << 20
JOB_BYTES = 1 << 30


def of_lone_gpus(gpu_of_row: Ints) -> Mask:
    """Return the rows whose GPU has no other, if another GPU has many."""
    row_counts = np.bincount(gpu_of_row)
    is_lone: Mask = (row_counts == 1) & (row_counts.max(initial=0) >= ROWS_BESIDE_A_STRAY)
    return is_lone[gpu_of_row]


def finer_than_the_driver(rows: Series) -> Mask:
    """Return the rows with a figure such as a loss for utilization, among whole percentages."""
    util_pct = rows.column("util_pct").round(4)
    is_fine: Mask = util_pct % 1 > 0
    fine_pct = util_pct[is_fine]
    # A mean of any kind is whole while the GPU is idle or full.
    whole_count = np.count_nonzero(~is_fine & (util_pct > 1) & (util_pct < 99))
    if len(fine_pct) < FEWEST_PRINTS or whole_count < WHOLE_SHARE * (whole_count + len(fine_pct)):
        return np.zeros_like(is_fine)
    for count in _DENOMINATORS:
        is_a_mean = np.abs(fine_pct - np.round(fine_pct * count) / count) < 0.001
        if is_a_mean.mean() >= COUNTING_SHARE:
            return np.zeros_like(is_fine)
    return is_fine


def unlike_their_card(rows: Series, gpu_of_row: Ints) -> Mask:
    """Return the rows that the card of the rows before and after cannot have given.

    Such a row has another total of memory, or shows work in a card that has just been emptied.
    """
    order = np.argsort(gpu_of_row, kind="stable")
    total, used = (rows.column(f"memory_{part}_bytes")[order] for part in ("total", "used"))
    has_another_total = (total[:-2] == total[2:]) & (np.abs(total[1:-1] - total[2:]) > 0)
    is_emptied = (np.minimum(used[:-2], used[2:]) > JOB_BYTES) & (used[1:-1] < NO_CONTEXT_BYTES)
    is_emptied &= rows.column("util_pct")[order[1:-1]] > 0
    is_of_one_card = gpu_of_row[order[:-2]] == gpu_of_row[order[2:]]
    is_unlike = np.zeros(len(order), dtype=bool)
    is_unlike[order[1:-1]] = is_of_one_card & (has_another_total | is_emptied)
    return is_unlike


def between_polls(gpu_of_row: Ints, lines: Ints, gpu_count: int) -> Mask:
    """Return the rows that stand alone between two whole polls, with no torn line beside them."""
    is_between = np.zeros(len(lines), dtype=bool)
    if gpu_count < 2 or len(lines) <= 2 * gpu_count:
        return is_between
    is_whole = (sliding_window_view(gpu_of_row, gpu_count) == np.arange(gpu_count)).all(axis=1)
    rows = np.flatnonzero(is_whole[: -gpu_count - 1] & is_whole[gpu_count + 1 :]) + gpu_count
    is_between[rows] = lines[rows + 1] - lines[rows - 1] == 2
    return is_between


def prints_among(rows: Series, gpu_of_row: Ints) -> Mask:
    """Return the rows that break with both of their neighbours, if something in them counts up."""
    is_a_print = np.zeros(len(rows.unix_s), dtype=bool)
    if gpu_of_row.any() and np.ptp(np.bincount(gpu_of_row)) <= 1:  # No GPU has rows too many.
        return is_a_print
    columns = list(map(rows.column, rows.columns))
    for name, jump in _JUMPS.items():
        for stands_out in _dips_and_peaks(rows.column(name), jump):
            is_a_print |= stands_out & any(_counts_alone(each, stands_out) for each in columns)
    for stands_out in _dips_and_peaks(rows.column("util_pct"), PAUSE_PCT):
        if np.count_nonzero(stands_out) >= FEWEST_PAUSES:
            is_a_print |= stands_out & any(
                _counts_alone(each, stands_out) and _lies_apart(each, stands_out)
                for each in columns
            )
    return is_a_print


def _dips_and_peaks(values: Floats, jump: float) -> list[Mask]:
    """Return the rows that are this much above both neighbours, and those that are below."""
    changes = np.diff(np.pad(values, 1, mode="reflect"))
    return [(rises[:-1] >= jump) & (rises[1:] <= -jump) for rises in (changes, -changes)]


def _lies_apart(values: Floats, rows: Mask) -> bool:
    """Return whether these rows are not between their neighbours, as those of a leak would be."""
    return bool(np.logical_or(*_dips_and_peaks(values, 1))[rows].mean() >= COUNTING_SHARE)


def _counts_alone(values: Floats, rows: Mask) -> bool:
    """Where the other rows count up too, it is two GPUs that warm up or fill."""
    return _counts_up(values[rows]) and not _counts_up(values[~rows])


def _counts_up(values: Floats) -> bool:
    steps = np.diff(values)
    if len(values) < FEWEST_PRINTS or not np.median(steps) > 0:
        return False
    return bool(np.mean(steps == np.median(steps)) >= COUNTING_SHARE)


def above_the_totals(rows: Series) -> Ints:
    """Return the rows, less a sum or a mean of them at the foot, or both."""
    table = np.column_stack([rows.unix_s, *rows.columns.values()])
    for end in (len(table) - 2, len(table) - 1):
        if end >= ROWS_ABOVE_TOTALS and all(_sums_up(row, table[:end]) for row in table[end:]):
            return np.arange(end)
    return np.arange(len(table))


def _sums_up(row: Floats, above: Floats) -> bool:
    is_filled = ~np.isnan(row)
    row = row[is_filled]
    above = above[:, is_filled]
    if np.allclose(row, above.sum(axis=0), rtol=0.001):
        return bool((row > above.max(axis=0)).any())
    # A reading may happen to equal the mean, but has no more decimals than the others.
    is_finer = (row % 1 > 0) & (above % 1 == 0).all(axis=0)
    return bool(is_finer.any() and np.allclose(row, above.mean(axis=0), rtol=0.01))
