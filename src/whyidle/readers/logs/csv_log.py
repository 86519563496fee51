"""Makes a log of a CSV's rows, once all are known: drops the strays, and finds each one's GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import FIRST_DATED_S, Layout, Log, with_clocks_not_put_back
from whyidle.readers.logs import fields
from whyidle.readers.logs.csv_columns import settle_units
from whyidle.readers.logs.csv_table import Table
from whyidle.readers.logs.headings import has_times, lists_experiments
from whyidle.readers.logs.interleaving import MAX_GPUS_PER_HOST, count_gpus
from whyidle.readers.logs.nodes import series_rows
from whyidle.readers.logs.parts import check_undated_parts
from whyidle.readers.logs.rows import Readings, UnreadRows, host_of_row
from whyidle.readers.logs.strays import (
    FEWEST_PRINTS,
    ROWS_BESIDE_A_STRAY,
    above_the_totals,
    between_polls,
    finer_than_the_driver,
    of_lone_gpus,
    prints_among,
    unlike_their_card,
)
from whyidle.readers.logs.tasks import with_shared_cards_once
from whyidle.units import count

# Nodes' clocks differ by less than this.
CLOCK_SKEW_S = 60
# The rest cannot be trusted if so large a share of the rows do not fit their header, and so many.
MISFIT_SHARE = 0.25
FEWEST_MISFITS = 8
# nvidia-smi lists its GPUs in turn. More of the rows out of turn are some other program's.
OUT_OF_TURN_SHARE = 0.05

_KEEP_APART = "log to a file of its own, or with timestamp"


def log_of(readings: Readings, tables: Sequence[Table], layout: Layout) -> Log:
    columns = [column for table in tables for column in table.columns]
    _refuse_what_is_no_log(readings, tables)
    readings.sort_by_line()  # Each table held its first rows back.
    notes = [_drop_the_remains(readings, tables[0].is_verbatim)]
    readings.drop_as_garbled(of_lone_gpus(readings.identity_numbers))
    if len(readings) and np.isnan(readings.times_s[-1]):
        readings.keep(above_the_totals(readings.series))
    if len(readings) and tables[0].has_only_whole_numbers:
        _drop_prints(readings, tables)
    elif len(readings) and not (tables[0].is_verbatim or has_times(columns)):
        readings.drop_as_garbled(prints_among(readings.series, readings.identity_numbers))
    if not tables[0].is_verbatim:
        readings.drop_as_garbled(finer_than_the_driver(readings.series))
    gpu_count = None
    if not all(identity.is_unique for identity in readings.identities):
        gpu_count = layout.gpu_count
        if gpu_count is None:
            gpu_count, note = _count_gpus(readings)
            notes.append(note)
    else:
        _refuse_rows_out_of_turn(readings, tables[0].is_verbatim)
    if gpu_count in (None, 1) and len(readings) and tables[0].has_only_whole_numbers:
        _drop_lone_prints(readings, tables[0].is_verbatim and gpu_count is None)
    log = readings.log(gpu_count)
    if not layout.gpu_count:
        notes += check_undated_parts(log, readings, readings.header_rows)
    log.gaps += filter(None, notes)
    unitless = {
        column.field.column: column.heading
        for column in columns
        if column.field and column.is_own and not column.has_unit
    }
    settle_units(log, unitless)
    headings = " ".join(column.heading for column in columns if column.holds(fields.HOST))
    if re.search("worker|pod|container", headings, re.IGNORECASE):
        return with_shared_cards_once(log)
    return log


def _refuse_what_is_no_log(readings: Readings, tables: Sequence[Table]) -> None:
    columns = tables[0].columns
    if not any(column.is_a_reading for column in columns):
        why = "its cells are not what its header names; give the right names as --columns"
        raise UnreadRows(why, tables[0].row_count)
    row_count = sum(table.row_count for table in tables)
    misfit_count = row_count - len(readings)
    if misfit_count > max(MISFIT_SHARE * row_count, FEWEST_MISFITS):
        line = min(readings.garbled_lines, default=tables[0].last_line)
        fix = "give the right names as --columns"
        if tables[0].is_verbatim:
            fix = f"other output is mixed with them; {_KEEP_APART}"
        rows = f"{misfit_count:,} of its {row_count:,} rows, from line {line:,},"
        raise UnreadRows(f"{rows} are not what its header names; {fix}", row_count)
    if not has_times(columns) and lists_experiments(columns):
        why = "a table of results, with no time in its rows; if it is a log, give --columns"
        raise UnreadRows(why, 0)


def _drop_the_remains(readings: Readings, is_verbatim: bool) -> Gap | None:
    """Drop what is left of a longer, older file that the log was written over.

    It follows a torn line, with no header. It is older than the first row or, where there are no
    dates, it has a GPU that nvidia-smi had not listed.
    """
    if not len(readings):
        return None
    times_s = with_clocks_not_put_back(readings.times_s)
    lines = readings.lines
    numbers = readings.identity_numbers
    if times_s[0] > FIRST_DATED_S:
        is_older = (times_s > FIRST_DATED_S) & (times_s < times_s[0] - CLOCK_SKEW_S)
    else:
        is_new = np.diff(np.maximum.accumulate(numbers), prepend=0) > 0
        is_older = is_new & (np.arange(len(numbers)) > ROWS_BESIDE_A_STRAY * numbers) & is_verbatim
    sign = int(is_older.argmax())
    after_a_tear = np.flatnonzero(np.diff(lines[: sign + 1]) > 1) + 1
    if not len(after_a_tear):
        return None
    first = after_a_tear[-1]
    has_a_header = any(first - MAX_GPUS_PER_HOST < row <= sign for row in readings.header_rows[1:])
    if has_a_header or sign - first >= MAX_GPUS_PER_HOST or times_s[first - 1] < times_s[0]:
        return None
    if not times_s[0] > FIRST_DATED_S:
        is_older[
            first : min([row for row in readings.header_rows if row > sign] or [len(lines)])
        ] = True
    readings.drop(is_older)
    what = f"{count(int(is_older.sum()), 'row')} of an older log"
    why = (
        f"They follow a torn line, as in a file that was written over, from line {lines[first]:,}."
    )
    return Gap(GapId.UNREADABLE_LINES, what, why)


def _drop_prints(readings: Readings, tables: Sequence[Table]) -> None:
    """Drop the prints that stand out. If others were only out of range, more may have passed."""
    is_a_print = prints_among(readings.series, readings.identity_numbers)
    misfit_count = sum(table.row_count for table in tables) - len(readings)
    if misfit_count >= FEWEST_PRINTS and not is_a_print.any():
        line = min(readings.garbled_lines, default=tables[0].last_line)
        why = f"lines such as {line:,} look like its rows and are none, so other output is mixed in"
        raise UnreadRows(f"{why}; {_KEEP_APART}", len(readings))
    readings.drop_as_garbled(is_a_print)


def _drop_lone_prints(readings: Readings, is_verbatim: bool) -> None:
    """Drop the prints that are too few to show a counter, once each row's GPU is known."""
    numbers = readings.identity_numbers
    is_a_print = unlike_their_card(readings.series, numbers)
    if is_verbatim:
        is_a_print |= between_polls(numbers, readings.lines, len(readings.identities))
    readings.drop_as_garbled(is_a_print)


def _count_gpus(readings: Readings) -> tuple[int, Gap | None]:
    """Return how many GPUs each host has, going by the first."""
    numbers = readings.identity_numbers
    rows = np.flatnonzero(host_of_row(list(readings.identities), numbers) == 0)
    header_rows = np.searchsorted(rows, readings.header_rows).tolist()
    return count_gpus(series_rows(readings.series, rows), numbers[rows], header_rows)


def _refuse_rows_out_of_turn(readings: Readings, is_verbatim: bool) -> None:
    """Notice prints of numbers among rows that have no times."""
    numbers = readings.identity_numbers
    gpu_count = len(readings.identities)
    if len(readings.header_lines) != 1 or not np.isnan(readings.times_s).all() or gpu_count < 2:
        return
    is_out_of_turn = (numbers[:-1] + 1) % gpu_count != numbers[1:]
    is_sorted_by_gpu = (np.diff(numbers) >= 0).all()
    most = max(OUT_OF_TURN_SHARE * len(numbers), gpu_count)
    row_counts = np.bincount(numbers)
    if not is_verbatim and np.ptp(row_counts) <= most:  # Each rank writes its own rows.
        return
    has_a_rare_gpu = is_verbatim and row_counts.min() * ROWS_BESIDE_A_STRAY < row_counts.max()
    if (np.count_nonzero(is_out_of_turn) > most or has_a_rare_gpu) and not is_sorted_by_gpu:
        line = readings.lines[is_out_of_turn.argmax() + 1]
        why = f"its GPUs' rows are out of turn from line {line:,}, so other output is mixed in"
        raise UnreadRows(f"{why}; {_KEEP_APART}", len(readings))
