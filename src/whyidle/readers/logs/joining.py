"""Joins what the readers found in one file, of several tools and hosts, into one log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import FIRST_DATED_S, Log
from whyidle.model.readings import Gpu
from whyidle.readers.logs.lines import LogReader
from whyidle.readers.logs.rows import UnreadRows
from whyidle.readers.logs.tasks import names_a_task, with_shared_cards_once
from whyidle.units import count

# Up to so many readings of a GPU are a look at it before or after the job, and no log.
SNAPSHOTS = 2
# Two tools that log one GPU side by side agree on its means to within this. Utilization alone
# may agree by chance.
_SAME_MEANS = {"util_pct": 5, "power_w": 10, "temperature_c": 2, "memory_used_bytes": 256 << 20}

# A policy. The nodes of one job do not read just the same through so many changes of a reading.
CHANGES_OF_A_COPY = 8


def join_logs(readers: Sequence[tuple[str, LogReader]]) -> Log | None:
    """Return one log, with each source's GPUs apart. Refuse it if its main part is unreadable."""
    logs: dict[str, list[Log]] = {}
    refusals = []
    for source, reader in readers:
        try:
            log = reader.log()
        except UnreadableError as error:
            refusals.append(error)
            continue
        if log:
            logs.setdefault(source, []).append(log)
    refusals.sort(key=_unread_count, reverse=True)
    if not logs:
        if refusals:
            raise refusals[0]
        return None
    joined = _of_all_sources({source: fullest(found) for source, found in logs.items()})
    for refusal in refusals:
        unread_count = _unread_count(refusal)
        if not isinstance(refusal, UnreadRows) or unread_count <= SNAPSHOTS:
            break
        if refusal.are_sure and unread_count > _row_count(joined):
            raise refusal
        if refusal.are_sure or _reading_counts(joined)[1] <= SNAPSHOTS:
            what = count(unread_count, "other row")
            joined.gaps.append(Gap(GapId.UNREADABLE_LINES, what, f"Of those, {refusal}."))
            break
    return joined


def _unread_count(refusal: UnreadableError) -> int:
    if isinstance(refusal, UnreadRows):
        return refusal.row_count
    return 0


def _row_count(log: Log) -> int:
    return sum(len(gpu.series.unix_s) for gpu in log.gpus)


def _reading_counts(log: Log) -> tuple[int, int]:
    """Return the most readings of one GPU: those with its utilization, and all."""
    with_util = [
        np.count_nonzero(
            ~np.isnan(np.fmax(*map(gpu.series.column, ("util_pct", "engine_active_pct"))))
        )
        for gpu in log.gpus
    ]
    every = [len(gpu.series.unix_s) for gpu in log.gpus]
    return int(max(with_util, default=0)), max(every, default=0)


def _fullness(log: Log) -> tuple[object, ...]:
    is_dated = any((gpu.series.unix_s > FIRST_DATED_S).any() for gpu in log.gpus)
    return _reading_counts(log), bool(log.host), is_dated


def fullest(logs: list[Log]) -> Log:
    """Return one machine's logs as one. They show the same GPUs, so only the fullest's count."""
    best, *others = sorted(logs, key=_fullness)[::-1]
    best = replace(best, gaps=list(best.gaps))
    for log in others:
        if (log.host and not best.host) or (log.topology and not best.topology):
            best.format += f", with {log.format}"
            best.host = best.host or log.host
            best.topology = best.topology or log.topology
            best.gaps += log.gaps
        _, reading_count = _reading_counts(log)
        if reading_count > SNAPSHOTS:
            what = f"{count(reading_count, 'reading')} in {log.format} of the same GPUs"
            why = "Of one machine's logs, the one with the most readings of utilization is judged."
            best.gaps.append(Gap(GapId.UNREADABLE_LINES, what, why))
    return best


def without_copies(logs: list[Log]) -> list[Log]:
    """Return the files' logs, less each that is a copy of another, or of its beginning."""
    originals: dict[tuple[object, ...], list[Log]] = {}  # By their first readings.
    copies: set[int] = set()  # Their ids.
    for log in sorted(logs, key=_row_count, reverse=True):
        starts = (_rows_of(gpu, SNAPSHOTS) for gpu in log.gpus)
        alike = originals.setdefault((log.format, *starts), [])
        original = None
        if alike and _is_distinctive(log):
            original = next((each for each in alike if _is_a_copy(log, each)), None)
        if original is None:
            alike.append(log)
            continue
        copies.add(id(log))
        why = "It has the same readings, so its GPUs are counted once."
        what = f"{log.name}, which is a copy of {original.name}"
        original.gaps.append(Gap(GapId.UNREAD_FILES, what, why))
    return [log for log in logs if id(log) not in copies]


def _rows_of(gpu: Gpu, row_count: int) -> tuple[object, ...]:
    """Return the GPU's first readings, in a form that can be compared."""
    series = gpu.series
    columns = (series.unix_s, *map(series.column, sorted(series.columns)))
    return gpu.host, gpu.index, gpu.uuid, *(cells[:row_count].tobytes() for cells in columns)


def _is_a_copy(log: Log, original: Log) -> bool:
    for gpu, other in zip(log.gpus, original.gpus, strict=True):
        row_count = len(gpu.series.unix_s) - 1  # It may have been copied within its last row.
        if _rows_of(gpu, row_count) != _rows_of(other, row_count):
            return False
    return True


def _is_distinctive(log: Log) -> bool:
    """Two nodes' readings may be the same too, but not those of a sensor that keeps changing."""
    return any(gpu.uuid or _change_count(gpu) >= CHANGES_OF_A_COPY for gpu in log.gpus)


def _change_count(gpu: Gpu) -> int:
    steps = (np.diff(gpu.series.column(name)) for name in _SAME_MEANS)
    return max(int(np.count_nonzero(np.abs(each) > 0)) for each in steps)


def one_log_a_machine(logs: list[Log]) -> list[Log]:
    """Return the files' logs, with those that two tools took of the same GPUs as one."""
    if len({log.format for log in logs if log.gpus}) < 2:
        return logs
    machines: list[list[_Measured]] = []
    lacking: dict[str, list[list[_Measured]]] = {log.format: [] for log in logs}  # By format.
    for log in logs:
        own = _Measured(log, list(map(_means_of, log.gpus)))
        others = lacking[log.format]
        at = next((at for at, machine in enumerate(others) if _is_of(machine, own)), None)
        if at is not None:
            others.pop(at).append(own)
            continue
        machines.append([own])
        for format in lacking.keys() - {log.format}:
            lacking[format].append(machines[-1])
    return [fullest([each.log for each in machine]) for machine in machines]


class _Means(NamedTuple):
    """What tells whether two tools read one GPU."""

    gpu: Gpu
    first_s: float
    last_s: float
    by_column: dict[str, float]


class _Measured(NamedTuple):
    """A log, with the means of each of its GPUs."""

    log: Log
    means: list[_Means]


def _means_of(gpu: Gpu) -> _Means:
    means = {name: float(gpu.series.column(name).mean()) for name in _SAME_MEANS}
    known = {name: mean for name, mean in means.items() if not np.isnan(mean)}
    return _Means(gpu, float(gpu.series.unix_s.min()), float(gpu.series.unix_s.max()), known)


def _is_of(machine: list[_Measured], own: _Measured) -> bool:
    for other in machine:
        if len(own.means) != len(other.means) or not all(map(_read_alike, own.means, other.means)):
            return False
    return bool(own.means)


def _read_alike(one: _Means, other: _Means) -> bool:
    if one.gpu.uuid and other.gpu.uuid:
        return one.gpu.uuid == other.gpu.uuid
    if (one.gpu.index, one.gpu.host) != (other.gpu.index, other.gpu.host):
        return False
    are_dated = one.first_s > FIRST_DATED_S and other.first_s > FIRST_DATED_S
    if are_dated and (one.first_s > other.last_s or other.first_s > one.last_s):
        return False
    shared = one.by_column.keys() & other.by_column.keys()
    return len(shared) > 1 and all(
        abs(one.by_column[name] - other.by_column[name]) <= _SAME_MEANS[name] for name in shared
    )


def _of_all_sources(logs: dict[str, Log]) -> Log:
    most = max(_reading_counts(log)[1] for log in logs.values())
    unlabelled = logs.get("")
    if unlabelled and _reading_counts(unlabelled)[1] <= SNAPSHOTS < most:
        logs[""] = replace(unlabelled, gpus=[])  # The batch script's look at one of the same nodes.
    with_gpus = {source: log for source, log in logs.items() if log.gpus}
    with_host = [log for log in logs.values() if log.host]
    first = next(iter(with_gpus.values() or logs.values()))
    joined = replace(
        first,
        host=first.host or next((log.host for log in with_host), None),
        topology=next((log.topology for log in logs.values() if log.topology), None),
        gaps=list(dict.fromkeys(gap for log in logs.values() for gap in log.gaps)),
    )
    if len(with_host) > 1:
        what = count(len(with_host) - 1, "vmstat log")
        joined.gaps.append(Gap(GapId.MORE_HOST_LOGS, what, "Only the first is read."))
    if len(with_gpus) > 1:
        joined.gpus = _each_card_once(with_gpus)
        if any(map(names_a_task, with_gpus)):
            return with_shared_cards_once(joined)
    return joined


def _each_card_once(logs: dict[str, Log]) -> list[Gpu]:
    """Return the GPUs under their sources' names. The tasks of one node may all log its cards."""
    gpus = []
    source_by_uuid: dict[str, str] = {}
    for source, log in logs.items():
        for gpu in log.gpus:
            if not gpu.uuid or source_by_uuid.setdefault(gpu.uuid, source) == source:
                gpus.append(replace(gpu, host=gpu.host or source or None))
    return gpus
