"""Measures what host-to-device copies and syncs cost.

The host usually runs ahead of the device, and that lead hides its other work. A sync or a
blocking copy gives the lead up. Its cost is the device's idle time afterwards, as far as the
lead would have covered it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from whyidle.analysis.arrays import latest
from whyidle.analysis.frameworks import DEEPSPEED, sharding_of
from whyidle.analysis.stacks.hotspots import totals, where_of
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.backward_waits import unseen_idle_ms, while_the_device_is_busy
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.optimizers import in_updates_of, optimizers_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline

# A sync that waits less than this found the queue already drained by the one before it.
NO_WAIT_US = 100
# So, in effect, did one that waits this share of what that one did: only a few kernels lie between.
FOLLOWER_WAIT_SHARE = 0.1
# Below this share of the step, a few samples at an indexing or a cast prove nothing.
MIN_SAMPLED_WAIT_SHARE = 0.1
# Without a sync, a lead that one step does not use up is there for the next. But the launch queue
# holds only so much.
MAX_LEADS_QUEUED = 2
MAX_FOLLOWERS = 3
# A copy's key is its line times this, plus its flags.
COPY_KEYS_PER_LINE = 4


@dataclass(frozen=True)
class CopyCost:
    """The host-to-device copies that one line makes."""

    where: str | None
    pinned: bool
    blocking: bool
    count: float  # These three are per step.
    size_kib: float
    time_ms: float


def slowest_copies(table: StepTable, process: Process) -> CopyCost | None:
    """Return the copies of the line that spends longest on them in the steady state."""
    timeline = table.timeline
    begins = timeline.begins(marks.H2D) & table.in_steady & ~table.not_training
    # Those that a span marks have no line, and older runs have none at all.
    begins &= ~timeline.has(marks.WEIGHTS) & (timeline.key > 0)
    if not begins.any():
        return None
    time_us = (table.duration_us[begins] + 1) * table.weights[begins]
    key = int(np.bincount(timeline.key[begins], time_us).argmax())
    own = begins & (timeline.key == key)
    return CopyCost(
        where=process.lines.get(key // COPY_KEYS_PER_LINE),
        pinned=bool(key & marks.PINNED),
        blocking=bool(key & marks.BLOCKING),
        count=table.count(own) / table.timed_count,
        size_kib=table.mean(timeline.size, own),
        time_ms=table.mean_ms(own),
    )


class Origin(IntEnum):
    """What makes the host wait. Each needs another fix."""

    CALL = 0
    COPY = 1
    BACKWARD = 2  # A call in a gradient hook or a custom backward.
    SCALER = 3  # GradScaler's check for overflow.
    DEEPSPEED = 4  # Its update reads the overflow flag and the gradients' norm.


@dataclass(frozen=True)
class SyncCost:
    """What one line's syncs or blocking copies cost. All times are per step."""

    where: str | None
    origin: Origin
    idle_ms: float  # The estimate of the device's idle time that it causes.
    least_ms: float  # That time outside the model, which is certain.
    most_ms: float  # Its upper bound.
    waited_ms: float  # How long the host was blocked.
    calls: float | None  # None if it was only sampled.
    method: str | None = None
    before_input_ms: float = 0.0  # The part of `idle_ms` that is spent loading a batch.
    in_model_ms: float = 0.0
    in_optimizer_ms: float = 0.0
    followers: tuple[str, ...] = ()  # Syncs right behind it, which would wait in its place.

    @property
    def is_a_copy(self) -> bool:
        return self.origin is Origin.COPY

    @property
    def precedes_the_update(self) -> bool:
        """Return whether it is a call, and most of the idle time after it is the optimizer's."""
        return not self.is_a_copy and self.in_optimizer_ms > self.idle_ms / 2


def find_sync_costs(
    table: StepTable, idle: DeviceIdle, samples: StackSamples, process: Process
) -> list[SyncCost]:
    """Return the cost of each line that syncs, costliest first."""
    by_line_us = totals(samples.weights(samples.in_a_hidden_sync), where_of)
    least_us = MIN_SAMPLED_WAIT_SHARE * table.steady_us
    waits_ms = {line: table.per_step_ms(us) for line, us in by_line_us.items() if us > least_us}
    # A model with a sync that no hook sees looks starved while it waits, and is itself to blame for
    # the idle time that follows.
    model_share = 1.0
    if waits_ms:
        looks_idle_ms = table.mean(idle.estimate_us, idle.in_model) / 1000
        waits_in_model_ms = sampled_waits_ms(table, samples, idle.in_model[samples.segment])
        model_share = max(1 - 2 * waits_in_model_ms / max(looks_idle_ms, 1e-6), 0)
    costs = _hooked_sync_costs(table, idle, process, model_share)
    costs += _sampled_sync_costs(
        table, idle, samples, waits_ms, sum(cost.idle_ms for cost in costs)
    )
    costs = [_with_the_rest_of_its_hook(cost, table, idle, samples) for cost in costs]
    return sorted(costs, key=lambda cost: -cost.idle_ms)


def _with_the_rest_of_its_hook(
    cost: SyncCost, table: StepTable, idle: DeviceIdle, samples: StackSamples
) -> SyncCost:
    if cost.origin is not Origin.BACKWARD:
        return cost
    idle_ms = cost.idle_ms + unseen_idle_ms(table, idle, samples, cost.where)
    idle_ms = min(idle_ms, cost.waited_ms)
    return replace(cost, idle_ms=idle_ms, most_ms=max(cost.most_ms, idle_ms))


def _hooked_sync_costs(
    table: StepTable, idle: DeviceIdle, process: Process, model_share: float
) -> list[SyncCost]:
    """Return the costs of the syncs and copies that left a mark.

    A sync that really waits forms a group with those right behind it, and bears the group's cost.
    """
    timeline = table.timeline
    at = np.flatnonzero(idle.drains)
    if not len(at):
        return []
    origin = _origins(timeline, process, at)
    is_a_copy = origin == Origin.COPY
    line = np.where(is_a_copy, timeline.key[at] // COPY_KEYS_PER_LINE, timeline.key[at])
    changes_kind = np.append(True, is_a_copy[1:] != is_a_copy[:-1])
    starts_a_group = _really_waits(idle.waited_us[at]) | changes_kind
    group_of = np.cumsum(starts_a_group) - 1
    first = at[starts_a_group]
    lead_us = np.bincount(group_of, idle.waited_us[at])
    cuts = first
    if timeline.excerpt:  # What follows a seam is no result of the sync before it.
        cuts = np.union1d(first, timeline.excerpt.seams)
    own_cuts = np.searchsorted(cuts, first)

    def until_the_next_sync(time_us: Floats, where: Mask | bool = True) -> Floats:
        charged_us = time_us * where
        charged_us[idle.in_model] *= model_share
        after_us: Floats = np.add.reduceat(charged_us, cuts)[own_cuts]
        return np.minimum(after_us, MAX_LEADS_QUEUED * lead_us)

    columns = {
        "idle_ms": until_the_next_sync(idle.estimate_us),
        "least_ms": until_the_next_sync(idle.estimate_us, ~idle.in_model),
        "most_ms": until_the_next_sync(idle.bound_us),
        "waited_ms": lead_us,
        "before_input_ms": until_the_next_sync(idle.estimate_us, table.phase == phases.INPUT),
        "in_model_ms": until_the_next_sync(idle.estimate_us, idle.in_model),
        "in_optimizer_ms": until_the_next_sync(idle.estimate_us, table.phase == phases.OPTIMIZER),
    }
    counted = table.in_steady[first] & ~table.not_training[first]
    sites = line[starts_a_group] * len(Origin) + origin[starts_a_group]
    costs = []
    for site in np.unique(sites[counted]):
        own = counted & (sites == site)
        line_key, site_origin = divmod(site, len(Origin))
        lines_in_groups = line[own[group_of]]
        weights = table.weights[first[own]]
        waited_us = (lead_us[own] * weights).sum()
        calls = table.weights[first][group_of][own[group_of] & (line == line_key)].sum()
        method = None
        if site_origin != Origin.COPY:
            method = _sync_method(timeline, first[own][0])
        costs.append(
            SyncCost(
                where=process.lines.get(int(line_key)),
                origin=Origin(site_origin),
                calls=float(calls) / table.timed_count,
                method=method,
                followers=_commonest_lines(lines_in_groups[lines_in_groups != line_key], process),
                **{
                    name: table.per_step_ms(min((us[own] * weights).sum(), waited_us))
                    for name, us in columns.items()
                },
            )
        )
    return costs


def _origins(timeline: Timeline, process: Process, at: Ints) -> Ints:
    """Return the `Origin` of each of these marks."""
    origin = np.full(len(at), Origin.CALL)
    origin[timeline.activity[at] == marks.BACKWARD] = Origin.BACKWARD
    scaled = [optimizer for optimizer in optimizers_of(process) if optimizer.is_scaled]
    if scaled:  # The scaler reads its flag before it calls the optimizer.
        updates = timeline.about(marks.OPTIMIZER)
        is_the_first = latest(updates | timeline.about(marks.SYNC), updates)[at - 1]
        origin[in_updates_of(timeline, scaled)[at] & is_the_first] = Origin.SCALER
    sharding = sharding_of(process)
    if sharding and sharding.title == DEEPSPEED:
        origin[timeline.activity[at] == marks.OPTIMIZER] = Origin.DEEPSPEED
    origin[timeline.about(marks.H2D)[at]] = Origin.COPY
    return origin


def _really_waits(waited_us: Floats) -> Mask:
    waits: Mask = waited_us > NO_WAIT_US
    at = np.flatnonzero(waits)
    waits[at[1:]] = waited_us[at[1:]] > FOLLOWER_WAIT_SHARE * waited_us[at[:-1]]
    return waits


def _sync_method(timeline: Timeline, mark: int) -> str | None:
    number = timeline.size[mark]
    if timeline.key[mark] and number < len(marks.SYNC_METHODS):
        return marks.SYNC_METHODS[number]
    return None


def _commonest_lines(keys: Ints, process: Process) -> tuple[str, ...]:
    lines = (process.lines.get(key) for key, _ in Counter(keys.tolist()).most_common(MAX_FOLLOWERS))
    return tuple(where for where in lines if where)


def sampled_waits_ms(
    table: StepTable, samples: StackSamples, share_of_samples: Floats | Mask
) -> float:
    """Return the time per step in syncs that only the samples show, each sample weighted.

    These waits, and the launches before them in backward, lie inside the idle bounds, though
    the device was busy.
    """
    chosen = while_the_device_is_busy(table, samples)
    return table.per_step_ms((samples.own_us * share_of_samples)[chosen].sum())


def _sampled_sync_costs(
    table: StepTable,
    idle: DeviceIdle,
    samples: StackSamples,
    waits_ms: dict[str | None, float],
    charged_ms: float,
) -> list[SyncCost]:
    """Return the costs of syncs that no hook sees. They share the idle time not yet charged."""

    def idle_ms(time_us: Floats) -> float:
        at = samples.segment
        busy_share = time_us[at] * idle.in_model[at] / np.maximum(idle.host_us[at], 1)
        total_ms = table.mean(time_us, ~table.not_training) / 1000
        return max(total_ms - sampled_waits_ms(table, samples, busy_share) - charged_ms, 0)

    if not waits_ms:
        return []
    outside_us = idle.estimate_us * ~idle.in_model
    totals_ms = {
        "idle_ms": idle_ms(idle.estimate_us),
        "least_ms": idle_ms(outside_us),
        "most_ms": idle_ms(idle.bound_us * (table.phase != phases.H2D)),
        "before_input_ms": idle_ms(outside_us * (table.phase == phases.INPUT)),
        "in_model_ms": idle_ms(idle.estimate_us * idle.in_model),
        "in_optimizer_ms": idle_ms(idle.estimate_us * (table.phase == phases.OPTIMIZER)),
    }
    in_backward = samples.in_a_hidden_sync & (samples.phase == phases.BACKWARD)
    in_backward_us = totals(samples.weights(in_backward), where_of)
    costs = []
    for where, waited_ms in waits_ms.items():
        origin = Origin.CALL
        if table.per_step_ms(in_backward_us[where]) > waited_ms / 2:
            origin = Origin.BACKWARD
        share = waited_ms / sum(waits_ms.values())
        times_ms = {name: min(ms * share, waited_ms) for name, ms in totals_ms.items()}
        costs.append(SyncCost(where, origin, waited_ms=waited_ms, calls=None, **times_ms))  # type: ignore[arg-type]
    return costs
