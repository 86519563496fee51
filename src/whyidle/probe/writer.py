"""Gets what was recorded to disk, off the training thread."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from whyidle import journal, probe
from whyidle.escaping import printable
from whyidle.probe import membership

FLUSH_PERIOD_S = 0.4

_sleep = time.sleep  # The job may mock it.


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"whyidle: {printable(message)}\n".encode())


def start_unseen_thread(work: Callable[[], None]) -> None:
    """Not threading.Thread: jobs that list or join their threads must not meet this one."""

    def run() -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    _thread.start_new_thread(run, ())


class Output:
    """Owns a process's journal. One thread collects and another writes, since a disk may stall."""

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
        self._queue: SimpleQueue[tuple[bytes, _thread.LockType | None]] = SimpleQueue()
        self._queued_bytes = self._written_bytes = 0  # Each has one thread that adds to it.
        self._has_warned = self._has_no_file = self._is_stalled = self._has_threads = False
        self._lock = _thread.allocate_lock()
        self._started = _thread.allocate_lock()

    def keep_flushing(self) -> None:
        if self._started.acquire(blocking=False):
            start_unseen_thread(self._keep_writing)
            self._has_threads = True
            start_unseen_thread(self._keep_collecting)

    def _keep_collecting(self) -> None:
        while True:
            self._hand_over(may_hold_back=True)
            _sleep(FLUSH_PERIOD_S)

    def _keep_writing(self) -> None:
        while True:
            data, written = self._queue.get()
            self._write(data)
            self._written_bytes += len(data)
            self._is_stalled = False
            if written:
                written.release()
            elif not self._has_no_file:
                self._after_each_period()

    def flush(self) -> None:
        """Waits until all is written, or the disk has stalled."""
        if not self._has_threads:
            self._write(self._collect(False))
            return
        written = _thread.allocate_lock()
        written.acquire()
        self._hand_over(may_hold_back=False, written=written)
        if not self._is_stalled and not written.acquire(timeout=journal.STALLED_DISK_S):
            self._is_stalled = True
            self._warn("it does not answer")

    def _hand_over(self, may_hold_back: bool, written: _thread.LockType | None = None) -> None:
        # With a time limit, since a signal handler of the job's may come here from here.
        if self._lock.acquire(timeout=journal.STALLED_DISK_S):
            try:
                data = self._collect(may_hold_back)
                if self._queued_bytes - self._written_bytes < journal.MOST_HELD_BYTES:
                    self._queued_bytes += len(data)
                    self._queue.put((data, written))
            finally:
                self._lock.release()

    def _write(self, data: bytes) -> None:
        if self._has_no_file or not (data or (self._writer and self._writer.unwritten)):
            return
        if membership.run_has_ended():
            self._has_no_file = True
            return
        try:
            self._writer = self._writer or self._open()
            self._writer.append(data)
        except OSError as error:
            self._has_no_file = self._writer is None
            self._warn(error.strerror)

    def _warn(self, why: str | None) -> None:
        if not self._has_warned:
            self._has_warned = True
            how = " unrecorded" * self._has_no_file
            warn(f"cannot write to {probe.run_folder} ({why}); the job goes on{how}")

    def _open(self) -> journal.Writer:
        # Containers repeat both host names and process ids.
        name = f"{os.getpid()}-{os.urandom(4).hex()}{journal.SUFFIX}"
        path = os.path.join(probe.run_folder or "", journal.FOLDER, name)
        return journal.Writer(path, **self._header())
