"""Follows a run folder. The cost of a look depends on the last minutes, not on the run's length."""

from __future__ import annotations

import socket
import time
from pathlib import Path

from whyidle.analysis.steps.step_stats import measure_in_parts
from whyidle.errors import UnreadableError
from whyidle.model.live import SPAN_S, View
from whyidle.model.run import Run
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.run.process import process_in
from whyidle.readers.run.tail import Tail
from whyidle.units import duration
from whyidle.watch.ask_for_samples import ask_for_samples
from whyidle.watch.trimming import plan_trims
from whyidle.watch.view import build_view

MOST_MARKS = 200_000  # Kept over all processes together.
FEWEST_MARKS = 4000  # Each process may keep this many, however many processes there are.
NOTABLE_SILENCE_S = 10  # The user is told once the run folder has not grown for this long.
DEAD_AFTER_S = 300  # After this long, a silent run is no longer given the benefit of the doubt.
LARGEST_CLOCK_SKEW_S = 3600  # Between this machine and a file server.


class Follower:
    """Reads what a run's journals gain, and keeps only a window of their last minutes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tails: dict[Path, Tail] = {}
        self._last_growth_s: dict[Path, float] = {}  # On this machine's monotonic clock.
        self._dropped: set[Path] = set()  # Journals of loader workers that exited long ago.
        self._has_trimmed = False
        self._last_mark_unix_s = 0.0

    def look(self) -> View:
        """Read what is new, and return the view of the window."""
        try:
            self._catch_up()
            run = read_run(self.folder, digest=measure_in_parts, held=self._tails)
            silence_s = time.monotonic() - max(self._last_growth_s.values())
            if silence_s < DEAD_AFTER_S and self._may_be_alive(run):
                run.status = "running"
        except OSError as error:
            raise UnreadableError(f"{error.filename or self.folder}: {error.strerror}") from None
        # A launcher's readings are dropped by age, even where no marks were trimmed.
        is_longer_than_window = (run.ended_unix_s or 0) - (run.started_unix_s or 0) > SPAN_S
        is_partial = self._has_trimmed or is_longer_than_window
        if is_partial and run.status == "running":
            ask_for_samples(self.folder, SPAN_S)
        view = build_view(run, self.folder.resolve().name, is_partial, self._silences_s(run))

        # New marks are work too: validation makes no steps, and the job may have just ended.
        marks_unix_s = (process.last_seen_unix_s or 0 for process in run.processes)
        last_mark_unix_s = max(marks_unix_s, default=0.0)
        if last_mark_unix_s > self._last_mark_unix_s:
            view.is_at_work = True
        self._last_mark_unix_s = last_mark_unix_s
        if run.status == "running" and silence_s > NOTABLE_SILENCE_S:
            view.notices.append(f"Nothing has reached the run folder for {duration(silence_s)}.")
        return view

    def _may_be_alive(self, run: Run) -> bool:
        """Return whether only its files' age says that the run was killed.

        That is weak evidence, since a file server may stall, or its clock may be off.
        """
        has_no_recorded_end = run.status == "killed" and not run.exit_code and not run.signal
        is_remote = any(process.host != socket.gethostname() for process in run.processes)
        if not has_no_recorded_end or not (is_remote or run.started_unix_s is None):
            return False
        last_written_unix_s = max(path.stat().st_mtime for path in self._tails)
        return time.time() - last_written_unix_s < LARGEST_CLOCK_SKEW_S

    def _silences_s(self, run: Run) -> dict[str | None, float]:
        """Return the time since each node's readings last grew. A lone node's key is None."""
        silences_s = {}
        for path, tail in self._tails.items():
            if tail.last("host"):
                host = tail.last("header").get("host") if run.nodes else None
                silences_s[host] = time.monotonic() - self._last_growth_s[path]
        return silences_s

    def _catch_up(self) -> None:
        paths = [path for path in journals_in(self.folder) if path not in self._dropped]
        if not paths:
            raise UnreadableError(f"{self.folder}: its recordings are gone")
        self._tails = {path: self._tails.get(path) or Tail(SPAN_S) for path in paths}
        non_workers = sum(not tail.last("is_worker") for tail in self._tails.values())
        most_marks = max(MOST_MARKS // max(non_workers, 1), FEWEST_MARKS)
        for path, tail in list(self._tails.items()):
            self._last_growth_s.setdefault(path, time.monotonic())
            silence_s = time.monotonic() - self._last_growth_s[path]
            if silence_s > SPAN_S and tail.last("is_worker") and tail.last("exit"):
                self._drop(path)
                continue
            for _ in tail.catch_up(path):
                self._last_growth_s[path] = time.monotonic()
                self._trim(tail, most_marks)

    def _drop(self, path: Path) -> None:
        self._dropped.add(path)
        del self._tails[path]
        del self._last_growth_s[path]

    def _trim(self, tail: Tail, most_marks: int) -> None:
        for timeline, mark_count, trimmed in plan_trims(process_in(tail), SPAN_S, most_marks):
            tail.forget(timeline.thread, mark_count, trimmed)
            self._has_trimmed = True
