"""Reads the launchers' journals: each machine's readings, and how its part of the job ended."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyidle.model.gaps import Gap, GapId
from whyidle.model.run import Gpu, Node, Process, Series
from whyidle.model.serving import Scrape
from whyidle.readers.run.blocks import Contents, read_journal, series_of
from whyidle.readers.upgrade import read_gap
from whyidle.units import count


@dataclass(frozen=True)
class Launcher:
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


def read_launcher(path: Path) -> Launcher:
    return launcher_of(read_journal(path), path.stat().st_mtime)


def launcher_of(contents: Contents, written_unix_s: float) -> Launcher:
    return Launcher(
        header=contents.last("header"),
        ending=contents.last("exit"),
        gaps=[read_gap(note) for note in contents.all("gap")] + _missed(contents),
        scrapes=_scrapes(contents),
        gpus=_gpus(contents),
        host=series_of(contents.all("host")),
        conditions=dict(
            sorted(pair for n in contents.all("conditions") for pair in n["found"].items())
        ),
        is_a_machine=bool(contents.last("machine")),
        damaged=contents.damaged,
        written_unix_s=written_unix_s,
    )


def _scrapes(contents: Contents) -> list[Scrape]:
    """Each note holds what has changed since the last."""
    scrapes, values = [], dict[str, float]()
    for note in contents.all("scrape"):
        values = {name: x for name, x in (values | note["values"]).items() if x is not None}
        scrapes.append(Scrape(note["server"], values, note["unix_s"], note["model"]))
    return scrapes


def _missed(contents: Contents) -> list[Gap]:
    missed = len(contents.all("scrape_failed"))
    why = "The server did not answer. Its counters bridge the gap; its gauges do not."
    return [Gap(GapId.FAILED_SCRAPES, count(missed, "failed scrape"), why)] if missed else []


def _gpus(contents: Contents) -> list[Gpu]:
    samples: dict[int, list[dict[str, Any]]] = {}
    for sample in contents.all("gpu"):
        samples.setdefault(sample["index"], []).append(sample)
    programs = {note["index"]: tuple(note["programs"]) for note in contents.all("gpu_programs")}
    return [
        Gpu(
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
        for card in contents.all("gpu_card")
        if (series := series_of(samples.get(card["index"], [])))
    ]


def nodes_of(launchers: list[Launcher], processes: list[Process]) -> dict[str, Node]:
    members: dict[str, tuple[list[Launcher], list[Process]]] = {}
    lone_host = processes[0].host if processes else "unknown"
    for launcher in launchers:
        members.setdefault(launcher.header.get("host", lone_host), ([], []))[0].append(launcher)
    for process in processes:
        members.setdefault(process.host, ([], []))[1].append(process)
    return {host: _node(*its) for host, its in members.items()}


def _node(launchers: list[Launcher], processes: list[Process]) -> Node:
    headers = [launcher.header for launcher in launchers if launcher.header]
    # One launcher samples each machine. Separate folders can hold more.
    sampler = max(launchers, key=lambda its: len(its.host.unix_s) if its.host else 0, default=None)
    host = sampler.host if sampler else None
    endings = [launcher.ending.get("unix_s") for launcher in launchers]
    if not endings or None in endings:
        endings += [float(host.unix_s[-1])] if host else []
        endings += [at for p in processes for at in (p.last_seen_unix_s, p.ended_unix_s)]
    return Node(
        started_unix_s=min((header["unix_s"] for header in headers), default=None),
        ended_unix_s=max(filter(None, endings), default=None),
        visible_gpus=headers[0].get("visible_gpus") if headers else None,
        gpus=sampler.gpus if sampler else [],
        host=host,
    )
