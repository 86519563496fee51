"""Reports on the last steps of a run that is still going, from inside one of its processes."""

from __future__ import annotations

import math
import os
import socket
from pathlib import Path

from whyidle import journal
from whyidle.analysis.steps.step_stats import measure_steps, step_table_of
from whyidle.model.run import Process
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.run.process import ProcessReader
from whyidle.readers.run.tail import Tail
from whyidle.watch.trimming import plan_trims_to_step


class LastSteps:
    """Reads what a run's journals gain, and forgets the steps before those that it reports on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tails: dict[Path, Tail] = {}
        self._reported_count = 0  # This process's steps, at the last report.

    def report(self, step_count: int | None = None) -> Report:
        """Return the report on that many steps, or else on those since the last report."""
        processes = self._catch_up()
        if step_count is None:
            step_count = self._count_new_steps(processes)
        spans_s = [
            _keep_last_steps(self._tails[path], process, step_count)
            for path, process in processes.items()
        ]
        span_s = max(filter(None, spans_s), default=None)
        for path, tail in self._tails.items():
            if span_s and path.match(journal.LAUNCHERS):
                tail.forget_readings(span_s)
        run = read_run(self._folder, digest=measure_steps, held=self._tails)
        return diagnose_run(run, is_partial=span_s is not None).report

    def _catch_up(self) -> dict[Path, Process]:
        """Read what is new, and return the processes that may take steps."""
        processes = {}
        for path in journals_in(self._folder):
            tail = self._tails.setdefault(path, Tail(math.inf))
            for _ in tail.catch_up(path):
                pass
            if not path.match(journal.LAUNCHERS) and not tail.last("is_worker"):
                reader = ProcessReader(tail, {})
                processes[path] = reader.unpack(reader.as_process(), lambda *_: None, False)
        return processes

    def _count_new_steps(self, processes: dict[Path, Process]) -> int:
        this = (socket.gethostname(), os.getpid())
        own = (step_table_of(each) for each in processes.values() if (each.host, each.pid) == this)
        count = max(
            (len(each.steps) + each.timeline.trimmed.steps for each in own if each), default=0
        )
        # And the one that had not ended then. A checkpoint often comes in it, just after a log.
        new_count = count - self._reported_count + 1
        self._reported_count = count
        return new_count


def _keep_last_steps(tail: Tail, process: Process, step_count: int) -> float | None:
    """Forget a process's earlier steps. Return how long the rest took, or None if none went."""
    table = step_table_of(process)
    if table is None:
        return None
    # One more is kept, since the first step of a timeline is never timed.
    first_step = len(table.steps) - step_count - 1
    if first_step <= 0:
        return None
    for timeline, mark_count, trimmed in plan_trims_to_step(table, process, first_step):
        tail.forget(timeline.thread, mark_count, trimmed)
    host_us = table.timeline.host_us
    return float(host_us[-1] - host_us[table.steps.edges[first_step]]) / 1e6
