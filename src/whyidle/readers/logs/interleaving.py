"""Works out how many GPUs take turns in a log that has no index column."""

from __future__ import annotations

import numpy as np

from whyidle.model.gaps import Gap, GapId
from whyidle.model.run import Floats, Ints, Series
from whyidle.readers.logs.fields import COUNT
from whyidle.units import count

MOST_ON_A_HOST = 16
# One poll's rows come this many times closer together than the polls do.
CLOSER = 3
# So many of the polls must agree.
AGREEMENT = 0.9


def count_gpus(rows: Series, names: Ints, header_rows: list[int]) -> tuple[int, Gap | None]:
    """`names` numbers each row's model. What is inferred or assumed comes with a note."""
    row_count = len(names)
    if row_count == 1:
        return 1, None
    clues = (
        ("their timestamps", _by_time(rows.unix_s)),
        ("the count column", _by_count(rows.column(COUNT), row_count)),
        ("the repeated header", _usual(np.diff([*header_rows, row_count]))),
        ("the pattern of their values", _by_pattern(rows, names)),
    )
    basis, found = next(((basis, found) for basis, found in clues if found), (None, 1))
    if found == 1 and basis:
        return 1, None
    return found, Gap(
        GapId.GPU_OF_ROW,
        what=f"which GPU each row is of (read as {count(found, 'GPU')}; see --gpus)",
        why="The log has no index column. "
        + (f"Going by {basis}, the rows take turns. " if basis else "")
        + "If that is wrong, give --gpus N.",
    )


def _usual(sizes: Ints) -> int | None:
    """The size that nearly all polls have. The last may be cut short."""
    whole = sizes[:-1]
    if not len(whole):
        return None
    size = int(np.bincount(whole).argmax())
    return size if 0 < size <= MOST_ON_A_HOST and np.mean(whole == size) >= AGREEMENT else None


def _by_time(times_s: Floats) -> int | None:
    steps_s = np.diff(times_s)
    if np.isnan(steps_s).any() or not (times_s % 60).any():  # A spreadsheet may keep only minutes.
        return None
    if np.ptp(times_s) < 0.1 and len(times_s) <= MOST_ON_A_HOST:
        return len(times_s)
    for size in range(MOST_ON_A_HOST, 1, -1):
        is_between = np.arange(len(steps_s)) % size == size - 1
        if is_between.any():
            poll_s = np.median(steps_s[is_between])
            is_close = steps_s * CLOSER < poll_s
            if min(np.mean(is_close[~is_between]), np.mean(~is_close[is_between])) >= AGREEMENT:
                return size
    return 1 if np.mean(steps_s > 0) >= AGREEMENT else None


def _by_count(counts: Floats, row_count: int) -> int | None:
    is_usable = np.all(counts == counts[0]) and 1 <= counts[0] <= min(row_count, MOST_ON_A_HOST)
    return int(counts[0]) if is_usable else None


def _by_pattern(rows: Series, names: Ints) -> int | None:
    """A card's model and memory stay the same from one poll to the next."""
    steady = [names, *map(rows.column, ("memory_total_bytes", "memory_used_bytes"))]
    table = np.nan_to_num(np.column_stack(steady))

    def repeats(size: int) -> float:
        return float(np.mean(np.all(table[size:] == table[:-size], axis=1)))

    if repeats(1) >= AGREEMENT:
        return None
    sizes = range(2, min(MOST_ON_A_HOST, len(table) // 2) + 1)
    return next((size for size in sizes if repeats(size) >= AGREEMENT), None)
