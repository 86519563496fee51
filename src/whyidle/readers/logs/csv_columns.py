"""Checks what a CSV's headings say against its first rows, and against all of its values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from whyidle.model.arrays import Floats
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import FIRST_DATED_S, Log
from whyidle.readers.logs import fields
from whyidle.readers.logs.batches import parse_index
from whyidle.readers.logs.cells import SPREADSHEET_DAYS, is_blank, parse_quantity, parse_time_s
from whyidle.readers.logs.fields import MIB, Field
from whyidle.readers.logs.headings import Column, has_times
from whyidle.readers.logs.interleaving import MAX_GPUS_PER_HOST

# The rows of one poll are written within this time.
POLL_S = 0.4
# A clock goes forward in this share of the rows, and a step's duration does not.
FORWARD_SHARE = 0.9
# A memory column with no unit is in GiB or percent if it stays below this, and so is ambiguous,
FEWEST_MIB = 200
# and is in bytes if it goes above this.
MOST_MIB = 1 << 20
# A power column with no unit is in milliwatts, as NVML gives it, if it goes above this.
MOST_W = 3000


def borne_out(columns: Sequence[Column], rows: Sequence[Sequence[str]]) -> list[Column]:
    """Return the columns, less or with another meaning where their cells show that."""
    cells = [[row[at] for row in rows if not is_blank(row[at])] for at in range(len(columns))]
    checked = list(columns)
    for at, column in enumerate(columns):
        if column.holds(fields.TIME):
            checked[at] = column._replace(field=_time_field(column, cells[at]))
        elif column.is_own and column.is_a_reading:
            checked[at] = column._replace(field=_reading_field(column, cells[at]))
    if not has_times(checked):
        for at, column in enumerate(columns):
            if not column.field and 2 * sum(map(_is_dated, cells[at])) > len(cells[at]):
                checked[at] = column._replace(field=Field(fields.TIME))
                break
    times = next((cells[at] for at, each in enumerate(checked) if each.holds(fields.TIME)), [])
    for at, column in enumerate(columns):
        if column.holds(fields.INDEX):
            checked[at] = column._replace(field=_index_field(column, cells[at], times))
    if any(column.holds(fields.INDEX) and column.names_a_gpu for column in checked):
        for at, column in enumerate(checked):
            if column.holds(fields.INDEX) and not column.names_a_gpu:
                checked[at] = column._replace(field=None)
    return checked


def _is_dated(cell: str) -> bool:
    return ":" in cell and parse_time_s(cell) > FIRST_DATED_S


def _numbers(cells: Sequence[str]) -> Floats:
    return np.array([quantity[0] for quantity in map(parse_quantity, cells) if quantity])


def _time_field(column: Column, cells: Sequence[str]) -> Field | None:
    """Tell a timestamp from the seconds since the start, and both from an epoch or a duration."""
    numbers = _numbers(cells)
    if len(numbers) * 2 <= len(cells) or 2 * np.sum(numbers < FIRST_DATED_S) <= len(numbers):
        is_a_time = [not math.isnan(parse_time_s(cell)) for cell in cells]
        return Field(fields.TIME) if sum(is_a_time) * 2 >= len(cells) else None
    if SPREADSHEET_DAYS[0] < numbers[0] < SPREADSHEET_DAYS[1] and np.ptp(numbers) < 1:
        return Field(fields.TIME)
    goes_back_count = np.count_nonzero(np.diff(numbers) < 0)
    if "epoch" in column.heading.lower() or goes_back_count > (1 - FORWARD_SHARE) * len(numbers):
        return None
    return column.field and Field(fields.ELAPSED, column.field.scale)


def _reading_field(column: Column, cells: Sequence[str]) -> Field | None:
    """Drop a heading such as `gpu_usage` or `gpu_mem` whose cells hold something else."""
    field = column.field
    if field is None:
        return None
    is_vague = not column.has_unit and "util" not in column.heading.lower()
    if is_vague and column.holds("util_pct") and not any("%" in cell for cell in cells):
        numbers = _numbers(cells).round(3)
        if (numbers % 1 > 0).any() and (numbers > 1).any():  # The driver's percentages are whole.
            return None
    fitting_count = sum(fields.value_of(field, cell) is not None for cell in cells)
    if fitting_count * 2 >= len(cells):
        return field
    return None


def _index_field(column: Column, cells: Sequence[str], times: Sequence[str]) -> Field | None:
    """Tell a GPU's number from its name, and from a count of the rows such as pandas adds."""
    indices = [parse_index(cell) for cell in cells]
    if indices.count(None) * 2 > len(cells):
        if len(_numbers(cells)) * 2 > len(cells):
            return None
        if column.heading == "index":  # Its rows are garbled.
            return column.field
        is_an_id = any(cell.startswith(("GPU-", "MIG-", "0000")) for cell in cells)
        return Field(fields.BUS if is_an_id else fields.NAME)
    numbers = np.array([index for index in indices if index is not None])
    distinct_count = len(set(numbers))
    if distinct_count > 4 * MAX_GPUS_PER_HOST:
        return None
    if distinct_count > 2 and (np.diff(numbers) >= 0).all():  # No GPU has a second turn.
        times_s = np.array([parse_time_s(time) for time in times])
        is_one_poll = len(times_s) > 0 and np.ptp(times_s) < POLL_S
        steps_forward = len(times_s) > 1 and bool((np.diff(times_s) >= 0).all())
        takes_long = steps_forward and np.ptp(times_s) > POLL_S * distinct_count
        if takes_long or (distinct_count > MAX_GPUS_PER_HOST and not is_one_poll):
            return None
    return Field(fields.INDEX)


def settle_units(log: Log, unitless: dict[str, str]) -> None:
    """Convert or drop the columns that name no unit, by their values. `unitless` has headings."""
    _rescale_fractions(log)
    memories = [column for column in unitless if column.endswith("_bytes")]
    highest_mib = _highest(log, memories) / MIB
    if highest_mib > MOST_MIB:
        _scale(log, memories, 1 / MIB)
    elif 0 < highest_mib < FEWEST_MIB:
        _scale(log, memories, math.nan)
        what = f"memory ({unitless[memories[0]]} names no unit)"
        why = "It may be in MiB, GiB or percent. End its heading with _mib or _gib."
        log.gaps.append(Gap(GapId.UTILIZATION_UNIT, what, why))
    for column in unitless:
        if column.endswith("_w") and _highest(log, [column]) > MOST_W:
            _scale(log, [column], 0.001)


def _highest(log: Log, columns: Sequence[str]) -> float:
    values = (np.nan_to_num(gpu.series.column(name)).max() for gpu in log.gpus for name in columns)
    return float(max(values, default=0))


def _scale(log: Log, columns: Sequence[str], factor: float) -> None:
    for gpu in log.gpus:
        for name in gpu.series.columns.keys() & columns:
            gpu.series.columns[name] = gpu.series.column(name) * factor


def _rescale_fractions(log: Log) -> None:
    """Turn utilization that is all fractions into percentages, and note that.

    nvidia-smi's percentages are whole. GPUtil gives 95% as 0.95, and a spreadsheet may too.
    """
    if _highest(log, ["util_pct"]) > 1:
        return
    if any((gpu.series.column("util_pct") % 1 > 0).any() for gpu in log.gpus):
        _scale(log, ["util_pct"], 100)
        what = "utilization's unit (read as shares of 1)"
        why = "All of its values are fractions up to 1, so 0.95 is taken for 95%."
        log.gaps.append(Gap(GapId.UTILIZATION_UNIT, what, why))
