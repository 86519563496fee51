"""Measures the steps after the warm-up: their time by phase, and their throughput."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest, sum_between
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.cut_steps import StepBoundaries
from whyidle.analysis.steps.step_ends import MODEL, main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Floats, Ints, Loader, Mask, Process, Timeline
from whyidle.model.summary import PHASES

QUICK_STEP_QUANTILE = 0.1


@dataclass(frozen=True)
class SteadyState:
    """The figures of the timed steps. Every `_ms` but `step_ms` is a mean per step."""

    step_ms: Floats
    phases_ms: dict[str, float]  # Only the phases that occurred.
    host_input_ms: float  # Before overlap with the device's work is taken off.
    quickest_fed_ms: float  # The shortest step, less its input.
    quick_model_ms: float  # The model's time in its quickest tenth of steps.
    opening_ms: float  # The part of input that is spent starting a pass over the loader.
    validation_ms: float
    compile_ms: float
    spans_ms: dict[str, float]
    loader: Loader | None  # The one that the steps waited for longest.
    samples_per_s: float | None
    tokens_per_s: float | None
    batch_size: int | None  # The samples in a typical step.
    elements_per_sample: float | None  # Of the model's first input.

    @property
    def mean_ms(self) -> float:
        return float(self.step_ms.mean())

    @property
    def model_ms(self) -> float:
        return sum(self.phases_ms.get(name, 0.0) for name in ("forward", "backward", "optimizer"))


def measure_steady(table: StepTable, process: Process, fed_by_a_thread: bool) -> SteadyState:
    """Return the figures of a table that has at least one timed step."""
    timeline = table.timeline
    samples = _samples_per_step(timeline, table.steps, table.validation)
    is_input = table.phase == phases.INPUT
    has_phase = np.array([table.in_steady[table.phase == i].any() for i in range(len(PHASES))])
    has_phase[phases.RESIDUAL] = True
    has_phase[phases.INPUT] |= fed_by_a_thread
    has_phase[phases.H2D] |= table.device is not None
    phases_us = table.timed_phases_us
    means_ms = phases_us.mean(axis=0) / 1000
    step_ms = phases_us.sum(axis=1) / 1000
    model_ms = sum(phases_us[:, phase] for phase in phases.IN_THE_MODEL) / 1000
    loader = _slowest_loader(table, process.loaders)
    if loader is None and fed_by_a_thread:
        loader = next(iter(process.loaders.values()), None)
    return SteadyState(
        step_ms=step_ms,
        phases_ms={PHASES[i]: float(means_ms[i]) for i in np.flatnonzero(has_phase)},
        host_input_ms=table.mean(table.host_duration_us, is_input) / 1000,
        quickest_fed_ms=float((step_ms - phases_us[:, phases.INPUT] / 1000).min()),
        quick_model_ms=float(np.quantile(model_ms, QUICK_STEP_QUANTILE)),
        opening_ms=table.mean_ms(is_input & _starts_a_pass(timeline)),
        validation_ms=table.mean_ms(table.validation),
        compile_ms=float(table.compile_us[table.timed].mean() / 1000),
        spans_ms=_spans_ms(table, process.span_names),
        loader=loader,
        samples_per_s=_per_s(table, samples),
        batch_size=int(np.median(samples[table.timed])) or None,
        elements_per_sample=_elements_per_sample(table),
        tokens_per_s=_per_s(table, _declared_counts(timeline, table.steps, timeline.key)),
    )


def _declared_counts(timeline: Timeline, steps: StepBoundaries, counts: Ints) -> Floats:
    """Return the count that each whyidle.step() call was given, or zeros if none was made."""
    declared_counts = counts[timeline.begins(marks.STEP)][: len(steps)].astype(float)
    if not len(declared_counts):
        return np.zeros(len(steps))
    return declared_counts


def _samples_per_step(timeline: Timeline, steps: StepBoundaries, validation: Mask) -> Floats:
    """Return each step's samples: as declared, else as fetched, else as given to the model."""
    declared_counts = _declared_counts(timeline, steps, timeline.size)
    if declared_counts.any():
        return declared_counts
    fetched = _sum_per_step(timeline, steps, timeline.ends(marks.INPUT) & ~np.roll(validation, 1))
    if fetched.all():
        return fetched
    given = _samples_given_to_the_model(timeline, steps, validation)
    if np.count_nonzero(fetched) * 2 <= len(steps):
        return given
    # Batches that were fetched ahead, or kept by itertools.cycle, outlast the loader.
    after_the_loader = np.flatnonzero(fetched)[-1] + 1
    fetched[after_the_loader:] = given[after_the_loader:]
    return fetched


def _samples_given_to_the_model(
    timeline: Timeline, steps: StepBoundaries, validation: Mask
) -> Floats:
    """Return each step's samples, counted at the first model call of each micro-batch."""
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & ~validation
    with_grad = calls & timeline.has(marks.GRAD)
    if with_grad.any() and timeline.about(marks.BACKWARD).any():
        calls = with_grad  # Not a teacher's batch, or the one state that an agent acts on.
    new_batch = np.zeros(len(timeline), dtype=bool)
    new_batch[steps.edges] = True
    updates = timeline.completes(marks.OPTIMIZER)
    if np.count_nonzero(updates) <= len(steps):  # A GAN's several backward passes share a batch.
        new_batch |= timeline.ends(marks.BACKWARD)
    is_first_call = new_batch | np.roll(latest(new_batch | calls, new_batch & ~calls), 1)
    return _sum_per_step(timeline, steps, calls & is_first_call)


def _sum_per_step(timeline: Timeline, steps: StepBoundaries, where: Mask) -> Floats:
    at = np.flatnonzero(where)
    return sum_between(steps.edges, at, timeline.size[at])


def _elements_per_sample(table: StepTable) -> float | None:
    timeline = table.timeline
    calls = main_model_calls(timeline) & table.in_steady & ~table.validation
    samples = timeline.size[calls & ~timeline.has(marks.END)].sum()
    elements = timeline.size[calls & timeline.has(marks.END)].sum()
    if not samples or not elements:
        return None
    return float(elements / samples)


def _per_s(table: StepTable, counts: Floats) -> float | None:
    return float(counts[table.timed].sum() / table.steady_us * 1e6) or None


def _starts_a_pass(timeline: Timeline) -> Mask:
    """Return the segments of iter(loader) and its first fetch, which waits for the workers."""
    at = np.flatnonzero(timeline.begins(marks.INPUT))
    opening = timeline.has(marks.OPENING)[at]
    starts = np.zeros(len(timeline), dtype=bool)
    starts[at] = opening | np.roll(opening, 1)
    return starts


def _spans_ms(table: StepTable, names: dict[int, str]) -> dict[str, float]:
    """Return the time per step inside each named span."""
    timeline = table.timeline
    spans_ms = {}
    for key in np.unique(timeline.key[timeline.about(marks.SPAN)]):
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
    fetches = table.timeline.begins(marks.INPUT) & table.in_steady & ~table.validation
    by_pass_us = np.bincount(table.timeline.key[fetches], table.duration_us[fetches])
    waits_us: dict[Loader | None, float] = {}
    for key in np.flatnonzero(by_pass_us):
        loader = loaders.get(int(key))
        waits_us[loader] = waits_us.get(loader, 0.0) + by_pass_us[key]
    return max(waits_us, key=waits_us.__getitem__, default=None)
