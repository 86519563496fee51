"""Reads many files on several cores."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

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
