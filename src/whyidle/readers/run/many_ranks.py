"""Reads the journals of all of a run's processes.

Where there are many, or several long ones, each is read apart, and only a digest of it is kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from whyidle.model.interleaving import InParts, interleave
from whyidle.model.process import Failure, Process
from whyidle.model.run import Map
from whyidle.readers.pool import in_batches, in_parallel
from whyidle.readers.run.blocks import Contents, read_journal
from whyidle.readers.run.process import ProcessReader

Digest = Callable[[Process], InParts[object]]

MANY_FILES = 16
# A journal is long if it has this many bytes or, since even steps pack tightly, this many marks.
LONG_JOURNAL_BYTES = 2 << 20
LONG_JOURNAL_MARKS = 500_000
MAX_LONG_JOURNALS_AT_ONCE = 4  # A policy: each takes much memory while it is measured.
# Measuring takes about 150 bytes for each step, so the ranks of a week's run are read in turn,
MAX_STEPS_AT_ONCE = 600_000
# unless that leaves more than this many to each process.
MAX_LONG_JOURNALS_IN_TURN = 16
# A DataLoader worker's journal usually says that it is one within this many bytes.
WORKER_NOTE_WITHIN_BYTES = 2048
STARTS_PER_PROCESS = 1024
# Short journals are interleaved until they have this many marks, which take about 10 MB to measure.
INTERLEAVED_MARKS = 200_000
MAX_INTERLEAVED_JOURNALS = 16


class _JournalResult(NamedTuple):
    """What the first pass learns from one journal. It is small enough to send from the pool."""

    process: Process | None
    failures: list[dict[str, Any]]  # Of its children.
    is_worker: bool
    damaged: bool


def read_processes(
    paths: list[Path],
    cwds: dict[str, str],
    digest: Digest | None,
    on_damage: Callable[[Path], None],
    held: Mapping[Path, Contents] | None,
) -> list[Process]:
    """Return the job's processes. In a large run, their tables are decoded only on request.

    `cwds` has each host's working directory.
    """

    def contents_of(path: Path, max_bytes: int = -1) -> Contents:
        if held:
            return held[path]
        return read_journal(path, max_bytes)

    def worker_id(path: Path) -> tuple[str, int] | None:
        start = ProcessReader(contents_of(path, WORKER_NOTE_WITHIN_BYTES), cwds)
        if start.is_worker:
            return start.host, start.pid
        return None

    ids = dict(zip(paths, in_parallel(worker_id, paths, STARTS_PER_PROCESS), strict=True))
    worker_paths = {its_id: path for path, its_id in ids.items() if its_id}
    others = [path for path in paths if ids[path] is None]

    @functools.cache
    def worker(host: str, pid: int) -> ProcessReader | None:
        if (host, pid) not in worker_paths:
            return None
        contents = contents_of(worker_paths[host, pid])
        if contents.damaged:
            on_damage(worker_paths[host, pid])
        return ProcessReader(contents, cwds)

    are_long = not held and _are_long(others)
    is_large = are_long or len(others) > MANY_FILES
    load: Callable[[Path], Contents]
    if held:
        load = contents_of
    elif is_large:
        load = read_journal  # They would not all fit in memory, so each is read again when needed.
    else:
        load = functools.cache(read_journal)

    def unpack(path: Path, process: Process, with_causes: bool) -> Process:
        return ProcessReader(load(path), cwds).unpack(process, worker, with_causes)

    def notes(path: Path, process: Process, name: str) -> list[dict[str, Any]]:
        return unpack(path, process, with_causes=True).notes(name)

    def read(batch: Sequence[Path]) -> list[_JournalResult]:
        one = functools.partial(_read_process, cwds=cwds, digest=digest if is_large else None)
        groups = _in_groups(map(load, batch))
        return [result for group in groups for result in interleave(map(one, group))]

    processes = {}
    failures: dict[tuple[str, int], tuple[int, dict[str, Any]]] = {}
    if held or not is_large:
        results = read(others)
    elif are_long:
        results = in_batches(read, others, 1, _long_journals_at_once(others))
    else:
        results = in_batches(read, others)
    for path, (process, failure_notes, is_worker, damaged) in zip(others, results, strict=True):
        if damaged and not is_worker:
            on_damage(path)
        if process and is_worker:
            worker_paths[process.host, process.pid] = path
        elif process:
            processes[path] = process
            for order, note in enumerate(failure_notes):
                failures.setdefault((process.host, note["pid"]), (order, note))
    for path, process in processes.items():
        if (process.host, process.pid) in failures:
            _add_failure(process, *failures[process.host, process.pid])
        if process.last_seen_unix_s is not None:
            process.unpack = functools.partial(unpack, path, process)
        else:
            process.notes = functools.partial(notes, path, process)
    if are_long or sum(process.has_marks for process in processes.values()) > MANY_FILES:
        return list(processes.values())
    return [process.unpacked() for process in processes.values()]


def map_for(processes: list[Process]) -> Map:
    """Return how to spread later work on these. Few that are left packed are long ones."""
    if 1 < sum(process.unpack is not None for process in processes) <= MANY_FILES:
        return functools.partial(in_parallel, items_per_process=1, most=MAX_LONG_JOURNALS_AT_ONCE)
    return in_parallel


def _are_long(paths: list[Path]) -> bool:
    """Return whether several journals are too long to be held together."""
    if len(paths) < 2:
        return False
    size_bytes, second_largest = sorted((path.stat().st_size, str(path)) for path in paths)[-2]
    if size_bytes > LONG_JOURNAL_BYTES:
        return True
    return read_journal(Path(second_largest)).mark_count() > LONG_JOURNAL_MARKS


def _long_journals_at_once(paths: list[Path]) -> int:
    largest = max(paths, key=lambda path: path.stat().st_size)
    fitting = MAX_STEPS_AT_ONCE // max(read_journal(largest).long_step_count(), 1)
    return min(max(fitting, len(paths) // MAX_LONG_JOURNALS_IN_TURN, 1), MAX_LONG_JOURNALS_AT_ONCE)


def _in_groups(journals: Iterable[Contents]) -> Iterator[list[Contents]]:
    """Yield as many journals at a time as are measured together."""
    group = []
    mark_count = 0
    for contents in journals:
        group.append(contents)
        mark_count += contents.mark_count()
        if mark_count >= INTERLEAVED_MARKS or len(group) == MAX_INTERLEAVED_JOURNALS:
            yield group
            group = []
            mark_count = 0
    yield group


def _read_process(
    contents: Contents, cwds: dict[str, str], digest: Digest | None
) -> InParts[_JournalResult]:
    reader = ProcessReader(contents, cwds)
    process = reader.as_process() if contents else None
    if process and digest and process.last_seen_unix_s is not None:
        process.unpack = functools.partial(reader.unpack, process, lambda *_: None)
        yield
        process.digest = yield from digest(process)
        process.unpack = None
    return _JournalResult(process, reader.failures(), reader.is_worker, contents.damaged)


def _add_failure(process: Process, order: int, note: dict[str, Any]) -> None:
    process.failure = Failure(note["returncode"], order)
    process.error = process.error or note["error"]
    process.error_where = process.error_where or note["where"]
