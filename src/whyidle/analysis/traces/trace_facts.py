"""What one job's traces show together: which device to judge, and whether it can be judged."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from whyidle.analysis.traces.ranks import (
    TracedLateness,
    TracedRanks,
    compare_traced_ranks,
    find_lateness,
    pace_setter,
    working_devices,
)
from whyidle.analysis.traces.totals import DeviceTotals, HostTotals, TraceTotals
from whyidle.model.claims import Baseline

# With this much of a trace missing, what is left may not be typical of the job.
UNRECORDED_SHARE = 0.5
# Less than this share of a trace is not worth a mention.
NOTABLE_SHARE = 0.05
# What follows start-up must hold this many kernels, or outlast it, to be judged.
MIN_KERNELS = 100


class Defect(Enum):
    """Why a trace cannot be judged."""

    CUT_SHORT = auto()
    MOSTLY_UNRECORDED = auto()
    MOSTLY_STARTUP = auto()
    TOO_LITTLE_WORK = auto()
    KERNELS_UNRECORDED = auto()


@dataclass(frozen=True)
class TraceFacts:
    """The traces of one job, one for each rank."""

    traces: list[TraceTotals]
    superseded_count: int  # Earlier traces of the same ranks.
    world_size: int
    missing_ranks: list[int]
    compared: TracedRanks | None
    judged: TraceTotals  # The one that holds `device`, or else the first.
    device: DeviceTotals | None  # The pace setter. None if no trace holds a device's work.
    defect: Defect | None
    lateness: TracedLateness | None

    @property
    def host(self) -> HostTotals | None:
        """Return the host's totals, if they are all that there is."""
        if self.device:
            return None
        return self.judged.host_alone

    @property
    def has_all_ranks(self) -> bool:
        return self.compared is not None and not self.missing_ranks

    @property
    def baseline(self) -> Baseline:
        """Return the device's mean step or, if the trace marks no steps, all its judged time."""
        assert self.device
        step_count = len(self.device.steps.step_us)
        rank = None
        if self.lateness:
            rank = self.device.rank
        time_ms = self.device.judged_us / 1000 / max(step_count, 1)
        return Baseline(time_ms, is_a_step=step_count > 0, rank=rank)


def measure_traces(all_traces: list[TraceTotals]) -> TraceFacts:
    traces = _latest_of_each_rank(all_traces)
    devices = [device for trace in traces for device in working_devices(trace)]
    compared = compare_traced_ranks(devices)
    world_size = max(trace.world_size or 1 for trace in traces)
    missing_ranks = []
    if world_size > 1:
        missing_ranks = sorted(set(range(world_size)) - {trace.rank for trace in traces})
    device = None
    judged = traces[0]
    if devices:
        device = pace_setter(devices, compared)
        judged = next(trace for trace in traces if any(each is device for each in trace.devices))
    return TraceFacts(
        traces=traces,
        superseded_count=len(all_traces) - len(traces),
        world_size=world_size,
        missing_ranks=missing_ranks,
        compared=compared,
        judged=judged,
        device=device,
        defect=_find_defect(judged, device),
        lateness=find_lateness(compared),
    )


def _latest_of_each_rank(traces: list[TraceTotals]) -> list[TraceTotals]:
    """Keep one trace for each rank. A schedule that repeats writes a file for each cycle."""
    latest: dict[object, TraceTotals] = {}
    for position, trace in enumerate(sorted(traces, key=lambda trace: trace.origin_us)):
        key: object = trace.rank
        if trace.rank is None:
            key = tuple(device.index for device in trace.devices)
            # Traces of one device that overlap in time are of different nodes.
            if key in latest and trace.origin_us < latest[key].end_us:
                key = (key, position)
        latest[key] = trace
    return sorted(latest.values(), key=lambda trace: (trace.rank is None, trace.rank or 0))


def _find_defect(trace: TraceTotals, device: DeviceTotals | None) -> Defect | None:
    if device is None:
        has_launches = trace.host_alone and trace.host_alone.launch_count
        if trace.counts_only or has_launches:
            return Defect.KERNELS_UNRECORDED
        return None
    covers_little = device.span_us < (trace.end_us - trace.origin_us) / 2
    if trace.is_cut_short and not device.steps.count and covers_little:
        return Defect.CUT_SHORT
    if device.idle_us["unrecorded"] >= UNRECORDED_SHARE * device.window_us > 0:
        return Defect.MOSTLY_UNRECORDED
    if device.startup_us > device.judged_us and device.work.kernel_count < MIN_KERNELS:
        return Defect.MOSTLY_STARTUP
    if device.judged_us < 1 or (len(device.busy) < 2 and device.work.kernel_count < 2):
        return Defect.TOO_LITTLE_WORK
    return None
