"""What a monitoring tool's log holds, as readers hand it to the analysis."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from whyidle.model.arrays import Floats
from whyidle.model.gaps import Gap
from whyidle.model.readings import Gpu, Series
from whyidle.model.summary import Topology

FIRST_DATED_S = 1e9  # In 2001. An earlier time has no date: it counts from midnight or the start.

HOUR_S = 3600
WEEK_S = 7 * 24 * HOUR_S
FIRST_SUNDAY_S = 3 * 24 * HOUR_S  # Of 1970.
# Summer time ends on the hour, early on a Sunday: at midnight in Chile, and at 4 in Finland.
LATEST_CLOCK_CHANGE_S = 4 * HOUR_S
LONGEST_POLL_S = 600


def with_clocks_not_put_back(times_s: Floats) -> Floats:
    """Return a log's local times as if summer time had not ended, so that no hour comes twice."""
    before = np.flatnonzero(np.diff(times_s) < LONGEST_POLL_S - HOUR_S)
    before_s = times_s[before]
    after_s = times_s[before + 1] + HOUR_S
    change_s = after_s // HOUR_S * HOUR_S
    is_a_change = (before_s > FIRST_DATED_S) & (before_s < change_s)
    is_a_change &= (change_s - FIRST_SUNDAY_S) % WEEK_S <= LATEST_CLOCK_CHANGE_S
    if np.count_nonzero(is_a_change) != 1:
        return times_s
    return times_s + HOUR_S * (np.arange(len(times_s)) > before[is_a_change])


@dataclass(frozen=True)
class Layout:
    """What the user says of a log that does not describe itself."""

    columns: tuple[str, ...] = ()
    gpu_count: int | None = None


@dataclass
class Log:
    """One monitoring log. Its columns are named as in a run, and a row with no time has NaN."""

    format: str
    gpus: list[Gpu] = field(default_factory=list)
    name: str | None = None
    host: Series | None = None
    topology: Topology | None = None
    gaps: list[Gap] = field(default_factory=list)


@dataclass(frozen=True)
class TraceMLSummary:
    """The figures of TraceML's final_summary.json that can be compared."""

    format: str
    has_failed: bool
    kind: str
    evidence: str
    fix: str
    step_count: int
    step_ms: float | None
    phases_ms: dict[str, float | None]
    total_s: float | None
    world_size: int
