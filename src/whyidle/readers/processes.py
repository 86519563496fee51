"""Builds the job's processes from their journals, each with its loader's workers."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from whyidle.model.run import (
    Fetches,
    Loader,
    Process,
    Recompile,
    Samples,
    Series,
    Settings,
    Worker,
)
from whyidle.model.stack import Frame, Stack
from whyidle.readers.journals import Contents, Lane, series_of

_SWITCHES = ("autocast", "tf32", "cudnn_benchmark", "launch_blocking", "gpu_build")

Workers = dict[tuple[str, int], Worker | None]  # By host and process id.


def read_processes(journals: list[Contents], cwd: str | None) -> list[Process]:
    readers = [_Reader(contents, cwd) for contents in journals if contents.notes or contents.lanes]
    workers: Workers = {}
    trainers = []
    for reader in readers:
        if reader.all("is_worker"):
            workers[reader.host, reader.pid] = reader.as_worker()
        else:
            trainers.append(reader)
    return [reader.as_process(workers) for reader in trainers]


class _Reader:
    def __init__(self, contents: Contents, cwd: str | None) -> None:
        self.all, self._last, self._contents = contents.all, contents.last, contents
        self._cwd = cwd
        self.header = header = contents.last("header")
        self.host: str = header.get("host", "unknown")
        self.pid: int = header.get("pid", 0)
        self._origin_s = header.get("unix_s", 0.0) - header.get("clock_us", 0) / 1e6
        frames = {note["key"]: self._frame(note) for note in self.all("frame")}
        self._stacks: dict[int, Stack] = {
            note["key"]: tuple(frames[key] for key in note["frames"] if key in frames)
            for note in self.all("stack")
        }

    def as_worker(self) -> Worker | None:
        for lane in self._contents.lanes:
            if lane.fetches is not None:
                return Worker(Fetches(*lane.fetches), self._samples(lane), self._vitals())
        return None

    def as_process(self, workers: Workers) -> Process:
        identity, ending = self._last("identity"), self._last("exit")
        timelines = [
            replace(
                lane.timeline,
                samples=self._samples(lane),
                fetches=None if lane.fetches is None else Fetches(*lane.fetches),
            )
            for lane in self._contents.lanes
            if lane.timeline
        ]
        first_us = min((int(timeline.host_us[0]) for timeline in timelines), default=0)
        return Process(
            pid=self.pid,
            host=self.host,
            clock_origin_unix_s=self._origin_s,
            started_unix_s=self.header.get("started_unix_s", self._origin_s + first_us / 1e6),
            import_torch_s=self.header.get("import_torch_s"),
            ended_unix_s=ending.get("unix_s"),
            error=ending.get("error"),
            error_where=self._short(ending.get("where")),
            rank=identity.get("rank"),
            device=identity.get("device"),
            gpu_uuids=identity.get("gpu_uuids", []),
            visible_gpus=identity.get("visible_gpus"),
            device_total_bytes=identity.get("device_total_bytes"),
            compute_capability=identity.get("compute_capability"),
            timelines=timelines,
            loaders={note["key"]: self._loader(note) for note in self.all("loader")},
            workers={
                note["key"]: [workers.get((self.host, pid)) for pid in note["pids"]]
                for note in self.all("workers")
            },
            span_names={note["key"]: note["title"] for note in self.all("span")},
            lines={note["key"]: self._short(note["title"]) for note in self.all("line")},
            model_calls=[self._frame(note) for note in self.all("model_call")],
            new_shapes_us=[note["at_us"] for note in self.all("new_shape")],
            compiles_us=self._compiles_us(),
            recompiles=[
                Recompile(n["at_us"], n["function"], self._short(n["where"]), n["reason"])
                for n in self.all("recompile")
            ],
            settings=self._settings(),
            vitals=self._vitals(),
            failed_hooks={note["hook"]: note["reason"] for note in self.all("hook_failed")},
        )

    def _short(self, path: str | None) -> str | None:
        prefix = self._cwd.rstrip(os.sep) + os.sep if self._cwd else ""
        return path.removeprefix(prefix) if path else None

    def _frame(self, note: dict[str, Any]) -> Frame:
        return Frame(
            note["function"],
            note.get("module"),
            self._short(note.get("file")),
            note.get("line") or 0,
            note.get("offset", 0),
            *(
                frozenset(note.get(name, ()))
                for name in ("uses", "function_uses", "feeds", "fed_by")
            ),
        )

    def _samples(self, lane: Lane) -> Samples | None:
        if lane.samples is None:
            return None
        host_us, mark, stack, state, elapsed_us, gc_us = lane.samples
        return Samples(host_us, mark, stack, state, elapsed_us, gc_us, self._stacks)

    def _loader(self, note: dict[str, Any]) -> Loader:
        return Loader(
            where=self._short(note["where"]),
            workers=note["workers"],
            persistent=note["persistent"],
            built_at=self._short(note.get("built_at")),
            pins=note.get("pins", False),
            iterable=note.get("iterable", False),
        )

    def _vitals(self) -> Series | None:
        notes = self.all("vitals")
        return series_of([{**n, "unix_s": self._origin_s + n["at_us"] / 1e6} for n in notes])

    def _settings(self) -> Settings:
        seen, models = self.all("settings"), self.all("model")
        float32 = sum(model["float32_weights"] for model in models)
        weights = float32 + sum(model["other_weights"] for model in models)
        return Settings(
            **{name: any(note[name] for note in seen) for name in _SWITCHES if seen},
            float32_share=float32 / weights if weights else None,
            convolutional=any(model["convolutional"] for model in models),
            anomaly_switch=self._short(self._last("anomaly_switch").get("title")),
        )

    def _compiles_us(self) -> list[tuple[int, int]]:
        intervals, began_us = [], None
        for note in self._contents.notes:
            if note["note"] == "compile_began" and began_us is None:
                began_us = note["at_us"]
            elif note["note"] == "compile_ended" and began_us is not None:
                intervals.append((began_us, note["at_us"]))
                began_us = None
        return intervals
