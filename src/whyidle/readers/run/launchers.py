"""Reads the launchers' journals: each machine's readings, and how its part of the job ended."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from whyidle.journal.readings import COUNT
from whyidle.model.gaps import Gap, GapId
from whyidle.model.process import Process
from whyidle.model.readings import Gpu, Series, fit_in_32_bits
from whyidle.model.run import Node
from whyidle.model.serving import Scrape
from whyidle.readers.run.blocks import Contents
from whyidle.readers.run.notes import Columns, join_columns
from whyidle.readers.upgrade import read_gap
from whyidle.units import count

MANY_READINGS = 10_000  # A policy: from here on, columns are kept in 32 bits where that is exact.


@dataclass(frozen=True)
class Launcher:
    """What one whyidle launcher recorded about its machine and its part of the job."""

    header: dict[str, Any]
    ending: dict[str, Any]
    gaps: list[Gap]
    gpus: list[Gpu]
    host: Series | None
    conditions: dict[str, str]
    scrapes: list[Scrape]
    is_a_machine: bool
    damaged: bool
    written_unix_s: float


class _Readings:
    """Pieces of the host's columns, and of each GPU's by its index."""

    def __init__(self) -> None:
        self.host: list[Columns] = []
        self.gpus: defaultdict[float, list[Columns]] = defaultdict(list)

    def add(self, contents: Contents) -> None:
        self.host += contents.pieces_of_columns("host")
        for columns in contents.pieces_of_columns("gpu"):
            indices = columns.pop("index", np.zeros(0))
            for index in np.unique(indices).tolist():
                rows = np.flatnonzero(indices == index)
                self.gpus[index].append({name: column[rows] for name, column in columns.items()})


def read_launcher(path: Path) -> Launcher:
    """Turn readings into columns as they are read. As notes, a day's take 250 MB in format 1."""
    contents = Contents()
    readings = _Readings()
    for _ in contents.catch_up(path):
        readings.add(contents)
        contents.forget_notes("host")
        contents.forget_notes("gpu")
    return _launcher(contents, readings, path.stat().st_mtime)


def launcher_of(contents: Contents, written_unix_s: float) -> Launcher:
    readings = _Readings()
    readings.add(contents)
    return _launcher(contents, readings, written_unix_s)


def _launcher(contents: Contents, readings: _Readings, written_unix_s: float) -> Launcher:
    return Launcher(
        header=contents.last("header"),
        ending=contents.last("exit"),
        gaps=[read_gap(note) for note in contents.all("gap")] + _failed_scrape_gaps(contents),
        scrapes=_scrapes(contents),
        gpus=_gpus(contents, readings.gpus),
        host=_series(join_columns(readings.host)),
        conditions=dict(
            sorted(pair for note in contents.all("conditions") for pair in note["found"].items())
        ),
        is_a_machine=bool(contents.last("machine")),
        damaged=contents.damaged,
        written_unix_s=written_unix_s,
    )


def _scrapes(contents: Contents) -> list[Scrape]:
    """Return whole scrapes. Each note holds only what has changed since the one before."""
    scrapes = []
    values: dict[str, float] = {}
    for note in contents.all("scrape"):
        merged = values | note["values"]
        values = {name: value for name, value in merged.items() if value is not None}
        scrapes.append(
            Scrape(note["server"], values, note["unix_s"], note["model"], note.get(COUNT, 1))
        )
    return scrapes


def _failed_scrape_gaps(contents: Contents) -> list[Gap]:
    failed_count = sum(note.get(COUNT, 1) for note in contents.all("scrape_failed"))
    if not failed_count:
        return []
    why = "The server did not answer. Its counters bridge the gap; its gauges do not."
    return [Gap(GapId.FAILED_SCRAPES, count(failed_count, "failed scrape"), why)]


def _series(columns: Columns) -> Series | None:
    if "unix_s" not in columns:
        return None
    unix_s = columns.pop("unix_s")
    if len(unix_s) >= MANY_READINGS:
        for name, values in columns.items():
            if fit_in_32_bits(values):
                columns[name] = values.astype(np.float32)
    return Series(unix_s, columns)


def _gpus(contents: Contents, pieces: dict[float, list[Columns]]) -> list[Gpu]:
    programs = {note["index"]: tuple(note["programs"]) for note in contents.all("gpu_programs")}
    gpus = []
    for card in contents.all("gpu_card"):
        series = _series(join_columns(pieces.pop(card["index"], [])))
        if not series:
            continue
        gpu = Gpu(
            card["index"],
            card["uuid"],
            card["title"],
            series,
            card.get("nvlinks"),
            card.get("pcie_generation"),
            card.get("pcie_lanes"),
            tuple(card.get("no_nvlink_to", ())),
            programs=programs.get(card["index"], ()),
        )
        gpus.append(gpu)
    return gpus


def nodes_of(launchers: list[Launcher], processes: list[Process]) -> dict[str, Node]:
    """Return a node for each host that ran a launcher or a process."""
    default_host = processes[0].host if processes else "unknown"
    launchers_on: defaultdict[str, list[Launcher]] = defaultdict(list)
    for launcher in launchers:
        launchers_on[launcher.header.get("host", default_host)].append(launcher)
    processes_on: defaultdict[str, list[Process]] = defaultdict(list)
    for process in processes:
        processes_on[process.host].append(process)
    hosts = dict.fromkeys([*launchers_on, *processes_on])
    return {host: _node(launchers_on[host], processes_on[host]) for host in hosts}


def _node(launchers: list[Launcher], processes: list[Process]) -> Node:
    headers = [launcher.header for launcher in launchers if launcher.header]
    gpus = []
    host = None
    if launchers:
        # One launcher samples each machine, but separate folders can each hold one that did.
        sampler = max(launchers, key=_host_sample_count)
        gpus = sampler.gpus
        host = sampler.host
    ends_unix_s = [launcher.ending.get("unix_s") for launcher in launchers]
    if not ends_unix_s or None in ends_unix_s:  # Go by the last sign of life.
        if host:
            ends_unix_s.append(float(host.unix_s[-1]))
        for process in processes:
            ends_unix_s += [process.last_seen_unix_s, process.ended_unix_s]
    return Node(
        started_unix_s=min((header["unix_s"] for header in headers), default=None),
        ended_unix_s=max(filter(None, ends_unix_s), default=None),
        visible_gpus=headers[0].get("visible_gpus") if headers else None,
        gpus=gpus,
        host=host,
    )


def _host_sample_count(launcher: Launcher) -> int:
    if not launcher.host:
        return 0
    return len(launcher.host.unix_s)
