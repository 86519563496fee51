"""Does the launcher's work from inside the job, for the Python API."""

from __future__ import annotations

import atexit
import html
import os
import sys
from pathlib import Path
from typing import Any, cast

from whyidle import probe, reports
from whyidle.launch.recording import Recording
from whyidle.launch.siblings import job_key
from whyidle.model.charts import Charts
from whyidle.model.report import Report
from whyidle.model.run import UnreadableError
from whyidle.probe.guard import Guard
from whyidle.probe.output import warn
from whyidle.probe.recorder import recorder
from whyidle.render.data import flat_metrics
from whyidle.render.html.markup import Html, tag
from whyidle.render.html.pages import render_html
from whyidle.render.style import Style
from whyidle.render.text import render_text

_metrics_guard = Guard("whyidle.summary()")


class Summary(dict[str, Any]):
    _charts: Charts

    def _repr_html_(self) -> str:
        """In a frame, so that its styles and the notebook's leave each other alone."""
        text = Html(html.escape(render_html(cast(Report, self), self._charts)))
        style = "width:100%;height:720px;border:0"
        return tag("iframe", srcdoc=text, sandbox="allow-scripts", style=style)

    def __repr__(self) -> str:
        return render_text(cast(Report, self), Style())

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))


def load_summary(path: str | os.PathLike[str]) -> Summary:
    recorder.flush()
    summary = Summary(reports.report_on(Path(path), charts=(charts := Charts())))
    summary._charts = charts
    return summary


def current_metrics(folder: str) -> dict[str, float]:
    return _metrics_guard.run(_metrics, Path(folder)) or {}


def _metrics(folder: Path) -> dict[str, float]:
    recorder.flush()
    return flat_metrics(reports.report_on(folder))


def start_recording(out: Path | None) -> None:
    name = "notebook" if "IPython" in sys.modules else os.path.basename(sys.argv[0]) or "python"
    try:
        recording = Recording(out.absolute() if out else None, name, job_key([], bool(out)))
    except OSError as error:
        warn(f"cannot write to {error.filename} ({error.strerror}); the job goes on unrecorded")
        return
    recording.folder = recording.folder.absolute()  # The job may change directory.
    recording.sample(os.getpid(), ["python", *sys.argv])
    # Before the probe's own exit handler is registered, so that this one runs after it.
    atexit.register(_finish, recording, os.getpid())
    probe.activate(str(recording.folder))


def _finish(recording: Recording, pid: int) -> None:
    if pid != os.getpid():
        return
    recorder.flush()
    recording.finish(None)
    if not recording.should_report():
        return
    try:
        report = reports.report_on(recording.folder, charts=(charts := Charts()))
        if recording.is_superseded(report["status"]):
            return
        reports.save(report, charts, recording.folder)
    except (OSError, UnreadableError) as error:
        warn(f"no report was saved ({error})")
        return
    print(
        f"\n{render_text(report, Style.of(sys.stderr))}Saved in {recording.folder}", file=sys.stderr
    )
