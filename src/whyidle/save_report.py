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
from whyidle.render.html.pages import render_html
from whyidle.render.machine_readable import render_json
from whyidle.render.style import Style
from whyidle.render.text import render_text

SUMMARY_TEXT = "final_summary.txt"
PAGE = "report.html"


def files_of(report: Report, charts: Charts) -> dict[str, str]:
    """Return each file's text by name. The JSON is last, since it signals that a run is over."""
    return {
        PAGE: render_html(report, charts),
        SUMMARY_TEXT: render_text(report, Style()),
        SUMMARY_JSON: render_json(report),
    }


def save(report: Report, charts: Charts, folder: Path) -> str:
    """Write the report's files beside the recordings, and return a line that says where."""
    renamed = []
    for name, text in files_of(report, charts).items():
        data = text.encode()
        path = next(path for path in _candidate_paths(folder / name) if _may_replace(path))
        _checksum_marker(folder, data).touch()
        write_atomically(data, path)
        if path.name != name:
            renamed.append(f"{name} is not whyidle's, so see {path.name}")
    return "; ".join([f"Saved in {folder}", *renamed])


def _candidate_paths(path: Path) -> Iterator[Path]:
    yield path
    yield path.with_name(f"whyidle-{path.name}")
    for number in itertools.count(2):
        yield path.with_name(f"whyidle-{number}-{path.name}")


def _may_replace(path: Path) -> bool:
    """Return whether the path is free or holds an earlier report, and not a file of the job's."""
    if not os.path.lexists(path):
        return True
    is_a_plain_file = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
    return is_a_plain_file and _checksum_marker(path.parent, path.read_bytes()).exists()


def _checksum_marker(folder: Path, data: bytes) -> Path:
    """Return the empty file whose presence says that a launcher of this run wrote this data."""
    return folder / journal.FOLDER / f"saved-{hashlib.sha256(data).hexdigest()[:16]}"


def write_atomically(data: bytes, path: Path) -> None:
    """Write the file through a rename, so that a reader never sees half of it."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
