"""Measures the steps after the warm-up: their time by phase, and their throughput."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import distinct, latest
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_clock import FULL_QUEUE_US
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.work_done import WorkDone, measure_work
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Mask
from whyidle.model.process import Loader, Process
from whyidle.model.summary import PHASES


@dataclass(frozen=True)
class SteadyState:
    """The figures of the timed steps. Every `_ms` but `step_ms` is a mean per step."""

    step_ms: Floats
    phases_ms: dict[str, float]  # Only the phases that occurred.
    overlapped_input_ms: float  # The part of the host's input that the device's queue outlasted.
    validation_ms: float
    spans_ms: dict[str, float]
    loader: Loader | None  # The one that the steps waited for longest.
    work: WorkDone

    @property
    def samples_per_s(self) -> float | None:
        return self.work.samples_per_s

    @property
    def tokens_per_s(self) -> float | None:
        return self.work.tokens_per_s

    @property
    def mean_ms(self) -> float:
        return float(self.step_ms.mean())

    @property
    def model_ms(self) -> float:
        return sum(self.phases_ms.get(name, 0.0) for name in ("forward", "backward", "optimizer"))


def measure_steady(table: StepTable, process: Process, fed_by_a_thread: bool) -> SteadyState:
    """Return the figures of a table that has at least one timed step."""
    has_phase = np.array([(table.in_steady & (table.phase == i)).any() for i in range(len(PHASES))])
    has_phase[phases.RESIDUAL] = True
    has_phase[phases.INPUT] |= fed_by_a_thread
    has_phase[phases.H2D] |= table.device is not None
    phases_us = table.timed_phases_us
    means_ms = phases_us.mean(axis=0, dtype=float) / 1000
    step_ms = phases_us.sum(axis=1, dtype=float)
    step_ms /= 1000
    loader = _slowest_loader(table, process.loaders)
    if loader is None and fed_by_a_thread:
        loader = next(iter(process.loaders.values()), None)
    return SteadyState(
        step_ms=step_ms,
        phases_ms={PHASES[i]: float(means_ms[i]) for i in np.flatnonzero(has_phase)},
        overlapped_input_ms=_overlapped_ms(table, table.phase == phases.INPUT),
        validation_ms=table.mean_ms(table.validation),
        spans_ms=_spans_ms(table, process.span_names),
        loader=loader,
        work=measure_work(table, process),
    )


def _overlapped_ms(table: StepTable, where: Mask) -> float:
    """Return the host's time per step in the segments that ended with the device far behind.

    A segment in which the host waited for the device is never among them.
    """
    at = np.flatnonzero((where & table.in_steady)[:-1])
    host_us = table.timeline.host_us
    at = at[table.clock_us[at + 1] - host_us[at + 1] >= FULL_QUEUE_US]
    hidden_us = host_us[at + 1] - host_us[at] - table.duration_us[at]
    return table.per_step_ms((hidden_us * table.weights[at]).sum())


def opening_ms(table: StepTable) -> float:
    """Return the input in iter(loader) and its first fetch, which waits for the workers."""
    timeline = table.timeline
    at = np.flatnonzero(timeline.begins(marks.INPUT))
    opening = timeline.has(marks.OPENING)[at]
    starts = np.zeros(len(timeline), dtype=bool)
    starts[at] = opening | np.roll(opening, 1)
    return table.mean_ms(starts & (table.phase == phases.INPUT))


def _spans_ms(table: StepTable, names: dict[int, str]) -> dict[str, float]:
    """Return the time per step inside each named span."""
    timeline = table.timeline
    spans_ms = {}
    for key in distinct(timeline.key[timeline.about(marks.SPAN)]):
        of_this_span = timeline.key == key
        opens = of_this_span & timeline.begins(marks.SPAN)
        closes = of_this_span & timeline.ends(marks.SPAN)
        at = opens | closes
        is_open = np.zeros(len(timeline), dtype=bool)
        is_open[at] = np.cumsum(opens[at]) > np.cumsum(closes[at])
        inside = latest(at, is_open)
        if (inside & table.in_steady).any():
            spans_ms[names.get(key, "unnamed")] = table.mean_ms(inside)
    return spans_ms


def _slowest_loader(table: StepTable, loaders: dict[int, Loader]) -> Loader | None:
    begins = table.timeline.begins(marks.INPUT)
    fetches = np.flatnonzero(begins & table.in_steady & ~table.validation)
    waited_us = table.duration_us[fetches] * table.weights[fetches]
    by_pass_us = np.bincount(table.timeline.key[fetches], waited_us)
    waits_us: dict[Loader | None, float] = {}
    for key in np.flatnonzero(by_pass_us):
        loader = loaders.get(int(key))
        waits_us[loader] = waits_us.get(loader, 0.0) + by_pass_us[key]
    return max(waits_us, key=waits_us.__getitem__, default=None)
