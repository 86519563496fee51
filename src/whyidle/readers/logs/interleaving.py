"""Infers how many GPUs have their rows interleaved in a log with no index column."""

from __future__ import annotations

import numpy as np

from whyidle.model.arrays import Floats, Ints
from whyidle.model.gaps import Gap, GapId
from whyidle.model.readings import Series
from whyidle.readers.logs.fields import COUNT
from whyidle.units import count

MAX_GPUS_PER_HOST = 16
# The time between polls is at least this many times that between the rows of one poll.
POLL_GAP_FACTOR = 3
# A step this many times shorter than the longest ones is within a poll.
BURST_FACTOR = 100
# Rows differ from the next this many times more often than from the same GPU's next.
PATTERN_FACTOR = 5
# This share of the polls must agree on the count.
AGREEMENT_SHARE = 0.9


def count_gpus(rows: Series, names: Ints, header_rows: list[int]) -> tuple[int, Gap | None]:
    """Return the number of GPUs, and a note for the report unless the log shows just one.

    `names` has a number for each row's GPU model. `header_rows` are the rows that follow a header.
    """
    row_count = len(names)
    if row_count == 1:
        return 1, None
    clues = (
        ("their timestamps", _by_time(rows.unix_s)),
        ("the count column", _by_count(rows.column(COUNT), row_count)),
        ("the repeated header", _usual_poll_size(np.diff([*header_rows, row_count]))),
        ("the pattern of their values", _by_pattern(rows, names)),
    )
    for clue, gpu_count in clues:
        if gpu_count == 1:
            return 1, None
        if gpu_count:
            return gpu_count, _count_note(gpu_count, clue)
    return 1, _count_note(1, clue=None)


def _count_note(gpu_count: int, clue: str | None) -> Gap:
    why = "The log has no index column. "
    if clue:
        why += f"Going by {clue}, the rows take turns. "
    why += "If that is wrong, give --gpus N."
    what = f"which GPU each row is of (read as {count(gpu_count, 'GPU')}; see --gpus)"
    return Gap(GapId.GPU_OF_ROW, what=what, why=why)


def _usual_poll_size(sizes: Ints) -> int | None:
    """Return the size that nearly all polls have, ignoring the last, which may be cut short."""
    whole = sizes[:-1]
    if not len(whole):
        return None
    size = int(np.bincount(whole).argmax())
    if 0 < size <= MAX_GPUS_PER_HOST and np.mean(whole == size) >= AGREEMENT_SHARE:
        return size
    return None


def _by_time(times_s: Floats) -> int | None:
    """Return the size of the bursts in which rows were logged."""
    steps_s = np.diff(times_s)
    if np.isnan(steps_s).any() or not (times_s % 60).any():  # A spreadsheet may keep only minutes.
        return None
    if np.ptp(times_s) < 0.1 and len(times_s) <= MAX_GPUS_PER_HOST:
        return len(times_s)
    for size in range(2, MAX_GPUS_PER_HOST + 1):
        if _bursts(times_s, size):
            return size
    # Bursts of several sizes are sessions with more and fewer GPUs.
    is_apart = np.abs(steps_s) * BURST_FACTOR > np.quantile(np.abs(steps_s), 0.95)
    if np.mean(is_apart) >= AGREEMENT_SHARE:
        return 1
    return None


def _bursts(times_s: Floats, size: int) -> list[int]:
    """Return the first row of each burst, if nearly all of the rows are in bursts of this size."""
    if not 1 < size < len(times_s) or np.isnan(times_s).any():
        return []
    steps_s = np.abs(np.diff(times_s))
    poll_s = np.median(np.abs(times_s[size:] - times_s[:-size]))
    is_between = steps_s * POLL_GAP_FACTOR >= poll_s
    starts = np.append(0, np.flatnonzero(is_between) + 1)
    if _usual_poll_size(np.diff([*starts, len(times_s)])) != size:
        return []
    if steps_s[~is_between].mean() * POLL_GAP_FACTOR >= np.median(steps_s[is_between]):
        return []
    # A slow row may split a burst. The parts then add up to one poll.
    known = {*starts.tolist(), len(times_s)}
    whole = [0]
    for start in starts[1:].tolist():
        if start >= whole[-1] + size or whole[-1] + size not in known:
            whole.append(start)
    return whole


def poll_starts(times_s: Floats, header_rows: list[int], gpu_count: int) -> list[int]:
    """Return the rows that are known to be the first GPU's, so that a lost row shifts no more."""
    return sorted({0, *header_rows, *_bursts(times_s, gpu_count)})


def _by_count(counts: Floats, row_count: int) -> int | None:
    if np.all(counts == counts[0]) and 1 <= counts[0] <= min(row_count, MAX_GPUS_PER_HOST):
        return int(counts[0])
    return None


def _by_pattern(rows: Series, names: Ints) -> int | None:
    """Return the period with which model and memory repeat. A GPU keeps both between polls."""
    steady = [names, *map(rows.column, ("memory_total_bytes", "memory_used_bytes"))]
    table = np.nan_to_num(np.column_stack(steady))

    def repeats(size: int) -> float:
        return float(np.mean(np.all(table[size:] == table[:-size], axis=1)))

    if repeats(1) >= AGREEMENT_SHARE:
        return None
    sizes = range(2, min(MAX_GPUS_PER_HOST, len(table) // 2) + 1)
    # One GPU's rare spikes of memory may be a period apart by chance.
    least_share = max(AGREEMENT_SHARE, 1 - (1 - repeats(1)) / PATTERN_FACTOR)
    return next((size for size in sizes if repeats(size) >= least_share), None)
