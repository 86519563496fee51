"""Builds, saves and prints the report when a job ends, for `whyidle run` and `whyidle.start()`."""

from __future__ import annotations

import sys

from whyidle.escaping import printable
from whyidle.launch.recording import Recording
from whyidle.pipeline import diagnose_paths
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.report.cost import priced
from whyidle.save_report import save


def save_and_print_report(recording: Recording, price_per_hour: float | None = None) -> None:
    """Save the report in the run folder, and print it on stderr even if it cannot be saved."""
    diagnosis = diagnose_paths(recording.folder)
    report = priced(diagnosis.report, price_per_hour)
    if recording.is_superseded(report["status"]):
        return
    try:
        footer = save(report, diagnosis.charts(), recording.folder)
    except OSError as error:
        footer = f"Not saved in {recording.folder}: {error.strerror}"
    text = render_text(report, Style.of(sys.stderr))
    sys.stderr.write(f"\n{text}{printable(footer)}\n")
    sys.stderr.flush()
