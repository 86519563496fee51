"""Tells a file's format by its content, and reads it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log, TraceMLSummary
from whyidle.model.serving import ServerFile
from whyidle.model.summary import Report
from whyidle.model.trace import Trace
from whyidle.readers.logs import LARGEST_BYTES, lines_of, read_log
from whyidle.readers.serving import benchmark, metrics
from whyidle.readers.stream import Progress, Source
from whyidle.readers.summary import read_summary
from whyidle.units import count

_SQLITE = b"SQLite format 3\0"
_JSON = re.compile(rb'\s*(?:\{\s*(?:["}]|$)|\[\s*(?:[\[\]{]|$))')
# A summary whose keys were sorted may have more than a chunk before its version.
_SUMMARY = re.compile(rb'"(?:schema_version|findings)"\s*:')
_PACKED = {
    b"PK\3\4": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first",
    b"\xfd7zXZ": "packed with xz; unpack it first",
    b"BZh": "packed with bzip2; unpack it first",
    b"NVIDIA Tegra Profiler Report": "an Nsight Systems report; run `nsys export -t sqlite` on it",
}


class Traces(NamedTuple):
    format: str
    traces: list[Trace]


def read_file(
    path: Path, layout: Layout, progress: Progress | None
) -> Report | TraceMLSummary | Traces | Log | ServerFile:
    with path.open("rb") as file:
        source = Source(path, file, progress)
        if not source.head.strip():
            raise source.refusal("the file is empty")
        if source.head.startswith(_SQLITE):
            from whyidle.readers.traces.nsys import read_nsys

            return Traces("an Nsight Systems export", read_nsys(source))
        if _JSON.match(source.head):
            if _SUMMARY.search(source.head) and b'"traceEvents"' not in source.head:
                return read_summary(source)
            if benchmark.SIGN.search(source.head) and b'"traceEvents"' not in source.head:
                return benchmark.read_benchmarks(source)
            from whyidle.readers.traces.kineto import read_kineto  # It imports msgspec.

            return Traces("a PyTorch profiler trace", [read_kineto(source)])
        cause = _what_else(source)
        if cause is None and metrics.METRIC.search("\n".join(lines_of(source.head))):
            return _read_metrics(source)
        if cause is None and (log := read_log(source, layout)):
            return log
        raise source.refusal(cause or "neither a summary, a profiler trace nor a GPU or vmstat log")


def _read_metrics(source: Source) -> ServerFile:
    data = b"".join(source.chunks("a server's metrics", LARGEST_BYTES))
    scrapes, garbled = metrics.read_scrapes(lines_of(data))
    if not scrapes:
        raise source.refusal("a server's metrics, but none on requests or tokens")
    gaps = [source.truncation()] if source.is_cut_short else []
    if garbled:
        gaps.append(
            Gap(
                GapId.UNREADABLE_LINES,
                what=count(garbled, "garbled line"),
                why=f"In {source.path.name}.",
            )
        )
    return ServerFile(f"{scrapes[0].server}'s metrics", scrapes, gaps=gaps)


def _what_else(source: Source) -> str | None:
    if source.head[257:262] == b"ustar":
        return "a tar archive; unpack it first"
    if source.head.count(b"\0", 0, 1024) > 8 and source.path.suffix in (".nsys-rep", ".qdrep"):
        return _PACKED[b"NVIDIA Tegra Profiler Report"]
    if b"====NVSMI LOG====" in source.head[:1024]:
        return "the text of `nvidia-smi -q`; add -x to get XML"
    return next((what for magic, what in _PACKED.items() if source.head.startswith(magic)), None)
