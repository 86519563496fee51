"""Puts the report on one job's traces together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from whyidle.analysis.traces import totals as traced
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.model.summary import (
    PHASES,
    Distributed,
    Gap,
    Rank,
    Report,
    Steps,
    TracedDevice,
    TraceSummary,
)
from whyidle.rules.blank import blank_report, no_steps, plain, progress_of, times_of
from whyidle.rules.traces.ranks import FEWEST_STEPS, Compared, compare, pace_setter, working_devices
from whyidle.rules.traces.verdict import findings_on, findings_without_a_device, gaps_of
from whyidle.units import count, ranks


def diagnose_traces(everything: list[TraceTotals]) -> tuple[Report, DeviceTotals | None]:
    """And the device that it is about."""
    rank_stats = _latest_of_each_rank(everything)
    devices = [device for stats in rank_stats for device in working_devices(stats)]
    compared = compare(devices)
    world_size = max(stats.world_size or 1 for stats in rank_stats)
    missing = sorted(set(range(world_size)) - {stats.rank for stats in rank_stats})
    missing = missing if world_size > 1 else []
    focus = pace_setter(devices, compared) if devices else None
    if focus:
        owner = next(its for its in rank_stats if any(each is focus for each in its.devices))
        report = blank_report(findings_on(focus, owner, compared, bool(compared) and not missing))
        report["steps"] = _steps(focus.steps, "device")
        report["conditions"] = {"gpu": focus.card.name} if focus.card.name else {}
        if len(focus.steps.step_us):
            report["progress"] = progress_of(focus.steps.step_us / 1000)
        report["stages_s"]["startup"] = focus.startup_us / 1e6 or None
        report["stages_s"]["steady"] = focus.window_us / 1e6
        report["stages_s"]["total"] = (focus.startup_us + focus.window_us) / 1e6
        report["not_measured"] += gaps_of(focus, owner)
    else:
        report = blank_report(findings_without_a_device(rank_stats[0]))
        report["steps"] = _steps_of(rank_stats[0])
    report["trace"] = _summary(rank_stats, focus)
    report["ranks"] = [_rank(number, its, compared) for number, its in enumerate(rank_stats)]
    if world_size > 1:
        report["distributed"] = Distributed(
            world_size=world_size,
            hosts=1,
            missing_ranks=missing,
            restarts=0,
            compared_steps=compared.own_us.shape[1] if compared else 0,
            collectives_per_step=None,
            bytes_per_step=None,
            link=None,
            link_bytes_per_s=None,
        )
    report["not_measured"][:0] = (gap for stats in rank_stats for gap in stats.gaps)
    report["not_measured"] += _between_ranks(rank_stats, len(everything), missing, compared)
    return plain(report), focus


def _latest_of_each_rank(rank_stats: list[TraceTotals]) -> list[TraceTotals]:
    """A schedule that repeats writes a file for each cycle."""
    latest: dict[object, TraceTotals] = {}
    for position, its in enumerate(sorted(rank_stats, key=lambda its: its.origin_us)):
        key: object = tuple(each.index for each in its.devices) if its.rank is None else its.rank
        # With no rank, traces of one device that overlap in time are of different nodes.
        if its.rank is None and key in latest and its.origin_us < latest[key].end_us:
            key = (key, position)
        latest[key] = its
    kept = latest.values()
    return sorted(kept, key=lambda its: (its.rank is None, its.rank or 0))


def _between_ranks(
    rank_stats: list[TraceTotals], read: int, missing: list[int], compared: Compared | None
) -> Iterator[Gap]:
    if read > len(rank_stats):
        why = "Of several traces of one rank, the latest is judged. Name another by itself."
        yield Gap(what=count(read - len(rank_stats), "earlier trace"), why=why)
    if missing:
        yield Gap(what=ranks(missing), why="No trace of them was given.")
    if len(rank_stats) > 1 and (compared is None or compared.own_us.shape[1] < FEWEST_STEPS):
        why = f"That takes traces with ranks, collectives and {FEWEST_STEPS} steps in common."
        yield Gap(what="which rank is waited for", why=why)


def _steps_of(stats: TraceTotals) -> Steps:
    if stats.host_alone:
        return _steps(stats.host_alone.steps, "host")
    return _steps(pace_setter(working_devices(stats), None).steps, "device")


def _steps(steps: traced.TracedSteps, clock: Literal["device", "host"]) -> Steps:
    timed_count = len(steps.step_us)
    if not timed_count:
        return no_steps()
    phases_ms = {name: time_us / 1000 / timed_count for name, time_us in steps.phases_us.items()}
    return {
        **no_steps(),
        "count": steps.count,
        "warmup_count": steps.count - timed_count,
        "timed_count": timed_count,
        "found_by": steps.found_by,
        "clock": clock,
        "time_ms": times_of(steps.step_us / 1000),
        "phases_ms": {name: phases_ms.get(name) for name in PHASES},
    }


def _rank(position: int, stats: TraceTotals, compared: Compared | None) -> Rank:
    device = pace_setter(working_devices(stats), None) if stats.devices else None
    rank = Rank(
        rank=position if stats.rank is None else stats.rank,
        host="unknown",  # A trace's header may have it, but reports get shared.
        gpu=device.index if device else None,
        steps=_steps_of(stats),
    )
    for row, each in enumerate(compared.devices if compared else ()):
        if compared and each is device:
            own_us = compared.own_us
            exposed_ms = rank["steps"]["phases_ms"]["collective"] or 0
            rank["own_ms"] = float(own_us[row].mean() / 1000)
            waiting_ms = min(float((own_us.max(axis=0) - own_us[row]).mean() / 1000), exposed_ms)
            rank["waiting_ms"], rank["communication_ms"] = waiting_ms, exposed_ms - waiting_ms
    return rank


def _summary(rank_stats: list[TraceTotals], focus: DeviceTotals | None) -> TraceSummary:
    origin_us = min(stats.origin_us for stats in rank_stats)
    placed = [(each, its.origin_us - origin_us) for its in rank_stats for each in its.devices]
    busy = Intervals.between(
        np.concatenate([[], *(each.busy.start_us + shift_us for each, shift_us in placed)]),
        np.concatenate([[], *(each.busy.end_us + shift_us for each, shift_us in placed)]),
    )
    starts_us = [each.first_us + shift_us for each, shift_us in placed]
    ends_us = [each.first_us + each.span_us + shift_us for each, shift_us in placed]
    return TraceSummary(
        kernels=sum(each.kernel_count for each, _ in placed),
        span_us=max(ends_us) - min(starts_us) if placed else None,
        busy_us=busy.total_us,
        judged_device=next((at for at, (each, _) in enumerate(placed) if each is focus), None),
        devices=[_device(each) for each, _ in placed],
    )


def _device(device: DeviceTotals) -> TracedDevice:
    by_size = sorted(device.idle_us.items(), key=lambda item: -item[1])
    return TracedDevice(
        rank=device.rank,
        index=device.index,
        name=device.card.name,
        kernels=device.kernel_count,
        span_us=device.span_us,
        busy_us=device.busy.total_us,
        startup_us=device.startup_us,
        steady_kernels=device.work.kernel_count,
        steady_us=device.window_us,
        steady_busy_us=device.busy_us,
        idle_us={cause: time_us for cause, time_us in by_size if time_us},
        communication_us=device.communication_us,
        exposed_communication_us=device.exposed_communication_us,
        short_kernel_share=device.work.short_share,
        tensor_core_share=device.work.tensor_core_share,
        top_kernels=device.work.top,
        copies=device.work.copies,
    )
