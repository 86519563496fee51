"""The figures of the steady state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest, sum_between
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.boundaries import StepBoundaries
from whyidle.analysis.steps.step_ends import MODEL, main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Floats, Ints, Loader, Mask, Process, Timeline
from whyidle.model.summary import PHASES


def declared(timeline: Timeline, steps: StepBoundaries, counts: Ints) -> Floats:
    """What each whyidle.step() call was told."""
    told = counts[timeline.begins(marks.STEP)][: len(steps)].astype(float)
    return told if len(told) else np.zeros(len(steps))


def samples_per_step(timeline: Timeline, steps: StepBoundaries, validation: Mask) -> Floats:
    told = declared(timeline, steps, timeline.size)
    if told.any():
        return told
    fetched = _sum_per_step(timeline, steps, timeline.ends(marks.INPUT) & ~np.roll(validation, 1))
    if fetched.all():
        return fetched
    given = _given_to_the_model(timeline, steps, validation)
    if np.count_nonzero(fetched) * 2 <= len(steps):
        return given
    # Batches that were fetched ahead, or kept by itertools.cycle, outlast the loader.
    after_the_loader = np.flatnonzero(fetched)[-1] + 1
    fetched[after_the_loader:] = given[after_the_loader:]
    return fetched


def _given_to_the_model(timeline: Timeline, steps: StepBoundaries, validation: Mask) -> Floats:
    """The first model call of each step counts, and that of each further micro-batch."""
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & ~validation
    learning = calls & timeline.has(marks.GRAD)
    if learning.any() and timeline.about(marks.BACKWARD).any():
        calls = learning  # Not a teacher's batch, or the one state that an agent acts on.
    fresh = np.zeros(len(timeline), dtype=bool)
    fresh[steps.edges] = True
    updates = timeline.completes(marks.OPTIMIZER)
    if np.count_nonzero(updates) <= len(steps):  # A GAN's several backward passes share a batch.
        fresh |= timeline.ends(marks.BACKWARD)
    first_since = fresh | np.roll(latest(fresh | calls, fresh & ~calls), 1)
    return _sum_per_step(timeline, steps, calls & first_since)


def _sum_per_step(timeline: Timeline, steps: StepBoundaries, where: Mask) -> Floats:
    at = np.flatnonzero(where)
    return sum_between(steps.edges, at, timeline.size[at])


@dataclass(frozen=True)
class SteadyState:
    """Every `_ms` but `step_ms` is a mean per step."""

    step_ms: Floats
    phases_ms: dict[str, float]  # Only the phases that were seen.
    host_input_ms: float  # Before overlap with the device's work is taken off.
    quickest_fed_ms: float  # The shortest step, less its input.
    quick_model_ms: float  # The model's time in its quickest tenth of steps.
    opening_ms: float  # The part of input that is spent starting a pass over the loader.
    validation_ms: float
    compile_ms: float
    spans_ms: dict[str, float]
    loader: Loader | None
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
    timeline, steps, validation = table.timeline, table.steps, table.validation
    samples = samples_per_step(timeline, steps, validation)
    is_input = table.phase == phases.INPUT
    seen = np.array([table.in_steady[table.phase == i].any() for i in range(len(PHASES))])
    seen[phases.RESIDUAL] = True
    seen[phases.INPUT] |= fed_by_a_thread
    seen[phases.H2D] |= table.device is not None
    phases_us = table.timed_phases_us
    means_ms, step_ms = phases_us.mean(axis=0) / 1000, phases_us.sum(axis=1) / 1000
    model_ms = sum(phases_us[:, phase] for phase in phases.IN_THE_MODEL) / 1000
    background_loader = next(iter(process.loaders.values()), None) if fed_by_a_thread else None
    calls = main_model_calls(timeline) & table.in_steady & ~validation
    rows, elements = (
        timeline.size[calls & (timeline.has(marks.END) == end)].sum() for end in (False, True)
    )
    return SteadyState(
        step_ms=step_ms,
        phases_ms={PHASES[i]: float(means_ms[i]) for i in np.flatnonzero(seen)},
        host_input_ms=table.mean(table.host_duration_us, is_input) / 1000,
        quickest_fed_ms=float((step_ms - phases_us[:, phases.INPUT] / 1000).min()),
        quick_model_ms=float(np.quantile(model_ms, 0.1)),
        opening_ms=table.mean_ms(is_input & _starts_a_pass(timeline)),
        validation_ms=table.mean_ms(validation),
        compile_ms=float(table.compile_us[table.timed].mean() / 1000),
        spans_ms=_spans_ms(table, process.span_names),
        loader=_slowest_loader(table, process.loaders) or background_loader,
        samples_per_s=_per_s(table, samples),
        batch_size=int(np.median(samples[table.timed])) or None,
        elements_per_sample=float(elements / rows) if rows and elements else None,
        tokens_per_s=_per_s(table, declared(timeline, steps, timeline.key)),
    )


def _per_s(table: StepTable, counts: Floats) -> float | None:
    return float(counts[table.timed].sum() / table.steady_us * 1e6) or None


def _starts_a_pass(timeline: Timeline) -> Mask:
    """iter(loader) and its first fetch, which waits for the workers to start."""
    at = np.flatnonzero(timeline.begins(marks.INPUT))
    opening = timeline.has(marks.OPENING)[at]
    starts = np.zeros(len(timeline), dtype=bool)
    starts[at] = opening | np.roll(opening, 1)
    return starts


def _spans_ms(table: StepTable, names: dict[int, str]) -> dict[str, float]:
    timeline, spans_ms = table.timeline, {}
    for key in np.unique(timeline.key[timeline.about(marks.SPAN)]):
        own = timeline.key == key
        opens, closes = own & timeline.begins(marks.SPAN), own & timeline.ends(marks.SPAN)
        at, is_open = opens | closes, np.zeros(len(timeline), dtype=bool)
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
