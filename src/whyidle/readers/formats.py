"""Recognizes a file's format by its content, and passes it to the right reader."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log, TraceMLSummary
from whyidle.model.post_mortem import Dump, JobLog
from whyidle.model.serving import ServerFile
from whyidle.model.summary import Report
from whyidle.model.table import Table
from whyidle.model.trace import Trace
from whyidle.readers.json_values import whole_json
from whyidle.readers.logs import LogSearch, limits, notebook, screen
from whyidle.readers.logs.amd.json_objects import holds_amd_json
from whyidle.readers.logs.blocks import blocks_of
from whyidle.readers.logs.lines import JSON_LINE, LONGEST_LINE_CHARS, lines_of
from whyidle.readers.post_mortem import job_log
from whyidle.readers.serving import benchmark, metrics, server_log
from whyidle.readers.stream import InputFile, Progress, open_input
from whyidle.readers.summary import read_summary
from whyidle.readers.tables import feed_within_limits, scan_for_tables, tables_in
from whyidle.readers.traces import PYTORCH_TRACE
from whyidle.readers.trackers import read_export
from whyidle.readers.trackers.export import Export
from whyidle.units import count

_SQLITE_MAGIC = b"SQLite format 3\0"
_JSON_START = re.compile(rb'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:[\[\]{]|$))')
# A summary whose keys were sorted may have more than a chunk before its version.
_SUMMARY_KEY = re.compile(rb'"(?:schema_version|findings)"\s*:')

# A trace or a benchmark's result may quote a monitor's output.
_IS_OF_ANOTHER_TOOL = re.compile(rb'"(?:traceEvents|findings)"|' + benchmark.RESULT_KEY.pattern)

_PICKLE_START = re.compile(rb"\x80[\2-\5]")
_DUMP_KEY = re.compile(rb'"(?:pg_config|profiling_name)"\s*:')
_REPLACEMENT = "\ufffd".encode()
# A file with this share of its first bytes undecodable is not searched for a job's lines.
BINARY_SHARE = 0.1
# A long print is skipped, but no program prints this much with no newline or carriage return.
LONGEST_LINE_BYTES = 16 << 20

_UNKNOWN_FORMAT = (
    "neither a summary, a profiler trace nor a GPU or vmstat log, and it holds no NCCL time-out, "
    "failed rank or server's throughput"
)
_NSYS_REPORT = "an Nsight Systems report; run `nsys export -t sqlite` on it"
_UNSUPPORTED_BY_MAGIC = {
    b"PK\3\4": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first",
    b"\xfd7zXZ": "packed with xz; unpack it first",
    b":W&B": 'the record of a W&B run; sync it, and save run.history(stream="events") as CSV',
    b"BZh": "packed with bzip2; unpack it first",
    b"NVIDIA Tegra Profiler Report": _NSYS_REPORT,
}


class Traces(NamedTuple):
    """The traces in one file, one for each process, and the name of the file's format."""

    format: str
    traces: list[Trace]


class Text(NamedTuple):
    """What stands in a text, such as a job's output. It may hold each of these."""

    tables: list[Table]
    job_log: JobLog | None
    server: ServerFile | None
    log: Log | None
    gaps: list[Gap]

    @property
    def format(self) -> str:
        formats = [part.format for part in (self.job_log, self.server, self.log) if part]
        if self.tables:
            tools = dict.fromkeys(table.tool.value for table in self.tables)
            formats.append(f"the output of {' and '.join(tools)}")
        return ", with ".join(formats)


def read_file(
    path: Path, layout: Layout, progress: Progress | None
) -> Report | TraceMLSummary | Traces | ServerFile | Dump | Export | Text:
    """Return what the file holds. Raise UnreadableError if it is in no supported format."""
    with open_input(path) as opened:
        file = InputFile(path, opened, progress)
        if file.raw_head.startswith(_SQLITE_MAGIC):
            from whyidle.readers.traces.nsys import read_nsys

            return Traces("an Nsight Systems export", read_nsys(file))
        if _PICKLE_START.match(file.raw_head):
            from whyidle.readers.post_mortem.dumps import read_pickled_dump  # It imports msgspec.

            return read_pickled_dump(file)
        if not file.head.strip():
            raise file.error("the file is empty")
        export = read_export(file)
        if export:
            return export
        if notebook.is_a_notebook(file.head):
            file.go_on_with(
                notebook.outputs(whole_json(file, "a notebook", notebook.LARGEST_BYTES))
            )
        elif screen.is_drawn_on_a_screen(file.head):
            drawing = file.chunks("a terminal's screens", screen.LARGEST_BYTES)
            file.go_on_with(screen.screens(drawing, path))
        elif _JSON_START.match(file.head) and not _is_a_log_in_json(file.head):
            return _read_json(file)
        _refuse_unsupported_format(file)
        if metrics.METRIC.search("\n".join(lines_of(file.head))):
            return _read_metrics(file)
        return _read_text(file, layout)


def _is_a_log_in_json(head: bytes) -> bool:
    if holds_amd_json(head) and not _IS_OF_ANOTHER_TOOL.search(head):
        return True
    first, _, rest = head[:LONGEST_LINE_CHARS].partition(b"\n")
    return rest.startswith(b"{") and bool(JSON_LINE.match(first.decode(errors="replace")))


def _read_text(file: InputFile, layout: Layout) -> Text:
    """Search a text for readings, profilers' tables, a server's lines and a stopped job's."""
    is_undecodable = file.head.count(_REPLACEMENT) > BINARY_SHARE * len(file.raw_head)
    if is_undecodable and b"\0" in file.raw_head:  # Text in another encoding has none.
        raise file.error(_UNKNOWN_FORMAT)
    file.limit_lines(LONGEST_LINE_BYTES)
    table_scanner = scan_for_tables(layout)
    job_scanner = job_log.JobLogScanner()
    server_scanner = server_log.ServerLogScanner(file)
    log_search = LogSearch(file, layout)
    for block in blocks_of(file):
        feed_within_limits(table_scanner, block, file)
        job_scanner.feed(block)
        server_scanner.feed(block)
        log_search.feed(block)
    log, refusal = log_search.finish()
    tables, unread = tables_in(file, table_scanner)
    text = Text(tables, job_scanner.finish(), server_scanner.finish(), log, [])
    if not text.format:
        raise unread or refusal or file.error(_UNKNOWN_FORMAT)
    if 2 * table_scanner.taken_count > file.head.count(b"\n"):  # Its rows passed for a log's.
        refusal = None
    for what, problem in (("a table", unread), ("the readings", refusal)):
        if problem:
            why = str(problem).removeprefix(f"{file.path}: ")
            text.gaps.append(Gap(GapId.UNREADABLE_LINES, f"{what} in {file.path.name}", f"{why}."))
    if file.is_cut_short and not (log or text.server):  # Those say so themselves.
        text.gaps.append(file.truncation_gap())
    return text


def _read_json(file: InputFile) -> Report | TraceMLSummary | Traces | ServerFile | Dump:
    if b'"traceEvents"' not in file.head:
        if _DUMP_KEY.search(file.head) and b'"distributedInfo"' not in file.head:
            from whyidle.readers.post_mortem.dumps import read_json_dump

            return read_json_dump(file)
        if _SUMMARY_KEY.search(file.head):
            return read_summary(file)
        if benchmark.RESULT_KEY.search(file.head):
            return benchmark.read_benchmarks(file)
    from whyidle.readers.traces.kineto import read_kineto  # It imports msgspec.

    return Traces(PYTORCH_TRACE, [read_kineto(file)])


def _read_metrics(file: InputFile) -> ServerFile:
    file.limit_lines(LONGEST_LINE_BYTES)
    pieces = limits.whole_lines_of(file, limits.METRICS)
    lines = (line for data, _ in pieces for line in lines_of(data) if line)
    try:
        scrapes, garbled_count = metrics.read_scrapes(lines)
    except metrics.TooManyMetricsError as error:
        raise file.error(str(error)) from None
    if not scrapes:
        cause = "a server's metrics, but none on requests or tokens"
        if garbled_count:
            longest = f"{metrics.LONGEST_SERIES_CHARS:,} characters"
            cause += f"; its lines on those are garbled, or over the limit of {longest}"
        raise file.error(cause)
    gaps = []
    if file.is_cut_short:
        gaps.append(file.truncation_gap())
    if garbled_count:
        what = count(garbled_count, "garbled line")
        gaps.append(Gap(GapId.UNREADABLE_LINES, what=what, why=f"In {file.path.name}."))
    return ServerFile(f"{scrapes[0].server}'s metrics", scrapes, gaps=gaps)


def _refuse_unsupported_format(file: InputFile) -> None:
    """Raise an error that says how to convert the file, if its format is known but not read."""
    if file.raw_head[257:262] == b"ustar":
        raise file.error("a tar archive; unpack it first")
    if file.raw_head.count(b"\0", 0, 1024) > 8 and file.path.suffix in (".nsys-rep", ".qdrep"):
        raise file.error(_NSYS_REPORT)
    if file.raw_head.startswith(b"PK") and b"data.pkl" in file.raw_head[:1024]:
        raise file.error("a file of torch.save, such as a checkpoint; nothing in it was run")
    for magic, cause in _UNSUPPORTED_BY_MAGIC.items():
        if file.raw_head.startswith(magic):
            raise file.error(cause)
