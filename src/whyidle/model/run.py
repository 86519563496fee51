"""A recorded run, as readers hand it to the analysis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, TypeVar

from whyidle.journal import marks
from whyidle.model.gaps import Gap, GapId
from whyidle.model.process import Process, no_notes
from whyidle.model.readings import Gpu, Series
from whyidle.model.serving import Scrape
from whyidle.model.summary import Status

S = TypeVar("S")
T = TypeVar("T")


class Map(Protocol):
    """Applies a function to each item, perhaps in other processes. The results must pickle."""

    def __call__(self, function: Callable[[S], T], items: Sequence[S]) -> list[T]: ...


def in_turn(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    return list(map(function, items))


@dataclass
class Node:
    """What the launchers on one machine recorded. Its times are on that machine's clock."""

    started_unix_s: float | None = None
    ended_unix_s: float | None = None
    visible_gpus: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    host: Series | None = None


@dataclass
class Run:
    """All the recordings of one job. Its own times and readings are those of the first node."""

    name: str | None = None
    id: str | None = None
    user: str | None = None
    scheduler_id: str | None = None
    cwd: str | None = None
    status: Status = "killed"
    exit_code: int | None = None
    signal: str | None = None
    started_unix_s: float | None = None
    ended_unix_s: float | None = None
    visible_gpus: str | None = None
    processes: list[Process] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    host: Series | None = None
    gaps: list[Gap] = field(default_factory=list)
    conditions: dict[str, str] = field(default_factory=dict)
    scrapes: list[Scrape] = field(default_factory=list)  # Of a server that was watched.
    is_a_machine: bool = False  # It was watched with no job.
    attached_to: int | None = None  # The process that `whyidle attach` was given.
    hang_after_s: float = marks.HANG_AFTER_S
    nodes: dict[str, Node] = field(default_factory=dict)  # By host name, if there are several.
    map: Map = in_turn  # For work on each of many ranks or nodes.

    @property
    def was_stopped_at_a_limit(self) -> bool:
        """Return whether `--steps` or `--duration` interrupted the job."""
        return any(gap.id is GapId.REST_OF_JOB for gap in self.gaps)

    def release(self) -> None:
        """Break its cycles, so that it is freed even in a job that has turned the collector off."""
        for process in self.processes:
            process.unpack = None
            process.digest = None
            process.notes = no_notes

    def on(self, host: str) -> Run:
        """Return the run as one node saw it."""
        if not self.nodes:
            return self
        processes = self._processes_by_host.get(host, [])
        return replace(self, processes=processes, nodes={}, **vars(self.nodes[host]))

    @cached_property
    def _processes_by_host(self) -> dict[str, list[Process]]:
        by_host: dict[str, list[Process]] = {}
        for process in self.processes:
            by_host.setdefault(process.host, []).append(process)
        return by_host
