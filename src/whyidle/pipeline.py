"""Gets a report from what is on disk, and saves one beside its recordings."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from whyidle import journal
from whyidle.analysis.steps.step_stats import measure_steps
from whyidle.model.charts import Charts
from whyidle.model.log import Layout
from whyidle.model.run import Run, UnreadableError
from whyidle.model.summary import Finding, Report
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.source_lines import source_around
from whyidle.readers.stream import Progress
from whyidle.render.data import render_json
from whyidle.render.html.pages import render_html
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.rules.diagnose import diagnose, find_hang
from whyidle.rules.money import with_costs

SUMMARY_JSON = "final_summary.json"
SUMMARY_TEXT = "final_summary.txt"
PAGE = "report.html"


def report_on(
    *paths: Path,
    layout: Layout | None = None,
    progress: Progress | None = None,
    charts: Charts | None = None,
) -> Report:
    """The paths are all of one job. `charts`, if given, is filled in too."""
    try:
        runs = [path for path in paths if journals_in(path)]
        others = [_or_its_summary(path) for path in paths if path not in runs]
        profiles = [
            run / journal.TRACES for run in runs if any((run / journal.TRACES).glob("*.json"))
        ]
        if not others and not profiles:
            return diagnosed(_read(*runs), charts)
        from whyidle.imported import Imported  # Only now, so that a plain run does not pay for it.

        imported = Imported(layout or Layout(), progress)
        for path in others:
            imported.add(path, may_be_a_summary=len(paths) == 1)
        for folder in profiles:
            imported.add_profiles(folder)
        report = imported.report(diagnosed(_read(*runs), charts) if runs else None)
        if charts is not None and not charts.step_chart:
            charts.readings = charts.readings or imported.readings()
        return report
    except OSError as error:
        raise UnreadableError(f"{error.filename or paths[0]}: {error.strerror}") from None


def diagnosed(run: Run, charts: Charts | None) -> Report:
    if run.is_a_machine:
        from whyidle.rules.logs import diagnose_machine

        return diagnose_machine(run, charts)
    report = diagnose(run, charts)
    if charts is not None:
        charts.source = source_around(report["verdict"]["where"], run)
    return report


def _read(*folders: Path) -> Run:
    return read_run(*folders, digest=measure_steps)


def _or_its_summary(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / SUMMARY_JSON).exists():
        return path / SUMMARY_JSON
    refuse_a_folder_of_runs(path)
    return path


def refuse_a_folder_of_runs(path: Path) -> None:
    if runs := [child for child in path.glob("*") if journals_in(child)]:
        newest = max(runs, key=lambda run: run.stat().st_mtime)
        raise UnreadableError(f"{path}: a folder of runs; name one, such as {newest}")


def runs_in(paths: list[Path]) -> list[Path]:
    """A folder of runs stands for all of them. A run that is named twice counts once."""
    found = []
    for path in paths:
        is_one = _is_a_run(path) or not path.is_dir()
        found += [path] if is_one else sorted(filter(_is_a_run, path.glob("*"))) or [path]
    return list({path.resolve(): path for path in found}.values())


def _is_a_run(path: Path) -> bool:
    return bool(journals_in(path)) or os.path.exists(path / SUMMARY_JSON)


def priced(report: Report, price_per_hour: float | None) -> Report:
    return report if price_per_hour is None else with_costs(report, price_per_hour)


def hang_in(folder: Path) -> Finding | None:
    return find_hang(_read(folder))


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
