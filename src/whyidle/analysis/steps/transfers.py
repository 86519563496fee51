"""What each sync and blocking copy costs: the idle time that the host's lead would have covered."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.stacks.hotspots import totals, where_of
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Floats, Ints, Mask, Process, Timeline


@dataclass(frozen=True)
class CopyCost:
    where: str | None
    pinned: bool
    blocking: bool
    count: float  # These three are per step.
    size_kib: float
    time_ms: float


def slowest_copies(table: StepTable, process: Process) -> CopyCost | None:
    timeline = table.timeline
    begins = timeline.begins(marks.H2D) & table.in_steady & ~table.validation
    # Those that a span marks have no line, and older runs have none at all.
    begins &= ~timeline.has(marks.WEIGHTS) & (timeline.key > 0)
    if not begins.any():
        return None
    key = int(np.bincount(timeline.key[begins], table.duration_us[begins] + 1).argmax())
    own = begins & (timeline.key == key)
    return CopyCost(
        where=process.lines.get(key // 4),
        pinned=bool(key & marks.PINNED),
        blocking=bool(key & marks.BLOCKING),
        count=np.count_nonzero(own) / table.timed_count,
        size_kib=table.mean(timeline.size, own),
        time_ms=table.mean_ms(own),
    )


# A sync that waits less than this found the queue already drained by the one before it.
NO_WAIT_US = 100
# Below this share of the step, a few samples at an indexing or a cast prove nothing.
SMALLEST_SAMPLED_WAIT = 0.1
# Without a sync, a lead that one step does not use up is there for the next. A queue holds only so
# much.
MOST_LEADS_QUEUED = 2


@dataclass(frozen=True)
class SyncCost:
    """All times are per step."""

    where: str | None
    is_a_copy: bool
    idle_ms: float
    least_ms: float
    most_ms: float
    waited_ms: float
    calls: float | None  # None if it was only sampled.
    method: str | None = None
    before_input_ms: float = 0.0  # The part of `idle_ms` that is spent loading a batch.
    in_model_ms: float = 0.0
    followers: tuple[str, ...] = ()  # Syncs right behind it, which would wait in its place.


def find_sync_costs(
    table: StepTable, idle: DeviceIdle, profile: StackSamples, process: Process
) -> list[SyncCost]:
    """Costliest first."""
    by_line_us = totals(profile.weights(profile.in_a_hidden_sync), where_of)
    least_us = SMALLEST_SAMPLED_WAIT * table.steady_us
    waits_ms = {line: table.per_step_ms(us) for line, us in by_line_us.items() if us > least_us}
    # A model that syncs unseen looks starved while it waits, and is to blame for what follows.
    model_share = 1.0
    if waits_ms:
        looks_idle_ms = table.mean(idle.estimate_us, idle.in_model) / 1000
        waits_in_model_ms = sampled_waits_ms(table, profile, idle.in_model[profile.segment])
        model_share = max(1 - 2 * waits_in_model_ms / max(looks_idle_ms, 1e-6), 0)
    stalls = _marked(table, idle, process, model_share)
    stalls += _sampled(table, idle, profile, waits_ms, sum(stall.idle_ms for stall in stalls))
    return sorted(stalls, key=lambda stall: -stall.idle_ms)


def _marked(
    table: StepTable, idle: DeviceIdle, process: Process, model_share: float
) -> list[SyncCost]:
    timeline = table.timeline
    at = np.flatnonzero(idle.drains)
    if not len(at):
        return []
    is_a_copy = timeline.about(marks.H2D)[at]
    line = np.where(is_a_copy, timeline.key[at] // 4, timeline.key[at])
    changes_kind = np.append(True, is_a_copy[1:] != is_a_copy[:-1])
    leads = (idle.waited_us[at] > NO_WAIT_US) | changes_kind
    leader_of = np.cumsum(leads) - 1
    first = at[leads]
    lead_us = np.bincount(leader_of, idle.waited_us[at])

    def until_the_next(time_us: Floats, where: Mask | bool = True) -> Floats:
        charged_us = time_us * where
        charged_us[idle.in_model] *= model_share
        return np.minimum(np.add.reduceat(charged_us, first), MOST_LEADS_QUEUED * lead_us)

    columns = {
        "idle_ms": until_the_next(idle.estimate_us),
        "least_ms": until_the_next(idle.estimate_us, ~idle.in_model),
        "most_ms": until_the_next(idle.bound_us),
        "waited_ms": lead_us,
        "before_input_ms": until_the_next(idle.estimate_us, table.phase == phases.INPUT),
        "in_model_ms": until_the_next(idle.estimate_us, idle.in_model),
    }
    counted = table.in_steady[first] & ~table.validation[first]
    sites = line[leads] * 2 + is_a_copy[leads]
    stalls = []
    for site in np.unique(sites[counted]):
        own = counted & (sites == site)
        in_its_groups = line[own[leader_of]]
        stalls.append(
            SyncCost(
                where=process.lines.get(int(site // 2)),
                is_a_copy=bool(site % 2),
                calls=np.count_nonzero(in_its_groups == site // 2) / table.timed_count,
                method=None if site % 2 else _method(timeline, first[own][0]),
                followers=_lines(in_its_groups[in_its_groups != site // 2], process),
                **{
                    name: table.per_step_ms(min(us[own].sum(), lead_us[own].sum()))
                    for name, us in columns.items()
                },
            )
        )
    return stalls


def _method(timeline: Timeline, mark: int) -> str | None:
    number = timeline.size[mark]
    return (
        marks.SYNC_METHODS[number]
        if timeline.key[mark] and number < len(marks.SYNC_METHODS)
        else None
    )


def _lines(keys: Ints, process: Process) -> tuple[str, ...]:
    found = (process.lines.get(key) for key, _ in Counter(keys.tolist()).most_common(3))
    return tuple(where for where in found if where)


def sampled_waits_ms(
    table: StepTable, profile: StackSamples, share_of_samples: Floats | Mask
) -> float:
    """Waits that no mark shows lie inside the idle bounds, though the device was busy."""
    chosen = profile.in_a_hidden_sync
    return table.per_step_ms((profile.own_us * share_of_samples)[chosen].sum())


def _sampled(
    table: StepTable,
    idle: DeviceIdle,
    profile: StackSamples,
    waits_ms: dict[str | None, float],
    charged_ms: float,
) -> list[SyncCost]:
    def idle_ms(time_us: Floats) -> float:
        at = profile.segment
        busy_share = time_us[at] * idle.in_model[at] / np.maximum(idle.host_us[at], 1)
        total_ms = table.mean(time_us, ~table.validation) / 1000
        return max(total_ms - sampled_waits_ms(table, profile, busy_share) - charged_ms, 0)

    if not waits_ms:
        return []
    outside_us = idle.estimate_us * ~idle.in_model
    totals_ms = {
        "idle_ms": idle_ms(idle.estimate_us),
        "least_ms": idle_ms(outside_us),
        "most_ms": idle_ms(idle.bound_us * (table.phase != phases.H2D)),
        "before_input_ms": idle_ms(outside_us * (table.phase == phases.INPUT)),
        "in_model_ms": idle_ms(idle.estimate_us * idle.in_model),
    }
    stalls = []
    for where, waited_ms in waits_ms.items():
        share = waited_ms / sum(waits_ms.values())
        times_ms = {name: min(ms * share, waited_ms) for name, ms in totals_ms.items()}
        stalls.append(SyncCost(where, False, waited_ms=waited_ms, calls=None, **times_ms))  # type: ignore[arg-type]
    return stalls
