"""Gets a report from what is on disk, and saves one beside its recordings."""

from __future__ import annotations

import os
from pathlib import Path

from whyidle.analysis.account import account_for
from whyidle.model.report import Finding, Report
from whyidle.model.run import Run, UnreadableError
from whyidle.readers.run_folder import journals_in, read_run
from whyidle.readers.summary import read_summary
from whyidle.render.data import render_json
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.rules.diagnose import diagnose, find_hang

SUMMARY_JSON = "final_summary.json"
SUMMARY_TEXT = "final_summary.txt"


def report_on(path: Path, *other_nodes: Path) -> Report:
    try:
        if other_nodes:
            return diagnose(_read(*map(_recorded, (path, *other_nodes))))
        if not path.is_dir():
            return read_summary(path)
        if journals_in(path):
            return diagnose(_read(path))
        if (path / SUMMARY_JSON).exists():
            return read_summary(path / SUMMARY_JSON)
        runs = [child for child in path.iterdir() if journals_in(child)]
    except OSError as error:
        raise UnreadableError(f"{error.filename or path}: {error.strerror}") from None
    if runs:
        newest = max(runs, key=lambda run: run.stat().st_mtime)
        raise UnreadableError(f"{path}: a folder of runs; name one, such as {newest}")
    raise UnreadableError(f"{path}: not a run folder (it holds no recordings and no summary)")


def _read(*folders: Path) -> Run:
    return read_run(*folders, digest=account_for)


def _recorded(path: Path) -> Path:
    path.stat()
    if not journals_in(path):
        raise UnreadableError(f"{path}: no recordings; only nodes' run folders can be merged")
    return path


def hang_in(folder: Path) -> Finding | None:
    return find_hang(_read(folder))


def save(report: Report, folder: Path) -> None:
    texts = {SUMMARY_JSON: render_json(report), SUMMARY_TEXT: render_text(report, Style())}
    for name, text in texts.items():
        # Whoever waits for the file must never see half of it.
        unfinished = folder / f".{name}.{os.getpid()}"
        try:
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(folder / name)
        finally:
            unfinished.unlink(missing_ok=True)
