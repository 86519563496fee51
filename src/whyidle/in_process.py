"""Does the launcher's work from inside the job, for the Python API.

Recording needs only the standard library, so it goes on where a report's packages are missing.
"""

from __future__ import annotations

import atexit
import contextlib
import html
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from whyidle import probe
from whyidle.escaping import printable
from whyidle.launch.recording import Recording
from whyidle.launch.run_folder import job_key
from whyidle.model.summary import Report
from whyidle.probe import guard, membership
from whyidle.probe.recorder import recorder
from whyidle.probe.writer import warn
from whyidle.render.data import flat_metrics
from whyidle.render.style import Style

if TYPE_CHECKING:
    from whyidle.model.charts import Charts


class Summary(dict[str, Any]):
    """A report that prints as text, shows as a page in a notebook, and pickles as a dict."""

    _charts: Charts

    def _repr_html_(self) -> str:
        """Return the page in an iframe, so that its styles and the notebook's stay apart."""
        from whyidle.render.html.pages import render_html

        page = html.escape(render_html(cast(Report, self), self._charts))
        style = "width:100%;height:720px;border:0"
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="{style}"></iframe>'

    def __repr__(self) -> str:
        from whyidle.render.text import render_text

        return render_text(cast(Report, self), Style())

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def load_summary(path: str | os.PathLike[str]) -> Summary | ValueError:
    """Return the summary, or the error that says why the path cannot be read."""
    from whyidle import pipeline
    from whyidle.errors import UnreadableError

    recorder.flush()
    try:
        diagnosis = pipeline.diagnose_paths(Path(path))
    except UnreadableError as error:
        return error
    summary = Summary(diagnosis.report)
    summary._charts = diagnosis.charts()
    return summary


def current_metrics(folder: str) -> dict[str, float]:
    compiler = guard.set_eval_frame(None)  # After a graph break, torch.compile would compile this.
    try:
        from whyidle import pipeline

        recorder.flush()
        return flat_metrics(pipeline.report_on(Path(folder)))
    finally:
        guard.set_eval_frame(compiler)


def start_recording(out: Path | None) -> None:
    if recorder.lanes:  # A follow-up job, whose steps so far belong to a run that has since ended.
        warn("whyidle.start() comes too late here; call it before the first step")
        return
    name = "notebook" if "IPython" in sys.modules else os.path.basename(sys.argv[0]) or "python"
    try:
        recording = Recording(out.absolute() if out else None, name, job_key([], bool(out)))
    except OSError as error:
        warn(f"cannot write to {error.filename} ({error.strerror}); the job goes on unrecorded")
        return
    recording.folder = recording.folder.absolute()  # The job may change directory.
    membership.leave()
    with contextlib.suppress(ImportError):  # At exit, Python no longer imports all that it needs.
        importlib.import_module("whyidle.pipeline")
        importlib.import_module("whyidle.save_report")
    recording.sample(os.getpid(), ["python", *sys.argv])
    # Before the probe's own exit handler is registered, so that this one runs after it.
    atexit.register(_finish, recording, os.getpid())
    probe.activate(str(recording.folder))


def _finish(recording: Recording, pid: int) -> None:
    if pid != os.getpid():
        return
    try:
        recorder.flush()
        recording.finish(None)
        if recording.should_report():
            _report(recording)
    except Exception as error:  # noqa: BLE001  (No traceback of ours in the job's output.)
        warn(f"no report was saved ({error}); try `whyidle report {recording.folder}`")


def _report(recording: Recording) -> None:
    from whyidle import pipeline
    from whyidle.render.text import render_text
    from whyidle.save_report import save

    diagnosis = pipeline.diagnose_paths(recording.folder)
    report = diagnosis.report
    if not recording.is_superseded(report["status"]):
        saved = save(report, diagnosis.charts(), recording.folder)
        print(f"\n{render_text(report, Style.of(sys.stderr))}{printable(saved)}", file=sys.stderr)
