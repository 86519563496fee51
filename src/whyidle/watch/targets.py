"""The three things that can be watched. Each can be looked at, and gives a report in the end."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Protocol

from whyidle import pipeline
from whyidle.errors import UnreadableError
from whyidle.launch.recording import Recording
from whyidle.launch.samplers.server import Endpoint
from whyidle.model.live import View
from whyidle.model.summary import Report
from whyidle.readers.run.folder import journals_in
from whyidle.report.cost import priced
from whyidle.save_report import save
from whyidle.watch.machine import ThisMachine
from whyidle.watch.scraper import Scraper
from whyidle.watch.window import Follower

SCRAPE_EVERY_S = 0.5


class Subject(Protocol):
    recording: Recording | None

    def look(self) -> View: ...
    def finish(self, price_per_hour: float | None) -> Report: ...


class WatchedRun:
    recording: Recording | None = None

    def __init__(self, path: Path) -> None:
        """A folder of runs stands for its newest."""
        runs = [path] if journals_in(path) else [run for run in path.glob("*") if journals_in(run)]
        if not runs:
            why = "not a run folder" if path.exists() else "No such file or directory"
            raise UnreadableError(f"{path}: {why}")
        self._follower = Follower(max(runs, key=_written_unix_s))
        self._final: View | None = None

    def look(self) -> View:
        view = self._final or self._follower.look()
        if view.report["status"] != "running" and not self._final:
            self._final, view.is_at_work = view, False
            diagnosis = pipeline.diagnose_paths(self._follower.folder)
            view.report = diagnosis.report
            view.charts = diagnosis.charts()
            view.span_s = None
        return view

    def finish(self, price_per_hour: float | None) -> Report:
        report = self._final.report if self._final else pipeline.report_on(self._follower.folder)
        return priced(report, price_per_hour)


def _written_unix_s(run: Path) -> float:
    return max(path.stat().st_mtime for path in journals_in(run))


class WatchedMachine:
    def __init__(self, out: Path | None) -> None:
        self.recording = Recording(out, socket.gethostname()) if out else None
        self.machine = ThisMachine(self.recording)

    def look(self) -> View:
        return self.machine.look()

    def finish(self, price_per_hour: float | None) -> Report:
        self.machine.stop()
        if self.recording:
            return _saved(self.recording, price_per_hour)
        return priced({**self.look().report, "status": "complete"}, price_per_hour)


class WatchedServer:
    def __init__(self, url: str, out: Path | None, interval_s: float | None) -> None:
        endpoint = Endpoint(url)
        first = endpoint.scrape()
        self.name, recording = f"{first.server} at {endpoint.name}", Recording(out, first.server)
        self.recording: Recording | None = recording
        self._scraper = Scraper(endpoint, first, recording, interval_s or SCRAPE_EVERY_S)
        self._follower = Follower(recording.folder)

    def look(self) -> View:
        view = self._follower.look()
        view.notices += filter(None, [self._scraper.trouble])
        return view

    def finish(self, price_per_hour: float | None) -> Report:
        assert self.recording
        self._scraper.stop()
        return _saved(self.recording, price_per_hour)


def _saved(recording: Recording, price_per_hour: float | None) -> Report:
    recording.finish(0)
    diagnosis = pipeline.diagnose_paths(recording.folder)
    report = priced(diagnosis.report, price_per_hour)
    save(report, diagnosis.charts(), recording.folder)
    return report
