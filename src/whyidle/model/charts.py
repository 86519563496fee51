"""What pages and timelines draw beside the report. It is never stored."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

MOST_POINTS = 1000
MOST_CAUSES = 4  # Of idle time. The smaller ones share a colour.


class Block(NamedTuple):
    """One phase of a typical step, on the host or on the device."""

    phase: str
    start_ms: float
    length_ms: float


class Slice(NamedTuple):
    """An interval on one track of an exported timeline."""

    track: str
    name: str
    start_unix_us: int
    length_us: int


@dataclass(frozen=True)
class StepChart:
    """A run's steps from first to last. Each point is the mean of consecutive steps."""

    host: str
    first_steps: list[int]  # From 1. This and `unix_s` end with one more, for the last one's end.
    unix_s: list[float]
    phases_ms: dict[str, list[float]]  # Means.
    slowest_ms: list[float]
    events: dict[str, list[int]]  # The points that hold warm-up, a checkpoint or validation.
    tracks: dict[str, list[Block]]  # A typical step, on the host and the device.
    starved_track: list[Block]  # The device's, less its estimated idling within the model.


@dataclass(frozen=True)
class Readings:
    """One chart of readings over time, with a line for each GPU or series."""

    title: str
    unix_s: list[float]
    lines: dict[str, list[float | None]]
    is_stacked: bool = False
    is_pct: bool = False
    before_count: int = 0  # In a comparison, so many of the first lines are of the runs before.


@dataclass(frozen=True)
class RankHeatmap:
    """Each rank's own work in a step. A cell that stands for several holds the longest."""

    rows: list[str]
    own_ms: list[list[float]]


@dataclass
class Charts:
    """All that a page draws beside the report."""

    step_chart: StepChart | None = None
    readings: list[Readings] = field(default_factory=list)
    heat: RankHeatmap | None = None
    source: dict[int, str] = field(default_factory=dict)  # Around the verdict's line, by number.
