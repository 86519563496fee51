"""Follows a run folder. The cost of a look depends on the last minutes, not on the run's length."""

from __future__ import annotations

import time
from pathlib import Path

from whyidle.analysis.account import account_for
from whyidle.analysis.forgetting import what_to_forget
from whyidle.live.view import view_of
from whyidle.model.live import SPAN_S, View
from whyidle.model.run import UnreadableError
from whyidle.readers.process import ProcessReader
from whyidle.readers.run_folder import journals_in, read_run
from whyidle.readers.tail import Tail
from whyidle.units import duration

MOST_MARKS = 200_000  # Over all processes,
FEWEST_MARKS = 4000  # but each may keep this many.
NOTABLE_SILENCE_S = 10


class Follower:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tails: dict[Path, Tail] = {}
        self._is_partial, self._grew_s = False, time.monotonic()

    def look(self) -> View:
        try:
            self._catch_up()
            run = read_run(self.folder, digest=account_for, held=self._tails)
        except OSError as error:
            raise UnreadableError(f"{error.filename or self.folder}: {error.strerror}") from None
        # Launchers' readings go by age alone.
        is_long = (run.ended_unix_s or 0) - (run.started_unix_s or 0) > SPAN_S
        view = view_of(run, self.folder.resolve().name, self._is_partial or is_long)
        silent_s = time.monotonic() - self._grew_s
        if run.status == "running" and silent_s > NOTABLE_SILENCE_S:
            view.notices.append(f"Nothing has reached the run folder for {duration(silent_s)}.")
        return view

    def _catch_up(self) -> None:
        paths = journals_in(self.folder)
        if not paths:
            raise UnreadableError(f"{self.folder}: its recordings are gone")
        self._tails = {path: self._tails.get(path) or Tail(SPAN_S) for path in paths}
        most_marks = max(MOST_MARKS // len(paths), FEWEST_MARKS)
        for path, tail in self._tails.items():
            for _ in tail.catch_up(path):
                self._grew_s = time.monotonic()
                self._forget(tail, most_marks)

    def _forget(self, tail: Tail, most_marks: int) -> None:
        reader = ProcessReader(tail, {})
        process = reader.unpack(reader.as_process(), lambda *_: None, with_causes=False)
        for timeline, count, forgotten in what_to_forget(process, SPAN_S, most_marks):
            tail.forget(timeline.lane, count, forgotten)
            self._is_partial = True
