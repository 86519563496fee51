"""How many of the job's threads are ready to run and have no core. Linux alone says."""

from __future__ import annotations

import contextlib
import os
import time

MOST_TIME_SHARE = 0.005  # A job can have thousands of threads, and each is a file to read.


class RunQueues:
    def __init__(self) -> None:
        self._waited_ns: dict[str, int] = {}
        self._read_s = self._due_s = 0.0

    def read(self, pids: list[int]) -> dict[str, float]:
        now_s, began_s = time.monotonic(), time.thread_time()
        if now_s < self._due_s:
            return {}
        before, before_s = self._waited_ns, self._read_s
        self._waited_ns = {thread: ns for pid in pids for thread, ns in _waited_ns(pid).items()}
        self._read_s, self._due_s = now_s, now_s + (time.thread_time() - began_s) / MOST_TIME_SHARE
        if not before:
            return {}
        grown_ns = sum(max(ns - before.get(thread, 0), 0) for thread, ns in self._waited_ns.items())
        return {"job_waiting_cores": round(grown_ns / 1e9 / (now_s - before_s), 2)}


def _waited_ns(pid: int) -> dict[str, int]:
    waited_ns = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/schedstat"
            with contextlib.suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
                waited_ns[thread] = int(file.read(64).split()[1])
    return waited_ns
