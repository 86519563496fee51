"""Starts the probe's threads, and keeps them from making the job's fork() warn."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Not `signal`, a name that a job's file may have.
import _thread
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

# From Python 3.12 on, fork() warns if the process has another thread. With -W error, 3.15 raises.
_FORK_WARNING = re.compile(r"This process \(pid=\d+\) is multi-threaded")
_IGNORE_IT = ("ignore", _FORK_WARNING, DeprecationWarning, None, 0)

# Of each thread that has been started. It is None until that thread runs.
_native_ids: dict[object, int | None] = {}


def start_hidden_thread(work: Callable[[], None]) -> None:
    """Start a thread that takes no signals, and that the job cannot list or join."""

    def run() -> None:
        _native_ids[run] = _thread.get_native_id()
        if hasattr(_signal, "pthread_sigmask"):
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())
    _native_ids.setdefault(run, None)


def _ignore_the_fork_warning(ignores: bool) -> None:
    # Not filterwarnings(), after which each warning that is shown only once would be shown again.
    filters: Any = warnings.filters
    if _IGNORE_IT in filters:
        filters.remove(_IGNORE_IT)
    if ignores and _native_ids:
        filters.insert(0, _IGNORE_IT)


def _before_a_fork() -> None:
    """Go by Python's threads. Native pools, such as OpenBLAS's, may end within the fork."""
    threading = sys.modules.get("threading")
    _ignore_the_fork_warning(len(getattr(threading, "_active", ())) <= 1)


def _after_a_fork() -> None:
    """Count all of the job's threads, as Python does. From 3.13 on, it has yet to warn."""
    ours = list(_native_ids.values())
    try:
        others = set(map(int, os.listdir("/proc/self/task"))).difference(ours)
    except OSError:
        return
    _ignore_the_fork_warning(len(others) - ours.count(None) <= 1)


def _in_a_forked_child() -> None:
    _native_ids.clear()
    _ignore_the_fork_warning(False)


def watch_forks() -> None:
    os.register_at_fork(
        before=_before_a_fork, after_in_parent=_after_a_fork, after_in_child=_in_a_forked_child
    )


if sys.version_info >= (3, 12) and hasattr(os, "register_at_fork"):
    watch_forks()
