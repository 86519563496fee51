"""A pool of forked processes, for readers whose work is more than one core should do.

Each process has a connection of its own, so one that is killed loses only its own tasks. The
standard pools share a pipe, and wait for ever if a process is killed while it writes to that.
"""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from whyidle.probe.metadata.procfs import Cgroup

S = TypeVar("S")
T = TypeVar("T")

MAX_POOL_PROCESSES = 8
# With work that gives small results, the parent can take them in from this many.
MAX_MAPPING_PROCESSES = 32
# A process takes some milliseconds to start, which is about what one item usually takes.
ITEMS_PER_PROCESS = 8
MAX_ITEMS_PER_MESSAGE = 32
# glibc keeps up to twice the largest block that was freed. With less than a task takes, it gives
# the memory back after each task, and the next one faults it in again.
FIRST_BLOCK_BYTES = 8 << 20

_may_fork = ContextVar("may_fork", default=True)


@contextlib.contextmanager
def no_pool_among_threads() -> Iterator[None]:
    """For use in another's program: a fork would inherit the locks that its threads hold."""
    token = _may_fork.set(threading.active_count() == 1)
    try:
        yield
    finally:
        _may_fork.reset(token)


def pool_size(most: int = MAX_POOL_PROCESSES) -> int:
    """Return how many processes may read at once. With 1, there is no pool."""
    if most < 2 or not _may_fork.get() or not hasattr(os, "sched_getaffinity"):
        return 1
    if "torch" in sys.modules:  # Inside a job, a fork would copy its memory and its device.
        return 1
    if multiprocessing.parent_process():  # The cores are already shared out.
        return 1
    return min(len(os.sched_getaffinity(0)), math.ceil(Cgroup().quota_cores or most), most)


def in_parallel(
    function: Callable[[S], T],
    items: Sequence[S],
    items_per_process: int | None = None,
    most: int = MAX_MAPPING_PROCESSES,
) -> list[T]:
    """Return `function(item)` for each item. Only the results need to be picklable."""
    return in_batches(lambda batch: list(map(function, batch)), items, items_per_process, most)


def in_batches(
    function: Callable[[Sequence[S]], list[T]],
    items: Sequence[S],
    items_per_process: int | None = None,
    most: int = MAX_MAPPING_PROCESSES,
) -> list[T]:
    """As `in_parallel`, for a function that takes any number of items and has a result for each."""
    process_count = pool_size(min(most, len(items) // (items_per_process or ITEMS_PER_PROCESS)))
    if process_count == 1:
        return function(items)
    at_once = min(len(items) // (4 * process_count) + 1, MAX_ITEMS_PER_MESSAGE)
    starts = range(0, len(items), at_once)

    def results_from(start: int) -> list[T]:
        return function(items[start : start + at_once])

    parts = list(try_in_a_pool(results_from, starts, process_count))
    pairs = zip(starts, parts, strict=True)
    return [result for start, part in pairs for result in part or results_from(start)]


def try_in_a_pool(
    function: Callable[[S], T],
    tasks: Iterable[S],
    process_count: int,
    tasks_per_process: int = 1,
    most_ahead: float = math.inf,
) -> Generator[T | None, None, None]:
    """Yield `function(task)` for each task in order, or None if it raised or its process died.

    The caller then does that task itself, where an error can be explained. A task must be small
    when pickled. No more than `most_ahead` are taken from `tasks` and not yet yielded.
    """
    pool = _Pool(function, process_count)
    taken_count = 0
    yielded_count = 0
    try:
        for task in tasks:
            pool.submit(taken_count, task, tasks_per_process)
            taken_count += 1
            while yielded_count in pool.results or taken_count - yielded_count >= most_ahead:
                yield pool.take_result(yielded_count)
                yielded_count += 1
        yield from map(pool.take_result, range(yielded_count, taken_count))
    finally:
        pool.close()


@dataclass
class _Worker:
    """One of a pool's processes, and the numbers of the tasks that it has not answered."""

    process: BaseProcess
    connection: Connection
    numbers: deque[int] = field(default_factory=deque)


class _Pool:
    """Forks a process whenever all are busy, up to its size. They inherit the function."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self.results: dict[int, Any] = {}  # By the task's number.
        self._function = function
        self._unstarted_count = size
        self._workers: dict[Any, _Worker] = {}  # By connection.

    def submit(self, number: int, task: object, tasks_per_process: int) -> None:
        workers = self._workers.values()
        self._receive(timeout_s=0)
        if self._unstarted_count and all(each.numbers for each in workers):
            self._unstarted_count -= 1
            with contextlib.suppress(OSError):  # A limit on processes, open files or memory.
                self._start_a_worker()
        while workers and all(len(each.numbers) >= tasks_per_process for each in workers):
            self._receive()
        if not workers:
            self.results[number] = None
            return
        worker = min(workers, key=lambda each: len(each.numbers))
        worker.numbers.append(number)
        with contextlib.suppress(OSError):  # It has died, as receiving will show.
            worker.connection.send(task)

    def take_result(self, number: int) -> Any:
        while number not in self.results:
            self._receive()
        return self.results.pop(number)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.process.kill()
        for worker in list(self._workers.values()):
            self._remove(worker)

    def _start_a_worker(self) -> None:
        forking = multiprocessing.get_context("fork")
        ours, theirs = forking.Pipe()
        process = forking.Process(target=_serve, args=(self._function, theirs), daemon=True)
        # It stays blocked in the worker. The parent answers Ctrl+C, and ends the pool.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
            self._workers[ours] = _Worker(process, ours)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _receive(self, timeout_s: float | None = None) -> None:
        for connection in wait(self._workers, timeout_s):
            worker = self._workers[connection]
            try:
                result = worker.connection.recv()
            except (EOFError, OSError):
                self._remove(worker)
            else:
                self.results[worker.numbers.popleft()] = result

    def _remove(self, worker: _Worker) -> None:
        self.results |= dict.fromkeys(worker.numbers)
        del self._workers[worker.connection]
        worker.connection.close()
        worker.process.join()


def _serve(function: Callable[[Any], Any], connection: Connection) -> None:
    """Answer tasks. Any error ends the process in silence, since the parent will meet it too."""
    try:
        gc.freeze()
        bytes(FIRST_BLOCK_BYTES)
        threading.Thread(target=_end_with_the_parent, daemon=True).start()
        while True:
            connection.send(function(connection.recv()))
    finally:
        os._exit(1)


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
