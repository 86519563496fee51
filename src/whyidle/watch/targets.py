"""The three things that can be watched: a run, this machine and an inference server."""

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
from whyidle.watch.run_follower import Follower
from whyidle.watch.scraper import Scraper

SCRAPE_INTERVAL_S = 0.5


class Target(Protocol):
    """Something that gives a view whenever it is asked, and a report in the end."""

    @property
    def recording(self) -> Recording | None:
        """The recording that watching makes, if it makes one."""

    def look(self) -> View:
        """Return the current view."""

    def finish(self, price_per_hour: float | None) -> Report:
        """Stop watching, save any recording, and return the report on the whole."""


class WatchedRun:
    """A run that another process records. A folder of runs stands for its newest."""

    recording = None

    def __init__(self, path: Path) -> None:
        self._follower = Follower(_find_run(path))
        self._final_view: View | None = None

    def look(self) -> View:
        if self._final_view:
            return self._final_view
        view = self._follower.look()
        if view.report["status"] != "running":
            # The run has ended, so the whole of it is judged, once, and not its last minutes.
            self._final_view = view
            view.is_at_work = False
            diagnosis = pipeline.diagnose_paths(self._follower.folder)
            view.report = diagnosis.report
            view.charts = diagnosis.charts()
            view.span_s = None
        return view

    def finish(self, price_per_hour: float | None) -> Report:
        if self._final_view:
            return priced(self._final_view.report, price_per_hour)
        return priced(pipeline.report_on(self._follower.folder), price_per_hour)


def _find_run(path: Path) -> Path:
    if journals_in(path):
        return path
    runs = [run for run in path.glob("*") if journals_in(run)]
    if runs:
        return max(runs, key=_last_written_unix_s)
    if path.exists():
        raise UnreadableError(f"{path}: not a run folder")
    raise UnreadableError(f"{path}: No such file or directory")


def _last_written_unix_s(run: Path) -> float:
    return max(path.stat().st_mtime for path in journals_in(run))


class WatchedMachine:
    """This machine's GPUs and host, which are recorded only if a folder is given."""

    def __init__(self, out: Path | None) -> None:
        self.recording: Recording | None = None
        if out:
            self.recording = Recording(out, socket.gethostname())
        self._machine = ThisMachine(self.recording)

    def look(self) -> View:
        return self._machine.look()

    def finish(self, price_per_hour: float | None) -> Report:
        self._machine.stop()
        if self.recording:
            return _finish_and_save(self.recording, price_per_hour)
        return priced({**self.look().report, "status": "complete"}, price_per_hour)


class WatchedServer:
    """An inference server, whose metrics are recorded and then followed like any run."""

    def __init__(self, url: str, out: Path | None, interval_s: float | None) -> None:
        endpoint = Endpoint(url)
        first = endpoint.scrape()
        self.name = f"{first.server} at {endpoint.name}"
        self.recording = Recording(out, first.server)
        self._scraper = Scraper(endpoint, first, self.recording, interval_s or SCRAPE_INTERVAL_S)
        self._follower = Follower(self.recording.folder)

    def look(self) -> View:
        view = self._follower.look()
        failure = self._scraper.failure  # Read once, since the scraper's thread may clear it.
        if failure:
            view.notices.append(failure)
        return view

    def finish(self, price_per_hour: float | None) -> Report:
        self._scraper.stop()
        return _finish_and_save(self.recording, price_per_hour)


def _finish_and_save(recording: Recording, price_per_hour: float | None) -> Report:
    recording.finish(0)
    diagnosis = pipeline.diagnose_paths(recording.folder)
    report = priced(diagnosis.report, price_per_hour)
    save(report, diagnosis.charts(), recording.folder)
    return report
