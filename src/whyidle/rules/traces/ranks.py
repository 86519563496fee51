"""Compares the ranks whose traces were read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from whyidle.analysis.traces.blame import Blame
from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.model.run import Floats
from whyidle.model.summary import Finding
from whyidle.rules.traces.losses import HOST_WORK, each_step, loader_fix, loss, mostly_in
from whyidle.units import microseconds

LATE_SHARE = 0.10
# One step cannot tell a late rank from a rank that was late once.
FEWEST_STEPS = 2
USUALLY = 0.75
# A process may touch GPU 0 once while it works on another.
STRAY_SHARE = 0.1


@dataclass(frozen=True)
class Compared:
    devices: list[DeviceTotals]
    own_us: Floats  # A row for each device, and a column for each step that all of them hold.


def working_devices(stats: TraceTotals) -> list[DeviceTotals]:
    most_us = max((device.busy.total_us for device in stats.devices), default=0)
    return [each for each in stats.devices if each.busy.total_us >= STRAY_SHARE * most_us]


def compare(devices: list[DeviceTotals]) -> Compared | None:
    """Ranks that never communicate do not wait for each other."""
    talking = [each for each in devices if "collective" in each.steps.phases_us]
    talking = [each for each in talking if each.rank is not None]
    if len({each.rank for each in talking}) != len(talking) or len(talking) < 2:
        return None
    shared = reduce(np.intersect1d, (each.steps.numbers for each in talking))
    own_us = [each.steps.own_us[np.isin(each.steps.numbers, shared)] for each in talking]
    if not len(shared) or any(len(its) != len(shared) for its in own_us):
        return None
    return Compared(talking, np.array(own_us))


def pace_setter(devices: list[DeviceTotals], compared: Compared | None) -> DeviceTotals:
    """The others spend their wait for it in collectives. With none, it is the least busy."""
    if compared and compared.own_us.shape[1] >= FEWEST_STEPS:
        return compared.devices[int(compared.own_us.sum(axis=1).argmax())]
    if any(each.communication_us for each in devices):
        return min(devices, key=lambda each: each.exposed_communication_us / max(each.window_us, 1))
    return min(devices, key=lambda each: each.busy_us / max(each.judged_us, 1))


def straggler(late: DeviceTotals, compared: Compared | None) -> Iterator[Finding]:
    if compared is None or compared.own_us.shape[1] < FEWEST_STEPS:
        return
    order = np.argsort(compared.own_us.sum(axis=1), kind="stable")
    row = int(order[(len(order) - 1) // 2])
    typical, latest = compared.devices[row], compared.own_us.sum(axis=1).argmax()
    excess_us = compared.own_us[latest] - compared.own_us[row]
    step_count = len(late.steps.step_us)
    lost_us = float(excess_us.mean()) * step_count
    least_us = LATE_SHARE * late.judged_us
    if lost_us < least_us or np.mean(excess_us * step_count > least_us / 2) < USUALLY:
        return
    own, usual = _parts_us(late), _parts_us(typical)
    kind = max(own, key=lambda kind: own[kind] - usual[kind])
    doing, fix, blame, cause = _words(kind, late)
    found = loss(
        late,
        kind,
        lost_us,
        "waits for this rank",
        f"Its own work takes {each_step(late, lost_us)} more than rank {typical.rank}'s. It "
        f"{doing} for {microseconds(own[kind])} a step, against {microseconds(usual[kind])}"
        f"{mostly_in(blame)}.",
        fix,
        cause,
        blame.where,
    )
    found["rank"], found["ranks"] = late.rank, [late.rank or 0]
    yield found


def _parts_us(device: DeviceTotals) -> dict[str, float]:
    idle_us = device.idle_us
    totals_us = {
        "INPUT_STRAGGLER": idle_us["input"],
        "H2D_STRAGGLER": device.exposed_upload_us + idle_us["copy"],
        "COMPUTE_STRAGGLER": device.compute_us + idle_us["launching"] + idle_us["sync"],
        "STRAGGLER": sum(idle_us[part] for part in (*HOST_WORK, "compiling")),
    }
    return {kind: time_us / len(device.steps.step_us) for kind, time_us in totals_us.items()}


def _words(kind: str, late: DeviceTotals) -> tuple[str, str, Blame, str | None]:
    if kind == "INPUT_STRAGGLER":
        blame = late.blames.get("input", Blame())._replace(range=None)
        return "waits for data", loader_fix(late.loader), blame, late.loader.cause
    if kind == "H2D_STRAGGLER":
        fix = "Check this rank's PCIe link, and its pinning to the GPU's NUMA node."
        return "copies data to the GPU", fix, late.blames["upload"], None
    if kind == "COMPUTE_STRAGGLER":
        fix = "Even out the ranks' batches. If they are even, check this GPU's clock and its host."
        return "runs the model", fix, Blame(), None
    part = max(HOST_WORK, key=late.idle_us.__getitem__)
    cause = {"python": "user_code", "allocator": None}.get(part, part)
    fix = "Spread that work over the ranks, or move it off the training thread."
    return "does other work on the host", fix, late.blames.get(part, Blame()), cause
