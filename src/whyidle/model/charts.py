"""What pages and timelines draw beside the report. It is never stored."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

MOST_POINTS = 1000
MOST_CAUSES = 4  # Of idle time. The smaller ones share a colour.


class Block(NamedTuple):
    phase: str
    start_ms: float
    length_ms: float


class Slice(NamedTuple):
    lane: str
    name: str
    start_unix_us: int
    length_us: int


@dataclass(frozen=True)
class StepChart:
    """Each point is a stretch of steps."""

    host: str
    first_steps: list[int]  # From 1. This and `unix_s` end with one more, for the last one's end.
    unix_s: list[float]
    phases_ms: dict[str, list[float]]  # Means.
    slowest_ms: list[float]
    events: dict[str, list[int]]  # The points that hold warm-up, a checkpoint or validation.
    lanes: dict[str, list[Block]]  # A typical step, on the host and the device.
    starved_lane: list[Block]  # The device's, less its estimated idling within the model.


@dataclass(frozen=True)
class Readings:
    title: str
    unix_s: list[float]
    lines: dict[str, list[float | None]]
    is_stacked: bool = False


@dataclass(frozen=True)
class RankHeatmap:
    """Each rank's own work in a step. A cell that stands for several holds the longest."""

    rows: list[str]
    own_ms: list[list[float]]


@dataclass
class Charts:
    step_chart: StepChart | None = None
    readings: list[Readings] = field(default_factory=list)
    heat: RankHeatmap | None = None
    source: dict[int, str] = field(default_factory=dict)  # Around the verdict's line, by number.
