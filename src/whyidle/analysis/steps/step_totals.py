"""Totals of timed steps. Those of two stretches of a run add up, and do not grow with its steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.model.arrays import Floats, Ints

BIN_RATIO = 1.001  # Step times are binned this finely, which bounds a percentile's error.
_SHORTEST_MS = 1e-3
_RATES = ("samples_per_s", "tokens_per_s")


@dataclass(frozen=True)
class StepTotals:
    """Sums over some timed steps, and a histogram of their times."""

    bins: Ints  # Ascending. Only those that hold a step.
    bin_counts: Floats
    bin_ms: Floats
    phases_ms: dict[str, float]
    spans_ms: dict[str, float]
    validation_ms: float
    # By the name of a rate: the samples or tokens, and the time in which they were counted.
    amounts: dict[str, float]
    counted_s: dict[str, float]

    @classmethod
    def of(cls, steady: SteadyState) -> StepTotals:
        step_ms = steady.step_ms
        count = len(step_ms)
        total_s = float(step_ms.sum(dtype=float)) / 1000
        rates = {name: getattr(steady, name) for name in _RATES if getattr(steady, name)}
        return cls(
            *_by_bin(_bins_of(step_ms), None, step_ms),
            phases_ms=_scaled(steady.phases_ms, count),
            spans_ms=_scaled(steady.spans_ms, count),
            validation_ms=steady.validation_ms * count,
            amounts=_scaled(rates, total_s),
            counted_s=_scaled(dict.fromkeys(rates, 1), total_s),
        )

    def __add__(self, other: StepTotals) -> StepTotals:
        return StepTotals(
            *_by_bin(
                np.append(self.bins, other.bins),
                np.append(self.bin_counts, other.bin_counts),
                np.append(self.bin_ms, other.bin_ms),
            ),
            phases_ms=_sum(self.phases_ms, other.phases_ms),
            spans_ms=_sum(self.spans_ms, other.spans_ms),
            validation_ms=self.validation_ms + other.validation_ms,
            amounts=_sum(self.amounts, other.amounts),
            counted_s=_sum(self.counted_s, other.counted_s),
        )

    def without(self, step_ms: Floats, phases_ms: dict[str, float]) -> StepTotals:
        """Take off one step. Its spans, samples and tokens are taken to be those of a mean step."""
        share = -1 / self.count
        return self + StepTotals(
            _bins_of(step_ms),
            -np.ones(1),
            -step_ms,
            phases_ms={name: -phases_ms[name] for name in self.phases_ms},
            spans_ms=_scaled(self.spans_ms, share),
            validation_ms=0,
            amounts=_scaled(self.amounts, share),
            counted_s=dict.fromkeys(self.counted_s, -float(step_ms[0]) / 1000),
        )

    @property
    def count(self) -> int:
        return int(self.bin_counts.sum())

    @property
    def total_ms(self) -> float:
        return float(self.bin_ms.sum())

    def per_step(self, totals_ms: dict[str, float]) -> dict[str, float]:
        return _scaled(totals_ms, 1 / self.count)

    def percentile_ms(self, percent: float) -> float:
        """Return it as NumPy defines it, with each step taken as the mean of its bin."""
        position = percent / 100 * (self.count - 1)
        around = [np.floor(position), np.ceil(position)]
        at = np.searchsorted(self.bin_counts.cumsum(), around, "right")
        lower_ms, upper_ms = self.bin_ms[at] / self.bin_counts[at]
        return float(lower_ms + (upper_ms - lower_ms) * (position % 1))

    def rates(self) -> dict[str, float]:
        return {name: amount / self.counted_s[name] for name, amount in self.amounts.items()}


def _bins_of(step_ms: Floats) -> Ints:
    bins: Ints = (np.log(np.maximum(step_ms / _SHORTEST_MS, 1)) // np.log(BIN_RATIO)).astype(int)
    return bins


def _by_bin(bins: Ints, counts: Floats | None, totals_ms: Floats) -> tuple[Ints, Floats, Floats]:
    by_bin = np.bincount(bins, counts).astype(float)
    used = np.flatnonzero(by_bin)
    return used, by_bin[used], np.bincount(bins, totals_ms)[used].astype(float)


def _scaled(values: dict[str, float], factor: float) -> dict[str, float]:
    return {name: value * factor for name, value in values.items()}


def _sum(one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    return {name: one.get(name, 0) + other.get(name, 0) for name in one | other}
