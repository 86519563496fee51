"""Works out the account of a trace."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.blame import blame_by_weight, blame_for
from whyidle.analysis.traces.idle import (
    NOT_THE_JOBS,
    charge_idle,
    end_of_start_up_us,
    find_one_offs,
)
from whyidle.analysis.traces.intervals import NEVER, Intervals
from whyidle.analysis.traces.kernels import measure_work
from whyidle.analysis.traces.launches import Launches, Waits, find_waits
from whyidle.analysis.traces.steps import TracedStepEdges, find_step_ends, host_phases
from whyidle.analysis.traces.totals import (
    DeviceTotals,
    HostTotals,
    TracedLoader,
    TracedSteps,
    TracedSyncs,
    TraceTotals,
)
from whyidle.model.gaps import Gap, GapId
from whyidle.model.run import Floats, Mask
from whyidle.model.trace import KERNEL, Card, Trace

MOST_DEVICES = 64
SLICES = 500
# No line is looked for under this share of the time.
BLAMED_SHARE = 0.02


def measure_trace(trace: Trace) -> TraceTotals:
    indices, gaps = np.unique(trace.work.device).tolist(), list(trace.gaps)
    if len(indices) > MOST_DEVICES:
        why = f"Only the first {MOST_DEVICES} of a process are read."
        gaps.append(
            Gap(GapId.MORE_DEVICES, what=f"{len(indices) - MOST_DEVICES:,} more devices", why=why)
        )
    return TraceTotals(
        origin_us=trace.origin_us,
        end_us=trace.origin_us
        + max(its.end_us.max(initial=0) for its in (trace.work, trace.ranges)),
        rank=trace.rank,
        world_size=trace.world_size,
        cards=trace.cards,
        counts_only=trace.counts_only,
        is_cut_short=trace.is_cut_short,
        has_stacks=bool(len(trace.frames) or trace.ranges.key.any()),
        has_operators=bool(len(trace.ranges)),
        gaps=gaps,
        devices=[_device(Launches(trace, index), index) for index in indices[:MOST_DEVICES]],
        host_alone=None if indices else _host_alone(Launches(trace, None)),
    )


def _device(feed: Launches, index: int) -> DeviceTotals:
    trace, work = feed.trace, feed.work
    turns, waits = find_step_ends(feed), find_waits(feed)
    edges_us, startup_us, one_offs = _steady_edges_us(feed, turns)
    window = Intervals.between(edges_us[0], edges_us[-1])
    idle = charge_idle(feed, window, waits, len(turns) > 1, one_offs)
    computing = Intervals.of(work, feed.computes) & window
    communicating = Intervals.of(work, feed.communicates) & window
    exposed = communicating - computing
    no_kernel = window - computing - communicating
    uploading = Intervals.of(work, feed.uploads) & no_kernel
    downloading = (Intervals.of(work, feed.downloads) & no_kernel) - uploading
    judged_us = window.total_us - sum(idle.causes[cause].total_us for cause in NOT_THE_JOBS)
    blamed = {**idle.causes, "upload": Intervals.of(trace.calls, feed.calls_of(feed.uploads))}

    def stalls(own: Mask) -> TracedSyncs:
        idle_us = idle.after_waits_us * own
        inside = (waits.start_us >= edges_us[0]) & (waits.start_us < edges_us[-1])
        blame = blame_by_weight(feed, waits.start_us, idle_us)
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
        busy=feed.busy,
        startup_us=startup_us,
        tail_us=max(float(work.end_us.max() - edges_us[-1]), 0),
        window_us=window.total_us,
        idle_us={cause: spans.total_us for cause, spans in idle.causes.items()},
        blames={
            cause: blame_for(feed, spans)
            for cause, spans in blamed.items()
            if spans.total_us >= BLAMED_SHARE * judged_us or cause == "upload"
        },
        syncs=stalls(~waits.is_an_upload),
        blocking_copies=stalls(waits.is_an_upload),
        compute_us=computing.total_us,
        communication_us=communicating.total_us,
        exposed_communication_us=exposed.total_us,
        exposed_upload_us=uploading.total_us,
        awaited_download_us=(
            downloading & Intervals.between(waits.start_us, waits.end_us)
        ).total_us,
        free_us=(idle.causes["allocator"] & feed.during(trace.calls, "Free")).total_us,
        work=measure_work(feed, (work.start_us >= edges_us[0]) & (work.start_us <= edges_us[-1])),
        steps=_steps(feed, turns, waits, edges_us, exposed | idle.causes["collective"]),
        loader=_loader(feed, idle.causes["input"]),
        shares_pct=_shares_pct({"busy": feed.busy, **idle.causes}, edges_us),
    )


def _shares_pct(parts: dict[str, Intervals], edges_us: Floats) -> dict[str, Floats]:
    cuts_us, slice_us = np.linspace(edges_us[0], edges_us[-1], SLICES + 1, retstep=True)
    return {
        name: 100 * np.diff(spans.before(cuts_us)) / slice_us
        for name, spans in parts.items()
        if slice_us > 0 and spans.total_us > 0
    }


def _steady_edges_us(feed: Launches, turns: TracedStepEdges) -> tuple[Floats, float, Intervals]:
    """Of the steps after start-up, or else of the time after it; and how long start-up took."""
    work = feed.work
    if len(turns):
        edges_us = feed.reached_us(turns.edges_us)
        launched = feed.launched_us < turns.edges_us[-1]
        edges_us[-1] = work.end_us[launched].max(initial=edges_us[-1])
        # What recurs in the later half of the steps is no one-off.
        latest_us = edges_us[max(len(turns) // 2, 1)]
    else:
        first_us = feed.loading.start_us.min(initial=work.start_us[0])
        edges_us, latest_us = np.array([first_us, work.end_us.max()]), np.inf
    one_offs = find_one_offs(feed, edges_us[0], latest_us)
    warm_us = end_of_start_up_us(feed, one_offs, edges_us[0])
    steady_us = edges_us[edges_us >= warm_us]
    if len(steady_us) < 2:
        steady_us = np.array([warm_us, edges_us[-1]])
    # Steps that are counted from update to update leave out all that leads to the first.
    first_us = min(edges_us[0], work.start_us[0]) if turns.found_by == "optimizer" else edges_us[0]
    return steady_us, float(steady_us[0] - first_us), one_offs


def _steps(
    feed: Launches, turns: TracedStepEdges, waits: Waits, edges_us: Floats, exposed: Intervals
) -> TracedSteps:
    if not len(turns):
        return TracedSteps(0, None, turns.numbers, np.zeros(0), np.zeros(0), {})
    window, step_us = Intervals.between(edges_us[0], edges_us[-1]), np.diff(edges_us)
    phases_us = {"collective": exposed.total_us} if len(exposed) else {}
    for phase, spans in host_phases(feed, turns, waits).items():
        if len(spans):
            reached = Intervals.between(*map(feed.reached_us, (spans.start_us, spans.end_us)))
            phases_us[phase] = ((reached & window) - exposed).total_us
    phases_us["residual"] = max(window.total_us - sum(phases_us.values()), 0)
    return TracedSteps(
        count=len(turns),
        found_by=turns.found_by,
        numbers=turns.numbers[-len(step_us) :],
        step_us=step_us,
        own_us=step_us - exposed.within(edges_us[:-1], edges_us[1:]),
        phases_us=phases_us,
    )


def _loader(feed: Launches, waiting: Intervals) -> TracedLoader:
    ranges, frames = feed.trace.ranges, feed.trace.frames
    alone, with_workers = (
        (waiting & Intervals.of(ranges, feed.names.match(ranges, kind))).total_us
        for kind in (names.ONE_PROCESS_LOADER, names.LOADER_WITH_WORKERS)
    )
    has_workers = with_workers > alone if alone or with_workers else None
    cause = None
    if len(frames) and not has_workers:
        cause = "preprocessing"
        for part, pattern in (("collate", names.COLLATE_FRAME), ("storage", names.READING_FRAME)):
            if (waiting & feed.during(frames, pattern)).total_us > waiting.total_us / 2:
                cause = part
    return TracedLoader(has_workers, cause)


def _host_alone(feed: Launches) -> HostTotals:
    turns, calls = find_step_ends(feed), feed.trace.calls
    return HostTotals(
        steps=_steps(feed, turns, find_waits(feed), turns.edges_us, NEVER),
        loader=_loader(feed, feed.loading),
        loader_blame=blame_for(feed, feed.loading),
        launch_count=int(np.count_nonzero(feed.names.match(calls, f"{names.LAUNCH}|{names.COPY}"))),
        traced_cuda=bool(len(calls)),
    )
