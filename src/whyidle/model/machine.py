"""A machine, as `whyidle doctor` finds and judges it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypedDict


@dataclass(frozen=True)
class SeenGpu:
    """A GPU as the driver lists it."""

    index: int
    name: str | None
    util_pct: float | None
    readings: dict[str, float]
    pids: list[int] | None
    uuid: str | None = None


@dataclass(frozen=True)
class RefusedGpu:
    """A GPU that the driver counts, and will not open."""

    index: int
    error: str
    is_forbidden: bool  # It is outside this job's cgroup, and not faulty.


@dataclass(frozen=True)
class Driver:
    """What NVML says of the driver and its GPUs, or why it could not be asked."""

    error: str | None = None
    version: str | None = None
    cuda: tuple[int, int] | None = None  # The newest that it supports.
    gpus: list[SeenGpu] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    refused: list[RefusedGpu] = field(default_factory=list)


@dataclass(frozen=True)
class Torch:
    """The installed torch, or why it could not be imported."""

    error: str | None = None
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    gpu_count: int = 0
    gpu_uuids: list[str] = field(default_factory=list)  # In torch's order, if it gives them.


@dataclass(frozen=True)
class Mount:
    """A folder that a job reads or writes, and its file system."""

    path: str
    file_system: str | None


@dataclass(frozen=True)
class Machine:
    """All that `whyidle doctor` looks at."""

    driver: Driver
    torch: Torch
    visible_gpus: str | None
    machine_cores: int
    usable_cores: float
    shm_bytes: int | None
    mounts: list[Mount]


class Check(TypedDict):
    """One line of `whyidle doctor`'s result."""

    name: str
    status: Literal["ok", "warning", "problem", "unknown"]
    found: str
    fix: str | None
