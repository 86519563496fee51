"""Reports on the last steps of a run that is still going, from inside one of its processes."""

from __future__ import annotations

import math
import os
import socket
from pathlib import Path

from whyidle import journal
from whyidle.analysis.ranks.digest import digest_steps
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.model.process import Process
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.run.process import ProcessReader, process_in
from whyidle.readers.run.tail import MARKS_AT_ONCE, Tail
from whyidle.watch.ask_for_samples import ask_for_samples
from whyidle.watch.trimming import plan_trims_to_step

MAX_NEW_STEPS = 10_000  # A policy: a report on the steps since the last one covers at most these.
MAX_SKEW_S = 60  # Between the hosts' clocks.


class LastSteps:
    """Reads what a run's journals gain, and forgets the steps before those that it reports on.

    Those are the last `step_count`, or else the ones since the last report.
    """

    def __init__(self, folder: Path, step_count: int | None = None) -> None:
        self._folder = folder
        self._step_count = step_count
        self._tails: dict[Path, Tail] = {}
        self._dropped: set[Path] = set()  # Journals of loader workers that exited before them.
        self._reported_count = 0  # This process's steps, at the last report.

    def report(self) -> Report:
        ranks = self._catch_up()
        step_count = self._step_count
        if step_count is None:
            step_count = self._count_new_steps(ranks)
        spans_s = [_keep_last_steps(self._tails[path], step_count) for path in ranks]
        span_s = max(filter(None, spans_s), default=None)
        if span_s:
            ask_for_samples(self._folder, span_s)
            self._forget_the_older(span_s, max(map(self._last_seen_unix_s, ranks)))
        run = read_run(self._folder, digest=digest_steps, held=self._tails)
        report = diagnose_run(run, is_partial=span_s is not None).report
        run.release()
        return report

    def _catch_up(self) -> list[Path]:
        """Read what is new, and return the journals of the processes that may take steps."""
        ranks = []
        for path in journals_in(self._folder):
            if path in self._dropped:
                continue
            tail = self._tails.setdefault(path, Tail(math.inf))
            tail.read_all(path)
            if not path.match(journal.LAUNCHERS) and not tail.last("is_worker"):
                ranks.append(path)
        return ranks

    def _count_new_steps(self, ranks: list[Path]) -> int:
        count = 0
        for path in ranks:
            tail = self._tails[path]
            header = tail.last("header")
            if (header.get("host"), header.get("pid")) == (socket.gethostname(), os.getpid()):
                _, table = _all_but_old_steps(tail, MAX_NEW_STEPS)
                if table:
                    count = len(table.steps) + table.timeline.trimmed.steps
        # And the one that had not ended then. A checkpoint often comes in it, just after a log.
        new_count = count - self._reported_count + 1
        self._reported_count = count
        return min(new_count, MAX_NEW_STEPS)

    def _last_seen_unix_s(self, path: Path) -> float:
        return ProcessReader(self._tails[path], {}).as_process().last_seen_unix_s or 0

    def _forget_the_older(self, span_s: float, now_unix_s: float) -> None:
        for path, tail in list(self._tails.items()):
            ended_unix_s = tail.last("exit").get("unix_s", math.inf)
            if path.match(journal.LAUNCHERS):
                tail.forget_readings(span_s)
            elif tail.last("is_worker") and ended_unix_s < now_unix_s - span_s - MAX_SKEW_S:
                self._dropped.add(path)
                del self._tails[path]


def _keep_last_steps(tail: Tail, step_count: int) -> float | None:
    """Forget a process's earlier steps. Return how long the rest took, or None if none went."""
    process, table = _all_but_old_steps(tail, step_count)
    if table is None:
        return None
    first_step = _forget_all_but(step_count, tail, process, table)
    if not first_step and not table.timeline.trimmed.steps:
        return None
    host_us = table.timeline.host_us
    return float(host_us[-1] - host_us[table.steps.edges[first_step]]) / 1e6


def _all_but_old_steps(tail: Tail, step_count: int) -> tuple[Process, StepTable | None]:
    """Forget old steps a piece at a time, until the rest fit in one or are among the last."""
    mark_count = MARKS_AT_ONCE
    is_past_warmup = False
    while True:
        contents = tail.oldest(mark_count)
        if is_past_warmup and tail.oldest(3 * mark_count) is not tail:
            contents.forget_device_times()  # These steps are only counted.
        process = process_in(contents)
        table = step_table_of(process)
        if contents is tail:
            return process, table
        if table and (first_step := _forget_all_but(step_count, tail, process, table)):
            kept_count = len(table.timeline) - int(table.steps.edges[first_step])
            mark_count = 2 * kept_count + MARKS_AT_ONCE
            is_past_warmup = True
        else:
            mark_count *= 2


def _forget_all_but(step_count: int, tail: Tail, process: Process, table: StepTable) -> int:
    """Return the first of the table's steps that is kept."""
    # One more is kept, since the first step of a timeline is never timed.
    first_step = max(len(table.steps) - step_count - 1, 0)
    if first_step:
        for timeline, mark_count, trimmed in plan_trims_to_step(table, process, first_step):
            tail.forget(timeline.thread, mark_count, trimmed)
    return first_step
