"""What one of a job's processes recorded, with its loaders' workers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from whyidle.journal import marks
from whyidle.model.readings import Series
from whyidle.model.stack import Frame
from whyidle.model.timeline import Fetches, Samples, Timeline

# Returns a journal's notes of one name, oldest first, for the one analysis that reads them. Their
# `where` is relative to the job's folder, and their `stack` is a Stack.
Notes = Callable[[str], list[dict[str, Any]]]


def no_notes(name: str) -> list[dict[str, Any]]:
    return []


@dataclass(frozen=True)
class Loader:
    """A DataLoader's settings, and the lines that build it and loop over it."""

    where: str | None
    workers: int
    persistent: bool
    built_at: str | None = None
    pins: bool = False
    iterable: bool = False
    prefetch: int | None = None
    file_system: str | None = None

    @property
    def line(self) -> str | None:
        """Return the line where a fix belongs. Older runs know only the loop's."""
        return self.built_at or self.where


@dataclass(frozen=True)
class Worker:
    """What one of a DataLoader's workers recorded."""

    fetches: Fetches
    samples: Samples | None
    usage: Series | None
    notes: Notes = no_notes


class Tables(NamedTuple):
    """A process's timelines, and its workers' rows for the batches that those ask for."""

    timelines: list[Timeline]
    workers: dict[int, list[Worker | None]]


@dataclass(frozen=True)
class Recompile:
    """One failed guard that made torch.compile compile a function again."""

    at_us: int
    function: str | None  # None for a library's.
    where: str | None
    reason: str


@dataclass(frozen=True)
class Settings:
    """The job's switches. Each counts as on if it ever was at a model call."""

    autocast: bool = False
    autocast_dtype: str | None = None
    tf32: bool = False
    cudnn_benchmark: bool = False
    launch_blocking: bool = False
    gpu_build: bool | None = None
    float32_share: float | None = None  # Of the weights.
    largest_model_weights: int = 0
    convolutional: bool = False
    anomaly_switch: str | None = None  # The line that turned anomaly detection on.


@dataclass(frozen=True)
class ProcessGroup:
    """The global ranks that take part in a collective."""

    ranges: tuple[range, ...]  # Ascending. One is enough for a mesh's dimension of any size.
    name: str | None = None  # The DeviceMesh's dimension, or else the group's description.

    @property
    def ranks(self) -> list[int]:
        return [rank for ranks in self.ranges for rank in ranks]

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    def __contains__(self, rank: int) -> bool:
        return any(rank in ranks for ranks in self.ranges)


@dataclass(frozen=True)
class Collective:
    """A collective operation at one line of the user's code."""

    operation: str
    where: str | None
    group: ProcessGroup | None = None  # If it is not known, all ranks are taken to be in it.
    peer: int | None = None  # The global rank at the other end of a send or a recv.
    awaits: str | None = None  # For a wait: the operation, whose group and peer these are.

    @property
    def is_point_to_point(self) -> bool:
        """Return whether it is a send or a receive, or a wait for one."""
        return (self.awaits or self.operation) in marks.POINT_TO_POINT


@dataclass(frozen=True)
class Failure:
    """What torchrun or mp.spawn saw of a process."""

    returncode: int
    order: int  # Among all that the same supervisor saw.


@dataclass(frozen=True)
class Attachment:
    """What `whyidle attach` saw of a process. A row of its samples lasts from `host_us` on."""

    threads: list[Samples]
    rate_hz: int
    delay_us: float  # A sampler waited longer than this for a core once in ten times.
    has_ended: bool
    worker_of: int | None  # For a loader's worker, its trainer's process id.
    worker_count: int
    worker_births_us: list[int]
    loaders: dict[str, list[str]]  # Lines that build a DataLoader, with the names that hold it.
    training_files: frozenset[str | None]  # Those that call backward.
    unread_files: list[str]  # Edited since the process started, or unreadable.
    updating_lines: frozenset[str | None]  # Calls of backward that an update always follows.
    is_stopped: bool  # By a signal, when the sampling ended.

    @property
    def period_us(self) -> float:
        """Return the time between two samples, allowing for a crowded machine."""
        return 1e6 / self.rate_hz + self.delay_us


@dataclass
class Process:
    """All that one of the job's processes recorded."""

    pid: int
    host: str
    clock_origin_unix_s: float  # The wall time at which this process's host_us was zero.
    started_unix_s: float
    import_torch_s: float | None = None
    ended_unix_s: float | None = None
    error: str | None = None
    error_where: str | None = None
    rank: int | None = None
    device: str | None = None
    gpu_uuids: list[str] = field(default_factory=list)
    visible_gpus: str | None = None
    timelines: list[Timeline] = field(default_factory=list)
    loaders: dict[int, Loader] = field(default_factory=dict)  # By the key of a pass.
    span_names: dict[int, str] = field(default_factory=dict)
    compiles_us: list[tuple[int, int]] = field(default_factory=list)
    setups_us: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # Download and load.
    failed_hooks: dict[str, str] = field(default_factory=dict)
    device_total_bytes: int | None = None
    compute_capability: int | None = None
    workers: dict[int, list[Worker | None]] = field(default_factory=dict)  # By pass, then by id.
    lines: dict[int, str | None] = field(default_factory=dict)  # Of syncs and copies, by key.
    model_calls: list[Frame] = field(default_factory=list)  # The user's frames around them.
    new_shapes_us: list[int] = field(default_factory=list)  # The model met an input shape.
    recompiles: list[Recompile] = field(default_factory=list)
    settings: Settings = Settings()
    usage: Series | None = None
    world_size: int | None = None  # Known if it joined a process group of several ranks.
    joined_unix_s: float | None = None
    left_unix_s: float | None = None
    last_seen_unix_s: float | None = None  # None if it made no mark.
    collectives: dict[int, Collective] = field(default_factory=dict)
    failure: Failure | None = None
    conditions: dict[str, str] = field(default_factory=dict)
    takes_tokens: bool = False  # The model's input is of whole numbers.
    losses: dict[int, float | None] = field(default_factory=dict)  # By backward pass. None is NaN.
    losses_are_scaled: bool = False
    # Each sampled step: when it began and ended, and how much of that was the probe's own work.
    sampled_us: list[tuple[int, int, int]] = field(default_factory=list)
    profiled_from_us: int | None = None
    why_not_profiled: str | None = None
    notes: Notes = no_notes
    attachment: Attachment | None = None
    # In a large run, timelines and all that explains them stay packed until they are asked for.
    unpack: Callable[[bool], Process] | None = None
    # Both are set where one is an excerpt. This takes a time after which marks may be left out.
    whole_tables: Callable[[float], Tables] | None = None
    tables_cut_at_first_work: Callable[[], Tables] | None = None
    digest: object = None  # What the analysis made of them while they were being read.

    @property
    def has_marks(self) -> bool:
        return bool(self.timelines or self.unpack)

    def unpacked(self, with_causes: bool = True) -> Process:
        if self.unpack:
            return self.unpack(with_causes)
        return self

    def read_every_mark(self, until_us: float = math.inf) -> None:
        """Replace the excerpts among its timelines, for an analysis that cannot go by those."""
        if self.whole_tables:
            self.timelines, self.workers = self.whole_tables(until_us)
            self.whole_tables = None
            self.tables_cut_at_first_work = None

    def cut_steps_anew(self) -> None:
        """Replace its excerpts with ones cut at each step's first work, or else with every mark."""
        if self.tables_cut_at_first_work:
            self.timelines, self.workers = self.tables_cut_at_first_work()
            self.tables_cut_at_first_work = None
        else:
            self.read_every_mark()

    def unix_s(self, host_us: float) -> float:
        return self.clock_origin_unix_s + host_us / 1e6
