"""A run in other tools' formats."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

from whyidle import pipeline
from whyidle.analysis.ranks.selection import select_ranks
from whyidle.export.redact import redacted
from whyidle.export.slices import slices_of
from whyidle.model.charts import Charts
from whyidle.model.run import Run, UnreadableError
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.render.perfetto import render_perfetto

# Over all ranks. That is about 50 MB, which a browser still opens with ease.
MOST_STEPS = 40_000
TIMELINE, CONTENTS = "timeline.json", "CONTENTS.txt"

_HOLDS = {
    pipeline.PAGE: "the report, with its charts",
    pipeline.SUMMARY_TEXT: "the report on one screen",
    pipeline.SUMMARY_JSON: "every figure, with the conditions, versions and input shapes",
    TIMELINE: "steps, phases and machine readings, for ui.perfetto.dev",
}
_REMOVED = (
    "Removed: paths, and with them user names; host names; GPU serials; source lines; the command, "
    "revision, container and served model.\nKept: the names of functions and spans, line numbers, "
    "and loss values."
)


def _recorded(folder: Path) -> Run:
    if not journals_in(folder):
        pipeline.refuse_a_folder_of_runs(folder)
        raise UnreadableError(f"{folder}: not a run folder, and only one of those has a timeline")
    return read_run(folder)


def _timeline(run: Run, charts: Charts) -> str:
    processes = [stats.process for stats in select_ranks(run).rank_stats]
    most_steps = max(MOST_STEPS // max(len(processes), 1), 1)
    slices = {
        f"process {row}" if p.rank is None else f"rank {p.rank}": list(slices_of(p, most_steps))
        for row, p in enumerate(processes)
    }
    return render_perfetto(slices, charts.readings)


def perfetto(folder: Path) -> bytes:
    run = _recorded(folder)
    pipeline.diagnosed(run, charts := Charts())
    return _timeline(run, charts).encode()


def prometheus(path: Path) -> bytes:
    from whyidle.render.prometheus import render_prometheus

    return render_prometheus(pipeline.report_on(path), path.resolve().name).encode()


def bundle(folder: Path, keeps_names: bool) -> tuple[bytes, str]:
    """A zip archive, and the list of what it holds."""
    run = _recorded(folder)
    report = pipeline.report_on(folder, charts=(charts := Charts()))
    if not keeps_names:
        report, charts.source = redacted(report, run), {}
    contents = "".join(f"{name:<20}{what}\n" for name, what in _HOLDS.items())
    contents += "Nothing was removed.\n" if keeps_names else f"{_REMOVED}\n"
    texts = {**pipeline.files_of(report, charts), TIMELINE: _timeline(run, charts)}
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in {CONTENTS: contents, **texts}.items():
            archive.writestr(name, text)
    return data.getvalue(), contents
