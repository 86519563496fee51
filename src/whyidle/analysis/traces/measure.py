"""Reduces one process's trace to its totals: each device's busy time, idle causes and steps."""

from __future__ import annotations

from functools import reduce

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.traces import names
from whyidle.analysis.traces.blame import blame_by_weight, blame_for
from whyidle.analysis.traces.collectives import measure_collectives
from whyidle.analysis.traces.excerpt import device_excerpt, host_excerpt
from whyidle.analysis.traces.flops import TracedFlops, find_products, flops_on, total_flops
from whyidle.analysis.traces.idle import (
    NOT_JUDGED,
    charge_idle,
    end_of_start_up_us,
    find_one_offs,
)
from whyidle.analysis.traces.intervals import EMPTY, Intervals
from whyidle.analysis.traces.kernels import measure_work
from whyidle.analysis.traces.launches import Launches, Waits, find_waits
from whyidle.analysis.traces.steps import TracedStepEdges, find_step_edges, host_phases
from whyidle.analysis.traces.totals import (
    HOST_WORK_CAUSES,
    DeviceTotals,
    HostTotals,
    TracedLoader,
    TracedSteps,
    TracedSyncs,
    TraceTotals,
)
from whyidle.model.arrays import Floats, Mask
from whyidle.model.gaps import Gap, GapId
from whyidle.model.summary import PHASES
from whyidle.model.trace import KERNEL, Card, Trace

MOST_DEVICES = 64
SLICES = 500
# No line is looked for under this share of the time.
BLAMED_SHARE = 0.02


def measure_trace(trace: Trace) -> TraceTotals:
    indices = np.unique(trace.work.device).tolist()
    gaps = list(trace.gaps)
    if len(indices) > MOST_DEVICES:
        why = f"Only the first {MOST_DEVICES} of a process are read."
        gaps.append(
            Gap(GapId.MORE_DEVICES, what=f"{len(indices) - MOST_DEVICES:,} more devices", why=why)
        )
    products = find_products(trace)
    flops = []
    devices = []
    for index in indices[:MOST_DEVICES]:
        launches = Launches(trace, index)
        flops.append(flops_on(launches, products))
        devices.append(_device(launches, index, flops[-1]))
    host_alone = None
    if not indices:
        launches = Launches(trace, None)
        flops.append(flops_on(launches, products))
        host_alone = _host_alone(launches, flops[-1])
    return TraceTotals(
        origin_us=trace.origin_us,
        end_us=trace.origin_us
        + max(events.end_us.max(initial=0) for events in (trace.work, trace.ranges)),
        rank=trace.rank,
        world_size=trace.world_size,
        cards=trace.cards,
        counts_only=trace.counts_only,
        is_cut_short=trace.is_cut_short,
        has_stacks=bool(len(trace.frames) or trace.ranges.key.any()),
        has_operators=not names.Names(trace.names).match(trace.ranges, names.PROFILER).all(),
        gaps=gaps,
        flops=total_flops(trace, flops),
        devices=devices,
        host_alone=host_alone,
    )


def _device(launches: Launches, index: int, flops: TracedFlops) -> DeviceTotals:
    trace = launches.trace
    work = launches.work
    step_edges = find_step_edges(launches)
    waits = find_waits(launches)
    edges_us, startup_us, one_offs = _steady_edges_us(launches, step_edges)
    window = Intervals.between(edges_us[0], edges_us[-1])
    idle = charge_idle(launches, window, waits, len(step_edges) > 1, one_offs)
    computing = Intervals.of(work, launches.computes) & window
    communicating = Intervals.of(work, launches.communicates) & window
    exposed = communicating - computing
    no_kernel = window - computing - communicating
    uploading = Intervals.of(work, launches.uploads) & no_kernel
    downloading = (Intervals.of(work, launches.downloads) & no_kernel) - uploading
    judged_us = window.total_us - sum(idle.causes[cause].total_us for cause in NOT_JUDGED)
    blamed = {
        **idle.causes,
        "upload": Intervals.of(trace.calls, launches.calls_of(launches.uploads)),
    }

    in_phases = _host_phases(launches, step_edges, waits)
    parts = {
        phases.INPUT: [idle.causes["input"]],
        phases.H2D: [uploading, idle.causes["copy"]],
        phases.COLLECTIVE: [exposed, idle.causes["collective"]],
        phases.RESIDUAL: [idle.causes[cause] for cause in (*HOST_WORK_CAUSES, "compiling")],
    }

    def syncs_among(own: Mask) -> TracedSyncs:
        idle_us = idle.after_waits_us * own
        inside = (waits.start_us >= edges_us[0]) & (waits.start_us < edges_us[-1])
        blame = blame_by_weight(launches, waits.start_us, idle_us)
        in_calls_us = float((waits.end_us - waits.start_us)[inside & own].sum())
        return TracedSyncs(
            int(np.count_nonzero(inside & own)), float(idle_us.sum()), in_calls_us, blame
        )

    return DeviceTotals(
        rank=trace.rank,
        index=index,
        card=trace.cards.get(index, Card(None, None)),
        kernel_count=int(np.count_nonzero(work.kind == KERNEL)),
        first_us=float(work.start_us[0]),
        span_us=float(work.end_us.max() - work.start_us[0]),
        busy=launches.busy,
        startup_us=startup_us,
        tail_us=max(float(work.end_us.max() - edges_us[-1]), 0),
        window_us=window.total_us,
        idle_us={cause: intervals.total_us for cause, intervals in idle.causes.items()},
        blames={
            cause: blame_for(launches, intervals)
            for cause, intervals in blamed.items()
            if intervals.total_us >= BLAMED_SHARE * judged_us or cause == "upload"
        },
        syncs=syncs_among(~waits.is_an_upload),
        blocking_copies=syncs_among(waits.is_an_upload),
        compute_us=computing.total_us,
        communication_us=communicating.total_us,
        exposed_communication_us=exposed.total_us,
        exposed_upload_us=uploading.total_us,
        awaited_download_us=(
            downloading & Intervals.between(waits.start_us, waits.end_us)
        ).total_us,
        free_us=(idle.causes["allocator"] & launches.during(trace.calls, "Free")).total_us,
        work=measure_work(
            launches, (work.start_us >= edges_us[0]) & (work.start_us <= edges_us[-1])
        ),
        steps=_steps(launches, step_edges, in_phases, edges_us, parts),
        collectives=measure_collectives(launches, step_edges, edges_us, exposed, in_phases),
        loader=_loader(launches, idle.causes["input"]),
        shares_pct=_shares_pct(
            {"busy": launches.busy, "exposed": exposed, **idle.causes}, edges_us
        ),
        excerpt=device_excerpt(launches, flops, step_edges, edges_us),
    )


def _shares_pct(parts: dict[str, Intervals], edges_us: Floats) -> dict[str, Floats]:
    cuts_us, slice_us = np.linspace(edges_us[0], edges_us[-1], SLICES + 1, retstep=True)
    return {
        name: 100 * np.diff(intervals.before(cuts_us)) / slice_us
        for name, intervals in parts.items()
        if slice_us > 0 and intervals.total_us > 0
    }


def _steady_edges_us(
    launches: Launches, step_edges: TracedStepEdges
) -> tuple[Floats, float, Intervals]:
    """Return the edges of the steps, or the time, after start-up; its length; and its one-offs."""
    work = launches.work
    if len(step_edges):
        edges_us = launches.reached_us(step_edges.edges_us)
        launched = launches.launched_us < step_edges.edges_us[-1]
        edges_us[-1] = work.end_us[launched].max(initial=edges_us[-1])
        # What recurs in the later half of the steps is no one-off.
        latest_us = edges_us[max(len(step_edges) // 2, 1)]
    else:
        first_us = launches.loading.start_us.min(initial=work.start_us[0])
        edges_us = np.array([first_us, work.end_us.max()])
        latest_us = np.inf
    one_offs = find_one_offs(launches, edges_us[0], latest_us)
    warm_us = end_of_start_up_us(launches, one_offs, edges_us[0])
    steady_us = edges_us[edges_us >= warm_us]
    if len(steady_us) < 2:
        steady_us = np.array([warm_us, edges_us[-1]])
    # Steps that are counted from update to update leave out all that leads to the first.
    first_us = edges_us[0]
    if step_edges.found_by == "optimizer":
        first_us = min(first_us, work.start_us[0])
    return steady_us, float(steady_us[0] - first_us), one_offs


def _host_phases(
    launches: Launches, step_edges: TracedStepEdges, waits: Waits
) -> dict[str, Intervals]:
    if not len(step_edges):
        return {}
    return host_phases(launches, step_edges, waits)


def _steps(
    launches: Launches,
    step_edges: TracedStepEdges,
    in_phases: dict[str, Intervals],
    edges_us: Floats,
    parts: dict[int, list[Intervals]],
) -> TracedSteps:
    if not len(step_edges):
        return TracedSteps(0, None, step_edges.numbers, np.zeros(0), {}, np.zeros((0, len(PHASES))))
    window = Intervals.between(edges_us[0], edges_us[-1])
    step_us = np.diff(edges_us)
    parts_us = np.zeros((len(step_us), len(PHASES)))
    for column, of_the_part in parts.items():
        parts_us[:, column] = sum(each.within(edges_us[:-1], edges_us[1:]) for each in of_the_part)
    parts_us[:, phases.FORWARD] = step_us - parts_us.sum(axis=1)
    exposed = reduce(Intervals.__or__, parts.get(phases.COLLECTIVE, ()), EMPTY)
    phases_us = {}
    if len(exposed):
        phases_us["collective"] = exposed.total_us
    for phase, intervals in in_phases.items():
        if len(intervals):
            reached = Intervals.between(
                *map(launches.reached_us, (intervals.start_us, intervals.end_us))
            )
            phases_us[phase] = ((reached & window) - exposed).total_us
    phases_us["residual"] = max(window.total_us - sum(phases_us.values()), 0)
    return TracedSteps(
        count=len(step_edges),
        found_by=step_edges.found_by,
        numbers=step_edges.numbers[-len(step_us) :],
        step_us=step_us,
        phases_us=phases_us,
        parts_us=parts_us,
    )


def _loader(launches: Launches, waiting: Intervals) -> TracedLoader:
    ranges = launches.trace.ranges
    frames = launches.trace.frames
    alone, with_workers = (
        (waiting & Intervals.of(ranges, launches.names.match(ranges, kind))).total_us
        for kind in (names.ONE_PROCESS_LOADER, names.LOADER_WITH_WORKERS)
    )
    has_workers = None
    if alone or with_workers:
        has_workers = with_workers > alone
    cause = None
    if len(frames) and not has_workers:
        cause = "preprocessing"
        for part, pattern in (("collate", names.COLLATE_FRAME), ("storage", names.READING_FRAME)):
            if (waiting & launches.during(frames, pattern)).total_us > waiting.total_us / 2:
                cause = part
    return TracedLoader(has_workers, cause)


def _host_alone(launches: Launches, flops: TracedFlops) -> HostTotals:
    step_edges = find_step_edges(launches)
    calls = launches.trace.calls
    ranges = launches.trace.ranges
    in_phases = _host_phases(launches, step_edges, find_waits(launches))
    return HostTotals(
        steps=_steps(launches, step_edges, in_phases, step_edges.edges_us, {}),
        loader=_loader(launches, launches.loading),
        loader_blame=blame_for(launches, launches.loading),
        launch_count=int(
            np.count_nonzero(launches.names.match(calls, f"{names.LAUNCH}|{names.COPY}"))
        ),
        traced_cuda=bool(len(calls)),
        has_model_work=(launches.during(ranges, names.MODEL_WORK) - launches.loading).total_us > 0,
        has_gpu_operators=bool(launches.names.match(ranges, names.GPU_OPERATOR).any()),
        excerpt=host_excerpt(launches, flops, step_edges),
    )
