"""Reads the files that other tools wrote about one job, and reports on them together."""

from __future__ import annotations

import re
from functools import reduce
from pathlib import Path

from whyidle.analysis.charts import chart_readings
from whyidle.analysis.traces.chart import chart_device
from whyidle.analysis.traces.measure import measure_trace
from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.model.charts import Readings
from whyidle.model.log import Layout, Log, TraceMLSummary
from whyidle.model.run import UnreadableError
from whyidle.model.serving import ServerFile
from whyidle.model.summary import Gap, Input, Report
from whyidle.readers.formats import Traces, read_file
from whyidle.readers.stream import Progress
from whyidle.rules.combine import combine
from whyidle.rules.foreign import pass_on
from whyidle.rules.logs import diagnose_logs
from whyidle.rules.serving.reports import diagnose_served
from whyidle.rules.traces.diagnose import diagnose_traces
from whyidle.units import count


def _with_2_before_10(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), file.name)


class Imported:
    def __init__(self, layout: Layout, progress: Progress | None) -> None:
        self._layout, self._progress = layout, progress
        self._summary: Report | None = None
        self._accounts: list[TraceTotals] = []
        self._judged: DeviceTotals | None = None
        self._logs: list[Log] = []
        self._served: list[ServerFile] = []
        self._inputs: list[Input] = []
        self._gaps: list[Gap] = []
        self._seen: set[Path] = set()

    def add(self, path: Path, may_be_a_summary: bool) -> None:
        if not path.is_dir():
            self._add_file(path, may_be_a_summary)
            return
        files = [file for file in path.iterdir() if file.is_file() and file.name[0] != "."]
        refusals = self._add_each(files)
        if len(refusals) == len(files):
            first = f" ({refusals[0]})" if refusals else ""
            raise UnreadableError(f"{path}: not a run folder, and holds no trace or log{first}")

    def add_profiles(self, folder: Path) -> None:
        """A trace that cannot be read must not cost a run its report."""
        self._add_each(list(folder.glob("*.json")))

    def _add_each(self, files: list[Path]) -> list[str]:
        refusals = []
        for file in sorted(files, key=_with_2_before_10):
            try:
                self._add_file(file, may_be_a_summary=False)
            except UnreadableError as error:
                refusals.append(file.name + str(error).removeprefix(str(file)))
        if refusals:
            why = "; ".join(refusals[:5])
            self._gaps.append(Gap(what=count(len(refusals), "unread file"), why=f"{why}."))
        return refusals

    def _add_file(self, path: Path, may_be_a_summary: bool) -> None:
        if path.resolve() in self._seen:
            return
        self._seen.add(path.resolve())
        contents = read_file(path, self._layout, self._progress)
        if isinstance(contents, Traces):
            self._accounts += map(measure_trace, contents.traces)
        elif isinstance(contents, Log):
            contents.name = path.name
            self._logs.append(contents)
        elif isinstance(contents, ServerFile):
            self._served.append(contents)
        elif may_be_a_summary:
            self._summary = (
                pass_on(contents, path.name) if isinstance(contents, TraceMLSummary) else contents
            )
            return
        else:
            raise UnreadableError(f"{path}: a summary cannot be merged; give its run folder")
        self._inputs.append(Input(name=path.name, format=contents.format))

    def readings(self) -> list[Readings]:
        """After `report`. A trace's clock is its own, so it shares no axis with a log."""
        if self._judged:
            return chart_device(self._judged)
        gpus = [gpu for log in self._logs for gpu in log.gpus]
        host = next((log.host for log in self._logs if log.host), None)
        return chart_readings(gpus, host, [its for file in self._served for its in file.scrapes])

    def report(self, run: Report | None) -> Report:
        if self._summary:
            return self._summary
        parts = [run] if run else []
        parts += [diagnose_served(self._served)] if self._served else []
        if self._accounts:
            traced, self._judged = diagnose_traces(self._accounts)
            parts.append(traced)
        parts += [diagnose_logs(self._logs)] if self._logs else []
        report = reduce(combine, parts)
        report["inputs"] = self._inputs
        report["not_measured"][:0] = self._gaps
        return report
