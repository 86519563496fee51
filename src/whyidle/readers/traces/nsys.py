"""Reads the SQLite export of an Nsight Systems report, as a trace for each process."""

from __future__ import annotations

import contextlib
import re
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from whyidle.model.trace import COPY, GRAPH, KERNEL, MEMSET, Card, DeviceEvents, Events, Trace
from whyidle.readers.stream import InputFile
from whyidle.readers.traces.columns import Numbering, Table, origin_of

ROWS_AT_ONCE = 50_000
# A global id holds a thread in its lowest bits, and its process above them.
THREAD_BITS = 24

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
# CUPTI's numbers, as the words that torch.profiler uses.
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH"}
_MEMORIES = {0: "Pageable", 1: "Pinned", 2: "Device", 4: "Managed"}
# An API's version, and what emit_nvtx adds to an operator's name.
_SUFFIX = re.compile(r"(?:_v\d+|_ptsz|_ptds)+$|, (?:seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)


def read_nsys(file: InputFile) -> list[Trace]:
    try:
        with _on_disk(file) as path, contextlib.closing(_connect(path)) as database:
            traces = _Export(database).traces()
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise file.error(f"a damaged SQLite database ({error})") from None
    if not traces:
        raise file.error(
            "an SQLite database with no CUDA events; record with `nsys profile -t cuda,nvtx`"
        )
    return traces


@contextlib.contextmanager
def _on_disk(file: InputFile) -> Iterator[Path]:
    if file.path.is_file() and not file.is_gzipped:
        yield file.path
        return
    with tempfile.NamedTemporaryFile(suffix=".sqlite") as copy:
        copy.writelines(file.raw_chunks("a trace"))
        copy.flush()
        yield Path(copy.name)


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
    database.text_factory = lambda data: data.decode(errors="replace")
    return database


class _Process:
    def __init__(self) -> None:
        self.work, self.calls, self.ranges = Table(DeviceEvents), Table(Events), Table(Events)


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # Tables only: a view could run for ever.
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {name for (name,) in listed}
        self._names = Numbering()
        self._strings = dict(row for rows in self._rows("StringIds", "id", "value") for row in rows)
        self._processes: defaultdict[int, _Process] = defaultdict(_Process)

    def traces(self) -> list[Trace]:
        self._read_work("KERNEL", KERNEL, self._strings.get, "demangledName")
        self._read_work("MEMCPY", COPY, _copy_name, "copyKind", "srcKind", "dstKind")
        self._read_work("MEMSET", MEMSET, lambda _: "Memset", "memKind")
        self._read_work("GRAPH_TRACE", GRAPH, lambda _: "CUDA graph", "graphId")
        self._read_host("calls", _ACTIVITY + "RUNTIME", "text", "nameId")
        self._read_host("ranges", "NVTX_EVENTS", "text", "textId")
        busy = [its for its in self._processes.values() if origin_of(its.work) is not None]
        calling = [its for its in self._processes.values() if origin_of(its.calls) is not None]
        cards = {
            number: Card(name, capability)
            for rows in self._rows("TARGET_INFO_GPU", "id", "name", "computeMajor")
            for number, name, capability in rows
            if isinstance(name, str) and isinstance(capability, int | None)
        }
        return [self._trace(process, cards) for process in busy or calling[:1]]

    def _trace(self, process: _Process, cards: dict[int, Card]) -> Trace:
        origin_us = origin_of(process.work, process.calls, process.ranges) or 0.0
        return Trace(
            work=process.work.finish(origin_us),
            calls=process.calls.finish(origin_us),
            ranges=process.ranges.finish(origin_us),
            frames=Table(Events).finish(origin_us),
            names=self._names.texts,
            origin_us=origin_us,
            cards=cards,
        )

    def _rows(self, table: str, *columns: str) -> Iterator[list[Any]]:
        """Versions differ. A table that is absent has no rows, and a column is NULL."""
        if table in self._tables:
            present = {row[1] for row in self._database.execute(f"PRAGMA table_info({table})")}
            chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns)
            cursor = self._database.execute(f"SELECT {chosen} FROM {table}")
            while rows := cursor.fetchmany(ROWS_AT_ONCE):
                yield rows

    def _read_work(self, table: str, kind: int, name_of: Callable[..., Any], *naming: str) -> None:
        facts = "start", "end", "globalPid", "correlationId", "streamId", "deviceId", "bytes"
        for rows in self._rows(_ACTIVITY + table, *facts, *naming):
            _, _, _, key, lane, device, size_bytes = numbers = _numbers(rows, len(facts))
            names = [self._names[name_of(*row[len(facts) :])] for row in rows]
            others = {"kind": np.full(len(rows), kind), "device": device, "size_bytes": size_bytes}
            self._add("work", numbers, name=np.array(names), lane=lane, key=key, **others)

    def _read_host(self, into: str, table: str, *naming: str) -> None:
        facts = "start", "end", "globalTid", "correlationId"
        for rows in self._rows(table, *facts, *naming):
            numbers = _numbers(rows, len(facts))
            texts = (text or self._strings.get(number) or "" for *_, text, number in rows)
            names = np.array([self._names[_SUFFIX.sub("", text)] for text in texts])
            lane = numbers[2] & (1 << THREAD_BITS) - 1
            self._add(into, numbers, name=names, lane=lane, key=numbers[3])

    def _add(self, into: str, numbers: Any, **columns: Any) -> None:
        start_ns, end_ns, process = numbers[0], numbers[1], numbers[2] >> THREAD_BITS
        for number in np.unique(process):
            own = (process == number) & (end_ns >= start_ns)  # An NVTX mark has no end.
            getattr(self._processes[int(number)], into).add(
                start_ns[own] / 1000,
                (end_ns - start_ns)[own] / 1000,
                **{name: column[own] for name, column in columns.items()},
            )


def _numbers(rows: list[Any], count: int) -> Any:
    return np.array([[cell or 0 for cell in row[:count]] for row in rows], np.int64).T


def _copy_name(direction: int, source: int, target: int) -> str:
    ends = " -> ".join(_MEMORIES.get(memory, "Unknown") for memory in (source, target))
    return f"Memcpy {_DIRECTIONS.get(direction, 'DtoD')} ({ends})"
