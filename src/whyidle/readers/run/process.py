"""Builds one of the job's processes, or a loader's worker, from its journal."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from whyidle.model.run import (
    Collective,
    Fetches,
    Loader,
    Process,
    Recompile,
    Samples,
    Series,
    Settings,
    Timeline,
    Worker,
)
from whyidle.model.stack import Frame, Stack
from whyidle.readers.run.blocks import Contents, Lane, series_of

_SWITCHES = ("autocast", "tf32", "cudnn_benchmark", "launch_blocking", "gpu_build")


class ProcessReader:
    def __init__(self, contents: Contents, cwds: dict[str, str]) -> None:
        self.all, self._last, self.contents = contents.all, contents.last, contents
        self.is_worker = bool(contents.last("is_worker"))
        self.header = header = contents.last("header")
        self.host: str = header.get("host", "unknown")
        self.pid: int = header.get("pid", 0)
        self._cwd = cwds.get(self.host) or next(iter(cwds.values()), None)
        self._origin_s = header.get("unix_s", 0.0) - header.get("clock_us", 0) / 1e6

    def as_worker(self) -> Worker | None:
        for lane in self.contents.lanes():
            if lane.fetches is not None:
                return Worker(Fetches(*lane.fetches), self._samples(lane), self._vitals())
        return None

    def unpack(
        self, process: Process, worker: Callable[[str, int], Worker | None], with_causes: bool
    ) -> Process:
        lanes = self.contents.lanes(with_causes)
        timelines = [self._timeline(lane, lane.timeline) for lane in lanes if lane.timeline]
        process = replace(process, unpack=None, digest=None, timelines=timelines)
        if with_causes:
            process.workers = {
                note["key"]: [worker(self.host, pid) for pid in note["pids"]]
                for note in self.all("workers")
            }
            process.model_calls = [self._frame(note) for note in self.all("model_call")]
            process.new_shapes_us = [note["at_us"] for note in self.all("new_shape")]
            process.usage = self._vitals()
            process.losses = {note["index"]: note["value"] for note in self.all("loss")}
            process.losses_are_scaled = bool(self.all("losses_are_scaled"))
            process.setups_us = {}
            for note in self.all("setup"):
                times_us = note["began_us"], note["ended_us"]
                process.setups_us.setdefault(note["what"], []).append(times_us)
            first = self._last("first_input")
            process.conditions = first.get("conditions", {})
            process.takes_tokens = first.get("is_whole", False)
        return process

    def _timeline(self, lane: Lane, timeline: Timeline) -> Timeline:
        fetches = None if lane.fetches is None else Fetches(*lane.fetches)
        return replace(timeline, samples=self._samples(lane), fetches=fetches)

    def failures(self) -> list[dict[str, Any]]:
        return [{**note, "where": self._short(note["where"])} for note in self.all("failure")]

    def as_process(self) -> Process:
        identity, ending, joined = self._last("identity"), self._last("exit"), self._last("joined")
        last_us, left_unix_s = self.contents.last_time_us(), self._last("left").get("unix_s")
        return Process(
            pid=self.pid,
            host=self.host,
            clock_origin_unix_s=self._origin_s,
            started_unix_s=self.header.get("started_unix_s", self.header.get("unix_s", 0.0)),
            import_torch_s=self.header.get("import_torch_s"),
            ended_unix_s=ending.get("unix_s"),
            last_seen_unix_s=None if last_us is None else self._origin_s + last_us / 1e6,
            error=ending.get("error"),
            error_where=self._short(ending.get("where")),
            rank=joined.get("rank", identity.get("rank")),
            world_size=joined.get("ranks"),
            joined_unix_s=joined.get("unix_s"),
            left_unix_s=left_unix_s if (left_unix_s or 0) > joined.get("unix_s", 0) else None,
            collectives={note["key"]: self._collective(note) for note in self.all("collective")},
            device=identity.get("device"),
            gpu_uuids=identity.get("gpu_uuids", []),
            visible_gpus=identity.get("visible_gpus"),
            device_total_bytes=identity.get("device_total_bytes"),
            compute_capability=identity.get("compute_capability"),
            loaders={note["key"]: self._loader(note) for note in self.all("loader")},
            span_names={note["key"]: note["title"] for note in self.all("span")},
            lines={note["key"]: self._short(note["title"]) for note in self.all("line")},
            compiles_us=self._compiles_us(),
            recompiles=[
                Recompile(n["at_us"], n["function"], self._short(n["where"]), n["reason"])
                for n in self.all("recompile")
            ],
            settings=self._settings(),
            profiled_from_us=self._last("profile_began").get("at_us"),
            why_not_profiled=self._last("not_profiled").get("why"),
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

    @cached_property
    def _stacks(self) -> dict[int, Stack]:
        frames = {note["key"]: self._frame(note) for note in self.all("frame")}
        return {
            note["key"]: tuple(frames[key] for key in note["frames"] if key in frames)
            for note in self.all("stack")
        }

    def _collective(self, note: dict[str, Any]) -> Collective:
        operation, _, where = note["title"].partition(" ")
        return Collective(operation, self._short(where))

    def _loader(self, note: dict[str, Any]) -> Loader:
        return Loader(
            where=self._short(note["where"]),
            workers=note["workers"],
            persistent=note["persistent"],
            built_at=self._short(note.get("built_at")),
            pins=note.get("pins", False),
            iterable=note.get("iterable", False),
            prefetch=note.get("prefetch"),
            file_system=note.get("file_system"),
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
            autocast_dtype=next(filter(None, (note.get("dtype") for note in seen)), None),
            float32_share=float32 / weights if weights else None,
            largest_model_weights=max(
                (model["float32_weights"] + model["other_weights"] for model in models), default=0
            ),
            convolutional=any(model["convolutional"] for model in models),
            anomaly_switch=self._short(self._last("anomaly_switch").get("title")),
        )

    def _compiles_us(self) -> list[tuple[int, int]]:
        intervals, began_us = [], None
        notes = self.all("compile_began") + self.all("compile_ended")
        for note in sorted(notes, key=lambda note: note["at_us"]):
            if note["note"] == "compile_began" and began_us is None:
                began_us = note["at_us"]
            elif note["note"] == "compile_ended" and began_us is not None:
                intervals.append((began_us, note["at_us"]))
                began_us = None
        return intervals
