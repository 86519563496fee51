"""A machine, as `whyidle doctor` finds and judges it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypedDict


@dataclass(frozen=True)
class SeenGpu:
    index: int
    name: str | None
    util_pct: float | None
    readings: dict[str, float]
    pids: list[int] | None


@dataclass(frozen=True)
class Driver:
    error: str | None = None
    version: str | None = None
    cuda: tuple[int, int] | None = None  # The newest that it supports.
    gpus: list[SeenGpu] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Torch:
    error: str | None = None
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    gpu_count: int = 0


@dataclass(frozen=True)
class Mount:
    path: str
    file_system: str | None


@dataclass(frozen=True)
class Machine:
    driver: Driver
    torch: Torch
    visible_gpus: str | None
    machine_cores: int
    usable_cores: float
    shm_bytes: int | None
    mounts: list[Mount]


class Check(TypedDict):
    name: str
    status: Literal["ok", "warning", "problem", "unknown"]
    found: str
    fix: str | None
