"""Lays the ranks' rounds side by side, and splits their time in collectives.

The rank that reaches a collective last waits for no one. So the shortest time that any rank spends
in it is communication, and the rest is waiting. Only durations are compared, never clocks.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from whyidle import marks
from whyidle.analysis import phases
from whyidle.analysis.rounds import Rounds
from whyidle.model.run import Collective, Floats, Mask

FEWEST_ROUNDS = 3
# Ranks leave a collective together. Rounds that differ by this share are not the same rounds.
MISALIGNED_SHARE, JITTER_MS = 0.25, 10


@dataclass(frozen=True)
class Traffic:
    """One line's collectives of one kind, per step."""

    collective: Collective
    calls: float
    size_bytes: float
    communication_ms: float


@dataclass(frozen=True)
class Comparison:
    """Arrays have a row for each rank. Times are per step."""

    step_count: int
    phases_ms: NDArray[np.float32]  # By rank, round and phase.
    input_elements: Floats  # By rank and round.
    traffic: list[Traffic]
    updates: float

    @functools.cached_property
    def own_ms(self) -> Floats:
        own_ms: Floats = self.phases_ms.sum(axis=2, dtype=float)
        return own_ms - self.phases_ms[:, :, phases.COLLECTIVE]

    @functools.cached_property
    def step_ms(self) -> float:
        return float(self.phases_ms.sum(axis=2).mean())

    @functools.cached_property
    def communication_ms(self) -> float:
        return sum(each.communication_ms for each in self.traffic)

    @property
    def size_bytes(self) -> float:
        return sum(each.size_bytes for each in self.traffic)

    @property
    def calls(self) -> float:
        """Those that start an exchange, and do not only wait for one."""
        operations = {each.collective.operation for each in self.traffic}
        waits = (marks.WAIT_FOR_WORK, marks.DDP_GRADIENTS if marks.DDP_HOOK in operations else None)
        return sum(each.calls for each in self.traffic if each.collective.operation not in waits)

    @functools.cached_property
    def waiting_ms(self) -> Floats:
        inside_ms: Floats = self.phases_ms[:, :, phases.COLLECTIVE].mean(axis=1, dtype=float)
        return (inside_ms - self.communication_ms).clip(min=0)


def compare(ranks: list[Rounds]) -> Comparison | None:
    """None if the ranks have too few rounds in common, or those do not line up."""
    count = min(len(rounds.timed) for rounds in ranks)
    shared = np.all([rounds.timed[:count] for rounds in ranks], axis=0)
    if np.count_nonzero(shared) < FEWEST_ROUNDS:
        return None
    step_count = int(ranks[0].steps[:count][shared].sum())
    per_step = np.count_nonzero(shared) / step_count
    phases_ms = np.stack([rounds.phases_us[:count][shared] for rounds in ranks])
    phases_ms *= per_step / 1000
    lengths_ms = phases_ms.sum(axis=2)
    apart_ms = np.median(np.abs(lengths_ms - lengths_ms[0]), axis=1)
    if not lengths_ms.any() or apart_ms.max() > MISALIGNED_SHARE * lengths_ms.mean() + JITTER_MS:
        return None
    return Comparison(
        step_count=step_count,
        phases_ms=phases_ms,
        input_elements=np.stack([r.input_elements[:count][shared] for r in ranks]) * per_step,
        traffic=_traffic(ranks, shared, step_count),
        updates=float(ranks[0].updates[:count][shared].sum() / step_count),
    )


def _traffic(ranks: list[Rounds], shared: Mask, step_count: int) -> list[Traffic]:
    def calls_of(rounds: Rounds, chosen: Mask) -> Mask:
        return np.repeat(np.pad(chosen, (0, len(rounds.calls) - len(chosen))), rounds.calls)

    count = len(shared)
    totals_us = np.stack([rounds.phases_us[:count, phases.COLLECTIVE] for rounds in ranks])
    quickest = int(totals_us[:, shared].sum(axis=1).argmin())
    least = ranks[quickest]
    # Where ranks made different calls in a round, only their totals can be compared.
    left = totals_us.min(axis=0) / np.maximum(totals_us[quickest], 1)
    time_us = least.call_us * np.repeat(np.pad(left, (0, len(least.calls) - count)), least.calls)
    alike = shared & np.all([r.calls[:count] == least.calls[:count] for r in ranks], axis=0)
    each_us = (rounds.call_us[calls_of(rounds, alike)] for rounds in ranks)
    time_us[calls_of(least, alike)] = functools.reduce(np.minimum, each_us)

    counted = calls_of(least, shared)
    calls, kib, us = (
        np.bincount(least.call_kind[counted], values[counted], len(least.kinds)) / step_count
        for values in (np.ones(len(counted)), least.call_kib, time_us)
    )
    return [
        Traffic(kind, float(calls[i]), float(kib[i]) * 1024, float(us[i]) / 1000)
        for i, kind in enumerate(least.kinds)
        if calls[i]
    ]
