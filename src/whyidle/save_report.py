"""Saves a report's files in its run folder, and never over a file of the job's own."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from whyidle import journal
from whyidle.model.charts import Charts
from whyidle.model.summary import SUMMARY_JSON, Report
from whyidle.render.data import render_json
from whyidle.render.html.pages import render_html
from whyidle.render.style import Style
from whyidle.render.text import render_text

SUMMARY_TEXT = "final_summary.txt"
PAGE = "report.html"


def files_of(report: Report, charts: Charts) -> dict[str, str]:
    """The JSON is last, since its presence tells others that a run is over."""
    texts = {PAGE: render_html(report, charts), SUMMARY_TEXT: render_text(report, Style())}
    return {**texts, SUMMARY_JSON: render_json(report)}


def save(report: Report, charts: Charts, folder: Path) -> str:
    """Write the report's files beside the recordings, and return a line that says where."""
    renamed = []
    for name, text in files_of(report, charts).items():
        data = text.encode()
        path = next(path for path in _names_for(folder / name) if _may_replace(path))
        _receipt(folder, data).touch()
        save_whole(data, path)
        if path.name != name:
            renamed.append(f"{name} is not whyidle's, so see {path.name}")
    return "; ".join([f"Saved in {folder}", *renamed])


def _names_for(path: Path) -> Iterator[Path]:
    yield path
    yield path.with_name(f"whyidle-{path.name}")
    for number in itertools.count(2):
        yield path.with_name(f"whyidle-{number}-{path.name}")


def _may_replace(path: Path) -> bool:
    """The job may keep a file of the same name there. Only an earlier report on this run may go."""
    if not os.path.lexists(path):
        return True
    is_a_plain_file = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
    return is_a_plain_file and _receipt(path.parent, path.read_bytes()).exists()


def _receipt(folder: Path, data: bytes) -> Path:
    """Return the empty file whose presence says that a launcher of this run wrote this data."""
    return folder / journal.FOLDER / f"saved-{hashlib.sha256(data).hexdigest()[:16]}"


def save_whole(data: bytes, path: Path) -> None:
    """Whoever waits for the file must never see half of it."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
