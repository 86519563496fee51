"""Builds one of the job's processes, or a DataLoader worker, from its journal."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from whyidle.model.arrays import Ints
from whyidle.model.process import (
    Attachment,
    Collective,
    Loader,
    Process,
    ProcessGroup,
    Recompile,
    Settings,
    Tables,
    Worker,
)
from whyidle.model.readings import Series
from whyidle.model.stack import Frame, Loop, Stack
from whyidle.model.timeline import Fetches, Samples, Timeline
from whyidle.readers.run.blocks import Contents, ThreadTables
from whyidle.readers.run.excerpts import Plan
from whyidle.readers.run.folded_fetches import Requested, requested_in

_SWITCHES = ("autocast", "tf32", "cudnn_benchmark", "launch_blocking", "gpu_build")


class ProcessReader:
    """Reads one journal's notes at once, and its much larger tables only in `unpack`."""

    def __init__(self, contents: Contents, cwds: dict[str, str]) -> None:
        self._contents = contents
        self._all = contents.all
        self._last = contents.last
        self.is_worker = bool(contents.last("is_worker"))
        header = contents.last("header")
        self._header = header
        self.host: str = header.get("host", "unknown")
        self.pid: int = header.get("pid", 0)
        self._cwd = cwds.get(self.host) or next(iter(cwds.values()), None)
        self._origin_unix_s = header.get("unix_s", 0.0) - header.get("clock_us", 0) / 1e6

    def as_worker(self, requested: Requested) -> Worker | None:
        """Return the DataLoader worker, or None if it fetched no batch."""
        for fetches, samples in self._contents.fetching_threads(requested):
            return Worker(fetches, self._samples(samples), self._usage(), self._notes)
        return None

    def unpack(
        self,
        process: Process,
        workers: Callable[[str, int], ProcessReader | None],
        with_causes: bool,
    ) -> Process:
        """Return a copy with its timelines. `with_causes` adds stacks, workers and usage."""
        # A pipeline's stages are compared step by step, so they need every mark.
        is_a_stage = any(call.is_point_to_point for call in process.collectives.values())
        readers: dict[int, ProcessReader] = {}
        if with_causes:
            pids = (pid for note in self._all("workers") for pid in note["pids"])
            readers = {pid: reader for pid in pids if (reader := workers(self.host, pid))}
        plan = None
        if not is_a_stage:
            noted_us = partial(self._noted_moments_us, process, readers)
            plan = Plan(noted_us, has_peers=bool(process.collectives))
        read = partial(self._tables, process.loaders, readers, with_causes)
        process = replace(process, unpack=None, digest=None, **read(plan)._asdict())
        if plan and any(timeline.excerpt for timeline in process.timelines):
            process.whole_tables = partial(read, None)
            process.tables_cut_at_first_work = partial(read, plan._replace(cuts_at_first_work=True))
        if not with_causes:
            return process
        process.model_calls = [self._frame(note) for note in self._all("model_call")]
        process.new_shapes_us = [note["at_us"] for note in self._all("new_shape")]
        process.usage = self._usage()
        process.notes = self._notes
        process.losses = {note["index"]: note["value"] for note in self._all("loss")}
        process.losses_are_scaled = bool(self._all("losses_are_scaled"))
        process.setups_us = {}
        for note in self._all("setup"):
            times_us = (note["began_us"], note["ended_us"])
            process.setups_us.setdefault(note["what"], []).append(times_us)
        first_input = self._last("first_input")
        process.conditions = first_input.get("conditions", {})
        process.takes_tokens = first_input.get("is_whole", False)
        return process

    def _tables(
        self,
        loaders: dict[int, Loader],
        workers: dict[int, ProcessReader],
        with_causes: bool,
        plan: Plan | None,
        until_us: float = math.inf,
    ) -> Tables:
        timelines = [
            self._timeline(tables, tables.timeline)
            for tables in self._contents.threads(with_causes, plan, until_us)
            if tables.timeline
        ]
        if not with_causes:
            return Tables(timelines, {})
        requested = requested_in(timelines, loaders)
        by_pid = {pid: reader.as_worker(requested) for pid, reader in workers.items()}
        by_pass = {
            note["key"]: list(map(by_pid.get, note["pids"])) for note in self._all("workers")
        }
        return Tables(timelines, by_pass)

    def _noted_moments_us(
        self, process: Process, workers: dict[int, ProcessReader]
    ) -> list[list[int]]:
        """Return, for each kind of note, the times of the steps that it tells more of."""
        kinds = [
            [note["at_us"] for note in self._all(name)]
            for name in ("tokens", "pad_id", "new_shape", "decoder_input")
        ]
        kinds.append([began_us for began_us, _ in process.compiles_us])
        kinds += [[span_us[0]] for span_us in process.sampled_us]  # They are few, and all needed.
        # Only some passes have their workers recorded, and each of those must be seen.
        kinds.append(
            [at for worker in workers.values() for at in worker._contents.first_fetches_us()]
        )
        return kinds

    def _timeline(self, tables: ThreadTables, timeline: Timeline) -> Timeline:
        fetches = None
        if tables.fetches is not None:
            fetches = Fetches(*tables.fetches)
        return replace(timeline, samples=self._samples(tables.samples), fetches=fetches)

    def failures(self) -> list[dict[str, Any]]:
        """Return this process's notes on its children that failed."""
        return [{**note, "where": self._relative(note["where"])} for note in self._all("failure")]

    def as_process(self) -> Process:
        """Return the process as its notes describe it, without its timelines."""
        identity = self._last("identity")
        ending = self._last("exit")
        joined = self._last("joined")
        last_us = self._contents.last_time_us()
        left_unix_s = self._last("left").get("unix_s")
        if (left_unix_s or 0) <= joined.get("unix_s", 0):  # It has joined a process group since.
            left_unix_s = None
        return Process(
            pid=self.pid,
            host=self.host,
            clock_origin_unix_s=self._origin_unix_s,
            started_unix_s=self._header.get("started_unix_s", self._header.get("unix_s", 0.0)),
            import_torch_s=self._header.get("import_torch_s"),
            ended_unix_s=ending.get("unix_s"),
            last_seen_unix_s=None if last_us is None else self._origin_unix_s + last_us / 1e6,
            error=ending.get("error"),
            error_where=self._relative(ending.get("where")),
            rank=joined.get("rank", identity.get("rank")),
            world_size=joined.get("ranks"),
            joined_unix_s=joined.get("unix_s"),
            left_unix_s=left_unix_s,
            collectives={note["key"]: self._collective(note) for note in self._all("collective")},
            device=identity.get("device"),
            gpu_uuids=identity.get("gpu_uuids", []),
            visible_gpus=identity.get("visible_gpus"),
            device_total_bytes=identity.get("device_total_bytes"),
            compute_capability=identity.get("compute_capability"),
            loaders={note["key"]: self._loader(note) for note in self._all("loader")},
            span_names={note["key"]: note["title"] for note in self._all("span")},
            lines={note["key"]: self._relative(note["title"]) for note in self._all("line")},
            compiles_us=self._compiles_us(),
            recompiles=[
                Recompile(
                    note["at_us"], note["function"], self._relative(note["where"]), note["reason"]
                )
                for note in self._all("recompile")
            ],
            settings=self._settings(),
            sampled_us=[
                (note["began_us"], note["ended_us"], note["own_us"])
                for note in self._all("sampled")
            ],
            profiled_from_us=self._last("profile_began").get("at_us"),
            why_not_profiled=self._last("not_profiled").get("why"),
            failed_hooks={note["hook"]: note["reason"] for note in self._all("hook_failed")},
            **self._seen_from_outside(),
        )

    def _seen_from_outside(self) -> dict[str, Any]:
        """Return the fields of a process that `whyidle attach` sampled. It has no marks."""
        note = self._last("attached")
        if not note:
            return {}
        threads = filter(None, (self._samples(each.samples) for each in self._contents.threads()))
        attachment = Attachment(
            threads=list(threads),
            rate_hz=note["rate_hz"],
            delay_us=note["delay_us"],
            has_ended=note["has_ended"],
            worker_of=note["worker_of"],
            worker_count=note["worker_count"],
            worker_births_us=note["worker_births_us"],
            loaders={self._relative(line) or "": names for line, names in note["loaders"].items()},
            training_files=frozenset(map(self._relative, note["training_files"])),
            unread_files=note["unread_files"],
            updating_lines=frozenset(map(self._relative, note["updating_lines"])),
            is_stopped=note["is_stopped"],
        )
        return {"attachment": attachment, "usage": self._usage()}

    def _notes(self, name: str) -> list[dict[str, Any]]:
        notes = self._all(name)
        for note in notes:
            if "where" in note:
                note["where"] = self._relative(note["where"])
            if "stack" in note:
                note["stack"] = self._stacks.get(note["stack"], ())
        return notes

    def _relative(self, path: str | None) -> str | None:
        """Return the path relative to the job's working directory, if it lies inside that."""
        if not path:
            return None
        if not self._cwd:
            return path
        return path.removeprefix(self._cwd.rstrip(os.sep) + os.sep)

    def _frame(self, note: dict[str, Any]) -> Frame:
        return Frame(
            note["function"],
            note.get("module"),
            self._relative(note.get("file")),
            note.get("line") or 0,
            note.get("offset", 0),
            uses=frozenset(note.get("uses", ())),
            function_uses=frozenset(note.get("function_uses", ())),
            feeds=frozenset(note.get("feeds", ())),
            fed_by=frozenset(note.get("fed_by", ())),
            loops=tuple(map(_loop, note.get("loops", ()))),
            origin=note.get("origin"),
            is_a_call=note.get("is_a_call", False),
        )

    def _samples(self, rows: Ints | None) -> Samples | None:
        if rows is None:
            return None
        host_us, mark, stack, state, elapsed_us, gc_us = rows
        return Samples(host_us, mark, stack, state, elapsed_us, gc_us, self._stacks)

    @cached_property
    def _stacks(self) -> dict[int, Stack]:
        frames = {note["key"]: self._frame(note) for note in self._all("frame")}
        return {
            note["key"]: tuple(frames[key] for key in note["frames"] if key in frames)
            for note in self._all("stack")
        }

    def _collective(self, note: dict[str, Any]) -> Collective:
        operation, _, where = note["title"].partition(" ")
        group = None
        if note.get("ranks"):
            group = ProcessGroup(tuple(range(*bounds) for bounds in note["ranks"]), note["group"])
        return Collective(
            operation, self._relative(where), group, note.get("peer"), note.get("awaits")
        )

    def _loader(self, note: dict[str, Any]) -> Loader:
        return Loader(
            where=self._relative(note["where"]),
            workers=note["workers"],
            persistent=note["persistent"],
            built_at=self._relative(note.get("built_at")),
            pins=note.get("pins", False),
            iterable=note.get("iterable", False),
            prefetch=note.get("prefetch"),
            file_system=note.get("file_system"),
        )

    def _usage(self) -> Series | None:
        columns = self._contents.columns("vitals")
        if not columns:
            return None
        return Series(self._origin_unix_s + columns["at_us"] / 1e6, columns)

    def _settings(self) -> Settings:
        notes = self._all("settings")
        models = self._all("model")
        float32 = sum(model["float32_weights"] for model in models)
        weights = float32 + sum(model["other_weights"] for model in models)
        return Settings(
            **{name: any(note[name] for note in notes) for name in _SWITCHES if notes},
            autocast_dtype=next(filter(None, (note.get("dtype") for note in notes)), None),
            float32_share=float32 / weights if weights else None,
            largest_model_weights=max(
                (model["float32_weights"] + model["other_weights"] for model in models), default=0
            ),
            convolutional=any(model["convolutional"] for model in models),
            anomaly_switch=self._relative(self._last("anomaly_switch").get("title")),
        )

    def _compiles_us(self) -> list[tuple[int, int]]:
        """Return when each compilation began and ended."""
        intervals = []
        began_us = None
        notes = self._all("compile_began") + self._all("compile_ended")
        for note in sorted(notes, key=lambda note: note["at_us"]):
            if note["note"] == "compile_began" and began_us is None:
                began_us = note["at_us"]
            elif note["note"] == "compile_ended" and began_us is not None:
                intervals.append((began_us, note["at_us"]))
                began_us = None
        return intervals


def process_in(contents: Contents, with_causes: bool = False) -> Process:
    """Return a journal's process with its timelines, but no workers and no relative paths."""
    reader = ProcessReader(contents, {})
    return reader.unpack(reader.as_process(), lambda *_: None, with_causes)


def _loop(note: dict[str, Any]) -> Loop:
    return Loop(
        note["line"],
        note["first_line"],
        note["last_line"],
        frozenset(note["over"]),
        frozenset(note["items"]),
        note["calls_its_item"],
        note["is_dependent"],
    )
