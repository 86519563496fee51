"""Starts the probe's threads."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Not `signal`, a name that a job's file may have.
import _thread
from collections.abc import Callable


def start_hidden_thread(work: Callable[[], None]) -> None:
    """Start a thread that takes no signals, and that the job cannot list or join."""

    def run() -> None:
        if hasattr(_signal, "pthread_sigmask"):
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())
