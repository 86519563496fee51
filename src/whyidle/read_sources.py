"""Reads the paths that a user gives for one job into Sources."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from whyidle import journal
from whyidle.analysis.ranks.digest import digest_steps
from whyidle.analysis.sources import Sources
from whyidle.analysis.traces.totals import TraceTotals
from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log, TraceMLSummary
from whyidle.model.post_mortem import Dump, JobLog
from whyidle.model.run import Run
from whyidle.model.serving import ServerFile
from whyidle.model.summary import SUMMARY_JSON, Input, Report
from whyidle.model.table import Table
from whyidle.readers.pool import pool_size, try_in_a_pool
from whyidle.readers.run.folder import journals_in, read_run
from whyidle.readers.stream import InputFile, Progress, open_input
from whyidle.readers.traces import EVENTS_KEY, PYTORCH_TRACE
from whyidle.units import count

if TYPE_CHECKING:
    from whyidle.readers.trackers.export import Export

MAX_LISTED_REFUSALS = 5
# Policies: so many traces keep a pool busy, and one of this size takes a process about 100 MB.
MANY_TRACES = 4
SMALL_TRACE_BYTES = 200 << 20
TRACE_PACKING_FACTOR = 20  # About what gzip reaches on the corpus.


def read_sources(
    paths: Sequence[Path], layout: Layout, progress: Progress | None
) -> Sources | Report:
    """Return what the paths hold. A stored summary, given alone, is returned as it is."""
    try:
        run_folders = [path for path in paths if journals_in(path)]
        files = _Files(layout, progress)
        files.measure_ahead(paths)
        recorded = set(run_folders)
        for path in paths:
            if path not in recorded:
                files.add(_summary_or_itself(path), may_be_a_summary=len(paths) == 1)
        run = None
        if run_folders:
            run = read_run_folders(run_folders)
        for folder in run_folders:
            # A trace of --profile that cannot be read must not cost the run its report.
            files.add_readable(list((folder / journal.TRACES).glob("*.json")))
    except OSError as error:
        raise UnreadableError(f"{error.filename or paths[0]}: {error.strerror}") from None
    except MemoryError:
        raise UnreadableError(f"{paths[0]}: there is not enough memory to read it") from None
    return files.summary or files.sources(run)


def read_run_folders(folders: list[Path]) -> Run:
    return read_run(*folders, digest=digest_steps)


class _Files:
    """Collects the files that other tools wrote, each read once."""

    def __init__(self, layout: Layout, progress: Progress | None) -> None:
        self.summary: Report | None = None
        self._layout = layout
        self._progress = progress
        self._traceml: TraceMLSummary | None = None
        self._traces: list[TraceTotals] = []
        self._logs: list[Log] = []
        self._exports: list[Export] = []
        self._servers: list[ServerFile] = []
        self._dumps: list[Dump] = []
        self._job_logs: list[JobLog] = []
        self._tables: list[Table] = []
        self._inputs: list[Input] = []
        self._gaps: list[Gap] = []
        self._read: set[Path] = set()
        self._measured: dict[Path, TraceTotals | None] = {}

    def sources(self, run: Run | None) -> Sources:
        return Sources(
            run,
            self._traces,
            self._machines_logs() + self._exported_logs(),
            self._servers,
            self._traceml,
            self._inputs,
            self._gaps,
            dumps=self._dumps,
            job_logs=self._job_logs,
            tables=self._tables,
        )

    def _machines_logs(self) -> list[Log]:
        if not self._logs:
            return []
        from whyidle.readers.logs.joining import one_log_a_machine, without_copies

        return one_log_a_machine(without_copies(self._logs))

    def _exported_logs(self) -> list[Log]:
        if not self._exports:
            return []
        from whyidle.readers.trackers.logs import logs_of

        return logs_of(self._exports)

    def add(self, path: Path, may_be_a_summary: bool) -> None:
        if not path.is_dir():
            self._add_file(path, may_be_a_summary)
            return
        files = _mlflow_system_metrics(path) or [
            file for file in path.iterdir() if file.is_file() and file.name[0] != "."
        ]
        refusals = self.add_readable(files)
        if len(refusals) == len(files):
            message = f"{path}: not a run folder, and holds no trace or log"
            if refusals:
                message += f" ({refusals[0]})"
            raise UnreadableError(message)

    def add_readable(self, files: list[Path]) -> list[str]:
        """Add those that can be read, and return why each of the others cannot."""
        refusals = []
        self.measure_ahead(files)
        for file in sorted(files, key=_natural_order):
            try:
                self._add_file(file, may_be_a_summary=False)
            except UnreadableError as error:
                refusals.append(file.name + str(error).removeprefix(str(file)))
        if refusals:
            why = "; ".join(refusals[:MAX_LISTED_REFUSALS])
            self._gaps.append(
                Gap(GapId.UNREAD_FILES, count(len(refusals), "unread file"), f"{why}.")
            )
        return refusals

    def measure_ahead(self, paths: Sequence[Path]) -> None:
        """Measure many ranks' small traces side by side. A large one shares out its own reading."""
        small = [path for path in paths if _may_be_a_trace(path) and _is_small(path)]
        if len(small) < MANY_TRACES or pool_size() == 1:
            return
        with contextlib.closing(try_in_a_pool(_measure_in_a_pool, small, pool_size())) as results:
            for at, measured in enumerate(results):
                self._measured[small[at]] = measured
                if self._progress:
                    self._progress(small[at].absolute().parent, (at + 1) / len(small))

    def _add_file(self, path: Path, may_be_a_summary: bool) -> None:
        if path.resolve() in self._read:
            return
        self._read.add(path.resolve())
        totals = self._measured.pop(path, None)
        if totals is None and _may_be_a_trace(path):
            totals = _measure_if_a_trace(path, self._progress)
        if totals is None:
            self._add_any_format(path, may_be_a_summary)
        else:
            self._traces.append(totals)
            self._inputs.append(Input(name=path.name, format=PYTORCH_TRACE))

    def _add_any_format(self, path: Path, may_be_a_summary: bool) -> None:
        # Only now, so that the report on a plain run does not pay for every reader.
        from whyidle.analysis.traces.measure import measure_trace
        from whyidle.readers.formats import Text, Traces, read_file
        from whyidle.readers.trackers.export import Export

        contents = read_file(path, self._layout, self._progress)
        if isinstance(contents, Text):
            self._tables += contents.tables
            self._gaps += contents.gaps
            self._job_logs += filter(None, [contents.job_log])
            self._servers += filter(None, [contents.server])
            if contents.log:
                contents.log.name = path.name
                self._logs.append(contents.log)
        elif isinstance(contents, Dump):
            self._dumps.append(contents)
        elif isinstance(contents, Traces):
            self._traces += map(measure_trace, contents.traces)
        elif isinstance(contents, Export):
            self._exports.append(contents)
        elif isinstance(contents, ServerFile):
            self._servers.append(contents)
        elif not may_be_a_summary:
            raise UnreadableError(f"{path}: a summary cannot be merged; give its run folder")
        elif isinstance(contents, TraceMLSummary):
            self._traceml = contents
        else:
            self.summary = contents
            return
        self._inputs.append(Input(name=path.name, format=contents.format))


def _may_be_a_trace(path: Path) -> bool:
    return path.name.endswith((".json", ".json.gz")) and path.is_file()


def _is_small(trace: Path) -> bool:
    if trace.suffix == ".gz":
        return trace.stat().st_size * TRACE_PACKING_FACTOR < SMALL_TRACE_BYTES
    return trace.stat().st_size < SMALL_TRACE_BYTES


def _measure_if_a_trace(path: Path, progress: Progress | None) -> TraceTotals | None:
    """Measure what is plainly the profiler's JSON, without importing all the other readers."""
    with open_input(path) as opened:
        file = InputFile(path, opened, progress)
        if not (file.head.lstrip().startswith(b"{") and EVENTS_KEY.search(file.head)):
            return None
        from whyidle.analysis.traces.measure import measure_trace
        from whyidle.readers.traces.kineto import read_kineto

        return measure_trace(read_kineto(file))


def _measure_in_a_pool(path: Path) -> TraceTotals | None:
    with contextlib.suppress(OSError, UnreadableError):  # It is read again in its turn.
        return _measure_if_a_trace(path, None)
    return None


def _mlflow_system_metrics(folder: Path) -> list[Path]:
    """Return those in a file store's run, or in its `metrics` or `system`. Nodes have folders."""
    for system in (folder / "metrics" / "system", folder / "system", folder):
        files = [*system.glob("*"), *system.glob("*/*")] if system.name == "system" else []
        if any(file.name.endswith("_utilization_percentage") for file in files):
            return [file for file in files if file.is_file() and file.name[0] != "."]
    return []


def _natural_order(file: Path) -> str:
    """Return a key that sorts rank2 before rank10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), file.name)


def _summary_or_itself(path: Path) -> Path:
    """Return the summary in a run folder whose recordings are gone, or else the path."""
    if not path.is_dir():
        return path
    if (path / SUMMARY_JSON).exists():
        return path / SUMMARY_JSON
    refuse_a_folder_of_runs(path)
    return path


def refuse_a_folder_of_runs(path: Path) -> None:
    runs = [child for child in path.glob("*") if journals_in(child)]
    if runs:
        newest = max(runs, key=lambda run: run.stat().st_mtime)
        raise UnreadableError(f"{path}: a folder of runs; name one, such as {newest}")


def runs_in(paths: list[Path]) -> list[Path]:
    """Return the paths with each folder of runs replaced by its runs, and no run twice."""
    found = []
    for path in paths:
        if _is_a_run(path) or not path.is_dir():
            found.append(path)
        else:
            found += sorted(filter(_is_a_run, path.glob("*"))) or [path]
    return list({path.resolve(): path for path in found}.values())


def _is_a_run(path: Path) -> bool:
    return bool(journals_in(path)) or os.path.exists(path / SUMMARY_JSON)
