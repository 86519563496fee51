"""Reads the JSON that torch.profiler writes."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from whyidle.model.gaps import Gap, GapId
from whyidle.model.trace import COPY, KERNEL, MEMSET, Card, DeviceEvents, Events, Trace
from whyidle.readers.stream import InputFile
from whyidle.readers.traces.columns import Numbering, Table, origin_of
from whyidle.readers.traces.json_stream import Event, EventStream
from whyidle.units import count

# Categories, in every generation's spelling.
_DEVICE_KINDS: dict[str | None, int] = {
    **dict.fromkeys(("kernel", "Kernel"), KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), COPY),
    **dict.fromkeys(("gpu_memset", "Memset"), MEMSET),
}
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime", "xpu_driver")
_RANGES = ("cpu_op", "user_annotation", "Operator", "overhead")
_FRAMES = "python_function"
_COUNTERS = "cuda_profiler_range"
_LEGACY_PROCESS = "CPU functions"  # Before Kineto, events had no category.


class _Tables:
    def __init__(self) -> None:
        self.names, self._lanes = Numbering(), Numbering()
        self.work = Table(DeviceEvents)
        self.calls, self.ranges, self.frames = Table(Events), Table(Events), Table(Events)
        self.counts_only = False

    def add(self, events: list[Event]) -> None:
        groups: list[list[Event]] = [[] for _ in range(6)]
        work, calls, ranges, frames, counters, others = groups
        routes: dict[str | None, list[Event]] = {
            **dict.fromkeys(_DEVICE_KINDS, work),
            **dict.fromkeys(_CALLS, calls),
            **dict.fromkeys(_RANGES, ranges),
            _FRAMES: frames,
            _COUNTERS: counters,
        }
        for event in events:
            if event.ph == "X":
                routes.get(event.cat, others).append(event)
        ranges += [event for event in others if event.pid == _LEGACY_PROCESS]
        self.counts_only |= bool(counters)
        self._add(
            self.work,
            work,
            key=_keys(work),
            kind=[_DEVICE_KINDS[event.cat] for event in work],
            device=[_device_of(event) for event in work],
            size_bytes=[event.args.size_bytes or 0 for event in work],
        )
        self._add(self.calls, calls, key=_keys(calls))
        self._add(self.ranges, ranges, key=_numbered(self.names, ranges, "args.stack"))
        self._add(self.frames, frames)

    def _add(self, table: Table[Any], events: list[Event], **others: Any) -> None:
        if events:
            table.add(
                np.fromiter(_each(events, "ts"), float),
                np.fromiter(_each(events, "dur"), float),
                name=_numbered(self.names, events, "name"),
                lane=_numbered(self._lanes, events, "tid"),
                **others,
            )


def _each(events: list[Event], attribute: str) -> Iterable[Any]:
    return map(attrgetter(attribute), events)


def _numbered(numbering: Numbering, events: list[Event], attribute: str) -> Any:
    return np.fromiter(map(numbering.__getitem__, _each(events, attribute)), np.int32)


def _keys(events: list[Event]) -> list[int]:
    return [key & 0x7FFF_FFFF_FFFF_FFFF for key in _each(events, "args.correlation")]


def _device_of(event: Event) -> int:
    device = event.pid if event.args.device is None else event.args.device
    return device if isinstance(device, int) and 0 <= device < 1 << 31 else 0


def read_kineto(file: InputFile) -> Trace:
    stream, tables = EventStream(file), _Tables()
    for events in stream:
        tables.add(events)
    each = tables.work, tables.calls, tables.ranges, tables.frames
    origin_us = origin_of(*each)
    is_cut_short = file.is_cut_short or not stream.is_closed
    if origin_us is None:
        raise file.error(
            "a trace that is cut short or damaged before its first event"
            if is_cut_short
            else "JSON that holds none of the PyTorch profiler's events"
        )
    ranks = stream.header("distributedInfo")
    trace = Trace(
        work=tables.work.finish(origin_us),
        calls=tables.calls.finish(origin_us),
        ranges=tables.ranges.finish(origin_us),
        frames=tables.frames.finish(origin_us),
        names=tables.names.texts,
        origin_us=origin_us + (_whole(stream.header("baseTimeNanoseconds")) or 0) / 1000,
        rank=_whole(_field(ranks, "rank")),
        world_size=_whole(_field(ranks, "world_size"), largest=1 << 20),
        cards=_cards(stream.header("deviceProperties")),
        counts_only=tables.counts_only,
        is_cut_short=is_cut_short,
    )
    name = file.path.name
    if is_cut_short:
        trace.gaps.append(file.truncation_gap())
    if lost := stream.damaged_count + sum(table.dropped for table in each):
        why = f"In {name}, they are not valid JSON or have impossible times. The rest was read."
        trace.gaps.append(Gap(GapId.DAMAGED_EVENTS, what=count(lost, "damaged event"), why=why))
    return trace


def _field(fields: Any, name: str) -> Any:
    return fields.get(name) if isinstance(fields, dict) else None


def _whole(value: Any, largest: int = 1 << 63) -> int | None:
    return value if isinstance(value, int) and 0 <= value < largest else None


def _cards(properties: Any) -> dict[int, Card]:
    cards = {}
    for position, fields in enumerate(properties if isinstance(properties, list) else ()):
        name, number = _field(fields, "name"), _whole(_field(fields, "id"))
        cards[position if number is None else number] = Card(
            name if name and isinstance(name, str) else None, _whole(_field(fields, "computeMajor"))
        )
    return cards
