"""Follows a run folder. The cost of a look depends on the last minutes, not on the run's length."""

from __future__ import annotations

import socket
import time
from pathlib import Path

from whyidle.analysis.steps.step_stats import measure_steps
from whyidle.errors import UnreadableError
from whyidle.model.live import SPAN_S, View
from whyidle.model.run import Run
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.run.process import ProcessReader
from whyidle.readers.run.tail import Tail
from whyidle.units import duration
from whyidle.watch.trimming import what_to_forget
from whyidle.watch.view import view_of

MOST_MARKS = 200_000  # Over all processes,
FEWEST_MARKS = 4000  # but each may keep this many.
NOTABLE_SILENCE_S, DEAD_AFTER_S, LARGEST_SKEW_S = 10, 300, 3600


class Follower:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tails: dict[Path, Tail] = {}
        self._grew_s: dict[Path, float] = {}  # On this machine's own clock.
        self._retired: set[Path] = set()
        self._is_partial = False
        self._last_mark_unix_s = 0.0

    def look(self) -> View:
        try:
            self._catch_up()
            run = read_run(self.folder, digest=measure_steps, held=self._tails)
            silent_s = time.monotonic() - max(self._grew_s.values())
            if silent_s < DEAD_AFTER_S and self._may_be_alive(run):
                run.status = "running"
        except OSError as error:
            raise UnreadableError(f"{error.filename or self.folder}: {error.strerror}") from None
        # Launchers' readings go by age alone.
        is_long = (run.ended_unix_s or 0) - (run.started_unix_s or 0) > SPAN_S
        name = self.folder.resolve().name
        view = view_of(run, name, self._is_partial or is_long, self._silences_s(run))
        # Validation makes marks and no steps, and a job may have ended since the last look.
        last_mark_unix_s = max((p.last_seen_unix_s or 0 for p in run.processes), default=0.0)
        view.is_at_work |= last_mark_unix_s > self._last_mark_unix_s
        self._last_mark_unix_s = last_mark_unix_s
        if run.status == "running" and silent_s > NOTABLE_SILENCE_S:
            view.notices.append(f"Nothing has reached the run folder for {duration(silent_s)}.")
        return view

    def _may_be_alive(self, run: Run) -> bool:
        """Where only the files' age says otherwise, a file server may stall, or a clock be off."""
        has_no_ending = run.status == "killed" and not run.exit_code and not run.signal
        is_far = any(process.host != socket.gethostname() for process in run.processes)
        if not has_no_ending or not (is_far or run.started_unix_s is None):
            return False
        return time.time() - max(path.stat().st_mtime for path in self._tails) < LARGEST_SKEW_S

    def _silences_s(self, run: Run) -> dict[str | None, float]:
        """How long each node's readings have stood still."""
        grew_s = {
            tail.last("header").get("host") if run.nodes else None: self._grew_s[path]
            for path, tail in self._tails.items()
            if tail.last("host")
        }
        return {host: time.monotonic() - at_s for host, at_s in grew_s.items()}

    def _catch_up(self) -> None:
        paths = [path for path in journals_in(self.folder) if path not in self._retired]
        if not paths:
            raise UnreadableError(f"{self.folder}: its recordings are gone")
        self._tails = {path: self._tails.get(path) or Tail(SPAN_S) for path in paths}
        sharers = sum(not tail.last("is_worker") for tail in self._tails.values())
        most_marks = max(MOST_MARKS // max(sharers, 1), FEWEST_MARKS)
        for path, tail in list(self._tails.items()):
            silent_s = time.monotonic() - self._grew_s.setdefault(path, time.monotonic())
            if silent_s > SPAN_S and tail.last("is_worker") and tail.last("exit"):
                self._retired.add(path)
                del self._tails[path], self._grew_s[path]
                continue
            for _ in tail.catch_up(path):
                self._grew_s[path] = time.monotonic()
                self._forget(tail, most_marks)

    def _forget(self, tail: Tail, most_marks: int) -> None:
        reader = ProcessReader(tail, {})
        process = reader.unpack(reader.as_process(), lambda *_: None, with_causes=False)
        for timeline, count, trimmed in what_to_forget(process, SPAN_S, most_marks):
            tail.forget(timeline.lane, count, trimmed)
            self._is_partial = True
