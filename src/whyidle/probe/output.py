"""Gets what was recorded to disk, off the training thread."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from whyidle import journal, probe

FLUSH_PERIOD_S = 0.4
STALLED_DISK_S = 5.0

_sleep = time.sleep  # The job may mock it.


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"whyidle: {message}\n".encode(errors="replace"))


def start_unseen_thread(work: Callable[[], None]) -> None:
    """Not threading.Thread: jobs that list or join their threads must not meet this one."""

    def run() -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())


class Output:
    """Owns a process's journal, and a thread that appends whatever `collect` returns."""

    def __init__(
        self,
        header: Callable[[], dict[str, Any]],
        collect: Callable[[bool], bytes],
        after_each_period: Callable[[], None],
    ) -> None:
        self._after_each_period = after_each_period
        self._header = header
        self._collect = collect
        self._writer: journal.Writer | None = None
        self._failed = False
        self._lock = _thread.allocate_lock()
        self._started = _thread.allocate_lock()

    def keep_flushing(self) -> None:
        if self._started.acquire(blocking=False):
            start_unseen_thread(self._loop)

    def _loop(self) -> None:
        while True:
            self.flush(may_hold_back=True)
            self._after_each_period()
            _sleep(FLUSH_PERIOD_S)

    def flush(self, may_hold_back: bool = False) -> None:
        if not self._lock.acquire(timeout=STALLED_DISK_S):
            return
        try:
            data = self._collect(may_hold_back)  # Even with nowhere to write: memory stays flat.
            if data and not self._failed:
                self._writer = self._writer or self._open()
                self._writer.append(data)
        except OSError as error:
            self._failed = True
            folder = probe.run_folder
            warn(f"cannot write to {folder} ({error.strerror}); the job goes on unrecorded")
        finally:
            self._lock.release()

    def _open(self) -> journal.Writer:
        # Containers repeat both host names and process ids.
        name = f"{os.getpid()}-{os.urandom(4).hex()}{journal.SUFFIX}"
        path = os.path.join(probe.run_folder or "", journal.FOLDER, name)
        return journal.Writer(path, **self._header())
