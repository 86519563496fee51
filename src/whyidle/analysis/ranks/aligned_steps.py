"""Cuts one rank's time where all ranks meet: at the end of each step's last collective.

Ordinary steps will not do for comparing ranks. A rank that logs after its update ends its own step
late, and the others pay in their next. An aligned step holds both, and is as long on every rank.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.steps import phases
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective

_SAMPLED_COLUMNS = ("phases_us", "input_elements", "updates")
_COUNT_COLUMNS = ("timed", "steps", "calls")
_STEP_COLUMNS = (*_SAMPLED_COLUMNS, *_COUNT_COLUMNS, "ended_unix_s")
_CALL_COLUMNS = ("call_us", "call_kind", "call_kib")


class Means(NamedTuple):
    """What some aligned steps hold on average."""

    phases_us: Floats
    input_elements: float
    updates: float


@dataclass(frozen=True)
class AlignedSteps:
    """One rank's aligned steps, and the collective calls in which it could wait."""

    # These have a row for each aligned step.
    timed: Mask
    steps: Ints  # How many ordinary steps it spans.
    phases_us: NDArray[np.float32]
    input_elements: Floats
    updates: Floats
    ended_unix_s: Floats
    calls: Ints
    # These have a row for each call.
    call_us: NDArray[np.float32]
    call_kind: Ints  # An index into `kinds`.
    call_kib: Ints
    kinds: list[Collective]
    kind_in_forward: Mask  # By kind: a model call has made it.
    first: int  # How many earlier aligned steps a live view has dropped.

    def since(self, first: int) -> AlignedSteps:
        """Return the aligned steps from number `first` on."""
        skipped = first - self.first
        if not skipped:
            return self
        columns = {name: getattr(self, name)[skipped:] for name in _STEP_COLUMNS}
        columns |= {
            name: getattr(self, name)[self.calls[:skipped].sum() :] for name in _CALL_COLUMNS
        }
        return replace(self, **columns, first=first)

    @property
    def reduces_gradients(self) -> bool:
        return any(kind.operation in marks.GRADIENT_REDUCTIONS for kind in self.kinds)

    def only(self, chosen: Mask) -> AlignedSteps:
        """Return some of the steps, with their calls."""
        if chosen.all():
            return self
        its_calls = np.flatnonzero(chosen.repeat(self.calls))
        rows = np.flatnonzero(chosen)
        columns = {name: getattr(self, name).take(rows, axis=0) for name in _STEP_COLUMNS}
        columns |= {name: getattr(self, name)[its_calls] for name in _CALL_COLUMNS}
        return replace(self, **columns)

    def in_detail(self) -> tuple[Ints, AlignedSteps]:
        """Return the rows of the steps whose phases and calls are known, and those steps."""
        return np.arange(len(self.timed)), self

    def own_us(self) -> NDArray[np.float32]:
        return self.phases_us.sum(axis=1) - self.inside_us()  # type: ignore[no-any-return]

    def inside_us(self) -> NDArray[np.float32]:
        """Return each step's time in collectives."""
        return self.phases_us[:, phases.COLLECTIVE]

    def slow_phases(self) -> Ints:
        """Return the phase that is furthest above its mean in each step, collectives apart."""
        over_us = self.phases_us - self.means(self.timed).phases_us
        over_us[:, phases.COLLECTIVE] = -np.inf
        slow: Ints = over_us.argmax(axis=1)
        return slow

    def ends_unix_s(self) -> Floats:
        return self.ended_unix_s

    def means(self, chosen: Mask) -> Means:
        """Return the means of some timed steps. `chosen` may stop short of the last step."""
        rows = np.flatnonzero(chosen)
        return Means(
            self.phases_us[rows].mean(axis=0, dtype=float),
            float(self.input_elements[rows].mean()),
            float(self.updates[rows].mean()),
        )


@dataclass(frozen=True)
class ThinnedSteps(AlignedSteps):
    """Aligned steps whose phases, elements, updates and calls have rows only for a sample.

    `ended_unix_s` has only the last step's.
    """

    sampled: Ints  # Their rows among all steps.
    # These have a row for each step.
    each_own_us: NDArray[np.float32]
    each_inside_us: NDArray[np.float32]
    slow_phase: Ints
    # These have a row for each stretch of steps.
    stretch_starts: Ints
    stretch_means: NDArray[np.float32]  # Of its timed steps: the phases, elements and updates.

    def since(self, first: int) -> AlignedSteps:
        skipped = first - self.first
        if not skipped:
            return self
        kept = self.sampled >= skipped
        sample = self.in_detail()[1].only(kept)
        columns = {name: getattr(sample, name) for name in (*_SAMPLED_COLUMNS, *_CALL_COLUMNS)}
        for name in (*_COUNT_COLUMNS, "each_own_us", "each_inside_us", "slow_phase"):
            columns[name] = getattr(self, name)[skipped:]
        stretch = np.searchsorted(self.stretch_starts, skipped, "right") - 1
        return replace(
            self,
            **columns,
            first=first,
            sampled=self.sampled[kept] - skipped,
            stretch_starts=(self.stretch_starts[stretch:] - skipped).clip(min=0),
            stretch_means=self.stretch_means[stretch:],
        )

    def in_detail(self) -> tuple[Ints, AlignedSteps]:
        columns = {name: getattr(self, name) for name in _FIELDS}
        columns |= {name: getattr(self, name)[self.sampled] for name in _COUNT_COLUMNS}
        columns["ended_unix_s"] = np.zeros(len(self.sampled))
        return self.sampled, AlignedSteps(**columns)

    def own_us(self) -> NDArray[np.float32]:
        return self.each_own_us

    def inside_us(self) -> NDArray[np.float32]:
        return self.each_inside_us

    def slow_phases(self) -> Ints:
        return self.slow_phase

    def ends_unix_s(self) -> Floats:
        elapsed_us = np.cumsum(self.each_own_us.astype(float) + self.each_inside_us)
        ends_unix_s: Floats = self.ended_unix_s + (elapsed_us - elapsed_us[-1]) / 1e6
        return ends_unix_s

    def means(self, chosen: Mask) -> Means:
        starts = self.stretch_starts[self.stretch_starts < len(chosen)]
        counts = np.add.reduceat(chosen, starts, dtype=float)
        means = counts @ self.stretch_means[: len(starts)] / counts.sum()
        return Means(means[:-2], float(means[-2]), float(means[-1]))


@dataclass(frozen=True)
class DrawnSteps(AlignedSteps):
    """The aligned steps of an excerpt. `timed`, `steps` and `lengths` cover all of the run's.

    The rest have one for each step that was kept. A stand-in cannot serve here, since which rank
    was slowest in a step shows only in that very step.
    """

    numbers: Ints  # Their rows among all steps.
    weights: Ints  # How many each stands for, or 0 if it was not drawn as on the other ranks.
    lengths: Ints  # A class for each step's length.

    def in_detail(self) -> tuple[Ints, AlignedSteps]:
        columns = {name: getattr(self, name) for name in _FIELDS}
        columns |= {name: columns[name][self.numbers] for name in ("timed", "steps")}
        drawn = self.weights > 0
        return self.numbers[drawn], AlignedSteps(**columns).only(drawn)

    def ends_unix_s(self) -> Floats:
        ends_unix_s: Floats = np.interp(np.arange(len(self.timed)), self.numbers, self.ended_unix_s)
        return ends_unix_s

    def means(self, chosen: Mask) -> Means:
        weights = self.weights * np.append(chosen, False)[self.numbers.clip(max=len(chosen))]
        shares = weights / max(weights.sum(), 1)
        return Means(
            (shares[:, None] * self.phases_us).sum(axis=0),
            float((shares * self.input_elements).sum()),
            float((shares * self.updates).sum()),
        )


_FIELDS = [field.name for field in fields(AlignedSteps)]
