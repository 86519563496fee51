"""Reads all of a run's processes. Where there are many, only a digest of each is kept."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from whyidle.model.run import Failure, Process, Worker
from whyidle.readers.run.blocks import Contents, read_journal
from whyidle.readers.run.process import ProcessReader

T = TypeVar("T")

MANY_FILES = 16
MOST_PROCESSES = 8


def _prepare() -> None:
    gc.freeze()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def read_each(read: Callable[[Path], T], paths: list[Path]) -> list[T]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    # Inside a job, a fork would copy its memory and its device.
    if len(paths) <= MANY_FILES or cores < 2 or "torch" in sys.modules:
        return list(map(read, paths))
    try:
        forking = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(min(cores, MOST_PROCESSES), forking, _prepare)
    except (OSError, NotImplementedError):  # No semaphores, as without /dev/shm.
        return list(map(read, paths))
    try:
        return list(pool.map(read, paths, chunksize=4))
    finally:
        pool.shutdown(cancel_futures=True)


WORKER_NOTE_WITHIN_BYTES = 2048

Digest = Callable[[Process], object]


class _Read(NamedTuple):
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
    """`cwds` has each host's working directory."""

    def contents_of(path: Path, most_bytes: int = -1) -> Contents:
        return held[path] if held else read_journal(path, most_bytes)

    worker_paths, others = {}, []
    for path in paths:
        start = ProcessReader(contents_of(path, WORKER_NOTE_WITHIN_BYTES), cwds)
        if start.is_worker:
            worker_paths[start.host, start.pid] = path
        else:
            others.append(path)

    @functools.cache
    def worker(host: str, pid: int) -> Worker | None:
        if (host, pid) not in worker_paths:
            return None
        contents = contents_of(worker_paths[host, pid])
        if contents.damaged:
            on_damage(worker_paths[host, pid])
        return ProcessReader(contents, cwds).as_worker()

    is_large = len(others) > MANY_FILES
    # A large run's journals would not all fit in memory, so they are read again when needed.
    load: Callable[[Path], Contents] = read_journal if is_large else functools.cache(read_journal)
    load = contents_of if held else load

    def unpack(path: Path, process: Process, with_causes: bool) -> Process:
        return ProcessReader(load(path), cwds).unpack(process, worker, with_causes)

    read = functools.partial(_read, load=load, cwds=cwds, digest=digest if is_large else None)
    processes = {}
    failures: dict[tuple[str, int], tuple[int, dict[str, Any]]] = {}
    results = map(read, others) if held else read_each(read, others)
    for path, (process, its, is_worker, damaged) in zip(others, results, strict=True):
        if damaged and not is_worker:
            on_damage(path)
        if process and is_worker:
            worker_paths[process.host, process.pid] = path
        elif process:
            processes[path] = process
            for order, note in enumerate(its):
                failures.setdefault((process.host, note["pid"]), (order, note))
    for path, process in processes.items():
        if (process.host, process.pid) in failures:
            _add_failure(process, *failures[process.host, process.pid])
        if process.last_seen_unix_s is not None:
            process.unpack = functools.partial(unpack, path, process)
    if is_large and sum(process.has_marks for process in processes.values()) > MANY_FILES:
        return list(processes.values())
    return [process.unpacked() for process in processes.values()]


def _read(
    path: Path, load: Callable[[Path], Contents], cwds: dict[str, str], digest: Digest | None
) -> _Read:
    contents = load(path)
    reader = ProcessReader(contents, cwds)
    process = reader.as_process() if contents else None
    if process and digest and process.last_seen_unix_s is not None:
        process.unpack = functools.partial(reader.unpack, process, lambda *_: None)
        process.digest = digest(process)
        process.unpack = None
    return _Read(process, reader.failures(), reader.is_worker, contents.damaged)


def _add_failure(process: Process, order: int, note: dict[str, Any]) -> None:
    process.failure = Failure(note["returncode"], order)
    process.error = process.error or note["error"]
    process.error_where = process.error_where or note["where"]
