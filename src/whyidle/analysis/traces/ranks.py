"""Compares the ranks whose traces were read, and finds one that keeps the others waiting."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.model.run import Floats

# One step cannot tell a late rank from a rank that was late once.
MIN_COMPARED_STEPS = 2
# A rank is late if it takes this share of a step longer than the median rank,
LATE_SHARE = 0.10
# and half as much in this share of the steps.
LATE_STEPS_SHARE = 0.75
# A process may touch GPU 0 once while it works on another.
STRAY_SHARE = 0.1


@dataclass(frozen=True)
class TracedRanks:
    """The ranks' own work, side by side."""

    devices: list[DeviceTotals]
    own_us: Floats  # A row for each device, and a column for each step that all of them hold.

    @property
    def step_count(self) -> int:
        return int(self.own_us.shape[1])


@dataclass(frozen=True)
class TracedLateness:
    """How much longer the latest rank's own work takes than a typical rank's."""

    typical: DeviceTotals
    excess_us: float  # In each step.


def working_devices(trace: TraceTotals) -> list[DeviceTotals]:
    most_us = max((device.busy.total_us for device in trace.devices), default=0)
    return [device for device in trace.devices if device.busy.total_us >= STRAY_SHARE * most_us]


def compare_traced_ranks(devices: list[DeviceTotals]) -> TracedRanks | None:
    """Return None unless several ranks communicate, and have steps in common."""
    ranked = [
        device
        for device in devices
        if "collective" in device.steps.phases_us and device.rank is not None
    ]
    if len({device.rank for device in ranked}) != len(ranked) or len(ranked) < 2:
        return None
    shared = reduce(np.intersect1d, (device.steps.numbers for device in ranked))
    own_us = [device.steps.own_us[np.isin(device.steps.numbers, shared)] for device in ranked]
    if not len(shared) or any(len(row) != len(shared) for row in own_us):
        return None
    return TracedRanks(ranked, np.array(own_us))


def pace_setter(devices: list[DeviceTotals], compared: TracedRanks | None) -> DeviceTotals:
    """Return the device that the others wait for. If none waits, return the least busy."""
    if compared and compared.step_count >= MIN_COMPARED_STEPS:
        return compared.devices[int(compared.own_us.sum(axis=1).argmax())]
    if any(device.communication_us for device in devices):
        return min(devices, key=lambda each: each.exposed_communication_us / max(each.window_us, 1))
    return min(devices, key=lambda each: each.busy_us / max(each.judged_us, 1))


def find_lateness(compared: TracedRanks | None) -> TracedLateness | None:
    if compared is None or compared.step_count < MIN_COMPARED_STEPS:
        return None
    totals_us = compared.own_us.sum(axis=1)
    order = np.argsort(totals_us, kind="stable")
    typical_row = int(order[(len(order) - 1) // 2])
    late_row = int(totals_us.argmax())
    excess_us = compared.own_us[late_row] - compared.own_us[typical_row]
    late = compared.devices[late_row]
    least_us = LATE_SHARE * late.judged_us / len(late.steps.step_us)
    if excess_us.mean() < least_us or np.mean(excess_us > least_us / 2) < LATE_STEPS_SHARE:
        return None
    return TracedLateness(compared.devices[typical_row], float(excess_us.mean()))
