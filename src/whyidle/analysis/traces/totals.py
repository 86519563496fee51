"""What is kept of a trace. It is small, so that many ranks' traces need not be held at once."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle.analysis.steps import phases
from whyidle.analysis.traces.blame import Blame
from whyidle.analysis.traces.collectives import TracedCollectives
from whyidle.analysis.traces.excerpt import Excerpt
from whyidle.analysis.traces.idle import NOT_JUDGED
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.kernels import KernelStats
from whyidle.model.arrays import Floats, Ints
from whyidle.model.gaps import Gap
from whyidle.model.trace import Card

# The causes of idle time that make up Bucket.HOST_WORK.
HOST_WORK_CAUSES = ("python", "checkpoint", "logging", "gc", "allocator")


@dataclass(frozen=True)
class TracedSteps:
    """A trace's steps, and the total time of each phase in them."""

    count: int
    found_by: str | None
    numbers: Ints  # Of those after start-up, as are the rest.
    step_us: Floats
    phases_us: dict[str, float]
    # A row for each step, and a column for each phase that the device waits for. Forward has the
    # whole model, since a rank's kernels say more of that than its host's phases do.
    parts_us: Floats

    @property
    def own_us(self) -> Floats:
        """Return each step less its exposed collectives."""
        return self.step_us - self.parts_us[:, phases.COLLECTIVE]


@dataclass(frozen=True)
class TracedSyncs:
    """One sort of wait for the device, and the idle time that follows from it."""

    count: int
    idle_us: float
    in_calls_us: float
    blame: Blame


@dataclass(frozen=True)
class TracedLoader:
    """What a trace shows of the loader."""

    has_workers: bool | None
    cause: str | None


@dataclass(frozen=True)
class DeviceTotals:
    """One device's busy and idle time in a trace."""

    rank: int | None
    index: int
    card: Card
    kernel_count: int
    first_us: float
    span_us: float
    busy: Intervals  # From the trace's origin.
    startup_us: float
    tail_us: float  # From the last step to the last work.
    # The rest is of the time after start-up.
    window_us: float
    idle_us: dict[str, float]
    blames: dict[str, Blame]
    syncs: TracedSyncs
    blocking_copies: TracedSyncs
    compute_us: float
    communication_us: float
    exposed_communication_us: float
    exposed_upload_us: float
    awaited_download_us: float
    free_us: float  # The part of the allocator's idle time that gives memory back.
    work: KernelStats
    steps: TracedSteps
    collectives: TracedCollectives | None
    loader: TracedLoader
    # Over even slices: "busy", the part of it that is "exposed" communication, and each idle cause.
    shares_pct: dict[str, Floats]
    excerpt: Excerpt | None

    @property
    def judged_us(self) -> float:
        return self.window_us - sum(self.idle_us[cause] for cause in NOT_JUDGED)

    @property
    def busy_us(self) -> float:
        return self.window_us - sum(self.idle_us.values())


@dataclass(frozen=True)
class HostTotals:
    """What is kept of a trace that holds no device's work."""

    steps: TracedSteps
    loader: TracedLoader
    loader_blame: Blame
    launch_count: int
    traced_cuda: bool
    has_model_work: bool  # Products or a backward pass, and not only loading or views.
    has_gpu_operators: bool
    excerpt: Excerpt | None


@dataclass(frozen=True)
class TraceTotals:
    """What is kept of one process's trace."""

    origin_us: float
    end_us: float  # On the same clock.
    rank: int | None
    world_size: int | None
    cards: dict[int, Card]
    counts_only: bool
    is_cut_short: bool
    has_stacks: bool
    has_operators: bool
    flops: float | None  # Of all that it holds, with recomputation.
    gaps: list[Gap]
    devices: list[DeviceTotals]
    host_alone: HostTotals | None
